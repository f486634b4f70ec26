"""Memory for the maps that convolutions write where there are no gradients."""

import contextlib
import weakref
from typing import Any

from torch import Tensor, UntypedStorage, nn

from cdkernels._internals import references_to

MOST_KEPT = 256 << 20  # bytes of buffers
SMALLEST_KEPT = 1 << 18  # the allocator has a smaller one at hand, sooner than we find ours

# The buffers of the last frozen call, by its model, with which they die. Any frozen model may take them.
_kept: Any = weakref.WeakKeyDictionary()


def forget_buffers(model: nn.Module) -> None:
    _kept.pop(model, None)


class Workspace:
    """Serves one forward pass. `frozen` is its model, if the user has said that the weights stay.

    Fresh memory is slow, since the system must clear it. So a map that nothing refers to any more gives
    its memory to a later one, and a frozen model leaves those buffers for the next frozen call.
    """

    def __init__(self, frozen: nn.Module | None) -> None:
        self._model, self._most_in_use = frozen, 0
        self.is_frozen = frozen is not None
        # By their size, each with its address. A call in another thread finds none, and makes its own.
        self._storages: dict[int, list[tuple[UntypedStorage, int]]] = {}
        if self.is_frozen:
            with contextlib.suppress(KeyError):
                _, self._storages = _kept.popitem()

    def new_map(
        self, shape: tuple[int, ...], like: Tensor, is_channels_last: bool = True
    ) -> Tensor:
        """Uninitialised. Only small maps are asked for contiguous."""
        if not is_channels_last:
            return like.new_empty(shape)
        rows, channels, height, width = shape
        strides = height * width * channels, 1, width * channels, channels
        size = rows * strides[0] * like.itemsize
        if size < SMALLEST_KEPT:
            return like.new_empty_strided(shape, strides)
        for storage, address in self._storages.setdefault(size, []):
            # `resize_` and `share_memory_` move a storage, and another process may then read it.
            if not references_to(storage) and storage.data_ptr() == address:
                vars(storage).clear()  # of its layout's mark
                return like.new_empty(0).set_(storage, 0, shape, strides)
        if self._held_bytes() + size > self._limit(size):
            self._keep_buffers(are_free=False)
        out = like.new_empty_strided(shape, strides)
        self._storages[size].append((out.untyped_storage(), out.data_ptr()))
        return out

    def close(self) -> None:
        """Whatever is still in use now belongs to the caller."""
        if self._model is not None:
            self._keep_buffers(are_free=True)
            if self._held_bytes() <= MOST_KEPT:
                _kept[self._model] = self._storages

    def _limit(self, wanted: int) -> float:
        """Without the user's word, spare buffers take about what torch's separate norms would."""
        if self._model is not None:
            return MOST_KEPT
        in_use = [
            size
            for size, own in self._storages.items()
            for storage, _ in own
            if references_to(storage)
        ]
        self._most_in_use = max(self._most_in_use, sum(in_use) + wanted)
        return min(MOST_KEPT, 1.4 * self._most_in_use)

    def _held_bytes(self) -> int:
        return sum(size * len(buffers) for size, buffers in self._storages.items())

    def _keep_buffers(self, are_free: bool) -> None:
        for buffers in self._storages.values():
            buffers[:] = [
                buffer for buffer in buffers if (not references_to(buffer[0])) == are_free
            ]
