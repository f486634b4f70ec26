"""A re-identification network around a convolutional model of timm, with IDM after a named layer."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np
import timm
import torch
from timm.layers import BatchNormAct2d
from torch import Tensor, nn

import cdkernels
from cdkernels._errors import InputError
from cdkernels.models.reid import ReidNetwork
from cdkernels.models.weights import load_weights


def _fuse_batch_norms(trunk: nn.Module) -> None:
    for name, old in list(trunk.named_modules()):
        if type(old) in (nn.BatchNorm2d, BatchNormAct2d):
            old_norm: Any = old
            new: nn.Module = cdkernels.FusedBatchNorm2d(
                old_norm.num_features,
                eps=old_norm.eps,
                momentum=old_norm.momentum,
                affine=old_norm.affine,
            )
            new.load_state_dict(old.state_dict(), strict=False)  # an activation may add keys
            if isinstance(old, BatchNormAct2d):
                new = nn.Sequential(OrderedDict(bn=new, drop=old.drop, act=old.act))
            trunk.set_submodule(name, new)


@torch.no_grad()
def _output_shapes(trunk: nn.Module, x: Tensor) -> dict[str, tuple[int, ...]]:
    """By layer name, in the order in which the layers finish."""
    shapes: dict[str, tuple[int, ...]] = {}
    names = {module: name for name, module in trunk.named_modules()}

    def record(module: nn.Module, _: Any, output: Any) -> None:
        shapes[names[module]] = tuple(getattr(output, "shape", ()))

    hooks = [module.register_forward_hook(record) for module in names]
    trunk.eval()(x)
    for hook in hooks:
        hook.remove()
    trunk.train()
    return shapes


class TimmNetwork(ReidNetwork):
    trunk: nn.Module
    idm1: cdkernels.IDM

    def __init__(
        self,
        name: str,
        layer: str | None,
        size: tuple[int, int],
        weights: Mapping[str, Tensor] | None,
        **head: Any,
    ) -> None:
        if not timm.is_model(name):
            raise InputError(f"--arch: timm has no model {name!r}")
        trunk: Any = timm.create_model(name, num_classes=0)
        if weights is not None:
            classifier = tuple(np.atleast_1d(trunk.pretrained_cfg["classifier"]))
            load_weights(
                trunk,
                {k: v for k, v in weights.items() if not k.startswith(classifier)},
                "--weights",
            )
        _fuse_batch_norms(trunk)
        try:
            shapes = _output_shapes(trunk, torch.zeros(2, 3, *size))
        except (RuntimeError, AssertionError) as error:
            raise InputError(
                f"{name} does not take {size[0]} x {size[1]} images: {error}"
            ) from error
        if layer is not None and len(shapes.get(layer, ())) != 4:
            known = [info["module"] for info in getattr(trunk, "feature_info", [])]
            raise InputError(
                f"--layer: expected a layer of {name} that gives a feature map, such as "
                f"{', '.join(known) or 'a stage'}, got {layer!r}"
            )
        channels = [] if layer is None else [shapes[layer][1]]
        super().__init__(
            {"trunk": trunk}, nn.Identity(), shapes[""][1], idm_channels=channels, **head
        )
        self.layer, self.order = layer, list(shapes)
        self.lam: Tensor | None = None

    def _mix(self, _: nn.Module, __: Any, output: Tensor) -> Tensor:
        if self.training:
            output, self.lam = self.idm1(output)
        return output

    def split_domains(self, mix_at: int | None) -> None:
        if mix_at is None or self.layer is None:
            cdkernels.convert_dsbn(self)
            return
        self.trunk.get_submodule(self.layer).register_forward_hook(self._mix)
        for name in self.order[self.order.index(self.layer) + 1 : -1]:
            if isinstance(norm := self.trunk.get_submodule(name), nn.BatchNorm1d | nn.BatchNorm2d):
                holder = nn.Sequential(norm)
                cdkernels.convert_dsbn_idm(holder, [], idm=True)
                self.trunk.set_submodule(name, holder[0])
        cdkernels.convert_dsbn_idm(self, ["feat_bn"])

    def trunk_output(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        try:
            features = self.trunk(x)
        except RuntimeError as error:
            if self.lam is None or "size" not in str(error).lower():
                raise
            raise InputError(
                f"--layer {self.layer}: a shortcut passes around it, so the mixed rows have no partner; "
                "name a whole block"
            ) from error
        lam, self.lam = self.lam, None
        return features, lam
