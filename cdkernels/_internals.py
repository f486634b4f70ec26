"""The private names of torch that the ops use. Each has its reason, and a slower public stand-in."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

Function = TypeVar("Function", bound=Callable[..., Any])

# Without these, every call counts as observed and goes through the dispatcher.
_dispatch_modes = getattr(torch._C, "_len_torch_dispatch_stack", lambda: 1)
_is_jit_tracing = getattr(torch._C, "_is_tracing", torch.jit.is_tracing)
# Without this, torch.func meets the fused ops and raises its own error.
_in_torch_func = getattr(torch._C, "_are_functorch_transforms_active", lambda: False)


def is_observed() -> bool:
    """Whether a dispatch mode or the TorchScript tracer is recording the ops that run."""
    return _dispatch_modes() > 0 or _is_jit_tracing()


def is_transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is active."""
    return _in_torch_func() or getattr(forward_ad, "_current_level", -1) >= 0


def constant_under_compile(function: Function) -> Function:
    """What `torch.compiler.assume_constant_result` does. Calling that would import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def mark_without_gradient(ctx: Any, *outputs: Tensor) -> None:
    """Backward then gets None for these outputs. Zeros would cost a GPU one launch each."""
    ctx.mark_non_differentiable(*outputs)
    if not torch.compiler.is_compiling():
        ctx._materialize_non_diff_grads = False  # a torch that lacks it ignores the attribute


# `Module.__getattr__` takes half a microsecond, and a norm layer reads twenty attributes. Whatever
# is not in the usual table, such as a pruned weight or a DataParallel replica's, is read as usual.


def parameter_of(module: nn.Module, name: str) -> Any:
    found = module._parameters.get(name)
    return getattr(module, name) if found is None else found


def buffer_of(module: nn.Module, name: str) -> Any:
    found = module._buffers.get(name)
    return getattr(module, name) if found is None else found


def child_of(module: nn.Module, name: str) -> Any:
    found = module._modules.get(name)
    return getattr(module, name) if found is None else found


def weights_and_biases(layers: Sequence[nn.Module]) -> list[Tensor]:
    return [parameter_of(layer, name) for layer in layers for name in ("weight", "bias")]


# The `_foreach` ops are one launch on a GPU, however many tensors they get.


def _one_by_one(method: Callable[..., Any]) -> Callable[..., None]:
    def loop(targets: Sequence[Tensor], *operands: Any) -> None:
        for index, target in enumerate(targets):
            method(target, *(x[index] if isinstance(x, Sequence) else x for x in operands))

    return loop


lerp_each = getattr(torch, "_foreach_lerp_", _one_by_one(Tensor.lerp_))
add_to_each = getattr(torch, "_foreach_add_", _one_by_one(Tensor.add_))
copy_to_each = getattr(torch, "_foreach_copy_", _one_by_one(Tensor.copy_))
