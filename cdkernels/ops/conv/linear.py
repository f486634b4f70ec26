"""A linear layer, as a pointwise convolution of maps that have one pixel."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from cdkernels._backends import instruction_set_is_portable, select
from cdkernels._internals import is_batched, is_eager, take_saved_tensors
from cdkernels.ops._activations import NONE
from cdkernels.ops._fused import apply
from cdkernels.ops._recipes import is_strided
from cdkernels.ops._tensors import dense
from cdkernels.ops.conv import (
    DIRECT,
    STRIP,
    Window,
    conv_filter_gradient,
    conv_input_gradient,
    convolve_into,
    is_amd,
)

POINTWISE = Window(DIRECT, 1, 1, 0)
FEWEST_ROWS = 128  # with fewer, packing the weight for backward can take what the product saves
LEAST_WORK = 8_000_000  # multiplications, below which the time to call and to pack shows
MOST_WEIGHTS = 1 << 24  # a packed copy of more would cost too much memory


@functools.cache
def suits_processor() -> bool:
    """torch's matrix product is Intel's, which leaves much of an AMD processor unused."""
    return is_amd()


def as_map(rows: Tensor) -> Tensor:
    return rows.view(-1, rows.shape[-1], 1, 1)


def _is_plain_float(x: Any) -> bool:
    return is_strided(x) and x.is_cpu and x.dtype is torch.float32 and not x.is_nested


def _is_worth_a_call(x: Tensor, weight: Tensor) -> bool:
    if weight.ndim != 2 or min(weight.shape) < STRIP or (weights := weight.numel()) > MOST_WEIGHTS:
        return False
    rows = x.numel() // weight.shape[1]
    if torch.is_grad_enabled():
        return rows >= FEWEST_ROWS and rows * weights >= LEAST_WORK
    # For a few rows the time goes into reading the weight, which our threads share.
    return rows > 0 and max(rows, STRIP) * weights >= LEAST_WORK // 2


def gains(x: Any, weight: Any, bias: Any) -> bool:
    """Whether the kernel serves better than torch's op.

    Tracers, tensor subclasses and other precisions get that op, and so does input that it refuses.
    """
    tensors = (x, weight) if bias is None else (x, weight, bias)
    if not suits_processor() or has_torch_function(tensors):
        return False
    if not (is_strided(x) and is_strided(weight) and _is_worth_a_call(x, weight)):
        return False
    outputs, inputs = weight.shape
    return (
        all(map(_is_plain_float, tensors))
        and x.shape[-1:] == (inputs,)
        and (bias is None or bias.shape == (outputs,))
        and weight.is_contiguous()
        and is_eager()
        and select(x) == "cpu"
        and not (instruction_set_is_portable() or torch.is_autocast_enabled("cpu"))
        and torch.backends.mkldnn.matmul.fp32_precision != "bf16"  # type: ignore[attr-defined]
    )


def product(x: Tensor, filters: Tensor, bias: Tensor | None, outputs: int) -> Tensor:
    """Without gradients. `filters` is the weight as a map, or packed."""
    out = x.new_empty((*x.shape[:-1], outputs))
    convolve_into(
        as_map(out), as_map(x), POINTWISE, filters, dense(bias), (), 0.0, None, NONE, None
    )
    return out


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        for_x, for_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if for_weight else None, weight if for_x else None)
        ctx.shapes = x.shape, weight.shape
        return product(x, as_map(weight), bias, len(weight))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (overwrites_x,) = take_saved_tensors(ctx, maps=1)
        (shape, (outputs, inputs)), (for_x, for_weight, for_bias) = ctx.shapes, ctx.needs_input_grad
        rows = upstream.reshape(-1, outputs)
        of_x, of_weight, of_bias = None, None, rows.sum(0) if for_bias else None
        if torch.is_grad_enabled() or is_batched(upstream):  # torch's ops serve for both
            of_weight = rows.T @ x.reshape(-1, inputs) if for_weight else None
            return upstream @ weight if for_x else None, of_weight, of_bias
        rows = as_map(rows.contiguous())
        if for_weight:  # first, while x is still there
            of_weight = rows.new_empty(outputs, inputs)
            conv_filter_gradient("cpu", as_map(x), rows, POINTWISE, as_map(of_weight))
        if for_x:
            of_x = x if overwrites_x else rows.new_empty(shape)
            conv_input_gradient("cpu", rows, as_map(weight), POINTWISE, as_map(of_x))
        return of_x, of_weight, of_bias


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, of a contiguous x, where the kernel `gains`."""
    if torch.is_grad_enabled():
        return apply(_Linear, x, weight, bias)
    return product(x, as_map(weight), bias, len(weight))
