"""Convolutions on the CPU, whose epilogue applies a norm or gathers its statistics.

csrc/conv/params.h has the three algorithms. The GPU back ends call torch's convolution.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from cdkernels._backends import FUSED_DTYPES, has_amx, instruction_set_is_portable, select
from cdkernels._internals import is_batched, is_observed, mark_without_gradient
from cdkernels.ops._activations import NONE
from cdkernels.ops._fused import Launch, apply, cpu_kernel, fused_op
from cdkernels.ops._tensors import memory_format
from cdkernels.ops.conv import reference

DIRECT, DEPTHWISE, WINOGRAD = range(3)
STRIP = 16
FEW_TILES = 32  # up to this many, Winograd's kernel gains by filters that were packed beforehand


class Window(NamedTuple):
    algorithm: int
    side: int
    stride: int
    padding: int


def output_shape(x: Tensor, window: Sequence[int], outputs: int) -> tuple[int, ...]:
    (rows, _, height, width), (_, side, stride, padding) = x.shape, window
    return (
        rows,
        outputs,
        (height + 2 * padding - side) // stride + 1,
        (width + 2 * padding - side) // stride + 1,
    )


def _computes_in_own_dtype(x: Tensor, *parameters: Tensor) -> bool:
    """Whether torch's convolution would take x as it is, and the parameters in its dtype."""
    if torch.is_autocast_enabled("cpu"):
        are_cast = all(parameter.dtype in FUSED_DTYPES for parameter in parameters)
        return are_cast and x.dtype is torch.get_autocast_dtype("cpu")
    return parameters[0].dtype is parameters[-1].dtype is x.dtype


def _as_tuple(sides: Any) -> tuple[int, ...]:
    """A user may have set `conv.stride = 1`."""
    return tuple(sides) if hasattr(sides, "__len__") else (sides,)


def window_for(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, groups: int
) -> Window | None:
    """None where torch's convolution serves better.

    Tracers and tensor subclasses get torch's op, which they know, and so does input that torch refuses.
    """
    tensors = (x, weight) if bias is None else (x, weight, bias)
    if (
        not (weight.is_cpu and _computes_in_own_dtype(*tensors))
        or is_observed()
        or has_torch_function(tensors)
    ):
        return None
    if isinstance(padding, str) or instruction_set_is_portable():
        return None
    geometry = _as_tuple(stride), _as_tuple(padding), groups
    is_float32 = x.dtype is torch.float32
    if not is_float32 and has_amx():
        return None
    return _best_window(x.shape, weight.shape, geometry, is_float32)


def _tiles(height: int, width: int) -> int:
    return math.ceil(height / 4) * math.ceil(width / 4)


@functools.lru_cache(4096)
def _best_window(
    shape: Sequence[int], of_weight: Sequence[int], geometry: Any, is_float32: bool
) -> Window | None:
    (_, inputs, height, width), (outputs, each, side, other_side), (stride, padding, groups) = (
        shape,
        of_weight,
        geometry,
    )
    form = side, int(stride[0]), int(padding[0])
    fits = each * groups == inputs and 0 <= form[2] < side <= min(height, width) + 2 * form[2]
    if not (fits and outputs and max(form) < 256) or form != (other_side, stride[-1], padding[-1]):
        return None
    # With fewer channels, or emptier tiles, Winograd's transforms take what its products save.
    tiles = _tiles(height, width)
    is_wide = min(inputs, outputs) >= 32 and inputs % 16 == outputs % 16 == 0
    if groups == 1 and form == (3, 1, 1) and is_wide and height * width >= 8 * tiles:
        return Window(WINOGRAD, *form)
    if is_float32 and groups == 1:
        return Window(DIRECT, *form)
    is_depthwise = groups == inputs == outputs and side in (3, 5, 7) and form[1] <= 2
    return Window(DEPTHWISE, *form) if is_float32 and is_depthwise else None


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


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


def has_few_tiles(x: Tensor, window: Window) -> bool:
    rows, _, height, width = x.shape
    is_packable = window.algorithm == WINOGRAD and x.dtype is torch.float32
    return is_packable and rows * _tiles(height, width) <= FEW_TILES


def filters_for_few_tiles(weight: Tensor) -> Tensor:
    return conv_pack("cpu", weight.flatten(1), True)


@fused_op
def conv_forward(
    launch: Launch, x: Tensor, filters: Tensor, window: Sequence[int], outputs: int, gathers: bool,
    shift: Tensor | None,
) -> list[Tensor]:  # fmt: skip
    """conv(x) + shift and, with `gathers`, its mean and variance."""
    out = _new_map(x, output_shape(x, window, outputs))
    moments = x.new_empty(2, outputs) if gathers else None
    launch(_channels_last(x), filters, window, None, shift, None, NONE, None, out, moments)
    return [out] if moments is None else [out, moments]


def convolve_into(
    out: Tensor, x: Tensor, window: Window, filters: Tensor, scale: Tensor | None,
    shift: Tensor | None, residual: Tensor | None, activation: int, slopes: Tensor | None,
) -> None:  # fmt: skip
    """out = activation(conv(x) scale + shift + residual), for inference that no tracer observes."""
    residual = None if residual is None else _channels_last(residual)
    cpu_kernel("conv_forward")(
        _channels_last(x), filters, window, scale, shift, residual, activation, slopes, out, None
    )


@fused_op
def conv_input_gradient(
    launch: Launch, upstream: Tensor, filters: Tensor, window: Sequence[int], shape: Sequence[int]
) -> Tensor:
    out = _new_map(upstream, shape)
    launch(_channels_last(upstream), filters, window, out)
    return out


@fused_op
def conv_filter_gradient(
    launch: Launch, x: Tensor, upstream: Tensor, window: Sequence[int], weight: Tensor
) -> Tensor:
    """In the strides of `weight`, as autograd and DistributedDataParallel want it."""
    out = torch.empty_like(weight, dtype=torch.float32)
    view = _in_kernel_order(out, window[0])
    written = view if view.is_contiguous() else view.new_empty(view.shape)
    launch(_channels_last(x), _channels_last(upstream), window, written)
    if written is not view:
        view.copy_(written)
    return out


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, window: Window, gathers: bool
    ) -> tuple[Tensor, ...]:
        ctx.window = window
        ctx.save_for_backward(x, weight)
        # Autocast's casts are made here, so the weight's gradient need not pass through 16 bits.
        filters = filters_of(weight.to(x.dtype), window.algorithm)
        shift = None if bias is None else bias.to(x.dtype).float().contiguous()
        out, *moments = conv_forward("cpu", x, filters, window, len(weight), gathers, shift)
        mark_without_gradient(ctx, *moments)
        return out, *moments

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
        (x, weight), window = ctx.saved_tensors, ctx.window
        for_x, for_weight, for_bias = ctx.needs_input_grad[:3]
        of_x, of_weight, cast = None, None, weight.to(x.dtype)
        of_bias = upstream.sum((0, 2, 3)) if for_bias else None
        if torch.is_grad_enabled() or is_batched(upstream):  # torch's gradients serve for both
            return *reference.gradients(x, cast, upstream, *window[2:]), of_bias, None, None
        upstream = _channels_last(upstream)
        if for_x:
            filters = filters_of(cast, window.algorithm, is_forward=False)
            of_x = conv_input_gradient("cpu", upstream, filters, window, x.shape)
            of_x = of_x.contiguous(memory_format=memory_format(x))
        if for_weight:
            of_weight = conv_filter_gradient("cpu", x, upstream, window, weight)
        return of_x, of_weight, of_bias, None, None


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, window: Window, gathers: bool = False
) -> tuple[Tensor, Tensor | None]:
    """`torch.conv2d`, channels-last. With `gathers`, also its mean and variance where they come cheap."""
    if select(x) != "cpu":
        return reference.convolve(x, weight, bias, *window[2:]), None
    gathers = gathers and window.algorithm != WINOGRAD
    results = apply(_Convolve, x, weight, bias, window, gathers)
    return results[0], results[1] if gathers else None
