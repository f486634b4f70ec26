"""The ops of torch that may get a channels-last map in a contiguous one's place. See `layouts`."""

import weakref
from types import BuiltinFunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.dlpack import to_dlpack

from cdkernels._backends import select
from cdkernels._internals import SetAside, is_eager
from cdkernels.ops._recipes import current_recipes
from cdkernels.ops._tensors import dense
from cdkernels.ops.dsbn import per_image

_ATTRIBUTES = "shape ndim dtype device requires_grad is_cpu is_cuda is_nested layout"
QUERIES = {getattr(Tensor, name).__get__ for name in _ATTRIBUTES.split()} | {
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point),
    *(Tensor.new_empty, Tensor.new_zeros, Tensor.new_ones, Tensor.new_full),
}
# These only query their second tensor.
AS_ANOTHER = {Tensor.expand_as, Tensor.view_as, Tensor.reshape_as, Tensor.type_as}
# torch's own norms are not among these: on a CPU they are less exact channels-last. Ours stand in below.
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
    Only a user who still holds the input gets that, since a write to one pixel would change them all.
    """
    if input.dtype is not torch.float32 or "dtype" in kwargs or not input.numel():
        return input.mean(*args, **kwargs)
    sums = input.sum(*args, **kwargs)
    if sums.grad_fn is not None:
        held = weakref.ref(input)
        sums.grad_fn.register_hook(lambda grads, _: None if held() is None else (dense(grads[0]),))
    return sums / (input.numel() // sums.numel())


def _pooled(input: Tensor, output_size: Any) -> Tensor:
    if output_size in (1, (1, 1), [1, 1]) and input.dtype is torch.float32 and input.ndim == 4:
        return _mean(input, (-1, -2), keepdim=True)
    return functional.adaptive_avg_pool2d(input, output_size)


def _per_image(x: Tensor, groups: int, weight: Any, bias: Any, eps: float) -> Tensor | None:
    with SetAside(None, current_recipes()):
        suits = is_eager() and x.is_cpu and per_image.suits_kernel(x, groups, weight, bias)
        if not (suits and select(x) == "cpu"):
            return None
        return per_image.group_norm(x, groups, weight, bias, eps)


def _group_norm(input: Tensor, num_groups: int, weight: Any, bias: Any, eps: float) -> Any:
    return _per_image(input, num_groups, weight, bias, eps)


def _instance_norm(
    input: Tensor, running_mean: Any, running_var: Any, weight: Any, bias: Any,
    use_input_stats: bool, momentum: float, eps: float,
) -> Any:  # fmt: skip
    if running_mean is running_var is None and use_input_stats and input.ndim == 4:
        return _per_image(input, input.shape[1], weight, bias, eps)
    return None


# Each gives None where torch should get a contiguous map after all.
BETTER_WHEN_MARKED: dict[Any, Any] = {
    torch.mean: _mean,
    Tensor.mean: _mean,
    functional.adaptive_avg_pool2d: _pooled,
    functional.group_norm: _group_norm,
    functional.instance_norm: _instance_norm,
}


def makes_unseen_alias(function: Any) -> bool:
    """Whether it may share a map's memory without passing through a function mode."""
    if isinstance(function, type):
        return issubclass(function, Tensor | torch.autograd.Variable)
    return type(function) is BuiltinFunctionType and (
        function is to_dlpack or function.__name__ in ("as_subclass", "set_")
    )
