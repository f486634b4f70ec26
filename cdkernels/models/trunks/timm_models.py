"""Builds a model of timm as a trunk, and finds out what its layers give."""

import re
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import numpy as np
import timm
import torch
from timm.layers import BatchNormAct2d
from torch import nn

from cdkernels._backends import backend
from cdkernels._errors import InputError, suggestion
from cdkernels.models.backbones import Weights
from cdkernels.models.weights import load_weights, prefixes_of, the_one_trunk, under
from cdkernels.nn.dsbn import FusedBatchNorm2d
from cdkernels.ops.conv import narrow

PROBE_ROWS = 2
# Without these, a transformer's other weights would give other features.
_NEVER_IN_A_HEAD = {"norm_pre", "reg_token", "register_tokens", "dist_token"}


@dataclass(frozen=True)
class Probe:
    """The shapes that a trial run on blank images shows."""

    size: tuple[int, int]
    shapes: dict[str, tuple[int, ...]]  # by layer name, in the order in which the layers finish
    stages: dict[str, int]  # the layers that timm offers as features, with their channels
    widths: dict[str, set[int]]  # by layer name: the channel counts that its output may have
    declares_channels_last: bool

    @property
    def width(self) -> int:
        return self.shapes[""][1]

    def gives_features(self, layer: str) -> bool:
        """Whether the layer gives a map or tokens, with one row for each image."""
        shape = self.shapes.get(layer, ())
        return len(shape) in (3, 4) and shape[0] == PROBE_ROWS

    def channel_dim(self, layer: str) -> int:
        """1 for [N, C, H, W], and -1 for [N, H, W, C] or [N, tokens, C].

        The channels are the axis whose size is the layer's known width. Where both axes or neither
        have it, the model's declared output format decides.
        """
        shape = self.shapes[layer]
        fitting = [dim for dim in (1, -1) if shape[dim] in self.widths[layer]]
        if len(fitting) == 1:
            return fitting[0]
        return -1 if len(shape) == 3 or self.declares_channels_last else 1


def _swap_batch_norms(trunk: Any) -> None:
    """Ours have `group_size`. Stored runs hold the keys of a `BatchNormAct2d` under `bn`."""
    for name, old in list(trunk.named_modules()):
        if type(old) in (nn.BatchNorm2d, BatchNormAct2d):
            new: nn.Module = FusedBatchNorm2d(
                old.num_features, eps=old.eps, momentum=old.momentum, affine=old.affine
            )
            new.load_state_dict(old.state_dict(), strict=False)  # an activation may add keys
            if isinstance(old, BatchNormAct2d):
                new = nn.Sequential(OrderedDict(bn=new, drop=old.drop, act=old.act))
            trunk.set_submodule(name, new)


def _with_timms_keys(weights: dict[str, Any], wanted: dict[str, Any]) -> dict[str, Any]:
    """Undoes what `_swap_batch_norms` has done to the keys of an earlier run."""
    unnested = {key: re.sub(r"\.bn(\.\w+)$", r"\1", key) for key in weights.keys() - wanted.keys()}
    return {
        unnested[key] if unnested.get(key) in wanted else key: value
        for key, value in weights.items()
    }


def _swap_narrow_convolutions(trunk: nn.Module) -> None:
    """torch runs them in a compiled step and on the reference back end, and would get them wrong."""
    for layer in trunk.modules():
        if type(layer) is nn.Conv2d and narrow.is_at_risk(layer):
            layer.__class__ = narrow.SubsamplingConv2d


def _build(name: str, size: tuple[int, int], weights: Weights, fit_size: bool) -> Any:
    if not timm.is_model(name):
        raise InputError(
            f"`arch`: timm has no model {name!r}" + suggestion(name, timm.list_models())
        )
    configuration = timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    options: dict[str, Any] = {"num_classes": 0}
    if fit_size and configuration.fixed_input_size and configuration.input_size[1:] != size:
        options["img_size"] = size
    trunk: Any = timm.create_model(name, **options)
    if weights is None:
        return trunk
    wanted, original = trunk.state_dict(), (whole := timm.create_model(name)).state_dict()
    grids = [getattr(getattr(m, "patch_embed", None), "grid_size", None) for m in (trunk, whole)]
    if (
        grids[0] != grids[1]
        and "pos_embed" in wanted
        and wanted["pos_embed"].shape == original["pos_embed"].shape
    ):
        raise InputError(
            f"`weights`: a grid of {grids[0]} has as many patches as {name}'s own {grids[1]}, so nothing "
            "shows which one the weights are for; choose another `height` or `width`"
        )
    candidates = {
        prefix: _with_timms_keys(under(prefix, weights), wanted)
        for prefix in prefixes_of(next(iter(wanted)), weights)
    }
    candidates = {
        p: own for p, own in candidates.items() if 2 * len(own.keys() & wanted.keys()) > len(wanted)
    }
    found = the_one_trunk(candidates, "`weights`") if candidates else dict(weights)
    # What timm's whole model has beyond the trunk is its head. Other code bases have heads of their own.
    parts = {key.partition(".")[0] for key in wanted} | _NEVER_IN_A_HEAD
    kept = {
        key: value
        for key, value in found.items()
        if key in wanted or not (key in original or key.partition(".")[0] not in parts)
    }
    resized = [key for key in kept if key in wanted and np.shape(kept[key]) != wanted[key].shape]
    if "img_size" in options and all(np.shape(kept[key]) == original[key].shape for key in resized):
        # timm's loading resamples the position embeddings, but lets any missing key pass.
        source = {"state_dict": dict(kept), "custom_load": False}
        fitted = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=source, **options)
        kept |= {key: value for key, value in fitted.state_dict().items() if key in resized}
    elif positions := [key for key in resized if re.search("pos_embed|position", key)]:
        raise InputError(
            f"`weights`: {positions[0]} is for another input size than {name}'s own, and the file does not "
            "give the shape of its position grid; set `height` and `width` to its training size"
        )
    load_weights(trunk, kept, "`weights`")
    return trunk


def _output_widths(layer: nn.Module) -> set[int]:
    return {len(m.weight) for m in layer.modules() if isinstance(m, nn.Conv2d | nn.Linear)}


def run_on_blank_images(trunk: nn.Module, size: tuple[int, int]) -> None:
    """A trunk is built on the host, where a GPU back end that a run has forced cannot serve."""
    with torch.no_grad(), backend("reference"):
        trunk.eval()(torch.zeros(PROBE_ROWS, 3, *size))
    trunk.train()


def _probe(trunk: Any, size: tuple[int, int]) -> Probe:
    shapes: dict[str, tuple[int, ...]] = {}
    names = {module: name for name, module in trunk.named_modules()}

    def record(module: nn.Module, _: Any, output: Any) -> None:
        shapes[names[module]] = tuple(getattr(output, "shape", ()))

    hooks = [module.register_forward_hook(record) for module in names]
    run_on_blank_images(trunk, size)
    for hook in hooks:
        hook.remove()
    stages = {info["module"]: info["num_chs"] for info in getattr(trunk, "feature_info", [])}
    widths = {
        name: {stages[name]} if name in stages else _output_widths(module)
        for module, name in names.items()
    }
    return Probe(size, shapes, stages, widths, getattr(trunk, "output_fmt", "") == "NHWC")


def probed_trunk(
    name: str, size: tuple[int, int], weights: Weights, fit_size: bool = True
) -> tuple[Any, Probe]:
    """The model without its classifier. With `fit_size`, one of a fixed input size is built for ours."""
    try:
        trunk = _build(name, size, weights, fit_size)
        _swap_batch_norms(trunk)
        _swap_narrow_convolutions(trunk)
        return trunk, _probe(trunk, size)
    except (RuntimeError, AssertionError, TypeError, KeyError) as error:
        given = "" if weights is None else " and those `weights`"
        raise InputError(
            f"timm/{name} does not take {size[0]} x {size[1]} images{given}: {str(error)[:400]}"
        ) from error
