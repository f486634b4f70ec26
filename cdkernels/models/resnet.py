"""ResNet and IBN-a trunks: torchvision's layers and key names, run through the fused batch norm."""

from collections import OrderedDict
from collections.abc import Mapping

import torch
import torchvision
from torch import Tensor, nn

import cdkernels
from cdkernels.models.backbones import RESNETS
from cdkernels.models.weights import load_weights


class InstanceBatchNorm(nn.Module):
    """IBN-a (Pan et al., ECCV 2018) and its ReLU: instance norm on the first half of the channels."""

    def __init__(self, planes: int) -> None:
        super().__init__()
        self.IN = nn.InstanceNorm2d(planes // 2, affine=True)
        self.BN = cdkernels.FusedBatchNorm2d(planes - planes // 2, relu=True)

    def forward(self, x: Tensor) -> Tensor:
        first, second = x.split([self.IN.num_features, self.BN.num_features], dim=1)
        out = torch.cat([self.IN(first).relu().to(x.dtype), self.BN(second)], dim=1)
        # Instance norm always returns a contiguous map.
        return out.contiguous(memory_format=torch.channels_last) if x.stride(1) == 1 else out


class Block(nn.Module):
    """A torchvision block whose last batch norm also adds the shortcut and applies the ReLU."""

    def __init__(self, original: nn.Module, instance_norm: bool) -> None:
        super().__init__()
        self.depth = 3 if hasattr(original, "conv3") else 2
        for index in range(1, self.depth + 1):
            conv = getattr(original, f"conv{index}")
            self.add_module(f"conv{index}", conv)
            self.add_module(
                f"bn{index}",
                InstanceBatchNorm(conv.out_channels)
                if instance_norm and index == 1
                else cdkernels.FusedBatchNorm2d(conv.out_channels, relu=True),
            )
        self.downsample = None
        if isinstance(original.downsample, nn.Sequential):
            norm = cdkernels.FusedBatchNorm2d(conv.out_channels)
            self.downsample = nn.Sequential(original.downsample[0], norm)

    def forward(self, x: Tensor) -> Tensor:
        shortcut = x if self.downsample is None else self.downsample(x)
        for index in range(1, self.depth):
            x = getattr(self, f"bn{index}")(getattr(self, f"conv{index}")(x))
        return getattr(self, f"bn{self.depth}")(getattr(self, f"conv{self.depth}")(x), shortcut)


def resnet_stages(
    name: str, weights: Mapping[str, Tensor] | None = None
) -> tuple[dict[str, nn.Module], list[int]]:
    """The five stages, with the last stride set to 1, and their widths.

    `weights` is an ImageNet state dict with torchvision's key names.
    """
    base, ibn = RESNETS[name]
    original = torchvision.models.get_model(base)
    first = original.layer4[0]
    (first.conv2 if hasattr(first, "conv3") else first.conv1).stride = (1, 1)
    first.downsample[0].stride = (1, 1)
    stem = OrderedDict(
        conv1=original.conv1,
        bn1=cdkernels.FusedBatchNorm2d(64, relu=True),
        maxpool=original.maxpool,
    )
    layers: dict[str, nn.Module] = {
        f"layer{k}": nn.Sequential(
            *(Block(b, ibn and k < 4) for b in getattr(original, f"layer{k}"))
        )
        for k in range(1, 5)
    }
    if weights is not None:
        trunk = {key: value for key, value in weights.items() if not key.startswith("fc.")}
        load_weights(nn.ModuleDict(stem | layers), trunk, "`weights`")
    widths = [64, *(original.fc.in_features // shrink for shrink in (8, 4, 2, 1))]
    return {"conv": nn.Sequential(stem), **layers}, widths
