"""Keeps strided convolutions of narrow maps away from two faults in oneDNN.

Where a 1 x 1 layer's input has few channels and is channels-last, the weight's gradient overruns a buffer,
so that it is wrong, or the process hangs or dies (github.com/uxlfoundation/oneDNN/issues/6035). The stems
of RepVGG, MobileOne and FastViT have such a layer. Without a stride there is no such buffer.

In bfloat16, the weight's gradient can also be wrong on a map that is no wider than the stride, for some
shapes only in channels-last. A ResNet meets such a map on images of 32 pixels. This was seen with
torch 2.14 on Zen 5; without AVX-512, oneDNN does not take bfloat16.
"""

from typing import Any

import torch
from torch import Tensor, nn

from cdkernels._internals import convolve_with, weight_and_bias, without_autocast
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


def is_within_stride(
    input: Tensor, weight: Tensor, bias: Any = None, stride: Any = 1, *_: Any, **__: Any
) -> bool:
    """Whether this call of `conv2d` would train in bfloat16, on a map no wider than its stride."""
    if torch.is_autocast_enabled("cpu"):
        is_bfloat16 = torch.get_autocast_dtype("cpu") is torch.bfloat16
        is_bfloat16 &= torch.float64 not in (input.dtype, weight.dtype)  # which autocast leaves
    else:
        is_bfloat16 = input.dtype is weight.dtype is torch.bfloat16
    if not (is_bfloat16 and torch.is_grad_enabled() and weight.requires_grad):
        return False
    step = max(as_tuple(stride))
    return step > 1 and min(input.shape[-2:]) <= step


def convolve_safely(conv: nn.Conv2d, x: Tensor) -> Tensor:
    """The layer's function in torch's ops, by a way that meets neither fault."""
    if is_at_risk(conv):
        return convolve_subsampled(conv, x)
    weight, bias = weight_and_bias(conv)
    if not is_within_stride(x, weight, bias, conv.stride):
        return convolve_with(conv, x, weight, bias)
    with without_autocast():
        x, weight = x.bfloat16().float(), weight.bfloat16().float()
        bias = None if bias is None else bias.bfloat16().float()
        return convolve_with(conv, x, weight, bias).bfloat16()


class SubsamplingConv2d(nn.Conv2d):
    """Takes the place of a layer that `is_at_risk`. Pickles refer to it by name."""

    def forward(self, input: Tensor) -> Tensor:
        return convolve_subsampled(self, input)
