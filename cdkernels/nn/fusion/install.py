"""Gives a module its fused forward, by changing its class to a subclass and nothing else.

A method bound to the instance would make DataParallel's replicas run the original module, and a
patched class would reach other models.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from cdkernels._internals import is_exporting
from cdkernels.nn.dsbn import _NormLayer, is_timm_norm_class
from cdkernels.nn.fusion import known
from cdkernels.nn.fusion.pool import pool_forward
from cdkernels.nn.fusion.report import Outcome
from cdkernels.nn.fusion.rewrite import rewritten
from cdkernels.nn.fusion.runtime import is_sequence_class, original_class
from cdkernels.nn.fusion.source import Refusal
from cdkernels.ops._replay import note_compiled, replaying

_COPYING = ("__reduce__", "__reduce_ex__", "__copy__", "__deepcopy__")
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def is_any_norm(module: nn.Module) -> bool:
    """Whether the report lists it. A DSBN counts as one."""
    return isinstance(module, (*_BATCH_NORMS, _NormLayer)) or known.has_domain_branches(module)


def _why_class_must_stay(module: nn.Module) -> str | None:
    base = original_class(module)
    if is_parametrized(module) or isinstance(module, torch.jit.ScriptModule):
        return f"{base.__name__} is scripted or parametrized"
    if any(getattr(base, name, None) is not getattr(nn.Module, name, None) for name in _COPYING):
        return f"{base.__name__} has its own way to be copied"
    if "forward" in vars(module):
        return f"this {base.__name__} was given a forward of its own"
    return None


def plan(module: nn.Module) -> Outcome:
    base = original_class(module)
    if isinstance(module, _NormLayer) or not any(map(is_any_norm, module.modules())):
        return Outcome()
    if reason := _why_class_must_stay(module):
        return Outcome(reason=reason)
    if is_timm_norm_class(base):
        return known.timm_norm(module)
    if known.has_domain_branches(module):
        return known.authors_dsbn(module, base)
    if is_sequence_class(base):
        return known.sequence(module)
    if base.forward is nn.Module.forward:
        return Outcome(reason="it is in a list or dict, and its caller could not be fused")
    try:
        return rewritten(module, base)
    except Refusal as refusal:
        return Outcome(reason=str(refusal))


def _saving_memory(inner: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(inner)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            note_compiled(torch.is_grad_enabled() and not is_exporting())
            return inner(self, *args, **kwargs)
        with replaying():
            return inner(self, *args, **kwargs)

    return forward


def _copied(self: Any, memo: dict[int, Any] | None = None) -> nn.Module:
    twin = blank(type(self))
    if memo is not None:
        memo[id(self)] = twin
    state = self.__getstate__()
    twin.__setstate__(state if memo is None else copy.deepcopy(state, memo))
    return twin


def _pickled(self: Any, _: int) -> tuple[Any, ...]:
    """Stores the original class, which is traced again on loading: its code may have changed."""
    state = self.__getstate__(), self._saves_memory
    return blank, (self._fused_from,), state, None, None, restore


# Pickles refer to `blank` and `restore` by name.


def blank(kind: Any) -> Any:
    return kind.__new__(kind)


def restore(module: nn.Module, state: tuple[Any, bool]) -> None:
    module.__setstate__(state[0])
    install(module, save_memory=state[1])


@functools.cache
def _subclass(base: Any, forward: Any, save_memory: bool, opens_scope: bool) -> type:
    def original(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return base.forward(self, *args, **kwargs)

    called = forward or functools.wraps(base.forward)(original)
    members = {
        "forward": _saving_memory(called) if opens_scope else called,
        "_fused_from": base,
        "_fused_forward": staticmethod(forward) if forward else None,
        "_saves_memory": save_memory,
        "__copy__": _copied,
        "__deepcopy__": _copied,
        "__reduce_ex__": _pickled,
        "__module__": __name__,
    }
    return type(base)(base.__name__, (base,), members)


def uninstall(module: nn.Module) -> None:
    if "_fused_from" in vars(type(module)):
        module.__class__ = original_class(module)
    elif hasattr(type(module), "_fused_from"):
        raise TypeError(
            f"{type(module).__name__} got another class after `fuse`, as a parametrization gives it; "
            "undo that first"
        )


def install(module: nn.Module, save_memory: bool) -> None:
    """Fuses this module's own forward. The norms below it must have been installed."""
    uninstall(module)
    base, forward, opens_scope = original_class(module), plan(module).forward, False
    if save_memory and not _why_class_must_stay(module):
        forward = pool_forward if base is nn.MaxPool2d else forward
        # A norm's output is saved by whatever reads it, which may be anywhere above.
        has_norms = not is_any_norm(module) and any(map(is_any_norm, module.modules()))
        opens_scope = has_norms and base.forward is not nn.Module.forward
    if forward or opens_scope:
        module.__class__ = _subclass(base, forward, save_memory, opens_scope)
