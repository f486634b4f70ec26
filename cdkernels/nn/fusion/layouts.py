"""Runs a contiguous model channels-last, unseen.

A map is "marked" if it is channels-last where torch's would be contiguous. A function mode sees whatever is
done with it. Slices, and ops that mean the same in any layout, pass the mark on. Before any other op, and
when the forward pass ends, the map is made contiguous in place. So views, strides and random masks
are eager's.

The mode also gives our kernels those calls of `conv2d` that no link sees, as in a layer that has a hook, or
that leaves its padding to a helper.

It slows every op, so it is on only within such a layer, and while a marked map exists. A transformer's
blocks run without it. For the same reason, inference gives up its marks at the first op that a user applies
to small maps, and convolutions then write small maps contiguous.
"""

import contextlib
import dataclasses
import math
import operator
import weakref
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress, filterfalse
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import unserializable_hook

from cdkernels._backends import select
from cdkernels._internals import (
    SetAside,
    has_function_modes,
    hook_once,
    innermost_function_mode,
    is_eager,
    is_traced_whole,
    is_view,
    never_compiled,
    references_to,
    running_backward,
    without_function_modes,
)
from cdkernels.nn.fusion.slices import is_slicing, slices_for, slices_of
from cdkernels.nn.fusion.torch_ops import (
    ALIKE_IN_ANY_LAYOUT,
    AS_ANOTHER,
    BETTER_WHEN_MARKED,
    QUERIES,
)
from cdkernels.ops import conv
from cdkernels.ops._recipes import Saved, current_recipes, is_strided, outer_pack_hook
from cdkernels.ops._relayout import copy_in
from cdkernels.ops.conv.narrow import is_narrow_pointwise, is_within_stride

SMALL_MAP = 1 << 16  # values; a kernel turns so many in less time than the mode adds to a few ops
MOST_GIVEN_UP = 2 << 20  # bytes of marked maps
_SCALARS = {int, float, bool, slice, type(None)}
_CONTAINERS = list, tuple, dict


def is_channels_last(x: Tensor) -> bool:
    """As torch's convolution judges a map or a weight, also where it is dense in both layouts."""
    if len(strides := x.stride()) != 4:
        return False
    (_, channels, height, width), (image, channel, line, pixel) = x.shape, strides
    are_in_order = channel * channels <= pixel and pixel * width <= line and line * height <= image
    return are_in_order and 0 < channel < line * height


def _gives_contiguous_results(x: Tensor) -> bool:
    """Whether torch's ops would, beside a contiguous map. An expanded gate does."""
    if x.is_contiguous():
        return not is_channels_last(x)
    if not is_strided(x) or is_channels_last(x):
        return False
    steps = [step for size, step in zip(x.shape, x.stride(), strict=True) if size > 1 and step]
    return steps == sorted(steps, reverse=True)


def backend_and_rank(x: Any) -> tuple[str, int]:
    if has_function_modes():  # the layouts' mode would be asked about each attribute
        with without_function_modes():
            return backend_and_rank(x)
    if type(x) is Tensor and x.layout is torch.strided and x.dtype.is_floating_point and x.numel():
        return select(x), x.ndim
    return "reference", 0


def tensors_in(*values: Any) -> list[Tensor]:
    """Also within containers and dataclasses, which may refer to each other."""
    found, waiting, opened = [], list(values), set()
    for value in waiting:
        if type(value) in _SCALARS or id(value) in opened:
            continue
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, _CONTAINERS):
            opened.add(id(value))
            waiting += value.values() if isinstance(value, dict) else value
        elif dataclasses.is_dataclass(value):
            opened.add(id(value))
            waiting += [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return found


@unserializable_hook
@never_compiled
def _contiguous(gradient: Tensor | None) -> Any:
    return gradient.contiguous() if gradient is not None and is_strided(gradient) else gradient


def keep_gradient_contiguous(x: Tensor) -> None:
    """For a map that torch's ops would have given a contiguous gradient. Ours may give any strides."""
    if x.requires_grad and torch.is_grad_enabled():
        hook_once(x, _contiguous)


def keep_operands_gradient_contiguous(x: Tensor) -> None:
    """For an unmarked map that meets a marked one. A user's own `backward` may have made it."""
    is_computed = torch.is_grad_enabled() and x.grad_fn is not None
    if is_computed and x.ndim == 4 and x.is_contiguous() and x.stride(1) > 1:
        keep_gradient_contiguous(x)


class Layouts(TorchFunctionMode):
    """Marks go by storage, since autograd makes aliases that no function mode sees."""

    def __init__(self) -> None:
        super().__init__()
        self.hook, self._backward = outer_pack_hook(), running_backward()
        self._is_inference = not torch.is_grad_enabled()
        self._while_on = contextlib.ExitStack()
        self._is_within_convolution = False
        self.is_on = False
        self.marks_small_maps = True
        self._mark = object()
        self._tensors: list[weakref.ref[Tensor]] = []
        self._storages: list[weakref.ref[torch.UntypedStorage]] = []

    def _may_switch(self, innermost: Any) -> bool:
        """Another mode's block would end out of order. Backward resets the modes after each node."""
        return innermost_function_mode() is innermost and running_backward() == self._backward

    def may_mark(self) -> bool:
        return self.is_on or self._may_switch(None)

    def pause_if_idle(self) -> None:
        if self._is_within_convolution:
            return
        storages = self._storages
        while storages and ((last := storages[-1]()) is None or not references_to(last)):
            storages.pop()
        if not storages and self._may_switch(self) and outer_pack_hook() is self.hook:
            self.pause()

    def pause(self) -> None:
        self._while_on.close()
        self.is_on = False

    def is_marked(self, x: Tensor) -> bool:
        return is_strided(x) and getattr(x.untyped_storage(), "cdkernels_mark", None) is self._mark

    def is_seen_channels_last(self, x: Tensor) -> bool:
        return not self.is_marked(x) and is_channels_last(x)

    def mark(self, x: Tensor) -> None:
        vars(storage := x.untyped_storage())["cdkernels_mark"] = self._mark
        self._tensors.append(weakref.ref(x))
        self._storages.append(weakref.ref(storage))
        self._resume()

    def _resume(self) -> None:
        if not self.is_on:
            self.is_on = True
            if not self._is_inference and self.hook is None:
                self._while_on.enter_context(saved_tensors_hooks(Saved, Saved.unpack))
            self._while_on.enter_context(self)

    @contextlib.contextmanager
    def within_convolution(self) -> Iterator[None]:
        """For a `Conv2d` whose call of `conv2d` no link sees, as behind a hook or in a helper."""
        before = self._is_within_convolution
        if self.may_mark() and outer_pack_hook() is self.hook:
            self._resume()
            self._is_within_convolution = True
        try:
            yield
        finally:
            self._is_within_convolution = before

    def _restore(self, x: Tensor) -> None:
        if not self.is_marked(x):
            return
        slices = slices_of(x)
        with torch.inference_mode(x.is_inference()):
            whole = x.detach() if slices is None else slices.whole(x)
            restored = copy_in(whole, torch.contiguous_format)
            if (recipes := current_recipes()) is not None:
                recipes.leave_behind(x)
            if slices is None:
                x.data = restored
            else:
                slices.move(x, restored)

    def _alive(self) -> list[Tensor]:
        """The marked maps that a user may see, since autograd holds only aliases of them."""
        alive = list(filter(self.is_marked, tensors_in(*map(operator.call, self._tensors))))
        self._tensors = list(map(weakref.ref, alive))
        return alive

    def restore_all(self, *others: Any) -> None:
        with SetAside(self, None):
            alive = self._alive()
            for tensor in filterfalse(is_view, alive):  # a hook makes torch check a stale view
                keep_gradient_contiguous(tensor)
            for tensor in alive + tensors_in(*others):
                self._restore(tensor)
        self._tensors.clear()

    def spares(self, shape: Sequence[int], dtype: torch.dtype) -> bool:
        """Whether a convolution without gradients should write this map contiguous, and not mark it."""
        is_small = not self.marks_small_maps and math.prod(shape) <= SMALL_MAP
        return shape[2] == shape[3] == 1 or (is_small and dtype is torch.float32)

    def _give_up_marks(self, operands: list[Tensor]) -> bool:
        """In inference, restores every map if an op's operands are small, and if that is cheap."""
        if not self._is_inference or max(map(Tensor.numel, operands)) > SMALL_MAP:
            return False
        alive = self._alive()
        if sum(x.nbytes for x in alive) > MOST_GIVEN_UP or any(x.requires_grad for x in alive):
            return False
        self.marks_small_maps = False
        self.restore_all(operands)
        return True

    def may_pass_marks(self, marked: Iterable[Tensor]) -> bool:
        """A checkpoint runs its ops again later, on restored maps, and must get the same results.

        An autograd function's forward has gradients off, and its backward is out of sight.
        """
        return outer_pack_hook() is self.hook and (
            torch.is_grad_enabled() or not any(tensor.requires_grad for tensor in marked)
        )

    @never_compiled
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in QUERIES or is_traced_whole(function):
            return function(*args, **kwargs)
        if function is torch.conv2d:
            # This must not rest on the mode being on, or `save_memory` would change the rounding.
            x = args[0] if args else kwargs.get("input")
            is_ours = self._is_within_convolution or self.is_marked(x)
            if is_ours and (out := convolved(self, *args, **kwargs)) is not None:
                return out
        if not self._storages:
            return function(*args, **kwargs)
        operands = args[:1] if function in AS_ANOTHER else (*args, *kwargs.values())
        tensors = tensors_in(*operands)
        marked = list(map(self.is_marked, tensors))
        if not any(marked) or self._give_up_marks(tensors):
            return function(*args, **kwargs)
        cuts = marked == [True] and is_slicing(function, args) and self.may_pass_marks(tensors)
        if cuts and (slices := slices_for(tensors[0])) is not None:
            views = tensors_in(results := function(*args, **kwargs))
            slices.add(views)
            self._tensors += map(weakref.ref, views)
            return results
        is_alike = (
            (function in ALIKE_IN_ANY_LAYOUT or function in BETTER_WHEN_MARKED)
            and "out" not in kwargs
            and not (function is torch.conv2d and any(map(is_narrow_pointwise, tensors)))
            and not (function is torch.conv2d and is_within_stride(*args, **kwargs))
            and self.may_pass_marks(compress(tensors, marked))
        )
        others = list(compress(tensors, map(operator.not_, marked)))
        results = None
        if is_alike and all(map(_gives_contiguous_results, others)):
            results = BETTER_WHEN_MARKED.get(function, function)(*args, **kwargs)
        if results is None:
            for tensor in tensors:
                self._restore(tensor)
            return function(*args, **kwargs)
        for operand in others:
            keep_operands_gradient_contiguous(operand)
        for out in tensors_in(results):
            if all(out is not tensor for tensor in tensors) and (
                is_channels_last(out) or not out.is_contiguous()
            ):
                self.mark(out)
        return results


def convolved(
    layouts: Layouts | None, /, input: Tensor, weight: Tensor, bias: Tensor | None = None,
    stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1,
) -> Tensor | None:  # fmt: skip
    """`torch.conv2d` in our kernels, or None. The mode of `layouts` must be set aside."""
    with SetAside(None, current_recipes()):
        if not is_eager() or backend_and_rank(input) != ("cpu", 4):
            return None
        if not (is_strided(weight) and weight.ndim == 4 and set(conv.as_tuple(dilation)) == {1}):
            return None
        is_seen_channels_last = layouts.is_seen_channels_last if layouts else is_channels_last
        is_wanted = is_seen_channels_last(input) or is_seen_channels_last(weight)
        if not (layouts.may_pass_marks([input]) if layouts else is_wanted):
            return None
        if (window := conv.window_for(input, weight, bias, stride, padding, groups)) is None:
            return None
        shape = conv.output_shape(input, window, weight.shape[0])
        may_spare = not (is_wanted or torch.is_grad_enabled())
        if may_spare and layouts is not None and layouts.spares(shape, input.dtype):
            return conv.convolve_to_contiguous(input, weight, bias, window)
        out, _ = conv.convolve(input, weight, bias, window)
    if layouts is not None and not is_wanted and is_channels_last(out):
        layouts.mark(out)
    return out
