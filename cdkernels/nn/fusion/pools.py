"""Gives a max pool without gradients to our kernel, which has torch's bits and writes no indices."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import has_torch_function

from cdkernels._internals import SetAside, is_observed
from cdkernels.nn.fusion.layouts import backend_and_rank, is_channels_last
from cdkernels.nn.fusion.passes import active_layouts, current_workspace, state
from cdkernels.ops._fused import cpu_kernel


def _side(given: Any) -> int:
    """-1 unless it is one whole number for both directions."""
    match given:
        case int(side) | [int(side)]:
            return side
        case [int(side), int(other)] if side == other:
            return side
    return -1


def _pooled(length: int, side: int, stride: int, padding: int, rounds_up: bool) -> int:
    """A last window that is rounded up must still start within the map."""
    count = (length + 2 * padding - side + (stride - 1 if rounds_up else 0)) // stride + 1
    return count - ((count - 1) * stride - padding >= length)


def max_pooled(layer: nn.MaxPool2d, x: Any) -> Tensor | None:
    """None where torch should compute it, or refuse it."""
    if torch.is_grad_enabled() or layer.return_indices or backend_and_rank(x) != ("cpu", 4):
        return None
    side, stride, padding = map(_side, (layer.kernel_size, layer.stride, layer.padding))
    if not (0 < side < 256 and 0 < stride < 256 and 0 <= 2 * padding <= side):
        return None
    with SetAside(state.layouts, None):
        layouts = active_layouts()
        if _side(layer.dilation) != 1 or is_observed() or has_torch_function((x,)):
            return None
        is_dense = is_channels_last(x) and x.is_contiguous(memory_format=torch.channels_last)
        sides = [_pooled(length, side, stride, padding, layer.ceil_mode) for length in x.shape[2:]]
        if x.dtype is not torch.float32 or x.requires_grad or not is_dense or min(sides) < 1:
            return None
        out = current_workspace().new_map((*x.shape[:2], *sides), x)
        cpu_kernel("max_pool")(x, side, stride, padding, out)
        if layouts is not None and layouts.is_marked(x):
            layouts.mark(out)
        return out
