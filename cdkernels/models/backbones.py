"""The names of the backbones that every method can use: ResNets and the models of timm."""

from collections.abc import Mapping

from torch import Tensor

# name: (torchvision's name, whether it is IBN-a)
RESNETS = {f"resnet{depth}": (f"resnet{depth}", False) for depth in (18, 34, 50, 101, 152)}
RESNETS |= {f"resnet_ibn{depth}a": (f"resnet{depth}", True) for depth in (50, 101)}
BACKBONES = "resnet18 to resnet152, resnet_ibn50a, resnet_ibn101a or timm/NAME"

Weights = Mapping[str, Tensor] | None


def is_backbone(arch: str) -> bool:
    return arch in RESNETS or arch.startswith("timm/")
