"""The activations of `ops._activations`, and their derivatives."""

import triton
import triton.language as tl

from cdkernels.ops._triton import relu

NONE, RELU, RELU6, LEAKY_RELU, PRELU, SILU, HARDSWISH, GELU = map(tl.constexpr, range(8))


@triton.jit
def _relu6(y):
    return tl.where(y > 6, 6.0, relu(y))


@triton.jit
def _normal_below(y):
    return 0.5 + 0.5 * tl.erf(y * 0.7071067811865476)


@triton.jit
def activated(y, slope, KIND: tl.constexpr):
    if KIND == RELU:
        y = relu(y)
    elif KIND == RELU6:
        y = _relu6(y)
    elif KIND == SILU:
        y = y * tl.sigmoid(y)
    elif KIND == HARDSWISH:
        y = y * _relu6(y + 3) * (1 / 6)
    elif KIND == GELU:
        y = y * _normal_below(y)
    elif KIND != NONE:
        y = tl.where(y > 0, y, y * slope)
    return y


@triton.jit
def behind(grad, y, slope, KIND: tl.constexpr):
    """The gradient of y, from the gradient of activated(y)."""
    if KIND == RELU:
        grad = tl.where(y <= 0, 0.0, grad)
    elif KIND == RELU6:
        grad = tl.where((y <= 0) | (y >= 6), 0.0, grad)
    elif KIND == SILU:
        gate = tl.sigmoid(y)
        grad = grad * gate * (1 + y * (1 - gate))
    elif KIND == HARDSWISH:
        grad = tl.where(y <= -3, 0.0, tl.where(y >= 3, grad, grad * (y * (1 / 3) + 0.5)))
    elif KIND == GELU:
        grad = grad * (_normal_below(y) + y * 0.3989422804014327 * tl.exp(-0.5 * y * y))
    elif KIND != NONE:
        grad = tl.where(y > 0, grad, grad * slope)
    return grad
