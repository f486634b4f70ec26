"""What a fused forward calls: its guards, and the norm with its add and ReLU."""

import operator
from typing import Any

import torch
from torch import Tensor, nn

from cdkernels._backends import select
from cdkernels._internals import child_of, is_called_plainly, overrides_convolution
from cdkernels.nn.dsbn import (
    DOMAIN_NAMES,
    _normalize,
    _NormLayer,
    is_plain_norm,
    is_plain_norm_class,
    timm_activation,
)
from cdkernels.ops import conv as convolution
from cdkernels.ops._replay import note_plain_norm

_PRODUCERS = (nn.Conv1d.forward, nn.Conv2d.forward, nn.Linear.forward)
_ADDS = {"add": operator.add, "iadd": operator.iadd, "radd": lambda out, residual: residual + out}


def original_class(module: nn.Module) -> Any:
    return getattr(type(module), "_fused_from", type(module))


def is_norm_class(kind: type) -> bool:
    forward = getattr(kind, "forward", None)
    return is_plain_norm_class(kind) or forward is _NormLayer.forward or forward is probed_forward


def is_sequence_class(kind: Any) -> bool:
    kind = getattr(kind, "_fused_from", kind)
    return issubclass(kind, nn.Sequential) and kind.forward is nn.Sequential.forward


def is_producer_class(kind: type) -> bool:
    """Whether its output is always a new tensor."""
    return getattr(kind, "forward", None) in _PRODUCERS


def is_norm(module: Any) -> bool:
    kind = type(module)
    return (kind is nn.BatchNorm2d or is_norm_class(kind)) and is_called_plainly(module)


def is_sequence(module: Any, length: int) -> bool:
    return is_sequence_class(type(module)) and len(module) == length and is_called_plainly(module)


def is_producer(module: Any) -> bool:
    return is_producer_class(type(module)) and is_called_plainly(module)


def is_exactly(module: Any, kind: Any) -> bool:
    return type(module) is kind and is_called_plainly(module)


def unpacked(values: Any, count: int) -> tuple[Any, ...]:
    if len(values := tuple(values)) != count:
        raise ValueError(f"expected {count} values to unpack, got {len(values)}")
    return values


def _fused_backend(x: Any) -> str | None:
    """None where the reference would run, as in an export: torch's own layer serves better there."""
    if type(x) is not Tensor or not x.is_floating_point():
        return None
    if (backend := select(x)) == "reference":
        note_plain_norm()
        return None
    return backend if x.numel() > 0 else None


def _fused(norm: Any, x: Any, residual: Tensor | None, relu: bool) -> Tensor | None:
    """None where the norm must be called as it is."""
    if isinstance(norm, _NormLayer):
        if type(x) is not Tensor or (norm.relu and residual is not None):
            return None
        return norm._normalize(x, residual, relu or norm.relu)
    if type(norm).forward is not probed_forward:
        backend = _fused_backend(x)
        return _normalize([norm], x, residual, relu, None, backend) if backend else None
    names = [name for name in DOMAIN_NAMES if hasattr(norm, name)] if norm.training else ["BN_T"]
    branches = [child_of(norm, name) for name in names]
    is_usual = all(is_plain_norm(branch) and branch.eps == branches[0].eps for branch in branches)
    if not is_usual or type(x) is not Tensor or x.numel() == 0 or x.shape[0] % len(branches):
        return None
    return _normalize(branches, x, residual, relu, None)


def normalize(norm: Any, x: Any, relu: bool) -> Tensor:
    if (out := _fused(norm, x, None, relu)) is not None:
        return out
    return torch.relu_(norm(x)) if relu else norm(x)


def normalize_and_add(norm: Any, x: Any, residual: Any, form: str, relu: bool) -> Tensor:
    """`form` names the original's operator. Under "radd", the sum had the residual's layout."""
    alike = type(x) is Tensor and type(residual) is Tensor and not torch.jit.is_tracing()
    alike = alike and x.shape == residual.shape and x.dtype is residual.dtype
    alike = alike and x.device == residual.device
    alike = alike and (form != "radd" or x.stride() == residual.stride())
    if alike and (out := _fused(norm, x, residual, relu)) is not None:
        return out
    out = _ADDS[form](norm(x), residual)
    return torch.relu_(out) if relu else out


def call(layer: Any, x: Any) -> Any:
    """layer(x). Where that is a plain convolution that Winograd's algorithm does faster, by it."""
    if type(layer) is not nn.Conv2d or layer.kernel_size != (3, 3) or type(x) is not Tensor:
        return layer(x)
    if torch.compiler.is_compiling() or select(x) != "cpu":
        return layer(x)
    is_plain = is_producer(layer) and not overrides_convolution(layer)
    if (
        is_plain
        and convolution.supports_layer(layer)
        and convolution.supports_input(x, layer.weight, layer.bias)
    ):
        return convolution.convolve(x, layer.weight, layer.bias)
    return layer(x)


def relu_after(layers: list[Any], index: int) -> int | None:
    """The place of the ReLU that can join the layer at `index`, if that is a norm."""
    if not is_norm(layers[index]):
        return None
    for later in range(index + 1, len(layers)):
        if not is_exactly(layers[later], nn.Identity):
            return later if is_exactly(layers[later], nn.ReLU) else None
    return None


def sequence_forward(self: nn.Sequential, input: Any) -> Any:
    """Looks ahead at each call, since a sequence can be sliced and appended to."""
    layers, done = list(self), 0
    for index, layer in enumerate(layers):
        if index < done:
            continue
        if (relu := relu_after(layers, index)) is None:
            input = call(layer, input)
        else:
            input, done = normalize(layer, input, True), relu + 1
    return input


def probed_forward(self: nn.Module, x: Any) -> Tensor:
    """For the IDM authors' own DSBN classes."""
    out = _fused(self, x, None, False)
    return original_class(self).forward(self, x) if out is None else out


def timm_forward(self: Any, x: Any) -> Tensor:
    """For timm's `BatchNormAct2d`."""
    if timm_activation(self) is nn.ReLU and _fused_backend(x):
        return _normalize([self], x, None, True, None)
    return original_class(self).forward(self, x)
