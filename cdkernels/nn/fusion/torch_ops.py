"""The ops of torch that may get a channels-last map in a contiguous one's place. See `layouts`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_ATTRIBUTES = "shape ndim dtype device requires_grad is_cpu is_cuda is_nested layout"
QUERIES = {getattr(Tensor, name).__get__ for name in _ATTRIBUTES.split()} | {
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point),
    *(Tensor.new_empty, Tensor.new_zeros, Tensor.new_ones, Tensor.new_full),
}
# These only query their second tensor.
AS_ANOTHER = {Tensor.expand_as, Tensor.view_as, Tensor.reshape_as, Tensor.type_as}
# torch's own norms are not among these: on a CPU they are less exact channels-last.
_NAMES = """add sub mul div __add__ __radd__ __iadd__ __sub__ __rsub__ __mul__ __rmul__ __imul__ __truediv__
    relu relu6 leaky_relu prelu elu silu gelu mish hardtanh hardswish hardsigmoid sigmoid tanh clamp pow
    neg abs exp sqrt rsqrt square softplus maximum minimum
    cat concat mean sum max min amax amin float pad interpolate conv2d
    max_pool2d avg_pool2d adaptive_avg_pool2d adaptive_max_pool2d"""
ALIKE_IN_ANY_LAYOUT = {
    getattr(owner, name + ending, None)
    for owner in (torch, Tensor, functional)
    for name in _NAMES.split()
    for ending in ("", "_")
}


def _mean(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Has the bits of torch's in float32, but its gradient stays one value for each mean.

    torch's is a whole contiguous map, which is slow to add to a channels-last one, as behind a gate.
    """
    if input.dtype is not torch.float32 or "dtype" in kwargs or not input.numel():
        return input.mean(*args, **kwargs)
    sums = input.sum(*args, **kwargs)
    return sums / (input.numel() // sums.numel())


def _pooled(input: Tensor, output_size: Any) -> Tensor:
    if output_size in (1, (1, 1), [1, 1]) and input.dtype is torch.float32 and input.ndim == 4:
        return _mean(input, (-1, -2), keepdim=True)
    return functional.adaptive_avg_pool2d(input, output_size)


BETTER_WHEN_MARKED: dict[Any, Any] = {
    torch.mean: _mean,
    Tensor.mean: _mean,
    functional.adaptive_avg_pool2d: _pooled,
}
