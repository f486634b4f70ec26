"""Patches of a feature map around landmarks."""

from typing import Any

import torch
from torch import Tensor

from cdkernels._backends import select
from cdkernels.ops._fused import Launch, apply, fused_op, refuse_double_backward
from cdkernels.ops._tensors import check_floating, check_shape, dense, memory_format, moved
from cdkernels.ops.crop import reference


def _empty(like: Tensor, layout: torch.memory_format, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=layout)


@fused_op
def crop_forward(launch: Launch, feature_map: Tensor, locations: Tensor, size: int) -> Tensor:
    layout, (batch, landmarks, _) = memory_format(feature_map), locations.shape
    patches = _empty(feature_map, layout, batch * landmarks, feature_map.shape[1], size, size)
    launch(dense(feature_map, layout), locations, patches)
    return patches


@fused_op
def crop_backward(
    launch: Launch, grad: Tensor, locations: Tensor, height: int, width: int, channels_last: bool
) -> Tensor:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    grad_map = _empty(grad, layout, locations.shape[0], grad.shape[1], height, width)
    launch(dense(grad, layout), locations, grad_map)
    return grad_map


class _Crop(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, backend: str, feature_map: Tensor, locations: Tensor, size: int
    ) -> Tensor:
        channels_last = memory_format(feature_map) == torch.channels_last
        ctx.backend, ctx.map = backend, (*feature_map.shape[2:], channels_last)
        ctx.save_for_backward(locations)
        return crop_forward(backend, feature_map, locations, size)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("landmark crop")
        return None, crop_backward(ctx.backend, grad, *ctx.saved_tensors, *ctx.map), None, None


def crop_landmarks(feature_map: Tensor, locations: Tensor, size: int = 7) -> Tensor:
    """Cuts a square patch of a feature map around each landmark.

    Gradients of overlapping patches add up, in a fixed order.

    Args:
        feature_map: [B, C, H, W].
        locations: [B, L, 2] integer (x, y) cells. They may lie anywhere: cells outside the map are 0.
        size: A patch's side.

    Returns:
        [B, L, C, size, size].

    Raises:
        TypeError: The locations are not integers.

    Example:
        >>> import torch, cdkernels
        >>> locations = torch.randint(28, (2, 5, 2))
        >>> cdkernels.crop_landmarks(torch.randn(2, 8, 28, 28), locations).shape
        torch.Size([2, 5, 8, 7, 7])
    """
    check_floating("feature_map", feature_map)
    check_shape("feature_map", feature_map, "B", "C", "H", "W")
    check_shape("locations", locations, feature_map.shape[0], "L", 2)
    if locations.is_floating_point() or locations.dtype == torch.bool:
        raise TypeError(f"locations: expected integer cells, got {locations.dtype}")
    if size < 1 or 0 in feature_map.shape[1:]:
        raise ValueError(
            f"expected a positive size and non-empty maps, got {size} and {list(feature_map.shape)}"
        )
    locations = moved(locations, feature_map.device, torch.int64).contiguous()
    backend = select(feature_map)
    if backend == "reference":
        return reference.crop_landmarks(feature_map, locations, size)
    return apply(_Crop, backend, feature_map, locations, size).unflatten(0, locations.shape[:2])
