import torch
from torch import Tensor
from torch.nn.grad import conv2d_input, conv2d_weight

from cdkernels.ops._tensors import without_autocast


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int) -> Tensor:
    with without_autocast(x):
        bias = None if bias is None else bias.to(x.dtype)
        groups = x.shape[1] // weight.shape[1]
        return torch.conv2d(x, weight.to(x.dtype), bias, stride, padding, 1, groups)


def gradients(
    x: Tensor, weight: Tensor, upstream: Tensor, stride: int, padding: int
) -> tuple[Tensor, Tensor]:
    geometry = stride, padding, 1, x.shape[1] // weight.shape[1]
    of_weight = conv2d_weight(x.contiguous(), weight.shape, upstream, *geometry)  # see narrow.py
    return conv2d_input(x.shape, weight, upstream, *geometry), of_weight
