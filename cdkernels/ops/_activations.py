"""The activations that kernels apply. csrc/common/runtime.h numbers them alike."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional

NONE, RELU, RELU6, LEAKY_RELU, PRELU, SILU, HARDSWISH, GELU = range(8)


def _sloped(y: Tensor, slopes: Tensor) -> Tensor:
    return y.where(y > 0, (y * slopes.view(-1, *[1] * (y.dim() - 2))).to(y.dtype))


# Each one's name and reference. Leaky ReLU and PReLU take a slope for each channel, and PReLU learns them.
ACTIVATIONS: list[tuple[str, Callable[..., Tensor]]] = [
    ("", lambda y: y),
    ("ReLU", functional.relu),
    ("ReLU6", functional.relu6),
    ("leaky ReLU", _sloped),
    ("PReLU", _sloped),
    ("SiLU", functional.silu),
    ("hardswish", functional.hardswish),
    ("GELU", functional.gelu),
]


def activated(y: Tensor, activation: int, slopes: Any = None) -> Tensor:
    function = ACTIVATIONS[activation][1]
    return function(y, slopes) if function is _sloped else function(y)
