"""Copies a map into the other memory format, on a CPU several times faster than torch."""

import torch
from torch import Tensor

from cdkernels._backends import known_backend
from cdkernels.ops._fused import cpu_kernel
from cdkernels.ops._tensors import memory_format

FEWEST_VALUES = 4096  # torch copies a smaller map in less time than our call takes


def _suits_kernel(x: Tensor, to_channels_last: bool) -> bool:
    """A dense map of the other format does, and so does a run of its images or channels."""
    if type(x) is not Tensor or x.dtype is not torch.float32 or known_backend(x) != "cpu":
        return False
    if x.dim() != 4 or x.numel() < FEWEST_VALUES or (x.requires_grad and torch.is_grad_enabled()):
        return False
    _, channel, line, pixel = x.stride()
    return (pixel if to_channels_last else channel) == 1 and line == x.shape[3] * pixel


def copy_in(x: Tensor, layout: torch.memory_format) -> Tensor:
    if not _suits_kernel(x, to_channels_last := layout is torch.channels_last):
        return x.clone(memory_format=layout)
    out = torch.empty_like(x, memory_format=layout)
    cpu_kernel("transpose_map")(x, to_channels_last, out)
    return out


def in_layout(x: Tensor, layout: torch.memory_format) -> Tensor:
    """`x.contiguous(memory_format=layout)`."""
    return x if x.is_contiguous(memory_format=layout) else copy_in(x, layout)


def dense_as(x: Tensor, like: Tensor) -> Tensor:
    """`x` in the layout of a dense map of its shape."""
    return x if x.stride() == like.stride() else in_layout(x, memory_format(like))
