"""The private names of torch and Triton that we use. Each has its reason.

tests/test_internals.py fails if one stops doing its job, or if another module uses such a name.
"""

from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

Function = TypeVar("Function", bound=Callable[..., Any])

_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_jit_tracing = torch._C._is_tracing
_in_torch_func = torch._C._are_functorch_transforms_active
_top_saved_tensors_hooks = torch._C._autograd._top_saved_tensors_default_hooks
_global_forward_hooks = nn.modules.module._global_forward_hooks
_global_forward_pre_hooks = nn.modules.module._global_forward_pre_hooks
_global_backward_hooks = nn.modules.module._global_backward_hooks
_global_backward_pre_hooks = nn.modules.module._global_backward_pre_hooks


def is_observed() -> bool:
    """Whether a dispatch mode or the TorchScript tracer is recording the ops that run."""
    return _dispatch_modes() > 0 or _is_jit_tracing()


def is_transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is active."""
    return _in_torch_func() or forward_ad._current_level >= 0


# `Function.apply` without its Python wrapper, which serves `torch.func` and takes 2 microseconds.
apply_outside_transforms = vars(torch._C._FunctionBase)["apply"]


def constant_under_compile(function: Function) -> Function:
    """What `torch.compiler.assume_constant_result` does. Calling that would import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_under_compile
def is_exporting() -> bool:
    """Runs outside the trace, since torch 2.11's compiler takes every trace for an export."""
    return torch.compiler.is_exporting()


def mark_without_gradient(ctx: Any, *outputs: Tensor) -> None:
    """Backward then gets None for these outputs. Zeros would cost a GPU one launch each."""
    ctx.mark_non_differentiable(*outputs)
    if not torch.compiler.is_compiling():
        ctx._materialize_non_diff_grads = False


# `Module.__getattr__` takes half a microsecond, and a norm layer reads twenty attributes. Whatever
# is not in the usual table, such as a pruned weight or a DataParallel replica's, is read as usual.


def parameter_of(module: nn.Module, name: str) -> Any:
    found = module._parameters.get(name)
    return getattr(module, name) if found is None else found


def buffer_of(module: nn.Module, name: str) -> Any:
    found = module._buffers.get(name)
    return getattr(module, name) if found is None else found


def norm_state(norm: nn.Module) -> tuple[Any, ...]:
    """A batch norm's weight, bias, running mean, running variance and count, or None for each."""
    parameters, buffers = norm._parameters, norm._buffers
    count = buffers.get("num_batches_tracked")
    try:
        affine = parameters["weight"], parameters["bias"]
        return *affine, buffers["running_mean"], buffers["running_var"], count
    except KeyError:
        return norm.weight, norm.bias, norm.running_mean, norm.running_var, count


def child_of(module: nn.Module, name: str) -> Any:
    children = module._modules
    return children[name] if name in children else getattr(module, name)


def every_child(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """`named_children` leaves out a child's second name."""
    return [(name, child) for name, child in module._modules.items() if child is not None]


class KeepsWideBuffers(nn.Module):
    """A module whose buffers `.half()` and `.bfloat16()` move, but do not round.

    Every conversion goes through `_apply`, which has no public hook. If that changes, they are rounded.
    """

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)
        for name, old in before.items():
            if (new := getattr(self, name)).itemsize < 4:
                setattr(self, name, old.to(new.device))
        return self


def weights_and_biases(layers: Sequence[nn.Module]) -> list[Tensor]:
    return [parameter_of(layer, name) for layer in layers for name in ("weight", "bias")]


# One launch on a GPU, however many tensors it gets.
copy_to_each = torch._foreach_copy_


def is_called_plainly(module: nn.Module) -> bool:
    """Whether a call of the module runs its class's forward, and no hook of its own or a global one."""
    state = module.__dict__
    return not (
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or "forward" in state
        or _global_forward_hooks
        or _global_forward_pre_hooks
        or _global_backward_hooks
        or _global_backward_pre_hooks
    )


def innermost_pack_hook() -> Any:
    """The hook that would pack a tensor saved now, or None. A checkpoint has one."""
    hooks = _top_saved_tensors_hooks(False)
    return None if hooks is None else hooks[0]


def version_of(tensor: Tensor) -> int:
    """How often the tensor, or a view of it, has been changed in place."""
    return tensor._version


def override_convolution(conv: nn.Conv2d, function: Callable[..., Tensor] | None) -> None:
    """Makes the layer call `function(x, weight, bias)`, or with None its own convolution again.

    A fused block would stand down for a new `forward`. If torch stops calling this, nothing folds.
    """
    if function is None:
        del conv._conv_forward
    else:
        conv._conv_forward = function  # type: ignore[method-assign]


def overrides_convolution(conv: nn.Conv2d) -> bool:
    return "_conv_forward" in conv.__dict__


# Triton promises neither the arguments of a compiled kernel's `run`, nor the list of a profiler's hooks,
# nor that a pointer is specialised on dtype and 16-byte alignment alone. They hold on NVIDIA cards in
# these releases. Any other goes through `kernel[grid]` each time.
CHECKED_TRITON_RELEASES = ("3.6.", "3.7.", "3.8.")


def can_launch_directly(triton_version: str) -> bool:
    return triton_version.startswith(CHECKED_TRITON_RELEASES) and torch.version.hip is None


def is_triton_profiled(hooks: Any) -> bool:
    """Whether anything wants to hear of launches. A hook that was assigned has no list of calls."""
    before, after = hooks.launch_enter_hook, hooks.launch_exit_hook
    return bool(getattr(before, "calls", before) or getattr(after, "calls", after))


def direct_launcher(kernel: Any) -> tuple[Callable[..., None], tuple[Any, ...]]:
    """`run` and `handles` such that `run(*grid, stream, *handles, *arguments)` launches a kernel."""
    return kernel.run, (kernel.function, kernel.packed_metadata, None, None, None)


def has_onednn_for(dtype: torch.dtype) -> bool:
    """Whether torch's CPU convolutions run on oneDNN. Its 16-bit checks have no public names."""
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    if dtype is torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return dtype is not torch.float16 or torch.ops.mkldnn._is_mkldnn_fp16_supported()


class OneDnnConvolution:
    """oneDNN's convolution with a fused add and ReLU, on weights that are packed once.

    Inductor calls these ops, and torch has no public name for them.
    """

    def __init__(self, weight: Tensor, bias: Tensor, geometry: tuple[Any, ...]) -> None:
        stride, padding, dilation, groups = geometry
        self._weight, self._bias = weight, bias
        self._geometry = padding, stride, dilation, groups
        self._packed: Tensor | None = None

    def __call__(self, x: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
        ops = torch.ops.mkldnn
        if self._packed is None and not is_observed():  # a tracer cannot look into packed weights
            self._packed = ops._reorder_convolution_weight(self._weight, *self._geometry, x.shape)
        arguments = (
            self._weight if self._packed is None else self._packed,
            self._bias,
            *self._geometry,
        )
        if residual is None:
            return ops._convolution_pointwise.default(
                x, *arguments, "relu" if relu else "none", [], ""
            )
        return ops._convolution_pointwise.binary(
            x, residual, *arguments, "add", 1.0, "relu" if relu else None, [], ""
        )
