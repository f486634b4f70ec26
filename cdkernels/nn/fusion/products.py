"""Gives a linear layer to the pointwise convolution's kernel, where that beats torch's product."""

from typing import Any

import torch
from torch import Tensor, nn

from cdkernels._internals import SetAside, has_children, weight_and_bias
from cdkernels.nn.fusion.inference import frozen_filters
from cdkernels.nn.fusion.passes import state
from cdkernels.ops.conv import linear


def of_tensors(x: Any, weight: Any, bias: Any = None) -> Tensor | None:
    """`F.linear`, or None where torch should compute it."""
    with SetAside(state.layouts, state.recipes):
        if not linear.gains(x, weight, bias):
            return None
    x = x.contiguous()  # in sight of both modes, as torch's own copy would be
    with SetAside(state.layouts, state.recipes):
        return linear.linear(x, weight, bias)


def of_layer(layer: nn.Linear, x: Any) -> Tensor | None:
    if has_children(layer):  # a parametrization runs at each read of the weight
        return None
    weight, bias = weight_and_bias(layer)
    workspace = state.workspace
    if workspace is None or not workspace.is_frozen or torch.is_grad_enabled():
        return of_tensors(x, weight, bias)
    with SetAside(state.layouts, None):
        if not linear.gains(x, weight, bias):
            return None
        filters = frozen_filters(layer, linear.as_map(weight), x, linear.POINTWISE)
        return linear.product(x.contiguous(), filters, bias, len(weight))
