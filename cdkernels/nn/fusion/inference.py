"""What a convolution's kernel takes from its layers where there are no gradients.

The weights are read anew in each call, unless the model is frozen. Then they are packed once.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import has_torch_function

from cdkernels._backends import instruction_set_is_portable
from cdkernels._internals import is_observed, parameter_of, version_of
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
    norm: Sequence[Tensor] = ()
    eps: float = 0.0


@dataclass(slots=True)
class _Prepared:
    """What a frozen layer has made of its weight, while that had this address and version."""

    stamp: tuple[int, int]
    filters: dict[Any, Tensor] = field(default_factory=dict)  # by their form
    # The last call's description, its operands, and the objects whose ids describe it, which are kept
    # so that no other gets such an id. They are one tuple, since another thread may replace them.
    last_call: tuple[Any, Operands | None, Any] = None, None, None


_prepared: Any = weakref.WeakKeyDictionary()  # by their layer


def forget_weights(layer: nn.Module) -> None:
    _prepared.pop(layer, None)


def _prepared_for(layer: nn.Module, weight: Tensor) -> _Prepared:
    stamp = weight.data_ptr(), version_of(weight)
    if (known := _prepared.get(layer)) is None or known.stamp != stamp:
        known = _prepared[layer] = _Prepared(stamp)
    return known


def frozen_filters(
    layer: nn.Module, weight: Tensor, x: Tensor, window: convolution.Window
) -> Tensor:
    known, packs = _prepared_for(layer, weight), convolution.gains_by_packing(x, weight, window)
    if (filters := known.filters.get(form := (x.dtype, window.algorithm, packs))) is None:
        cast = convolution.as_filters(weight, x.dtype)
        filters = known.filters[form] = convolution.packed(cast, window) if packs else cast
    return filters


def _read(conv: nn.Conv2d, x: Tensor, norm: Fixed | None, is_frozen: bool) -> Operands | None:
    weight, bias = parameter_of(conv, "weight"), parameter_of(conv, "bias")
    if (window := convolution.window_of_layer(conv, x, weight, bias)) is None:
        return None
    shape = convolution.output_shape(x, window, outputs := weight.shape[0])
    if is_frozen:
        filters = frozen_filters(conv, weight, x, window)
    else:
        filters = convolution.as_filters(weight, x.dtype)
    bias = None if bias is None else dense_float(bias)
    if norm is None:
        return Operands(shape, window, filters, bias)
    if norm.mean.shape != (outputs,):
        return None
    vectors = list(map(dense_float, (norm.mean, norm.variance, *norm.affine())))
    return Operands(shape, window, filters, bias, vectors, norm.eps)


def operands_of(conv: nn.Conv2d, x: Tensor, norm: Fixed | None, is_frozen: bool) -> Operands | None:
    """None where the kernel cannot compute norm(conv(x))."""
    weight = parameter_of(conv, "weight")
    # `window_for` asks about these too, so what it says under any of them is not remembered.
    if (
        not is_frozen
        or torch.is_autocast_enabled("cpu")
        or is_observed()
        or instruction_set_is_portable()
        or has_torch_function((x, weight))
    ):
        return _read(conv, x, norm, is_frozen)
    # On one image, the time of `_read` shows. So a frozen layer remembers its last call's operands.
    geometry = conv.stride, conv.padding, conv.dilation, conv.groups, conv.padding_mode
    vectors, eps = [parameter_of(conv, "bias")], None
    if norm is not None:
        vectors += norm.mean, norm.variance, norm.weight, norm.bias
        eps = norm.eps
    call, known = (x.shape, x.dtype, geometry, eps, *map(id, vectors)), _prepared_for(conv, weight)
    last_call, operands, _ = known.last_call
    if last_call != call:
        operands = _read(conv, x, norm, is_frozen)
        # A copy in float32 would miss a later change, as when a norm's statistics are estimated anew.
        if all(vector is None or dense_float(vector) is vector for vector in vectors):
            known.last_call = call, operands, vectors
    return operands
