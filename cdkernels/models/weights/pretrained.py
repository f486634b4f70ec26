"""The weights that a ResNet or a model of timm starts from, and the input that they expect."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cdkernels._errors import InputError, suggestion
from cdkernels.models.backbones import RESNETS, is_backbone
from cdkernels.models.weights import prefixes_of
from cdkernels.models.weights.files import read_weight_file, weights_in
from cdkernels.models.weights.foreign_keys import for_the_target, resnet_trunk


def _timm_name(weights: str, arch: str) -> str | None:
    """The model of timm that has these weights. For a ResNet, imagenet is torchvision's first set."""
    if weights == "imagenet":
        return arch.removeprefix("timm/") if arch.startswith("timm/") else f"{arch}.tv_in1k"
    if weights.startswith("timm/") and not Path(weights).exists():
        return weights.removeprefix("timm/")
    return None


def trunk_weights(weights: str, arch: str) -> dict[str, Tensor] | None:
    arch = arch.removesuffix("_idm")
    if weights == "none":
        return None
    if not is_backbone(arch) or (weights == "imagenet" and "ibn" in arch):
        cure = (
            "a file, such as resnet50_ibn_a.pth.tar"
            if is_backbone(arch)
            else "none, or their `arch`"
        )
        raise InputError(f"`weights` {weights}: there are none to fetch for {arch}; give {cure}")
    if (name := _timm_name(weights, arch)) is None:
        state = for_the_target(weights_in(read_weight_file(file := Path(weights))))
        is_whole_agra = "output_layer.0.weight" in state
        return resnet_trunk(state, file) if arch in RESNETS and not is_whole_agra else state
    import timm

    try:
        return timm.create_model(name, pretrained=True).state_dict()
    except Exception as error:  # the hub's client has many kinds
        raise InputError(
            f"cannot fetch the weights of timm/{name}. To train, give `weights` a file of them, such "
            f"as the model.safetensors of its page on the Hugging Face Hub, or none ({error})"
        ) from error


def timm_configuration(arch: str) -> Any:
    """What timm says of the input of timm/NAME."""
    import timm

    if not timm.is_model(name := arch.removeprefix("timm/")):
        raise InputError(f"timm has no model {name!r}" + suggestion(name, timm.list_models()))
    try:
        return timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError as error:  # a tag that timm lacks
        raise InputError(f"{arch}: {error}") from error


def _stored_levels(name: str, contents: dict[str, Any]) -> list[float]:
    """fast-reid keeps them among its weights, and timm's training script among its flags."""
    state, key = weights_in(contents), f"pixel_{name}"
    found = (state[prefix + key] for prefix in prefixes_of(key, state))
    flag = getattr(contents.get("args"), name, None)
    levels = torch.as_tensor(next(found, flag if isinstance(flag, list | tuple) else ())).flatten()
    return levels.tolist() * (3 if len(levels) == 1 else 1)


def levels_of_weights(weights: str, arch: str, contents: dict[str, Any]) -> dict[str, Any]:
    """The settings `mean` and `std` of a backbone's weights. Random weights have none.

    `contents` are those of `weights`, if that is a file. A file that does not say how it was
    trained gets those of its architecture's default weights.
    """
    arch = arch.removesuffix("_idm")
    if weights == "none" or not is_backbone(arch):
        return {}
    # Some files store them, for levels up to 255 or up to 1. An empty tuple means ImageNet's.
    stored = {name: _stored_levels(name, contents) for name in ("mean", "std")}
    white = 255 if max(stored["mean"] + stored["std"], default=0) > 1 else 1
    levels = {name: tuple(level / white for level in values) for name, values in stored.items()}
    if not all(levels.values()) and any(name.startswith("timm/") for name in (weights, arch)):
        configuration = timm_configuration(_timm_name(weights, arch) or arch)
        return {name: values or getattr(configuration, name) for name, values in levels.items()}
    return levels
