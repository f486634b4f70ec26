"""Convolutions on the CPU, whose epilogue applies a norm or gathers its statistics.

csrc/conv/params.h has the three algorithms. The GPU back ends call torch's convolution.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from cdkernels._backends import FUSED_DTYPES, active_instruction_set, has_amx, select
from cdkernels._internals import is_observed, mark_without_gradient
from cdkernels.ops._activations import NONE
from cdkernels.ops._fused import Launch, apply, fused_op
from cdkernels.ops._tensors import memory_format
from cdkernels.ops.conv import reference

DIRECT, DEPTHWISE, WINOGRAD = range(3)
STRIP = 16


class Window(NamedTuple):
    algorithm: int
    side: int
    stride: int
    padding: int

    def output_shape(self, x: Tensor, outputs: int) -> tuple[int, ...]:
        rows, _, *sides = x.shape
        return (
            rows,
            outputs,
            *((s + 2 * self.padding - self.side) // self.stride + 1 for s in sides),
        )


def _computes_in_own_dtype(x: Tensor, *parameters: Tensor) -> bool:
    """Whether torch's convolution would take x as it is, and the parameters in its dtype."""
    if torch.is_autocast_enabled("cpu"):
        are_cast = all(parameter.dtype in FUSED_DTYPES for parameter in parameters)
        return are_cast and x.dtype is torch.get_autocast_dtype("cpu")
    return x.dtype in FUSED_DTYPES and all(parameter.dtype is x.dtype for parameter in parameters)


def _suits_winograd(inputs: int, outputs: int, height: int, width: int) -> bool:
    """With fewer channels or emptier tiles, the transforms take most of what the products save."""
    is_wide = min(inputs, outputs) >= 32 and inputs % 16 == outputs % 16 == 0
    return is_wide and height * width >= 8 * math.ceil(height / 4) * math.ceil(width / 4)


def window_for(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sequence[int], padding: Any, groups: int
) -> Window | None:
    """None where torch's convolution serves better. The batch size has no say, so it changes no result.

    Tracers and tensor subclasses get torch's op, which they know, and so does input that torch refuses.
    """
    tensors = (x, weight) if bias is None else (x, weight, bias)
    if (
        not (weight.is_cpu and _computes_in_own_dtype(*tensors))
        or is_observed()
        or has_torch_function(tensors)
    ):
        return None
    (_, inputs, height, width), (outputs, each, side, other_side) = x.shape, weight.shape
    if isinstance(padding, str) or (side, stride[0], padding[0]) != (
        other_side,
        stride[-1],
        padding[-1],
    ):
        return None
    shape = side, int(stride[0]), int(padding[0])
    fits = each * groups == inputs and 0 <= shape[2] < side <= min(height, width) + 2 * shape[2]
    if not (fits and max(shape) < 256 and outputs) or active_instruction_set() == "portable":
        return None
    if groups == 1 and shape == (3, 1, 1) and _suits_winograd(inputs, outputs, height, width):
        return Window(WINOGRAD, *shape) if x.dtype is torch.float32 or not has_amx() else None
    if x.dtype is not torch.float32:
        return None
    if groups == 1:
        return Window(DIRECT, *shape)
    is_depthwise = groups == inputs == outputs and side in (3, 5, 7) and shape[1] <= 2
    return Window(DEPTHWISE, *shape) if is_depthwise else None


def _as_stored(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).contiguous()


def _new_map(like: Tensor, shape: Sequence[int]) -> Tensor:
    return torch.empty(
        shape, dtype=like.dtype, device=like.device, memory_format=torch.channels_last
    )


def _in_kernel_order(weight: Tensor, algorithm: int) -> Tensor:
    """A view of the filters. Winograd's reads them in either memory format."""
    if algorithm == DEPTHWISE:
        return weight[:, 0].permute(1, 2, 0)
    return (
        weight if algorithm == WINOGRAD and weight.is_contiguous() else weight.permute(0, 2, 3, 1)
    )


@fused_op
def conv_pack(launch: Launch, matrix: Tensor, is_transposed: bool) -> Tensor:
    depth, columns = matrix.shape[::-1] if is_transposed else matrix.shape
    out = matrix.new_empty(-(-columns // STRIP), depth, STRIP)
    launch(matrix.contiguous(), is_transposed, out)
    return out


def filters_of(weight: Tensor, algorithm: int, is_forward: bool = True) -> Tensor:
    filters = _in_kernel_order(weight, algorithm).contiguous()
    return conv_pack("cpu", filters.flatten(1), is_forward) if algorithm == DIRECT else filters


@fused_op
def conv_forward(
    launch: Launch, x: Tensor, filters: Tensor, window: Sequence[int], outputs: int, gathers: bool,
    scale: Tensor | None, shift: Tensor | None, residual: Tensor | None, activation: int,
    slopes: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """activation(conv(x) scale + shift + residual) and, with `gathers`, its mean and variance."""
    out = _new_map(x, Window(*window).output_shape(x, outputs))
    moments = x.new_empty(2 * gathers, outputs, dtype=torch.float32)
    epilogue = scale, shift, None if residual is None else _as_stored(residual), activation, slopes
    launch(_as_stored(x), filters, window, *epilogue, _as_stored(out), moments if gathers else None)
    return out, moments


@fused_op
def conv_input_gradient(
    launch: Launch, upstream: Tensor, filters: Tensor, window: Sequence[int], shape: Sequence[int]
) -> Tensor:
    out = _new_map(upstream, shape)
    launch(_as_stored(upstream), filters, window, _as_stored(out))
    return out


@fused_op
def conv_filter_gradient(
    launch: Launch, x: Tensor, upstream: Tensor, window: Sequence[int], weight: Tensor
) -> Tensor:
    """In the strides of `weight`, as autograd and DistributedDataParallel want it."""
    out = torch.empty_like(weight, dtype=torch.float32)
    view = _in_kernel_order(out, window[0])
    written = view if view.is_contiguous() else view.new_empty(view.shape)
    launch(_as_stored(x), _as_stored(upstream), window, written)
    if written is not view:
        view.copy_(written)
    return out


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, window: Window, gathers: bool
    ) -> tuple[Tensor, Tensor]:
        ctx.window = window
        ctx.save_for_backward(x, weight)
        # Autocast's casts are made here, so the weight's gradient need not pass through 16 bits.
        filters = filters_of(weight.to(x.dtype), window.algorithm)
        shift = None if bias is None else bias.to(x.dtype).float().contiguous()
        out, moments = conv_forward(
            "cpu", x, filters, window, len(weight), gathers, None, shift, None, NONE, None
        )
        mark_without_gradient(ctx, moments)
        return out, moments

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _: Any) -> tuple[Tensor | None, ...]:
        (x, weight), window = ctx.saved_tensors, ctx.window
        for_x, for_weight, for_bias = ctx.needs_input_grad[:3]
        upstream = upstream.contiguous(memory_format=torch.channels_last)
        of_x, of_weight, cast = None, None, weight.to(x.dtype)
        if torch.is_grad_enabled():  # torch's gradients can be differentiated again
            of_x, of_weight = reference.gradients(x, cast, upstream, *window[2:])
        if for_x and of_x is None:
            filters = filters_of(cast, window.algorithm, is_forward=False)
            of_x = conv_input_gradient("cpu", upstream, filters, window, x.shape)
        if for_weight and of_weight is None:
            of_weight = conv_filter_gradient("cpu", x, upstream, window, weight)
        of_x = None if of_x is None else of_x.contiguous(memory_format=memory_format(x))
        return of_x, of_weight, upstream.sum((0, 2, 3)) if for_bias else None, None, None


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, window: Window, gathers: bool = False
) -> tuple[Tensor, Tensor | None]:
    """`torch.conv2d`, channels-last. With `gathers`, also its mean and variance where they come cheap."""
    if select(x) != "cpu":
        return reference.convolve(x, weight, bias, *window[2:]), None
    gathers = gathers and window.algorithm != WINOGRAD
    out, moments = apply(_Convolve, x, weight, bias, window, gathers)
    return out, moments if gathers else None
