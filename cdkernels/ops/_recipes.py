"""Keeps for backward how to compute a cheap op's output again, in place of that output.

A dispatch mode sees every op of a forward pass. For a cheap one it notes the call, by the storage of its
output, so views cost nothing. When autograd saves such a tensor, a hook keeps the call instead, if what
that holds anew is smaller. Backward rebuilds a chain of calls once, and frees it link by link.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Parameter

from cdkernels import _internals
from cdkernels._internals import innermost_pack_hook, version_of

LONGEST_CHAIN = 64  # bounds the recursion, and the maps that one replay brings back

_NORMS = {"native_batch_norm", "cudnn_batch_norm", "native_layer_norm", "native_group_norm"}
_CHEAP = {
    *("relu", "hardtanh", "hardswish", "hardsigmoid", "silu", "gelu", "mish", "elu", "leaky_relu"),
    *("sigmoid", "tanh", "_prelu_kernel", "add", "sub", "mul", "div", "addcmul"),
    *("cat", "clone", "_to_copy", "roll", "constant_pad_nd"),
    *("max_pool2d_with_indices", "avg_pool2d", "upsample_nearest2d"),
    *_NORMS,
}


def _check_version(tensor: Tensor, version: int | None) -> None:
    if version is not None and version_of(tensor) != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an "
            f"inplace operation: it is at version {version_of(tensor)}; expected version {version} instead"
        )


class _Contents:
    """What one storage holds between two writes: a tensor on it, or the call that fills it."""

    tensor: Any = None
    version: int | None = None  # of the user's tensor, while that is on the storage
    strides: tuple[int, ...] = ()  # of the call's output
    call: Callable[..., Tensor] | None = None
    arguments: Any = ()
    parents: Any = ()
    overwritten: Tensor | None = None  # if a write followed, which saved tensors must see
    depth = readers = 0
    is_paid = False  # whether backward holds it anyway
    is_saved = False  # whether autograd itself asked for it, as it would without recipes
    is_private = True  # false for an input, a buffer or a parameter, which may change unseen
    is_computed = is_in_place = wins_ties = False

    def __init__(self, storage: UntypedStorage) -> None:
        self.size = storage.nbytes()

    def hold(self, tensor: Tensor, version: int | None = None) -> None:
        self.tensor, self.call, self.arguments, self.parents, self.depth = tensor, None, (), (), 0
        self.version = version

    def filled(self) -> Tensor:
        if self.call is not None:
            arguments = [_rebuilt(argument) for argument in self.arguments]
            target = self.parents[0]
            if self.is_in_place and (target.readers > 1 or not target.is_computed):
                arguments[0] = self.arguments[0].over(_copy_of_storage(target.filled()))
            out = self.call(*arguments)
            if out.stride() != self.strides:  # the copy of an expanded argument is dense
                out = out.new_empty_strided(out.shape, self.strides).copy_(out)
            self.hold(out)
            self.is_computed = True
        _check_version(self.tensor, self.version)
        return self.tensor


def _copy_of_storage(tensor: Tensor) -> Tensor:
    return tensor.new_empty(0).set_(tensor.untyped_storage().clone())


class _View:
    def __init__(self, contents: _Contents, tensor: Tensor) -> None:
        contents.readers += 1
        self.contents, self._dtype = contents, tensor.dtype
        self._geometry = tensor.shape, tensor.stride(), tensor.storage_offset()

    def over(self, tensor: Tensor) -> Tensor:
        if tensor.dtype is not self._dtype:
            tensor = tensor.new_empty(0, dtype=self._dtype).set_(tensor.untyped_storage())
        is_whole = (tensor.shape, tensor.stride(), tensor.storage_offset()) == self._geometry
        return tensor if is_whole else tensor.as_strided(*self._geometry)


def _rebuilt(argument: Any) -> Any:
    if type(argument) is _View:
        return argument.over(argument.contents.filled())
    return list(map(_rebuilt, argument)) if type(argument) is list else argument


class Saved:
    """What autograd holds in a tensor's place. Its hooks turn off its own check for in-place changes."""

    view: _View | None = None
    contents: _Contents | None = None

    @_internals.never_compiled
    def __init__(self, tensor: Tensor, recipes: "Recipes | None" = None) -> None:
        if _internals.function_modes():
            # Code that no mode follows is saving it, as a checkpoint does. Asking restores its layout.
            tensor.storage_offset()
        with _internals.without_function_modes():
            self._saved_version = version_of(tensor)
            if type(tensor) is not Tensor or not _is_plain(tensor):
                # As in torch, backward reads whatever `.data` a parameter has by then.
                self.alias = tensor if isinstance(tensor, Parameter) else tensor.detach()
                return
            with _internals.without_dispatch_modes():
                self.alias = tensor.detach()
                if recipes is not None and tensor.ndim > 1 and tensor is not recipes.constant:
                    recipes.choose(self)

    @_internals.never_compiled
    def unpack(self) -> Tensor:
        with _internals.without_function_modes():
            _check_version(self.alias, self._saved_version)
            if self.view is None:
                return self.alias
            overwritten = self.view.contents.overwritten
            return _rebuilt(self.view) if overwritten is None else self.view.over(overwritten)


def outer_pack_hook() -> Any:
    """The innermost hook, unless that is plain `Saved`, which only makes aliases and hides no other."""
    hook = innermost_pack_hook()
    return None if hook is Saved else hook


@contextlib.contextmanager
def without_aliases() -> Iterator[None]:
    """Lifts the innermost hook if it is plain `Saved`, since `torch.func.grad` allows no hook."""
    with contextlib.ExitStack() as stack:
        if innermost_pack_hook() is Saved:
            (hooks := torch.autograd.graph.saved_tensors_hooks(Saved, Saved.unpack)).__exit__()
            stack.callback(hooks.__enter__)
        yield


def is_strided(value: Any) -> bool:
    is_usual = type(value) in (Tensor, Parameter) and value.layout is torch.strided
    return is_usual and _internals.has_storage(value)


def _flattened(value: Any) -> list[Any]:
    if type(value) not in (list, tuple):
        return [value]
    leaves: list[Any] = []
    for item in value:
        leaves += _flattened(item) if type(item) in (list, tuple) else (item,)
    return leaves


def _is_plain(value: Any) -> bool:
    """Whether its storage and its geometry are all there is to it."""
    return is_strided(value) and not (value.is_conj() or value.is_neg())


@functools.cache
def _facts(op: Any) -> tuple[bool, list[tuple[int, str]], bool]:
    """Whether an op is cheap, the arguments that it changes, and whether it is a norm."""
    name, written = op.overloadpacket.__name__.removesuffix("_"), _internals.written_arguments(op)
    is_cheap = op.namespace == "aten" and name in _CHEAP and all(place == 0 for place, _ in written)
    return is_cheap, written, name in _NORMS


def _output(op: Any, options: dict[str, Any], index: int | None, *arguments: Any) -> Tensor:
    """No argument requires a gradient, so this builds no graph."""
    with _internals.without_autocast():
        results = op(*arguments, **options)
    return results if index is None else results[index]


class Recipes(_internals.DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._calls: Any = weakref.WeakKeyDictionary()  # by their output's storage
        self._held: Any = weakref.WeakValueDictionary()  # by the id of their storage
        self._empties: dict[tuple[torch.dtype, torch.device], Tensor] = {}
        self.constant: Tensor | None = None  # of the last `record`, which its op is about to save

    def _hold(self, contents: _Contents, alias: Tensor) -> _Contents:
        contents.hold(alias, version_of(alias))
        self._held[id(alias.untyped_storage())] = contents
        return contents

    def _contents_of(self, tensor: Tensor) -> _Contents:
        """A write that the mode did not see, such as an extension's, shows in the version."""
        storage, version = tensor.untyped_storage(), version_of(tensor)
        if (contents := self._calls.get(storage)) is not None:
            if contents.version == version and storage.resizable():  # NumPy's cannot be resized
                return contents
            self._before_write(tensor)
        contents = self._held.get(id(storage))
        if contents is None or contents.version != version_of(contents.tensor):
            contents = self._hold(_Contents(storage), _internals.alias_with_version(tensor))
            contents.is_private = _internals.is_activation(tensor)
        return contents

    def _referred(self, argument: Any, copied_below: int = 0) -> Any:
        """Small tensors are copied, since parameters and statistics may change unseen before backward."""
        if type(argument) in (list, tuple):
            return [self._referred(item) for item in argument]
        if not isinstance(argument, Tensor):
            return argument
        if copied_below and (argument.dim() < 2 or argument.numel() < copied_below):
            return argument.detach().clone()
        return _View(self._contents_of(argument), argument)

    def _note(self, out: Tensor, call: Callable[..., Tensor], arguments: list[Any]) -> _Contents:
        contents = _Contents(storage := out.untyped_storage())
        contents.call, contents.arguments = call, arguments
        contents.version, contents.strides = version_of(out), out.stride()
        contents.parents = []
        for view in _flattened(arguments):
            if type(view) is _View:
                contents.parents.append(view.contents)
                contents.depth = max(contents.depth, view.contents.depth + 1)
        if 0 < contents.depth <= LONGEST_CHAIN:
            self._calls[storage] = contents
        return contents

    def record(
        self, out: Tensor, call: Callable[..., Tensor], constant: Tensor, *tensors: Tensor | None
    ) -> None:
        """Notes that `out` is `call(constant, *tensors)`, for an op that the mode does not see.

        `constant` is the op's own, so nothing changes it and no other recipe reads it.
        """
        self.constant = constant
        with _internals.without_function_modes(), _internals.without_dispatch_modes():
            if type(out) is Tensor:
                self._note(out, call, [constant, *map(self._referred, tensors)])

    def _before_write(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if (contents := self._calls.pop(storage, None)) and contents.is_paid:
            contents.overwritten = _internals.alias_with_version(tensor)
        self.release(tensor)

    def release(self, tensor: Tensor) -> None:
        """The tensor may change from now on, so the recipes that read it get a copy."""
        contents = self._held.pop(id(tensor.untyped_storage()), None)
        if contents and contents.readers and contents.version == version_of(contents.tensor):
            contents.hold(_copy_of_storage(contents.tensor))

    def release_shared(self) -> None:
        """Releases what only recipes need, and others still hold: an input, or a map that a hook kept."""
        for contents in list(self._held.values()):
            is_for_recipes = contents.is_paid and not contents.is_saved
            if is_for_recipes and _internals.references_to(contents.tensor.untyped_storage()) > 1:
                self.release(contents.tensor)

    def leave_behind(self, tensor: Tensor) -> None:
        """The tensor is about to move to another storage, so its later writes do not reach this one."""
        contents = self._held.get(id(tensor.untyped_storage()))
        if contents and contents.version == version_of(contents.tensor):
            with _internals.without_dispatch_modes():
                self._hold(contents, contents.tensor.data)  # `.data` has a version of its own

    @_internals.never_compiled
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        (is_cheap, written, is_norm), kwargs = _facts(op), kwargs or {}
        if is_cheap := is_cheap and torch.is_grad_enabled() and current_recipes() is self:
            tensors = [value for value in _flattened(args) if isinstance(value, Tensor)]
            is_cheap = (
                all(map(_is_plain, tensors))
                and not any(map(Tensor.is_inference, tensors))
                and max(t.dim() for t in tensors) > 1
            )
            is_cheap = is_cheap and not (written and args[0].untyped_storage() not in self._calls)
        if is_cheap:
            small = max(t.numel() for t in tensors) // 16 + 1
            arguments = [
                self._referred(a, 0 if place == 0 and written else small)
                for place, a in enumerate(args)
            ]
        for place, name in written:
            target = args[place] if place < len(args) else kwargs.get(name)
            for tensor in filter(is_strided, _flattened(target)):
                self._before_write(tensor)
        results = op(*args, **kwargs)
        if is_cheap:
            # A norm's other outputs are small.
            indices = range(1 if is_norm else len(results)) if type(results) is tuple else [None]
            for index in indices:
                out = results if index is None else results[index]
                contents = self._note(out, functools.partial(_output, op, kwargs, index), arguments)
                contents.is_in_place = bool(written)
                contents.version = version_of(out) + contents.is_in_place  # torch counts it next
                # The parts of a concatenation are usually parts of the next one too.
                contents.wins_ties = op is torch.ops.aten.cat.default
        return results

    def _is_worth_computing(self, contents: _Contents) -> bool:
        """If so, all that it needs counts as paid from now on."""
        unpaid, waiting, cost = set(), [contents], 0
        while waiting:
            if not (link := waiting.pop()).is_paid and link not in unpaid:
                unpaid.add(link)
                waiting += link.parents
                if link.call is None:
                    if not (link.is_private and link.tensor.untyped_storage().resizable()):
                        return False
                    cost += link.size
        if cost >= contents.size + contents.wins_ties:
            return False
        for link in unpaid:
            link.is_paid = True
        return True

    def choose(self, saved: Saved) -> None:
        """Decides whether backward gets the tensor itself, or its recipe."""
        alias = saved.alias
        contents = self._contents_of(alias)
        if contents.call is not None:
            if contents.is_paid or self._is_worth_computing(contents):
                saved.view = _View(contents, alias)
                if (empty := self._empties.get(kind := (alias.dtype, alias.device))) is None:
                    empty = self._empties[kind] = alias.new_empty(0)
                alias.data = empty  # it keeps the version, but not the memory
                return
            del self._calls[alias.untyped_storage()]
            self._hold(contents, alias)
        contents.is_paid, contents.is_saved, saved.contents = True, True, contents

    @_internals.never_compiled
    def pack(self, tensor: Tensor) -> Saved:
        return Saved(tensor, self)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        try:
            with torch.autograd.graph.saved_tensors_hooks(self.pack, Saved.unpack), self:
                yield
        finally:
            self._calls.clear()


def current_recipes() -> Recipes | None:
    """None also within a checkpoint or other hooks that were opened inside the recording."""
    if torch.compiler.is_dynamo_compiling() or (hook := innermost_pack_hook()) is None:
        return None
    owner = getattr(hook, "__self__", None)
    return owner if isinstance(owner, Recipes) else None
