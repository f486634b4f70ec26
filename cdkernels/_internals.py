"""The private names of torch and Triton that we use. Each has its reason.

tests/test_internals.py fails if one stops doing its job, or if another module uses such a name.
"""

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils import dlpack
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

Function = TypeVar("Function", bound=Callable[..., Any])

_COUNTS_CHANGES = torch._C.DispatchKey.ADInplaceOrView
_PLAIN = Tensor, nn.Parameter
_REVERSE_TRANSFORMS = {"grad", "grad_and_value", "vjp", "jacrev", "hessian"}
_TRANSFORMS_HOMES = "torch._functorch.apis", "torch._functorch.eager_transforms"
_SCRIPTED = torch.jit.ScriptModule, torch.jit.ScriptFunction
_module_call = nn.Module._wrapped_call_impl
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_jit_tracing = torch._C._is_tracing
_in_torch_func = torch._C._are_functorch_transforms_active
_is_legacy_batched = torch._C._functorch.is_legacy_batchedtensor
_top_saved_tensors_hooks = torch._C._autograd._top_saved_tensors_default_hooks
_global_forward_hooks = nn.modules.module._global_forward_hooks
_global_forward_pre_hooks = nn.modules.module._global_forward_pre_hooks
_global_backward_hooks = nn.modules.module._global_backward_hooks
_global_backward_pre_hooks = nn.modules.module._global_backward_pre_hooks


def traceable_tensors_in(nested: Any) -> list[Tensor]:
    """The compiler follows this without a guard on each container's identity."""
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor)]


def is_observed() -> bool:
    """Whether a dispatch mode or the TorchScript tracer is recording the ops that run."""
    return _dispatch_modes() > 0 or _is_jit_tracing()


def is_watched(x: Tensor) -> bool:
    """Whether the compiler, a tracer, a dispatch mode or a tensor subclass must see the ops on `x`."""
    return is_dynamo_compiling() or type(x) not in _PLAIN or is_observed()


def is_eager() -> bool:
    """Whether ops run as they are called, with nothing that compiles, records or transforms them."""
    return not (
        is_dynamo_compiling()
        or _dispatch_modes()
        or _is_jit_tracing()
        or _in_torch_func()
        or forward_ad._current_level >= 0
    )


def recogniser_of(*tensors: Tensor) -> Callable[..., bool]:
    """Tells whether as many others are distinct, and like these in all but their values and addresses.

    It is the compiler's own guard, which takes a quarter of the time that Python needs to ask. It also
    says no where autocast, a dispatch mode or a tracer has been turned on or off since.
    """
    guards: Any = torch._C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def without_wrapper(op: Any) -> Callable[..., Any]:
    """What a registered op's `__call__` hands its arguments to."""
    return op._op


def is_batched(gradient: Tensor) -> bool:
    """Whether it stands for several, as with `is_grads_batched` and a vectorized Jacobian."""
    return not is_dynamo_compiling() and _is_legacy_batched(gradient)


def is_transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is active."""
    return _in_torch_func() or forward_ad._current_level >= 0


# `Function.apply` without its Python wrapper, which serves `torch.func` and takes 2 microseconds.
apply_outside_transforms = vars(torch._C._FunctionBase)["apply"]


def with_direct_backward(function: Any) -> Any:
    """Lets autograd call a function's `backward` without the Python wrapper that looks for a `vjp`."""
    function._backward_cls.apply = function.backward
    return function


def constant_under_compile(function: Function) -> Function:
    """What `torch.compiler.assume_constant_result` does. Calling that would import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def never_compiled(function: Function) -> Function:
    """For a hook that torch may call within a user's compiled code. It imports no compiler."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP  # the function's own frame, and those that it calls
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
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


@functools.cache
def _changes_reading(kind: Any) -> bool:
    has_property = any(
        hasattr(kind, name) for name in ("weight", "bias", "running_mean", "running_var")
    )
    return has_property or kind.__getattr__ is not nn.Module.__getattr__


def reads_as_stored(module: nn.Module) -> bool:
    """Whether the readers below are right for it. A property may hide a tensor that is in the table."""
    kind: Any = type(module)  # a parametrized module has a class of its own, which must not be kept
    return "parametrizations" in module._modules or not _changes_reading(kind)


def parameter_of(module: nn.Module, name: str) -> Any:
    parameters = module._parameters
    return parameters[name] if name in parameters else getattr(module, name)


def weight_and_bias(layer: nn.Module) -> tuple[Any, Any]:
    try:
        return layer._parameters["weight"], layer._parameters["bias"]
    except KeyError:
        return layer.weight, layer.bias


def buffer_of(module: nn.Module, name: str) -> Any:
    buffers = module._buffers
    return buffers[name] if name in buffers else getattr(module, name)


def running_mean_of(norm: nn.Module) -> Tensor | None:
    return norm._buffers.get("running_mean")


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


def has_children(module: nn.Module) -> bool:
    return bool(module._modules)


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
    return [tensor for layer in layers for tensor in weight_and_bias(layer)]


# One launch on a GPU, however many tensors it gets.
copy_to_each = torch._foreach_copy_


def forward_of(module: nn.Module) -> Any:
    """Its class's forward. A TorchScript module's class has none."""
    return getattr(type(module), "forward", None)


def has_own_hooks(module: nn.Module) -> bool:
    """Or a patched forward. `is_called_plainly` asks this too, in line, since every layer calls it."""
    tables = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
    return any(vars(module).get(name) for name in (*tables, "forward"))


def is_called_plainly(module: nn.Module) -> bool:
    """Whether calling the module runs its class's forward and nothing else, such as a hook."""
    state = module.__dict__
    return not (
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or "forward" in state
        or "_compiled_call_impl" in state
        or _global_forward_hooks
        or _global_forward_pre_hooks
        or _global_backward_hooks
        or _global_backward_pre_hooks
        or type(module).__call__ is not _module_call
    )


def are_plain(kind: type[nn.Module], layers: Sequence[nn.Module]) -> bool:
    """Whether a kernel may take their weights instead of calling them. `fuse`'s subclasses count."""
    for layer in layers:
        is_of_kind = type(layer) is kind or getattr(type(layer), "_fused_from", None) is kind
        if not (is_of_kind and is_called_plainly(layer)):
            return False
    return True


def is_recomputed() -> bool:
    """Whether a checkpoint is running its code again. A hook in backward has gradients off."""
    return not is_dynamo_compiling() and running_backward() != -1 and torch.is_grad_enabled()


def innermost_pack_hook() -> Any:
    """The hook that would pack a tensor saved now, or None. A checkpoint has one."""
    hooks = _top_saved_tensors_hooks(False)
    return None if hooks is None else hooks[0]


def version_of(tensor: Tensor) -> int:
    """How often the tensor, or a view of it, has been changed in place. Inference mode keeps no count."""
    try:
        return tensor._version
    except RuntimeError:
        return 0


is_view = Tensor._is_view


def is_activation(tensor: Tensor) -> bool:
    """Whether autograd saw it computed. A view of a parameter is none."""
    return (tensor if tensor._base is None else tensor._base).grad_fn is not None


def references_to(storage: torch.UntypedStorage) -> int:
    """The tensors, views and arrays that refer to it."""
    return torch._C._storage_Use_Count(storage._cdata) - 1


def hook_once(tensor: Tensor, hook: Callable[[Tensor], Tensor]) -> None:
    """`register_hook`, unless the tensor has that hook. A leaf would gather one with each call."""
    if hook not in (tensor._backward_hooks or {}).values():
        tensor.register_hook(hook)


def _holders_of_memory(tensor: Tensor) -> tuple[int, int]:
    """Tensors count in C++. Whoever keeps the bare storage, as an offloading hook may, counts in Python."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata), sys.getrefcount(storage)


@functools.cache
def _holders_of_fresh_memory() -> tuple[int, int]:
    return _holders_of_memory(torch.empty(1, device="cpu"))


def _is_sole_holder(tensor: Tensor | None) -> bool:
    if type(tensor) is not Tensor or _holders_of_memory(tensor) != _holders_of_fresh_memory():
        return False
    storage = tensor.untyped_storage()
    return storage.resizable() and not storage.is_shared()  # nor NumPy's, a file's or a process's


def take_saved_tensors(ctx: Any, maps: int) -> tuple[Sequence[Any], list[bool]]:
    """`ctx.saved_tensors`, and for each of the first `maps` whether backward may overwrite it.

    It may if nothing else holds that memory. Fresh memory is slow on a CPU, since the system must
    clear it. The context can be asked only once.
    """
    if torch.is_grad_enabled() or not is_eager():
        return ctx.saved_tensors, [False] * maps
    saved = list(ctx.saved_tensors)
    # These aliases are ours alone, and so are their counts of in-place changes.
    saved[:maps] = [None if tensor is None else tensor.data for tensor in saved[:maps]]
    ctx.maybe_clear_saved_tensors()  # unless the graph is retained
    may_overwrite = list(map(_is_sole_holder, saved[:maps]))
    for index in itertools.compress(range(maps), may_overwrite):
        # Autograd adds to a gradient in place only if Python has never seen its storage.
        saved[index] = dlpack.from_dlpack(dlpack.to_dlpack(saved[index]))
    return saved, may_overwrite


def state_stamp(model: nn.Module) -> tuple[Any, ...]:
    """Changes with a model's layers, hooks and tensors, unless those are written through `.data`."""
    stamp: list[Any] = []
    for module in model.modules():
        stamp += id(module), *module._forward_hooks, *module._forward_pre_hooks
        for tensor in (*module._parameters.values(), *module._buffers.values()):
            if tensor is not None:
                stamp += tensor.data_ptr(), version_of(tensor)
    return tuple(stamp)


def convolution_of(conv: nn.Conv2d) -> Any:
    """The function to which `Conv2d.forward` leaves its work. A subclass may have its own.

    None for a layer with children, such as a parametrization, which runs at each read of the weight.
    """
    return None if conv._modules else getattr(conv._conv_forward, "__func__", None)


def convolve_as_torch(conv: nn.Conv2d, x: Tensor) -> Tensor:
    """What `Conv2d.forward` does."""
    return conv._conv_forward(x, *weight_and_bias(conv))


def convolve_with(conv: nn.Conv2d, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The layer's convolution, with other parameters."""
    return conv._conv_forward(x, weight, bias)


@functools.cache
def _calls_torchscript(forward: Any) -> bool:
    names = getattr(getattr(forward, "__code__", None), "co_names", ())
    return any(isinstance(forward.__globals__.get(name), _SCRIPTED) for name in names)


def is_compiled(function: Any) -> bool:
    """Whether it is TorchScript, a layer that calls TorchScript, or the work of `torch.compile`."""
    own = getattr(function, "__dict__", {})
    return (
        isinstance(function, _SCRIPTED)
        or "_torchdynamo_orig_callable" in own
        or "_compiled_call_impl" in own
        or "dynamo_ctx" in own
        or function is torch.cond
        or (own.get("_modules") == {} and _calls_torchscript(forward_of(function)))
    )


def uses_torch_func(function: Any) -> bool:
    """Whether it is a transform or its result, or a function or a layer that may name a reverse one."""
    function = forward_of(function) if isinstance(function, nn.Module) else function
    if (code := getattr(function, "__code__", None)) is None:
        return False
    is_transform = function.__globals__.get("__name__") in _TRANSFORMS_HOMES
    return is_transform or not _REVERSE_TRANSFORMS.isdisjoint(code.co_names)


def is_traced_whole(function: Any) -> bool:
    """Whether it is an op such as `flex_attention`, around which the compiler allows no graph break."""
    return is_dynamo_compiling() and isinstance(function, torch._ops.HigherOrderOperator)


def is_call_patched() -> bool:
    """torch.fx replaces every module's `__call__` while it traces."""
    return nn.Module.__call__ is not _module_call


class DispatchMode(TorchDispatchMode):
    """Sees every op below autograd. The base class would import the compiler, to hide from it."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def innermost_function_mode() -> Any:
    depth = function_modes()
    return torch._C._get_function_stack_at(depth - 1) if depth else None


def is_only_function_mode(mode: Any) -> bool:
    """Whether no other is on."""
    depth = function_modes()
    return not depth or (depth == 1 and torch._C._get_function_stack_at(0) is mode)


class SetAside:
    """Within this block, a function mode and a dispatch mode see nothing, if they are the innermost.

    Leaving a mode and entering it again does the same, in ten times the time.
    """

    def __init__(self, function_mode: Any, dispatch_mode: Any) -> None:
        self._function, self._dispatch = function_mode, dispatch_mode

    def __enter__(self) -> None:
        if self._function is not None:
            if innermost_function_mode() is self._function:
                torch._C._pop_torch_function_stack()
            else:
                self._function = None
        if self._dispatch is not None:
            depth = _dispatch_modes()
            if depth and torch._C._get_dispatch_stack_at(depth - 1) is self._dispatch:
                torch._C._pop_torch_dispatch_stack(None)
            else:
                self._dispatch = None

    def __exit__(self, *_: object) -> None:
        if self._function is not None:
            torch._C._push_on_torch_function_stack(self._function)
        if self._dispatch is not None:
            torch._C._push_on_torch_dispatch_stack(self._dispatch)


has_storage = torch._C._has_storage  # a tensor within `vmap` has none
running_backward = torch._C._current_graph_task_id  # its number, or -1
function_modes = torch._C._len_torch_function_stack
has_function_modes = torch._C._is_torch_function_mode_enabled  # false within the block below
without_function_modes = torch._C.DisableTorchFunction
without_autocast = torch._C._DisableAutocast
_NOTHING_TO_DO = contextlib.nullcontext()


def without_dispatch_modes() -> Any:
    return torch._C._DisableTorchDispatch() if _dispatch_modes() else _NOTHING_TO_DO


def alias_with_version(tensor: Tensor) -> Tensor:
    """`detach`. Within a dispatch mode, that alone would not share the count of in-place changes."""
    if not torch._C._dispatch_tls_is_dispatch_key_excluded(_COUNTS_CHANGES):
        return tensor.detach()
    with torch._C._SetExcludeDispatchKeyGuard(_COUNTS_CHANGES, False):
        return tensor.detach()


def written_arguments(op: Any) -> list[tuple[int, str]]:
    """The places and names of the arguments that an op changes. A collective declares none."""
    return [
        (place, argument.name)
        for place, argument in enumerate(op._schema.arguments)
        if op.namespace == "c10d" or (argument.alias_info and argument.alias_info.is_write)
    ]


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
