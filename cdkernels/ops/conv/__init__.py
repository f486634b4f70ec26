"""3 x 3 convolutions on the CPU with a quarter of the multiplications. See Note [Winograd] in csrc/.

torch's CPU library sums directly. cuDNN has this algorithm itself, so the GPU back ends call torch's.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import has_torch_function

from cdkernels._backends import FUSED_DTYPES, active_instruction_set, has_amx, select
from cdkernels._internals import is_observed
from cdkernels.ops._fused import Launch, apply, fused_op, refuse_double_backward
from cdkernels.ops._tensors import memory_format
from cdkernels.ops.conv import reference

_GEOMETRY = (3, 3), (1, 1), (1, 1), (1, 1), 1, "zeros"
# Of pixels x input channels x output channels. Below it a batch gains a millisecond, and one image loses.
LEAST_WORK = 1 << 20


def supports_layer(conv: nn.Conv2d) -> bool:
    """With fewer channels, the transforms take most of what the products save."""
    geometry = conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups
    is_wide = all(
        count >= 32 and count % 16 == 0 for count in (conv.in_channels, conv.out_channels)
    )
    return is_wide and (*geometry, conv.padding_mode) == _GEOMETRY


def _computes_in_own_dtype(x: Tensor, *parameters: Tensor) -> bool:
    """Whether torch's convolution would take x as it is, and the parameters in its dtype."""
    if torch.is_autocast_enabled("cpu"):
        are_cast = all(parameter.dtype in FUSED_DTYPES for parameter in parameters)
        return are_cast and x.dtype is torch.get_autocast_dtype("cpu")
    return x.dtype in FUSED_DTYPES and all(parameter.dtype is x.dtype for parameter in parameters)


def supports_input(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether the kernel is faster than torch's. It ignores the batch size, so that changes no result.

    Tracers and tensor subclasses get torch's op, which they know, and so does input that torch refuses.
    """
    tensors = (x, weight) if bias is None else (x, weight, bias)
    if not all(tensor.is_cpu for tensor in tensors) or not _computes_in_own_dtype(*tensors):
        return False
    if is_observed() or has_torch_function(tensors):
        return False
    if x.layout is not torch.strided or x.dim() != 4 or x.numel() == 0:
        return False
    channels, height, width = x.shape[1:]
    fills_half_its_tiles = height * width >= 8 * math.ceil(height / 4) * math.ceil(width / 4)
    return (
        fills_half_its_tiles
        and height * width * channels * len(weight) >= LEAST_WORK
        and x.is_contiguous(memory_format=torch.channels_last)
        and weight.shape[1:] == (channels, 3, 3)
        and channels % 16 == len(weight) % 16 == 0
        and select(x) == "cpu"
        and active_instruction_set() != "portable"
        and (x.dtype is torch.float32 or not has_amx())
    )


def _as_stored(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).contiguous()


def _new_map(like: Tensor, dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=like.device, memory_format=torch.channels_last)


@fused_op
def winograd_convolve(
    launch: Launch,
    x: Tensor,
    weight: Tensor,
    adjoint: bool,
    bias: Tensor | None,
    residual: Tensor | None,
    relu: bool,
) -> Tensor:
    """relu(conv(x) + bias + residual). The `adjoint` convolution gives the input's gradient."""
    out = _new_map(x, x.dtype, x.shape[0], weight.shape[1 if adjoint else 0], *x.shape[2:])
    bias = None if bias is None else bias.contiguous()
    residual = None if residual is None else _as_stored(residual)
    launch(_as_stored(x), _as_stored(weight), adjoint, bias, residual, relu, _as_stored(out))
    return out


@fused_op
def winograd_weight_gradient(launch: Launch, x: Tensor, upstream: Tensor) -> Tensor:
    out = _new_map(x, torch.float32, upstream.shape[1], x.shape[1], 3, 3)
    launch(_as_stored(x), _as_stored(upstream), _as_stored(out))
    return out


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # Autocast's casts are made here, so the weight's gradient need not pass through 16 bits.
        weight, bias = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
        ctx.save_for_backward(x, weight)
        return winograd_convolve("cpu", x, weight, False, bias, None, False)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("convolution")
        x, weight = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad
        upstream = upstream.contiguous(memory_format=torch.channels_last)
        return (
            winograd_convolve("cpu", upstream, weight, True, None, None, False) if for_x else None,
            winograd_weight_gradient("cpu", x, upstream) if for_weight else None,
            upstream.sum((0, 2, 3)) if for_bias else None,
        )


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.conv2d` with a padding of 1. A NaN or an infinity spoils each 4 x 4 tile that it reaches."""
    if select(x) != "cpu":
        return reference.convolve(x, weight, bias)
    return apply(_Convolve, x, weight, bias).contiguous(memory_format=memory_format(x))
