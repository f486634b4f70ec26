"""What a convolution needs where there are no gradients: folded weights, and memory for its map."""

import operator
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn

from cdkernels._internals import is_only_reference, version_of
from cdkernels.ops import conv as convolution
from cdkernels.ops._tensors import dense_float

MOST_KEPT = 256 << 20  # bytes of buffers

# By a frozen module: a convolution's folded weights, or the buffers of a model's last call.
_frozen: Any = weakref.WeakKeyDictionary()


class Fixed(NamedTuple):
    """A norm that uses its running statistics."""

    weight: Tensor | None
    bias: Tensor | None
    mean: Tensor
    variance: Tensor
    eps: float

    def learns(self) -> bool:
        return any(
            vector is not None and vector.requires_grad for vector in (self.weight, self.bias)
        )

    def scale_and_shift(self, bias_before: Tensor | None) -> tuple[Tensor, Tensor]:
        scale = (self.variance.double() + self.eps).rsqrt()
        scale = scale if self.weight is None else scale * self.weight
        shift = scale * (-self.mean if bias_before is None else bias_before.double() - self.mean)
        return scale.float(), (shift if self.bias is None else shift + self.bias).float()


class _Folded:
    """What has been made of one convolution's weights, while they have this stamp."""

    def __init__(self, stamp: tuple[int, int]) -> None:
        self.stamp = stamp
        self._filters: dict[tuple[torch.dtype, int, bool], Tensor] = {}
        self._last_terms: Any = None

    def filters(self, weight: Tensor, dtype: torch.dtype, algorithm: int, packs: bool) -> Tensor:
        if (form := (dtype, algorithm, packs)) not in self._filters:
            cast = weight.to(dtype)
            self._filters[form] = (
                convolution.filters_for_few_tiles(cast)
                if packs
                else convolution.filters_of(cast, algorithm)
            )
        return self._filters[form]

    def terms(self, bias: Tensor | None, norm: Fixed | None) -> tuple[Tensor | None, Tensor | None]:
        """The scale and shift. Each call may bring another norm, such as one camera's."""
        if norm is None:
            return None, None if bias is None else dense_float(bias)
        sources, last = (bias, *norm), self._last_terms
        if last is None or not all(map(operator.is_, sources, last[0])):
            last = self._last_terms = sources, norm.scale_and_shift(bias)
        return last[1]


def forget_frozen(module: nn.Module) -> None:
    _frozen.pop(module, None)


class Workspace:
    """Serves one forward pass. `frozen` is its model, if the user has said that the weights stay.

    Fresh memory is slow, since the system must clear it. So a map that nothing refers to any more gives
    its memory to a later one, and a frozen model keeps those buffers for its next call.
    """

    def __init__(self, frozen: nn.Module | None) -> None:
        self._model, self._most_in_use = frozen, 0
        # By their size, each with its address. A call in another thread finds none, and makes its own.
        self._storages: dict[int, list[tuple[UntypedStorage, int]]] = (
            {} if frozen is None else _frozen.pop(frozen, {})
        )

    def folded(
        self, conv: nn.Conv2d, weight: Tensor, bias: Tensor | None, norm: Fixed | None,
        x: Tensor, window: convolution.Window,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:  # fmt: skip
        """The filters, scale and shift."""
        stamp = weight.data_ptr(), version_of(weight)
        if self._model is None:
            known = _Folded(stamp)
        elif (known := _frozen.get(conv)) is None or known.stamp != stamp:
            known = _frozen[conv] = _Folded(stamp)
        packs = self._model is not None and convolution.has_few_tiles(x, window)
        return known.filters(weight, x.dtype, window.algorithm, packs), *known.terms(bias, norm)

    def new_map(self, shape: tuple[int, ...], like: Tensor) -> Tensor:
        """Uninitialised, and channels-last."""
        rows, channels, height, width = shape
        strides = height * width * channels, 1, width * channels, channels
        size = rows * strides[0] * like.itemsize
        for storage, address in self._storages.setdefault(size, []):
            # `resize_` and `share_memory_` move a storage, and another process may then read it.
            if is_only_reference(storage) and storage.data_ptr() == address:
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
                _frozen[self._model] = self._storages

    def _limit(self, wanted: int) -> float:
        """Without the user's word, spare buffers take about what torch's separate norms would."""
        if self._model is not None:
            return MOST_KEPT
        in_use = [
            size
            for size, own in self._storages.items()
            for storage, _ in own
            if not is_only_reference(storage)
        ]
        self._most_in_use = max(self._most_in_use, sum(in_use) + wanted)
        return min(MOST_KEPT, 1.4 * self._most_in_use)

    def _held_bytes(self) -> int:
        return sum(size * len(buffers) for size, buffers in self._storages.items())

    def _keep_buffers(self, are_free: bool) -> None:
        for buffers in self._storages.values():
            buffers[:] = [buffer for buffer in buffers if is_only_reference(buffer[0]) == are_free]
