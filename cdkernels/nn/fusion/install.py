"""Gives a module its fused forward, by changing its class to a subclass and nothing else.

A method bound to the instance would make DataParallel's replicas run the original module, and a
patched class would reach other models.
"""

import abc
import contextlib
import copy
import dis
import functools
import inspect
import itertools
import warnings
from typing import Any, ClassVar, Self

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from cdkernels import _internals
from cdkernels._internals import SetAside
from cdkernels._stack import call_with_room
from cdkernels.nn.fusion import layers, links
from cdkernels.nn.fusion.inference import forget_weights
from cdkernels.nn.fusion.layouts import (
    Layouts,
    backend_and_rank,
    is_channels_last,
    keep_gradient_contiguous,
    tensors_in,
)
from cdkernels.nn.fusion.passes import Options, state
from cdkernels.nn.fusion.workspace import Workspace, forget_buffers
from cdkernels.ops._recipes import Recipes, is_strided, outer_pack_hook
from cdkernels.ops.conv import linear

_COPYING = ("__reduce__", "__reduce_ex__", "__copy__", "__deepcopy__")
_FROZEN = (
    "A model that was fused with frozen=True is for inference: call its parts under "
    "torch.no_grad(), or fuse it again without that to train"
)
_warned: set[str] = set()


@_internals.constant_under_compile
def _cannot_save(where: str) -> None:
    if where not in _warned:
        _warned.add(where)
        warnings.warn(f"cdkernels.fuse: save_memory saves nothing {where}", stacklevel=2)


def _maps_that_gain_by_layouts(inputs: Any) -> list[torch.Tensor]:
    """A GPU's convolutions are left as they are, and so is whatever another mode is watching."""
    with SetAside(None, state.recipes):
        if _internals.function_modes() or _internals.is_observed():
            return []
    maps = (x for x in tensors_in(inputs) if type(x) is torch.Tensor and x.dim() >= 4 and x.is_cpu)
    return [x for x in maps if backend_and_rank(x)[0] == "cpu" and not is_channels_last(x)]


def _hand_over(results: Any, recipes: Any) -> None:
    """Before backward, the caller may change its results in place, and any other map that it holds."""
    with _internals.without_function_modes(), _internals.without_dispatch_modes():
        for result in filter(is_strided, tensors_in(results)):
            recipes.release(result)
        recipes.release_shared()


def _refuse_gradients(inputs: list[torch.Tensor]) -> None:
    if torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
        raise RuntimeError(f"a layer's input requires a gradient. {_FROZEN}")


def _run_new_pass(module: Any, *inputs: Any) -> Any:
    """`_run`, with all that a forward pass shares with the modules within it."""
    options, results = module._fuse_options, None
    outer = state.options, state.hook, state.layouts, state.recipes, state.workspace
    with contextlib.ExitStack() as stack:
        if state.layouts is not None:
            state.layouts.restore_all(inputs)
            stack.enter_context(SetAside(state.layouts, None))
        if options.frozen:
            _refuse_gradients(tensors_in(inputs))
            stack.enter_context(torch.no_grad())
        maps, recipes = _maps_that_gain_by_layouts(inputs), state.recipes
        for x in filter(torch.Tensor.is_contiguous, maps):
            keep_gradient_contiguous(x)
        if options.save_memory and torch.is_grad_enabled():
            if outer_pack_hook() is None:
                stack.enter_context((recipes := Recipes()).recording())
            elif recipes is None:
                _cannot_save("inside a checkpoint or other saved-tensor hooks")
        if (layouts := Layouts() if maps else None) is not None:
            stack.callback(layouts.pause)
        state.options, state.hook = options, outer_pack_hook()
        state.layouts, state.recipes = layouts, recipes
        state.workspace = workspace = Workspace(module if options.frozen else None)
        try:
            return (results := _run(module, *inputs))
        finally:
            state.waiting.clear()  # only an exception leaves any
            state.options, state.hook, state.layouts, state.recipes, state.workspace = outer
            if recipes is not state.recipes:
                _hand_over(results, recipes)
            if layouts is not None:
                layouts.restore_all(results)
            workspace.close()


def _is_traced() -> bool:
    return torch.jit.is_tracing() or _internals.is_transformed() or _internals.is_call_patched()


def _run(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    forward = module._fused_from.forward
    is_dsbn = len(args) == 1 and layers.is_authors_dsbn(module, forward)
    if is_dsbn and (out := links.call_norm(module, "dsbn", args[0])) is not None:
        return links.settled(out)
    method = links.rewritten(forward)
    return links.settled((method if callable(method) else forward)(module, *args, **kwargs))


def _call_eagerly(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if _is_traced():
        return module._fused_from.forward(module, *args, **kwargs)
    if state.options is module._fuse_options and state.hook is outer_pack_hook():
        return _run(module, args, kwargs)
    return call_with_room(_run_new_pass, module, args, kwargs)


class Fused(nn.Module):
    """The first base of every fused class. The second is the module's own."""

    _fused_from: ClassVar[Any]
    _fuse_options: ClassVar[Options]

    def __init_subclass__(cls) -> None:
        """Keeps the user's base classes from hearing of a subclass, as a registry would."""

    def train(self, mode: bool = True, *args: Any, **kwargs: Any) -> Self:
        if mode and self._fuse_options.frozen:
            raise RuntimeError(_FROZEN)
        return super().train(mode, *args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """A weight that was made in inference mode would not show that it has changed."""
        for module in self.modules():
            forget_weights(module)
        return super().load_state_dict(*args, **kwargs)

    def __copy__(self) -> Self:
        (twin := blank(type(self))).__setstate__(self.__getstate__())
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A parametrization puts a class above this one, whose own `__getstate__` refuses."""
        twin = memo[id(self)] = blank(type(self))
        twin.__setstate__(copy.deepcopy(self._fused_from.__getstate__(self), memo))
        return twin

    def __reduce_ex__(self, _: Any) -> tuple[Any, ...]:
        """Stores the original class, which is rewritten again on loading: its code may have changed."""
        stored = self.__getstate__(), *self._fuse_options
        return blank, (self._fused_from,), stored, None, None, restore


# Pickles refer to `blank` and `restore` by name.


def blank(kind: Any) -> Any:
    return kind.__new__(kind)


def restore(module: nn.Module, stored: tuple[Any, ...]) -> None:
    module.__setstate__(stored[0])
    install(module, Options(*stored[1:]))


@functools.cache
def _shared(options: Options) -> Options:
    """Equal options are one object, which a call can compare quickly."""
    return options


@functools.cache
def _subclass(base: Any, options: Options) -> type:
    def forward(self: Fused, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            return _call_eagerly(self, args, kwargs)
        if torch.is_grad_enabled() and not _internals.is_exporting():
            if options.frozen:
                _refuse_gradients(_internals.traceable_tensors_in((args, kwargs)))
                with torch.no_grad():
                    return base.forward(self, *args, **kwargs)
            if options.save_memory:
                _cannot_save("under torch.compile, which chooses by itself what to keep")
        return base.forward(self, *args, **kwargs)

    # The compiler allows each code object only a few graphs, so each class gets its own.
    forward.__code__ = forward.__code__.replace()
    # The signature shows through `__wrapped__`. Copying the annotations could evaluate them.
    functools.update_wrapper(forward, base.forward, ("__doc__",), ())
    members = {"forward": forward, "_fused_from": base, "_fuse_options": _shared(options)}
    members |= {"__module__": base.__module__, "__doc__": base.__doc__}
    # A metaclass's own `__new__` and `__init__` may keep a registry too.
    maker: Any = abc.ABCMeta if isinstance(base, abc.ABCMeta) else type
    return maker.__new__(type(base), base.__name__, (Fused, base), members)


def original_class(module: nn.Module) -> Any:
    return getattr(type(module), "_fused_from", type(module))


@functools.cache
def _asks_for_its_own_class(kind: type) -> bool:
    """Whether a method has `super(type(self), self)` or `super(self.__class__, self)`."""
    owners = [base for base in kind.__mro__ if base not in nn.Module.__mro__]
    members = (
        member for owner in owners for name, member in vars(owner).items() if name != "__init__"
    )
    for method in filter(inspect.isfunction, members):
        names = [step.argval for step in dis.get_instructions(method) if step.opcode in dis.hasname]
        if {("super", "type"), ("super", "__class__")} & set(itertools.pairwise(names)):
            return True
    return False


def why_class_must_stay(module: nn.Module) -> str | None:
    base = original_class(module)
    if is_parametrized(module) or isinstance(module, torch.jit.ScriptModule | torch.fx.GraphModule):
        return f"{base.__name__} is scripted, traced or parametrized"
    if any(getattr(base, name, None) is not getattr(nn.Module, name, None) for name in _COPYING):
        return f"{base.__name__} has its own way to be copied"
    if _asks_for_its_own_class(base):
        return f"{base.__name__} calls super() with its instance's class, which a subclass would change"
    if "forward" in vars(module):
        return f"this {base.__name__} was given a forward of its own"
    return None


def is_any_norm(module: nn.Module) -> bool:
    """Whether the report lists it. A DSBN counts as one."""
    is_batch_norm = all(hasattr(module, name) for name in ("running_mean", "running_var", "weight"))
    is_batch_norm = is_batch_norm and "Instance" not in type(module).__name__
    return is_batch_norm or layers.has_domain_branches(module)


def uninstall(module: nn.Module) -> None:
    forget_weights(module)
    forget_buffers(module)
    if "_fused_from" in vars(type(module)):
        module.__class__ = original_class(module)
    elif isinstance(module, Fused):
        raise TypeError(
            f"{type(module).__name__} got another class after `fuse`, as a parametrization gives it; "
            "undo that first"
        )


def _calls_conv2d(module: nn.Module) -> bool:
    code = getattr(_internals.forward_of(module), "__code__", None)
    return code is not None and "conv2d" in code.co_names


def _multiplies(module: nn.Module) -> bool:
    """Whether its own code calls a linear layer, or a module around one, that our kernel may take."""
    has_layers = any(isinstance(m, nn.Linear) and m is not module for m in module.modules())
    return (
        has_layers and linear.suits_processor() and callable(links.rewritten(type(module).forward))
    )


def install(module: nn.Module, options: Options) -> None:
    """Layers that a link recognises keep their class. What calls them gets a new one."""
    uninstall(module)
    forward = _internals.forward_of(module)
    if (
        forward is nn.Module.forward
        or layers.kind_of(forward) not in ("", "sequence")
        or why_class_must_stay(module)
    ):
        return
    has_links = any(
        is_any_norm(m) or _calls_conv2d(m) or (isinstance(m, nn.Conv2d) and m is not module)
        for m in module.modules()
    )
    if has_links or _multiplies(module) or (any(options) and any(True for _ in module.children())):
        module.__class__ = _subclass(original_class(module), options)
