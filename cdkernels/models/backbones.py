"""The trunks that every method can use: ResNets and the models of timm."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from cdkernels._errors import InputError, suggestion

# name: (torchvision's name, whether it is IBN-a)
RESNETS = {f"resnet{depth}": (f"resnet{depth}", False) for depth in (18, 34, 50, 101, 152)}
RESNETS |= {f"resnet_ibn{depth}a": (f"resnet{depth}", True) for depth in (50, 101)}
BACKBONES = "resnet18 to resnet152, resnet_ibn50a, resnet_ibn101a or timm/NAME"

Weights = Mapping[str, Tensor] | None


def is_backbone(arch: str) -> bool:
    return arch in RESNETS or arch.startswith("timm/")


def check_arch(arch: str, own: Sequence[str]) -> None:
    """`own` names the networks that a method has besides the backbones."""
    if arch not in own and not is_backbone(arch):
        raise InputError(
            f"`arch`: expected {', '.join(own)}, {BACKBONES}, got {arch!r}"
            + suggestion(arch, [*own, *RESNETS])
        )


def pooled_trunk(arch: str, size: tuple[int, int], weights: Weights) -> tuple[nn.Module, int]:
    """A module from images to [N, width], and that width. torchvision and timm are slow to import."""
    if arch.startswith("timm/"):
        from cdkernels.models.timm_trunk import probed_trunk

        trunk, probe = probed_trunk(arch.removeprefix("timm/"), size, weights)
        return trunk, probe.width
    from cdkernels.models.resnet import resnet_stages

    stages, widths = resnet_stages(arch, weights)
    pooling = {"gap": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten()}
    return nn.Sequential(OrderedDict(stages | pooling)), widths[-1]
