"""What a convolution's kernel takes from its layers where there are no gradients.

The weights are read anew in each call, unless the model is frozen. Then they are packed once.
"""

import copy
import operator
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn

from cdkernels._backends import instruction_set_is_portable
from cdkernels._internals import has_function_modes, parameter_of, recogniser_of, version_of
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
class _Plan:
    """Serves every call that has these settings, and tensors of the kinds that it `recognises`."""

    settings: tuple[Any, ...]
    recognises: Callable[..., bool]
    shape: tuple[int, ...]
    window: convolution.Window
    filters: Tensor | None  # what a frozen layer made of its weight; None for the weight itself


@dataclass(slots=True)
class _Prepared:
    """What a layer has made of its weight, while that had this address and version."""

    stamp: tuple[int, int]
    # A frozen layer keeps the weight's memory, so that no later weight can get its address.
    storage: UntypedStorage | None = None
    filters: dict[Any, Tensor] = field(default_factory=dict)  # a frozen layer's, by their form
    plan: _Plan | None = None  # of the last call


_prepared: Any = weakref.WeakKeyDictionary()  # by their layer


def forget_weights(layer: nn.Module) -> None:
    _prepared.pop(layer, None)


def _stamp(weight: Tensor) -> tuple[int, int]:
    return weight.data_ptr(), version_of(weight)


def _prepared_for(layer: nn.Module, weight: Tensor) -> _Prepared:
    stamp = _stamp(weight)
    if (known := _prepared.get(layer)) is None or known.stamp != stamp:
        known = _prepared[layer] = _Prepared(stamp)
    return known


def frozen_filters(
    layer: nn.Module, weight: Tensor, x: Tensor, window: convolution.Window
) -> Tensor:
    known, packs = _prepared_for(layer, weight), convolution.gains_by_packing(x, weight, window)
    if (filters := known.filters.get(form := (x.dtype, window.algorithm, packs))) is None:
        known.storage, cast = weight.untyped_storage(), convolution.as_filters(weight, x.dtype)
        filters = known.filters[form] = convolution.packed(cast, window) if packs else cast
    return filters


def _read(conv: nn.Conv2d, x: Tensor, norm: Sequence[Tensor], is_frozen: bool) -> Operands | None:
    weight, bias = parameter_of(conv, "weight"), parameter_of(conv, "bias")
    window = convolution.window_of_layer(conv, x, weight, bias)
    if window is None or (norm and norm[0].shape != weight.shape[:1]):
        return None
    if is_frozen:
        filters = frozen_filters(conv, weight, x, window)
    else:
        filters = convolution.as_filters(weight, x.dtype)
    shape = convolution.output_shape(x, window, weight.shape[0])
    bias = None if bias is None else dense_float(bias)
    return Operands(shape, window, filters, bias, list(map(dense_float, norm)))


def operands_of(conv: nn.Conv2d, x: Tensor, norm: Fixed | None, is_frozen: bool) -> Operands | None:
    """None where the kernel cannot compute norm(conv(x)).

    On a light model the time of `_read` shows, so a call that is like the last one repeats its plan.
    """
    weight, bias = parameter_of(conv, "weight"), parameter_of(conv, "bias")
    vectors = () if norm is None else (norm.mean, norm.variance, *norm.affine())
    tensors = (x, weight, *vectors) if bias is None else (x, weight, bias, *vectors)
    geometry = conv.stride, conv.padding, conv.dilation, conv.groups, conv.padding_mode
    context = is_frozen, has_function_modes(), instruction_set_is_portable()
    settings = geometry, len(tensors), context
    known = _prepared.get(conv)
    plan = None if known is None else known.plan
    if plan is not None and plan.settings == settings and plan.recognises(*tensors):
        if plan.filters is None:
            return Operands(plan.shape, plan.window, weight, bias, vectors)
        if known.stamp == _stamp(weight):
            return Operands(plan.shape, plan.window, plan.filters, bias, vectors)
    if (operands := _read(conv, x, vectors, is_frozen)) is None:
        return None
    shape, window, filters, *_ = operands
    # A plan hands on its tensors as they are. Nor would it notice another dtype for autocast.
    are_uncopied = all(map(operator.is_, (operands.bias, *operands.norm), (bias, *vectors)))
    if are_uncopied and (is_frozen or filters is weight) and not torch.is_autocast_enabled("cpu"):
        kept = None if filters is weight else filters
        settings = copy.deepcopy(settings)  # a stride may be a list, which its owner can change
        plan = _Plan(settings, recogniser_of(*tensors), shape, window, kept)
        _prepared_for(conv, weight).plan = plan
    return operands
