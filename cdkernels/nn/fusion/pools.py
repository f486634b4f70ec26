"""Gives a max pool without gradients to our kernel, which has torch's bits and writes no indices."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import has_torch_function

from cdkernels._internals import SetAside, is_observed
from cdkernels.nn.fusion.layouts import backend_and_rank, is_channels_last
from cdkernels.nn.fusion.pending import active_layouts, current_workspace, state
from cdkernels.ops._fused import cpu_kernel
from cdkernels.ops.conv import as_tuple


@functools.lru_cache(256)
def _plan(
    shape: tuple[int, ...], window: tuple[tuple[Any, ...], ...], rounds_up: bool
) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """The output's shape, and the side, stride and padding. None unless they are square and valid."""
    if not all(own in (own[:1], own[:1] * 2) and own and type(own[0]) is int for own in window):
        return None
    side, stride, padding, dilation = (own[0] for own in window)
    if not (dilation == 1 and 0 < side < 256 and 0 < stride < 256 and 0 <= 2 * padding <= side):
        return None

    def pooled(length: int) -> int:
        """A last window that is rounded up must still start within the map."""
        count = (length + 2 * padding - side + (stride - 1) * rounds_up) // stride + 1
        return count - ((count - 1) * stride - padding >= length)

    sides = pooled(shape[2]), pooled(shape[3])
    return ((*shape[:2], *sides), (side, stride, padding)) if min(sides) > 0 else None


def max_pooled(layer: nn.MaxPool2d, x: Any) -> Tensor | None:
    """None where torch should compute it."""
    if torch.is_grad_enabled() or layer.return_indices or backend_and_rank(x) != ("cpu", 4):
        return None
    with SetAside(state.layouts, None):
        layouts = active_layouts()
        if (
            x.dtype is not torch.float32
            or x.requires_grad
            or is_observed()
            or has_torch_function((x,))
        ):
            return None
        is_dense = is_channels_last(x) and x.is_contiguous(memory_format=torch.channels_last)
        window = map(as_tuple, (layer.kernel_size, layer.stride, layer.padding, layer.dilation))
        if not is_dense or (plan := _plan(x.shape, tuple(window), bool(layer.ceil_mode))) is None:
            return None
        shape, form = plan
        cpu_kernel("max_pool")(x, *form, out := current_workspace().new_map(shape, x))
        if layouts is not None and layouts.is_marked(x):
            layouts.mark(out)
        return out
