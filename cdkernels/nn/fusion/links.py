"""What a rewritten forward calls. Each link looks at what its objects are at that moment."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.functional import batch_norm, linear
from torch.utils.checkpoint import checkpoint

from cdkernels._internals import (
    SetAside,
    child_of,
    convolution_of,
    convolve_as_torch,
    is_called_plainly,
    is_compiled,
    reads_as_stored,
    running_mean_of,
    uses_torch_func,
)
from cdkernels.nn.dsbn import ranks_of
from cdkernels.nn.fusion import layers, products
from cdkernels.nn.fusion.inference import Fixed
from cdkernels.nn.fusion.layouts import backend_and_rank, convolved
from cdkernels.nn.fusion.passes import active_layouts, note, state
from cdkernels.nn.fusion.pending import Pending, Training
from cdkernels.nn.fusion.pools import max_pooled
from cdkernels.nn.fusion.rewrite import PREFIX, Rewriter
from cdkernels.nn.fusion.source import Refusal, changed_copy
from cdkernels.nn.fusion.torch_ops import makes_unseen_alias
from cdkernels.ops._activations import PRELU, RELU, RELU6
from cdkernels.ops._recipes import outer_pack_hook, without_aliases
from cdkernels.ops.conv import linear as kernel

_NOTHING = object()  # stands for a child's own result of None
_WITH_TENSORS = {"convolution", "linear", "fused", *layers.NORMS}  # the kinds whose tables we read
_COMMON = {nn.Conv2d, nn.BatchNorm2d, nn.Linear}  # these need not be asked how they are read
_DICT_VIEWS: set[type] = {type({}.values()), type({}.items())}
_PLAIN_SEQUENCES = {list, tuple, range, nn.ModuleList, nn.Sequential, *_DICT_VIEWS}


def force(value: Any) -> Any:
    return value.finish() if type(value) is Pending else value


def settle() -> None:
    waiting = state.waiting
    while waiting:
        waiting[0].finish()


def settled(value: Any) -> Any:
    if state.waiting:
        settle()
    return value.finish() if type(value) is Pending else value


def tested(value: Any) -> Any:
    """A tensor's truth might be that of a statistic which a pending norm has yet to move."""
    return settled(value) if isinstance(value, Tensor) else value


def class_of(value: Any) -> Any:
    """The class that it had before `fuse`, so that `type(layer) is Block` stays true."""
    return vars(type(value)).get("_fused_from", value.__class__)


def _settling(steps: Iterable[Any]) -> Iterator[Any]:
    settle()
    for step in steps:
        yield step
        settle()


def stepped(steps: Any) -> Any:
    """An iterator may run any code between two turns of a loop."""
    return steps if type(steps) in _PLAIN_SEQUENCES else _settling(steps)


def _takes_addend(value: Any) -> bool:
    if type(value) is not Pending or value.value is not None or value.residual is not None:
        return False
    return value.norm is not None or not torch.is_grad_enabled()


def _added(pending: Pending, addend: Any, combine: Any) -> Any:
    if type(addend := force(addend)) is not Tensor:
        return combine(settled(pending), addend)
    pending.residual, pending.combine = addend, combine
    return pending


def add(first: Any, second: Any) -> Any:
    if _takes_addend(first):
        return _added(first, second, operator.add)
    if _takes_addend(second):
        second.residual_leads = type(first := force(first)) is Tensor
        return _added(second, first, lambda own, addend: addend + own)
    return settled(first) + force(second)


def add_in_place(first: Any, second: Any) -> Any:
    if _takes_addend(first):
        return _added(first, second, operator.iadd)
    return operator.iadd(settled(first), force(second))


def _call_convolution(conv: nn.Conv2d, kind: str, x: Any) -> Any:
    if layers.kind_of(convolution_of(conv)) != kind:
        # Its own code runs. Where the layouts' mode should see that, `call` turns it on.
        return _or_nothing(convolve_as_torch(conv, settled(x))) if state.layouts is None else None
    backend, rank = backend_and_rank(x := force(x))
    if backend == "reference" or rank != 4:
        return None
    state.waiting.append(pending := Pending(x, backend, conv))
    return pending


def _call_linear(layer: nn.Linear, kind: str, x: Any) -> Any:
    return products.of_layer(layer, settled(x)) if functional.linear is linear else None


def _may_share_statistics(first: Any, second: Any) -> bool:
    """Each is a norm, or a bare running mean, which may be any norm's."""
    if first is second or Tensor in (type(first), type(second)):
        return True
    mean = running_mean_of(first)
    return mean is not None and mean is running_mean_of(second)


def _normalized(
    owner: Any, norm: Fixed | Training | str, x: Any, ranks: tuple[int, ...]
) -> Pending | None:
    """None where the norm must be called as it is."""
    # Statistics must move in the order of the calls.
    for other in state.waiting:
        if other.owner is not None and _may_share_statistics(owner, other.owner):
            settle()
            break
    is_convolution = type(x) is Pending and x.value is x.norm is x.residual is None
    if is_convolution and 4 in ranks and not isinstance(norm, str):
        x.norm, x.owner = norm, owner
        return x
    backend, rank = backend_and_rank(x := force(x))
    if backend == "reference":
        norm = "the reference back end ran, as it does for float64"
    elif rank not in ranks:
        norm = f"it got input of shape {list(x.shape)}"
    if isinstance(norm, str):
        note(owner, norm)
        return None
    state.waiting.append(pending := Pending(x, backend, None, norm, owner))
    return pending


def _activated(x: Any, activation: layers.Activation | None, in_place: bool) -> Tensor | None:
    if activation is None or type(x) is not Pending or not x.takes_activation(activation[0]):
        return None
    is_prelu = isinstance(activation[1], Tensor)
    if is_prelu and torch.is_autocast_enabled(x.x.device.type):
        sizes = [term.itemsize for term in (x.x, x.residual) if term is not None]
        if 4 in sizes:
            return None  # autocast would narrow its result
    # torch's ReLU6 and PReLU give their result the strides of their input.
    x.takes_new_strides = not in_place and activation[0] not in (RELU6, PRELU)
    return x.finish(*activation)


def _widens(frozen: Any, x: Any) -> bool:
    """A frozen norm is plain arithmetic, whose result has the wider dtype of its map and its vectors."""
    if type(x) is Pending:
        x = x.x if x.value is None else x.value
    mean = frozen.running_mean
    return torch.is_autocast_enabled(mean.device.type) or getattr(x, "dtype", None) != mean.dtype


def call_norm(layer: Any, kind: str, x: Any) -> Any:
    if type(layer) is nn.BatchNorm2d and kind == "norm":  # the usual case
        return _normalized(layer, layers.lone_norm(layer), x, (4,))
    first = layer if isinstance(layer, nn.BatchNorm2d) else getattr(layer, "BN_T", layer)
    ranks = (4,) if "frozen" in kind else ranks_of(first)
    norm = (
        "under autocast, or in another dtype, it widens its input"
        if "frozen" in kind and _widens(layer, x)
        else layers.norm_of(layer, kind)
    )
    if (pending := _normalized(layer, norm, x, ranks)) is None:
        return None
    if "timm" in kind:
        return call(child_of(layer, "act"), call(child_of(layer, "drop"), pending))
    return pending.finish(RELU) if kind == "own norm" and layer.relu else pending


def _call_activation(layer: Any, kind: str, x: Any) -> Any:
    return _activated(x, layers.activation_of_layer(layer, kind), vars(layer).get("inplace", False))


def _call_pool(layer: Any, kind: str, x: Any) -> Any:
    """Leaves other values pending."""
    out = max_pooled(layer, force(x)) if kind == "max pool" else None
    return layer.forward(force(x)) if out is None else out


def _call_dropout(layer: Any, kind: str, x: Any) -> Any:
    return None if layer.training and layer.p else x


def _or_nothing(result: Any) -> Any:
    return _NOTHING if result is None else result


def _call_fused(layer: Any, kind: str, x: Any) -> Any:
    """Enters a fused child directly, so that a pending value can come back from it."""
    forward = layer._fused_from.forward
    if layers.is_authors_dsbn(layer, forward):
        return call_norm(layer, "dsbn", x)
    is_same_pass = layer._fuse_options is state.options and state.hook is outer_pack_hook()
    if is_same_pass and callable(method := rewritten(forward)):
        return _or_nothing(method(layer, force(x)))
    return None


# By the kind of a layer. Each gives None where the layer must be called as it is.
_RULES: dict[str, Callable[[Any, str, Any], Any]] = {
    "convolution": _call_convolution,
    "linear": _call_linear,
    "layer norm": lambda layer, kind, x: None,
    "identity": lambda layer, kind, x: x,
    "dropout": _call_dropout,
    **dict.fromkeys(("pool", "max pool"), _call_pool),
    "fused": _call_fused,
    "sequence": lambda layer, kind, x: _or_nothing(_sequence_forward(layer, x)),
    **dict.fromkeys(layers.NORMS, call_norm),
    **dict.fromkeys(layers.ACTIVATIONS, _call_activation),
}
# Where their rule does not apply, these still convolve nothing, and run no compiled code or transform.
_SIMPLE = _RULES.keys() - {"convolution", "fused", "sequence", "timm norm", "frozen timm norm"}


def _call_batch_norm(
    x: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: float = 1e-5,
) -> Pending | None:
    if training or type(running_mean) is not Tensor or type(running_var) is not Tensor:
        return None
    return _normalized(
        running_mean, Fixed(weight, bias, running_mean, running_var, eps), x, (2, 3, 4)
    )


def _call_conv2d(x: Any, *args: Any, **kwargs: Any) -> Tensor | None:
    with SetAside(state.layouts, None):
        return convolved(active_layouts(), x, *args, **kwargs)


def _call_unmarked(function: Any, recipes: Any, /, *args: Any, **kwargs: Any) -> Any:
    """With the layouts' mode set aside, and `recipes` too. The layers that it calls mark nothing."""
    layouts, state.layouts = state.layouts, None
    try:
        if layouts is not None:
            layouts.restore_all(args, kwargs)
        with SetAside(layouts, recipes), without_aliases():
            return settled(function(*args, **kwargs))
    finally:
        state.layouts = layouts


def _convolves(function: Any) -> bool:
    owner = function.__self__ if type(function) is MethodType else function
    return isinstance(owner, nn.Conv2d)


def _rewritten_helper(function: Any, x: Any) -> Any:
    """A module's function that calls `linear`, as Swin's attention does, is rewritten too.

    It runs unmarked, since torch's own attention would hand the whole call to a function mode.
    """
    if "linear" not in function.__code__.co_names or not kernel.suits_processor():
        return None
    # A function that is made anew in each call would be rewritten each time.
    is_global = function.__globals__.get(function.__name__) is function
    if not (is_global and isinstance(x := force(x), Tensor) and x.is_cpu):
        return None
    return rewritten(function)


def call(function: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    """function(x, ...). The argument and the result may be pending."""
    kind, result, is_simple = type(function), None, False
    if isinstance(function, nn.Module):
        name = None if args or kwargs else layers.kind_of(getattr(kind, "forward", None))
        is_readable = name not in _WITH_TENSORS or kind in _COMMON or reads_as_stored(function)
        if name and is_readable and is_called_plainly(function):
            result, is_simple = _RULES[name](function, name, x), name in _SIMPLE
    elif kind is MethodType and hasattr(type(function.__self__), "_fused_from"):
        if callable(method := rewritten(function.__func__)):
            return method(function.__self__, force(x), *args, **kwargs)
    elif function is batch_norm:
        result = _call_batch_norm(x, *args, **kwargs)
    elif function is torch.conv2d:
        result = _call_conv2d(settled(x), *args, **kwargs)
    elif function is linear:
        result = products.of_tensors(settled(x), *args, **kwargs)
    elif kind is FunctionType and callable(helper := _rewritten_helper(function, x)):
        return _call_unmarked(helper, None, settled(x), *args, **kwargs)
    elif type(x) is Pending and (kind is FunctionType or kind is BuiltinFunctionType):
        activation = layers.activation_of_call(function, args, kwargs)
        result = _activated(x, activation, layers.works_in_place(function, args, kwargs))
    if result is not None:
        return None if result is _NOTHING else result
    x = settled(x)
    if function is type and isinstance(x, nn.Module):
        return class_of(x)
    if (layouts := state.layouts) is not None and layouts.is_on:
        if function is checkpoint or makes_unseen_alias(function):
            layouts.restore_all()  # a checkpoint will run again without the marks
        layouts.pause_if_idle()
    if kind is BuiltinFunctionType:  # such as a tensor's method
        return function(x, *args, **kwargs)
    if is_simple:
        return function.forward(x)
    if (layouts is not None or state.recipes is not None) and is_compiled(function):
        return _call_unmarked(function, state.recipes, x, *args, **kwargs)  # no mode can follow it
    if layouts is not None and uses_torch_func(function):
        return _call_unmarked(function, None, x, *args, **kwargs)
    if layouts is not None and _convolves(function):
        with layouts.within_convolution():
            return function(x, *args, **kwargs)
    return function(x, *args, **kwargs)


def call_method(x: Any, name: str) -> Any:
    """x.relu() or x.relu_()."""
    result = _activated(x, (RELU, None), name == "relu_")
    return getattr(settled(x), name)() if result is None else result


def _sequence_forward(self: nn.Sequential, input: Any) -> Any:
    for layer in self:
        input = call(layer, input)
    return input


_HELPERS = force, settle, settled, tested, class_of, stepped, add, add_in_place, call, call_method


def _is_torchs_transformer(home: str, code: Any) -> bool:
    """These are the parts of torch that call linear layers from Python."""
    if home == "torch.nn.functional":
        return "linear" in code.co_names
    return (
        home == "torch.nn.modules.transformer" or code.co_qualname == "MultiheadAttention.forward"
    )


@functools.cache
def _rewritten_or_why_not(function: Any, code: Any) -> Any:
    """`code` is part of the key, since reloading a module gives its functions new code."""
    if layers.kind_of(function) == "sequence":
        return _sequence_forward
    home = getattr(function, "__globals__", {}).get("__name__", "")
    if home.startswith(("torch.", "cdkernels.nn.")) and not _is_torchs_transformer(home, code):
        return "forward is a library's own"
    try:
        return changed_copy(
            function, Rewriter, {PREFIX + helper.__name__: helper for helper in _HELPERS}
        )
    except Refusal as refusal:
        return str(refusal)


def rewritten(function: Any) -> Any:
    """A copy of a method whose result may be pending, or the reason that there is none."""
    return _rewritten_or_why_not(function, getattr(function, "__code__", None))
