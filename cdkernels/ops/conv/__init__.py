"""Convolutions on the CPU, whose epilogue applies a norm or gathers its statistics.

csrc/conv/params.h has the algorithms. The GPU back ends call torch's convolution.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import has_torch_function

from cdkernels._backends import FUSED_DTYPES, has_amx, instruction_set_is_portable, select
from cdkernels._internals import is_batched, is_observed, mark_without_gradient, take_saved_tensors
from cdkernels.ops._activations import NONE
from cdkernels.ops._fused import Launch, apply, cpu_kernel, fused_op
from cdkernels.ops._relayout import copy_in, in_layout
from cdkernels.ops._tensors import dense_float, dense_map, memory_format
from cdkernels.ops.conv import reference

DIRECT, GROUPED, WINOGRAD = range(3)
SPARSE = 3  # as DIRECT, but it skips the zeros of a map that has enough of them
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


def as_tuple(sides: Any) -> tuple[int, ...]:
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
    is_float32 = x.dtype is torch.float32
    if instruction_set_is_portable() or (not is_float32 and has_amx()):
        return None
    if isinstance(padding, str):
        is_centred = padding == "same" and weight.shape[2] % 2 and set(as_tuple(stride)) == {1}
        if not (is_centred or padding == "valid"):
            return None
        padding = weight.shape[2] // 2 if is_centred else 0
    geometry = as_tuple(stride), as_tuple(padding), groups
    return _best_window(x.shape, weight.shape, geometry, is_float32)


def window_of_layer(
    conv: nn.Conv2d, x: Tensor, weight: Tensor, bias: Tensor | None
) -> Window | None:
    if conv.dilation != (1, 1) or conv.padding_mode != "zeros":
        return None
    return window_for(x, weight, bias, conv.stride, conv.padding, conv.groups)


def is_amd() -> bool:
    return "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")


def product_algorithm() -> int:
    """SPARSE on an AMD processor whose first-level cache has room for it. No other was measured.

    That kernel keeps 32 KiB of filters there with AVX-512, and 12 KiB with AVX2.
    """
    facts = torch.cpu.get_capabilities()
    has_room = not facts.get("avx512_f") or facts.get("l1d_cache_size", 0) >= 48 << 10
    return SPARSE if is_amd() and has_room else DIRECT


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
    divides = groups > 0 and each * groups == inputs and outputs % groups == 0
    fits = divides and form[1] > 0 and 0 <= form[2] < side <= min(height, width) + 2 * form[2]
    if not (fits and outputs and max(form) < 256) or form != (other_side, stride[-1], padding[-1]):
        return None
    # With fewer channels, or emptier tiles, Winograd's transforms take what its products save.
    narrower = min(each, outputs // groups)
    if not is_float32:
        is_wide = narrower >= 32  # oneDNN may have 16-bit products
    elif groups > 1:
        is_wide = narrower >= 16  # oneDNN is slow on groups
    else:
        is_wide = inputs >= 8
    if form == (3, 1, 1) and is_wide and height * width >= 8 * _tiles(height, width):
        return Window(WINOGRAD, *form)
    if is_float32 and groups == 1:
        return Window(product_algorithm(), *form)
    has_side = side == 3 or (each == 1 and side in (1, 5, 7, 9, 11))
    is_narrow = inputs == outputs and each in (1, 2, 4, 8) and has_side and form[1] <= 2
    return Window(GROUPED, *form) if is_float32 and is_narrow else None


def _channels_last(x: Tensor) -> Tensor:
    return in_layout(x, torch.channels_last)


def _as_forward_takes(x: Tensor) -> Tensor:
    """The kernel turns a contiguous float32 map itself, which saves a call."""
    is_dense = x.is_contiguous(memory_format=torch.channels_last)
    if is_dense or (x.dtype is torch.float32 and x.is_contiguous()):
        return x
    return copy_in(x, torch.channels_last)


def _new_map(like: Tensor, shape: Sequence[int]) -> Tensor:
    return torch.empty(
        shape, dtype=like.dtype, device=like.device, memory_format=torch.channels_last
    )


def as_filters(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Autocast's cast is made here, so the weight's gradient need not pass through 16 bits."""
    return dense_map(weight if weight.dtype is dtype else weight.to(dtype))


def _as_bias(bias: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """Rounded as autocast would, but in the float32 that the kernel takes."""
    return None if bias is None else dense_float(bias.to(dtype))


def gains_by_packing(x: Tensor, weight: Tensor, window: Window) -> bool:
    if window.algorithm != WINOGRAD:
        return True
    rows, inputs, height, width = x.shape
    has_few_tiles = rows * _tiles(height, width) <= FEW_TILES
    return has_few_tiles and x.dtype is torch.float32 and weight.shape[1] == inputs


def packed(weight: Tensor, window: Window) -> Tensor:
    """What `convolve_into` takes in the weight's place, for a layer that `gains_by_packing`."""
    out = weight.new_empty(-(-len(weight) // STRIP), weight[0].numel(), STRIP)
    cpu_kernel("conv_pack")(dense_map(weight), window.algorithm == WINOGRAD, out)
    return out


@fused_op
def conv_forward(
    launch: Launch, x: Tensor, weight: Tensor, window: Sequence[int], gathers: bool, bias: Tensor | None
) -> list[Tensor]:  # fmt: skip
    """conv(x) + bias and, with `gathers`, its mean and variance."""
    out = _new_map(x, output_shape(x, window, weight.shape[0]))
    moments = x.new_empty(2, weight.shape[0]) if gathers else None
    filters = as_filters(weight, x.dtype)
    launch(_channels_last(x), filters, window, bias, (), 0.0, None, NONE, None, out, moments)
    return [out] if moments is None else [out, moments]


def convolve_into(
    out: Tensor, x: Tensor, window: Window, weight: Tensor, bias: Tensor | None, norm: Sequence[Tensor],
    eps: float, residual: Tensor | None, activation: int, slopes: Tensor | None,
) -> None:  # fmt: skip
    """out = activation(norm(conv(x) + bias) + residual), for inference that no tracer observes.

    `weight` comes from `as_filters` or `packed`. `norm` is empty, or its mean, variance, weight and bias.
    Every vector is dense, and in float32. `out` is channels-last, or in float32 may be contiguous.
    """
    cpu_kernel("conv_forward")(
        _as_forward_takes(x), weight, window, bias, norm, eps,
        None if residual is None else _as_forward_takes(residual), activation, slopes, out, None,
    )  # fmt: skip


def convolve_to_contiguous(
    x: Tensor, weight: Tensor, bias: Tensor | None, window: Window
) -> Tensor:
    """`torch.conv2d`, where `convolve_into` may write its result contiguous."""
    out = x.new_empty(output_shape(x, window, len(weight)))
    filters, rounded = as_filters(weight, x.dtype), _as_bias(bias, x.dtype)
    convolve_into(out, x, window, filters, rounded, (), 0.0, None, NONE, None)
    return out


@fused_op(mutates=("out",))
def conv_input_gradient(
    launch: Launch, upstream: Tensor, weight: Tensor, window: Sequence[int], out: Tensor
) -> None:
    launch(upstream, as_filters(weight, upstream.dtype), window, out)


@fused_op(mutates=("out",))
def conv_filter_gradient(
    launch: Launch, x: Tensor, upstream: Tensor, window: Sequence[int], out: Tensor
) -> None:
    launch(_channels_last(x), upstream, window, out)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, window: Window, gathers: bool
    ) -> tuple[Tensor, ...]:
        ctx.window = window
        ctx.save_for_backward(x, weight)
        out, *moments = conv_forward("cpu", x, weight, window, gathers, _as_bias(bias, x.dtype))
        mark_without_gradient(ctx, *moments)
        return out, *moments

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
        (x, weight), (overwrites_x,) = take_saved_tensors(ctx, maps=1)
        window = ctx.window
        for_x, for_weight, for_bias = ctx.needs_input_grad[:3]
        of_x, of_weight = None, None
        of_bias = upstream.sum((0, 2, 3)) if for_bias else None
        if torch.is_grad_enabled() or is_batched(upstream):  # torch's gradients serve for both
            of_both = reference.gradients(x, weight.to(x.dtype), upstream, *window[2:])
            return *of_both, of_bias, None, None
        upstream = _channels_last(upstream)
        if for_weight:  # first, while x is still there
            # Autograd and DistributedDataParallel want the strides of a dense weight.
            of_weight = torch.empty_like(dense_map(weight), dtype=torch.float32)
            conv_filter_gradient("cpu", x, upstream, window, of_weight)
        if for_x:
            is_reused = overwrites_x and x.is_contiguous(memory_format=torch.channels_last)
            of_x = x if is_reused else _new_map(upstream, x.shape)
            conv_input_gradient("cpu", upstream, weight, window, of_x)
            of_x = in_layout(of_x, memory_format(x))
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
