"""ResNet and IBN-a trunks: torchvision's blocks and key names, with a norm that has `group_size`."""

from collections import OrderedDict
from collections.abc import Mapping

import torch
import torchvision
from torch import Tensor, nn

from cdkernels.models.backbones import RESNETS
from cdkernels.models.weights import load_weights
from cdkernels.nn.dsbn import FusedBatchNorm2d


class InstanceBatchNorm(nn.Module):
    """IBN-a (Pan et al., ECCV 2018): instance norm on the first half of the channels."""

    def __init__(self, planes: int) -> None:
        super().__init__()
        self.IN = nn.InstanceNorm2d(planes // 2, affine=True)
        self.BN = FusedBatchNorm2d(planes - planes // 2)

    def forward(self, x: Tensor) -> Tensor:
        first, second = x.split([self.IN.num_features, self.BN.num_features], dim=1)
        out = torch.cat([self.IN(first).to(x.dtype), self.BN(second)], dim=1)
        # Instance norm always returns a contiguous map.
        return out.contiguous(memory_format=torch.channels_last) if x.stride(1) == 1 else out


def resnet_stages(
    name: str, weights: Mapping[str, Tensor] | None = None, last_stride: int = 1
) -> tuple[dict[str, nn.Module], list[int]]:
    """The five stages and their widths.

    `weights` is an ImageNet state dict with torchvision's key names.
    """
    base, ibn = RESNETS[name]
    original = torchvision.models.get_model(base, norm_layer=FusedBatchNorm2d)
    first = original.layer4[0]
    (first.conv2 if hasattr(first, "conv3") else first.conv1).stride = (last_stride, last_stride)
    first.downsample[0].stride = (last_stride, last_stride)
    for block in (*original.layer1, *original.layer2, *original.layer3) if ibn else ():
        block.bn1 = InstanceBatchNorm(block.bn1.num_features)
    parts = list(original.named_children())
    stem, layers = OrderedDict(parts[:4]), dict(parts[4:8])
    if weights is not None:
        trunk = {key: value for key, value in weights.items() if not key.startswith("fc.")}
        load_weights(nn.ModuleDict(stem | layers), trunk, "`weights`")
    widths = [64, *(original.fc.in_features // shrink for shrink in (8, 4, 2, 1))]
    return {"conv": nn.Sequential(stem), **layers}, widths
