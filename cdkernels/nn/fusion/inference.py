"""What a convolution's kernel takes from its layers where there are no gradients.

The weights are read anew in each call, unless the model is frozen. Then they are packed once.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn

from cdkernels._internals import version_of, weight_and_bias
from cdkernels.ops import conv as convolution
from cdkernels.ops._tensors import dense_float


@dataclass(slots=True)
class Fixed:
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

    def affine(self) -> tuple[Tensor, Tensor]:
        return (
            torch.ones_like(self.mean) if self.weight is None else self.weight,
            torch.zeros_like(self.mean) if self.bias is None else self.bias,
        )


class Operands(NamedTuple):
    """The shape of the output, and then the arguments of `convolve_into` that follow x."""

    shape: tuple[int, ...]
    window: convolution.Window
    filters: Tensor
    bias: Tensor | None
    norm: Sequence[Tensor]


@dataclass(slots=True)
class Prepared:
    """What a layer has made of its weight, while that had this address and version."""

    stamp: tuple[int, int]
    # A frozen layer keeps the weight's memory, so that no later weight can get its address.
    storage: UntypedStorage | None = None
    filters: dict[Any, Tensor] = field(default_factory=dict)  # a frozen layer's, by their form
    plan: Any = None  # of the last call, for `repeats`


prepared: Any = weakref.WeakKeyDictionary()  # by their layer


def forget_weights(layer: nn.Module) -> None:
    prepared.pop(layer, None)


def stamp_of(weight: Tensor) -> tuple[int, int]:
    return weight.data_ptr(), version_of(weight)


def prepared_for(layer: nn.Module, weight: Tensor) -> Prepared:
    stamp = stamp_of(weight)
    if (known := prepared.get(layer)) is None or known.stamp != stamp:
        known = prepared[layer] = Prepared(stamp)
    return known


def frozen_filters(
    layer: nn.Module, weight: Tensor, x: Tensor, window: convolution.Window
) -> Tensor:
    known, packs = prepared_for(layer, weight), convolution.gains_by_packing(x, weight, window)
    form = x.dtype, window.algorithm, packs, weight.shape, weight.stride()
    if (filters := known.filters.get(form)) is None:
        known.storage, cast = weight.untyped_storage(), convolution.as_filters(weight, x.dtype)
        filters = known.filters[form] = convolution.packed(cast, window) if packs else cast
    return filters


def operands_of(conv: nn.Conv2d, x: Tensor, norm: Fixed | None, is_frozen: bool) -> Operands | None:
    """None where the kernel cannot compute norm(conv(x))."""
    vectors = () if norm is None else (norm.mean, norm.variance, *norm.affine())
    weight, bias = weight_and_bias(conv)
    window = convolution.window_of_layer(conv, x, weight, bias)
    if window is None or (vectors and vectors[0].shape != weight.shape[:1]):
        return None
    if is_frozen:
        filters = frozen_filters(conv, weight, x, window)
    else:
        filters = convolution.as_filters(weight, x.dtype)
    shape = convolution.output_shape(x, window, weight.shape[0])
    bias = None if bias is None else dense_float(bias)
    return Operands(shape, window, filters, bias, list(map(dense_float, vectors)))


def per_channel(slopes: Tensor | float | None, x: Tensor) -> Any:
    if isinstance(slopes, Tensor):
        return dense_float(slopes.expand(x.shape[1]))
    return None if slopes is None else x.new_full((x.shape[1],), slopes, dtype=torch.float32)
