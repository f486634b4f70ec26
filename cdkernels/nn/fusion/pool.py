"""Max pooling that keeps one byte per output for backward, where torch keeps its input and eight."""

from typing import Any

import torch
from torch import Tensor, nn

from cdkernels._internals import is_transformed

Geometry = tuple[list[int], list[int], list[int], list[int], bool]


def _pair(value: Any) -> list[int]:
    return [value, value] if isinstance(value, int) else [value[0], value[-1]]


def _window(geometry: Geometry, width: int, out: Tensor) -> tuple[Tensor, Tensor]:
    """In a flattened plane: each window's corner, and the offsets of a window's cells from it."""
    kernel, stride, padding, dilation, _ = geometry

    def grid(counts: Any, steps: list[int]) -> Tensor:
        rows, columns = (torch.arange(n, device=out.device) for n in counts)
        return rows[:, None] * (steps[0] * width) + columns * steps[1]

    corners = grid(out.shape[-2:], stride) - (padding[0] * width + padding[1])
    return corners, grid(kernel, dilation).flatten()


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, geometry: Geometry) -> Tensor:
        out, indices = torch.ops.aten.max_pool2d_with_indices(x, *geometry)
        corners, offsets = _window(geometry, x.shape[-1], out)
        kernel, _, _, dilation, _ = geometry
        span = (kernel[0] - 1) * dilation[0] * x.shape[-1] + (kernel[1] - 1) * dilation[1] + 1
        cell_at = x.new_zeros(span, dtype=torch.uint8)
        cell_at[offsets] = torch.arange(len(offsets), device=x.device).byte()
        # For a window of -inf alone, CUDA gives index 0, which may lie before the corner.
        ctx.save_for_backward(cell_at[indices.sub_(corners).clamp_(0, span - 1)])
        ctx.geometry, ctx.layout = geometry, torch.empty_like(x, device="meta")
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (cells,) = ctx.saved_tensors
        corners, offsets = _window(ctx.geometry, ctx.layout.shape[-1], grad)
        indices = offsets[cells.int()].add_(corners)
        unread = torch.empty_like(ctx.layout, device=grad.device)  # it gives the shape and layout
        backward = torch.ops.aten.max_pool2d_with_indices_backward
        return backward(grad, unread, *ctx.geometry, indices), None


def pool_forward(self: nn.MaxPool2d, input: Any) -> Any:
    kernel = _pair(self.kernel_size)
    is_traced = torch.compiler.is_compiling() or is_transformed() or torch.jit.is_tracing()
    is_saved = type(input) is Tensor and input.requires_grad and torch.is_grad_enabled()
    if is_traced or not is_saved or self.return_indices or kernel[0] * kernel[1] > 256:
        return nn.MaxPool2d.forward(self, input)
    sizes = map(_pair, (self.stride or kernel, self.padding, self.dilation))
    return _MaxPool.apply(input, (kernel, *sizes, self.ceil_mode))
