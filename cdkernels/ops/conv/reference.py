import torch
from torch import Tensor

from cdkernels.ops._tensors import without_autocast


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    with without_autocast(x):
        bias = None if bias is None else bias.to(x.dtype)
        return torch.conv2d(x, weight.to(x.dtype), bias, padding=1)
