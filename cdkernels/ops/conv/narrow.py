"""Keeps strided 1 x 1 convolutions of few channels away from a fault in oneDNN.

Where such a layer's input is channels-last, the weight's gradient overruns a buffer, so that it is wrong,
or the process hangs or dies (github.com/uxlfoundation/oneDNN/issues/6035). The stems of RepVGG, MobileOne
and FastViT have one. Without a stride there is no such buffer.
"""

import torch
from torch import Tensor, nn

from cdkernels.ops.conv import as_tuple

WIDEST_BLOCK = 16  # the channels in a vector of AVX-512


def is_narrow_pointwise(weight: Tensor) -> bool:
    return weight.shape[2:] == (1, 1) and weight.shape[1] < WIDEST_BLOCK


def is_at_risk(conv: nn.Conv2d) -> bool:
    if conv.groups != 1 or conv.stride in (1, (1, 1)):
        return False
    return is_narrow_pointwise(conv.weight) and conv.padding in (0, (0, 0), "valid")


def convolve_subsampled(conv: nn.Conv2d, x: Tensor) -> Tensor:
    """The same function as a layer that `is_at_risk`: it picks the pixels first."""
    steps = as_tuple(conv.stride)
    return torch.conv2d(x[..., :: steps[0], :: steps[-1]], conv.weight, conv.bias)


class SubsamplingConv2d(nn.Conv2d):
    """Takes the place of a layer that `is_at_risk`. Pickles refer to it by name."""

    def forward(self, input: Tensor) -> Tensor:
        return convolve_subsampled(self, input)
