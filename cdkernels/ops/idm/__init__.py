"""Intermediate-domain mixing. The algebra is in Note [Folded gate], csrc/idm/params.h."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cdkernels._backends import select
from cdkernels.ops._fused import Launch, apply, fused_op, refuse_double_backward
from cdkernels.ops._tensors import (
    check_floating,
    check_same_device,
    check_shape,
    dense_float,
    empty_map,
    memory_format,
)
from cdkernels.ops.idm import reference


@fused_op
def idm_forward(
    launch: Launch, x: Tensor, gate: Sequence[Tensor]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Expects a dense float32 gate."""
    rows, channels = x.shape[:2]
    out = empty_map(x, rows // 2 * 3)
    lam = gate[0].new_empty(rows // 2, 2)
    pooled, u = lam.new_empty(rows, 2 * channels), lam.new_empty(channels)
    x = x.contiguous(memory_format=memory_format(x))
    launch(x, gate, out, lam, pooled, u)
    return out, lam, pooled, u


@fused_op
def idm_backward(
    launch: Launch,
    grad_out: Tensor,
    grad_lam: Tensor,
    x: Tensor,
    gate: Sequence[Tensor],
    lam: Tensor,
    pooled: Tensor,
    u: Tensor,
    needs_grad_x: bool,
) -> list[Tensor]:
    layout = memory_format(x)
    grad_x = empty_map(x, x.shape[0] if needs_grad_x else 0)
    grad_gate = [torch.empty_like(p) for p in gate]
    launch(
        grad_out.contiguous(memory_format=layout),
        grad_lam.contiguous(),
        x.contiguous(memory_format=layout),
        gate,
        lam,
        pooled,
        u,
        grad_x if needs_grad_x else None,
        grad_gate,
    )
    return [grad_x, *grad_gate]


class _Mix(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: str, x: Tensor, *gate: Tensor) -> tuple[Tensor, Tensor]:
        out, lam, pooled, u = idm_forward(backend, x, gate)
        ctx.backend = backend
        ctx.save_for_backward(x, lam, pooled, u, *gate)
        return out, lam

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, grad_lam: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("IDM")
        x, lam, pooled, u, *gate = ctx.saved_tensors
        needs_grad_x = ctx.needs_input_grad[1]
        grad_x, *grad_gate = idm_backward(
            ctx.backend, grad_out, grad_lam, x, gate, lam, pooled, u, needs_grad_x
        )
        return None, grad_x if needs_grad_x else None, *grad_gate


def check_channel_dim(channel_dim: int) -> None:
    if channel_dim not in (1, -1):
        raise ValueError(f"channel_dim: expected 1 or -1, got {channel_dim!r}")


def _mix_trailing_channels(x: Tensor, *gate: Tensor) -> tuple[Tensor, Tensor]:
    """Dense tokens are a channels-last map of one column, so the kernels take them without a copy."""
    if x.dim() not in (3, 4) or x.shape[-1] != gate[0].shape[0]:
        c = gate[0].shape[0]
        raise ValueError(
            f"x: expected shape [2B, H, W, {c}] or [2B, tokens, {c}], got {list(x.shape)}"
        )
    out, lam = idm_mix((x if x.dim() == 4 else x.unsqueeze(2)).permute(0, 3, 1, 2), *gate)
    out = out.permute(0, 2, 3, 1)
    return out if x.dim() == 4 else out.squeeze(2), lam


def idm_mix(
    x: Tensor,
    w1: Tensor,
    b1: Tensor,
    w2: Tensor,
    b2: Tensor,
    w3: Tensor,
    b3: Tensor,
    *,
    channel_dim: int = 1,
) -> tuple[Tensor, Tensor]:
    """The function behind `IDM`. Maps of one channel use plain PyTorch on every back end.

    Args:
        x: [source; target], [2B, C, H, W].
        w1, b1, w2, b2, w3, b3: The three linear layers, from 2C values to 2.
        channel_dim: 1, or -1 for [2B, H, W, C] and [2B, tokens, C].

    Returns:
        [source; target; mixed] in the dtype and layout of x, and the mixing weights [B, 2] in float32
        (float64 for float64 input). Column 0 weights the source.

    Raises:
        ValueError: The number of rows is odd, or a shape does not fit.

    Example:
        >>> import torch, cdkernels
        >>> layers = cdkernels.IDM(8).parameters()
        >>> out, lam = cdkernels.functional.idm_mix(torch.randn(4, 8, 3, 3), *layers)
        >>> out.shape
        torch.Size([6, 8, 3, 3])
    """
    check_floating("x", x)
    check_shape("w1", w1, "C", "2C")
    if channel_dim != 1:
        check_channel_dim(channel_dim)
        return _mix_trailing_channels(x, w1, b1, w2, b2, w3, b3)
    c = w1.shape[0]
    check_shape("x", x, "2B", c, "H", "W")
    if x.shape[0] % 2:
        raise ValueError(
            f"x: expected an even number of rows, [source; target], got {x.shape[0]} rows"
        )
    if c == 0 or x.shape[2] == 0 or x.shape[3] == 0:
        raise ValueError(f"x: expected non-empty feature maps, got shape {list(x.shape)}")
    gate = w1, b1, w2, b2, w3, b3
    shapes = (c, 2 * c), (c,), (c // 2, c), (c // 2,), (2, c // 2), (2,)
    for name, parameter, shape in zip(
        ("w1", "b1", "w2", "b2", "w3", "b3"), gate, shapes, strict=True
    ):
        if parameter.shape != shape:
            check_shape(name, parameter, *shape)
    check_same_device(x, *gate)
    backend = select(x)
    # With one channel the gate has no hidden unit and ignores x, so there is nothing to fold.
    if backend == "reference" or c == 1:
        return reference.idm_mix(x, gate)
    return apply(_Mix, backend, x, *[dense_float(parameter) for parameter in gate])
