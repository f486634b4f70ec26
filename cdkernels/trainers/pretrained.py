"""The weights that a ResNet or a model of timm starts from, and the input that they expect."""

from pathlib import Path
from typing import Any

from torch import Tensor

from cdkernels._errors import InputError
from cdkernels.models.backbones import is_backbone
from cdkernels.trainers.storage import load_checkpoint, weights_in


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
        cure = "a file, such as resnet50_ibn_a.pth.tar" if is_backbone(arch) else "none"
        raise InputError(f"`weights` {weights}: there are none to fetch for {arch}; give {cure}")
    if (name := _timm_name(weights, arch)) is None:
        return weights_in(load_checkpoint(Path(weights)))
    import timm

    try:
        return timm.create_model(name, pretrained=True).state_dict()
    except Exception as error:  # the hub's client has many kinds
        raise InputError(
            f"`weights`: cannot fetch timm/{name}; give a file, or none ({error})"
        ) from error


def levels_of_weights(weights: str, arch: str) -> dict[str, Any]:
    """The settings `mean` and `std` of a backbone's weights. Random weights have none.

    A file does not say how it was trained, so it gets those of its architecture's default weights.
    """
    arch = arch.removesuffix("_idm")
    if weights == "none" or not is_backbone(arch):
        return {}
    if not any(name.startswith("timm/") for name in (weights, arch)):
        return {"mean": (), "std": ()}  # ImageNet's
    import timm

    name = _timm_name(weights, arch) or arch.removeprefix("timm/")
    try:
        configuration = timm.models.get_pretrained_cfg(name)
    except RuntimeError as error:  # a tag that timm lacks
        raise InputError(f"`weights`: {error}") from error
    if configuration is None:
        return {"mean": (), "std": ()}
    return {"mean": configuration.mean, "std": configuration.std}
