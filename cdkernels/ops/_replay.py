"""Saves for backward how to compute a norm's output again, in place of the output.

Within `replaying()`, everything that autograd saves passes through a `_Scope`. A tensor that has a
`_Recipe` is dropped. A recipe's inputs are saved anyway, and its residual may be another recipe, so
a stage of a ResNet is one chain. Backward's first need rebuilds that chain once, and each link is
freed with the last node that saved it.

Saved-tensor hooks turn off autograd's check for in-place changes, so the scope makes its own.
"""

import contextlib
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cdkernels._internals import (
    constant_under_compile,
    innermost_pack_hook,
    is_transformed,
    version_of,
)

LONGEST_CHAIN = 64  # bounds the recursion, and the maps that one replay brings back

_warned: set[str] = set()


def _cannot_save(where: str) -> None:
    if where not in _warned:
        _warned.add(where)
        warnings.warn(f"cdkernels.fuse: save_memory saves nothing {where}", stacklevel=2)


class _Kept:
    """A tensor that is saved as usual. Detached, it makes no cycle with its own graph."""

    links = 0

    def __init__(self, tensor: Tensor) -> None:
        self._alias, self._saved_version = tensor.detach(), version_of(tensor)

    def is_unchanged(self) -> bool:
        return version_of(self._alias) == self._saved_version

    def check(self) -> None:
        if not self.is_unchanged():
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: it is at version {version_of(self._alias)}; expected version "
                f"{self._saved_version} instead"
            )

    def value(self) -> Tensor:
        self.check()
        return self._alias


class _Recipe(_Kept):
    """An output that is `replay(*inputs)`. Its alias keeps the version counter, but not the memory."""

    def __init__(self, out: Tensor, replay: Callable[..., Tensor], inputs: Sequence[Any]) -> None:
        super().__init__(out)
        self._alias.data = out.new_empty(0)
        self._replay, self._inputs = replay, inputs
        self._result: Tensor | None = None
        self.dtype = out.dtype
        self.links = 1 + max(part.links for part in inputs if part is not None)

    def value(self) -> Tensor:
        if self._result is None:
            inputs = [None if part is None else part.value() for part in self._inputs]
            self._result, self._inputs = self._replay(*inputs), ()
        return self._result


class _View:
    """A recipe's output, or any view of it."""

    def __init__(self, recipe: _Recipe, tensor: Tensor) -> None:
        self.recipe, self.links = recipe, recipe.links
        self._geometry = tensor.shape, tensor.stride(), tensor.storage_offset()

    def value(self) -> Tensor:
        return self.recipe.value().as_strided(*self._geometry)


class _Scope:
    def __init__(self) -> None:
        self._recipes: Any = weakref.WeakKeyDictionary()  # by the output's storage
        self._kept: Any = weakref.WeakSet()  # the storages that are saved as they are

    def _replayed(self, tensor: Tensor) -> _View | None:
        recipe = self._recipes.get(tensor.untyped_storage())
        is_current = recipe is not None and recipe.is_unchanged() and recipe.dtype == tensor.dtype
        return _View(recipe, tensor) if is_current else None

    def pack(self, tensor: Tensor) -> _Kept | _View:
        if type(tensor) is Tensor and tensor.layout is torch.strided:
            if view := self._replayed(tensor):
                return view
            self._kept.add(tensor.untyped_storage())
        return _Kept(tensor)

    @staticmethod
    def unpack(packed: _Kept | _View) -> Tensor:
        if isinstance(packed, _View):
            packed.recipe.check()
        return packed.value()

    def offer(
        self, out: Tensor, replay: Callable[..., Tensor], residual: Tensor | None, *saved: Tensor
    ) -> None:
        """Notes that `out` is `replay(residual, *saved)`, where the caller saves `saved` anyway."""
        added: _Kept | _View | None = None
        if residual is not None:
            added = self._replayed(residual)
            if added is None and residual.untyped_storage() in self._kept:
                added = _Kept(residual)
            if added is None:  # holding the residual would cost what holding the output does
                return
        x, *rest = saved
        recipe = _Recipe(out, replay, [added, self._replayed(x) or _Kept(x), *map(_Kept, rest)])
        if recipe.links <= LONGEST_CHAIN:
            self._recipes[out.untyped_storage()] = recipe


def current_scope() -> _Scope | None:
    """None also within a checkpoint or other hooks that were opened inside the scope."""
    if torch.compiler.is_dynamo_compiling() or (hook := innermost_pack_hook()) is None:
        return None
    scope = getattr(hook, "__self__", None)
    return scope if isinstance(scope, _Scope) else None


def replaying() -> contextlib.AbstractContextManager[Any]:
    if not torch.is_grad_enabled() or current_scope() or torch.jit.is_tracing():
        return contextlib.nullcontext()
    if is_transformed() or innermost_pack_hook() is not None:
        _cannot_save("inside a checkpoint, other saved-tensor hooks or torch.func")
        return contextlib.nullcontext()
    scope = _Scope()
    return torch.autograd.graph.saved_tensors_hooks(scope.pack, scope.unpack)


def note_plain_norm() -> None:
    if current_scope():
        _cannot_save("on the reference back end, which float64 uses too")


@constant_under_compile
def note_compiled(needs_backward: bool) -> None:
    if needs_backward:
        _cannot_save("under torch.compile, which chooses by itself what to keep")
