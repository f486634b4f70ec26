"""Slices of a marked map, which must still share their memory once it is contiguous. See `layouts`."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_CUTS = {Tensor.split, Tensor.chunk, Tensor.narrow, torch.split, torch.chunk, torch.narrow}


def is_slicing(function: Any, args: tuple[Any, ...]) -> bool:
    """Whether the call gives views that have the rank and the strides of its first argument."""
    if function is not Tensor.__getitem__:
        return function in _CUTS
    parts = args[1] if type(args[1]) is tuple else (args[1],)
    return all(part is Ellipsis or (type(part) is slice and part.step is None) for part in parts)


class Slices:
    """A dense channels-last map and its views. It lives on their storage, so it holds them weakly."""

    def __init__(self, whole: Tensor) -> None:
        self._shape, self._strides = whole.shape, whole.stride()
        self._members = [weakref.ref(whole)]

    def add(self, views: Iterable[Tensor]) -> None:
        self._members += map(weakref.ref, views)

    def whole(self, member: Tensor) -> Tensor:
        return member.detach().as_strided(self._shape, self._strides, 0)

    def move(self, asked: Tensor, copy: Tensor) -> None:
        """Moves `asked`, and every other member that is alive, to a contiguous copy of the whole."""
        members = {id(x): x for x in (asked, *(alive() for alive in self._members))}
        self._members.clear()
        for member in members.values():
            if member is not None:
                offset = self._contiguous_offset(int(member.storage_offset()))
                member.data = copy.as_strided(member.shape, copy.stride(), offset)

    def _contiguous_offset(self, offset: int) -> int:
        _, channels, height, width = self._shape
        pixel, channel = divmod(offset, channels)
        image, pixel = divmod(pixel, height * width)
        return (image * channels + channel) * height * width + pixel


def slices_of(x: Tensor) -> Slices | None:
    return getattr(x.untyped_storage(), "cdkernels_slices", None)


def slices_for(x: Tensor) -> Slices | None:
    """Those that a marked map's slices join. None unless it is a whole map, or a slice of one."""
    if slices_of(x) is None and x.ndim == 4 and x.is_contiguous(memory_format=torch.channels_last):
        vars(x.untyped_storage())["cdkernels_slices"] = Slices(x)
    return slices_of(x)
