"""What a convolution needs where there are no gradients: folded weights, and memory for its map."""

import weakref
from typing import Any, NamedTuple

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

    def scale_and_shift(self, bias_before: Tensor | None) -> tuple[Tensor, Tensor]:
        scale = (self.variance.double() + self.eps).rsqrt()
        scale = scale if self.weight is None else scale * self.weight
        shift = scale * (-self.mean if bias_before is None else bias_before.double() - self.mean)
        return scale.float(), (shift if self.bias is None else shift + self.bias).float()


def forget_frozen(module: nn.Module) -> None:
    _frozen.pop(module, None)


class Workspace:
    """Serves one forward pass. `frozen` is its model, if the user has said that the weights stay.

    Fresh memory is slow, since the system must clear it. So a map that nothing refers to any more gives
    its memory to a later one, and a frozen model keeps those buffers for its next call.
    """

    def __init__(self, frozen: nn.Module | None) -> None:
        self._model = frozen
        # By their size, each with its address. A call in another thread finds none, and makes its own.
        self._storages: dict[int, list[tuple[UntypedStorage, int]]] = (
            {} if frozen is None else _frozen.pop(frozen, {})
        )

    def folded(
        self, conv: nn.Conv2d, weight: Tensor, bias: Tensor | None, norm: Fixed | None,
        x: Tensor, window: convolution.Window,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:  # fmt: skip
        """The filters, scale and shift."""
        known = {} if self._model is None else _frozen.setdefault(conv, {})
        packs = self._model is not None and convolution.has_few_tiles(x, window)
        version = weight.is_inference() or version_of(weight)
        stamp = weight.data_ptr(), version, id(norm and norm.mean)
        if (kept := known.get(form := (window.algorithm, x.dtype, packs))) is None or kept[
            0
        ] != stamp:
            shift = None if bias is None else dense_float(bias)
            terms = norm.scale_and_shift(bias) if norm else (None, shift)
            weight = weight.to(x.dtype)
            filters = (
                convolution.filters_for_few_tiles(weight)
                if packs
                else convolution.filters_of(weight, window.algorithm)
            )
            kept = known[form] = stamp, (filters, *terms)
        return kept[1]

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
        if self._held_bytes() + size > MOST_KEPT:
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

    def _held_bytes(self) -> int:
        return sum(size * len(buffers) for size, buffers in self._storages.items())

    def _keep_buffers(self, are_free: bool) -> None:
        for buffers in self._storages.values():
            buffers[:] = [buffer for buffer in buffers if is_only_reference(buffer[0]) == are_free]
