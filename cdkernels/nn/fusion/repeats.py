"""Repeats a layer's last call in inference, without deciding anything again.

On one image, the decisions of `Pending.run` take as long as a light layer's kernel. All that they
rest on is listed in `_facts`.
"""

import copy
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cdkernels._backends import instruction_set_is_portable
from cdkernels._internals import (
    is_only_function_mode,
    recogniser_of,
    weight_and_bias,
    without_function_modes,
)
from cdkernels.nn.fusion.inference import per_channel, prepared, prepared_for, stamp_of
from cdkernels.nn.fusion.layouts import Layouts, is_channels_last
from cdkernels.nn.fusion.passes import PATTERNS, active_layouts, note, state
from cdkernels.ops import conv as convolution


@dataclass(slots=True)
class _Plan:
    """Serves every call that has these settings, and tensors of the kinds that it `recognises`."""

    settings: tuple[Any, ...]
    recognises: Callable[..., bool]
    shape: tuple[int, ...]
    window: convolution.Window
    filters: Tensor | None  # what a frozen layer made of its weight; None for the weight itself
    is_channels_last: bool  # of the output
    marks: bool


def _facts(pending: Any, layouts: Layouts | None, is_frozen: bool) -> tuple[Any, ...]:
    """The weight, the bias and the norm's vectors. Then all tensors of the call, and all else about it."""
    x, conv, norm, residual = pending.x, pending.conv, pending.norm, pending.residual
    weight, bias = weight_and_bias(conv)
    vectors = () if norm is None else (norm.mean, norm.variance, *norm.affine())
    tensors = [x, weight, *vectors]
    if bias is not None:
        tensors.append(bias)
    if residual is not None and residual is not x:
        tensors.append(residual)
    leads = pending.residual_leads
    settings = (
        (conv.stride, conv.padding, conv.dilation, conv.groups, conv.padding_mode),
        (len(tensors), bias is None, residual is None, leads),
        layouts
        and (layouts.marks_small_maps, layouts.is_marked(x), leads and layouts.is_marked(residual)),
        (is_frozen, instruction_set_is_portable()),
    )
    return weight, bias, vectors, tensors, settings


def _remember(pending: Any, out: Tensor, layouts: Layouts | None, is_frozen: bool) -> None:
    """A plan hands on its tensors as they are. Nor would it notice another dtype for autocast."""
    if pending.inferred is None or torch.is_autocast_enabled("cpu"):
        return
    weight, bias, vectors, tensors, settings = _facts(pending, layouts, is_frozen)
    taken, written = pending.inferred
    filters = None if taken.filters is weight else taken.filters
    are_uncopied = all(map(operator.is_, (written, taken.bias, *taken.norm), (out, bias, *vectors)))
    if are_uncopied and (is_frozen or filters is None):
        settings = copy.deepcopy(settings)  # a stride may be a list, which its owner can change
        marks = layouts is not None and layouts.is_marked(out)
        plan = _Plan(
            settings,
            recogniser_of(*tensors),
            taken.shape,
            taken.window,
            filters,
            is_channels_last(out),
            marks,
        )
        prepared_for(pending.conv, weight).plan = plan


def run_or_repeat(pending: Any, activation: int, slopes: Any) -> Tensor:
    """`pending.run`, for a convolution on the CPU that needs no gradient and moves no statistics."""
    workspace, norm, residual = state.workspace, pending.norm, pending.residual
    if workspace is None or state.recipes is not None or not is_only_function_mode(state.layouts):
        return pending.run(activation, slopes)
    with without_function_modes():
        layouts, known = active_layouts(), prepared.get(pending.conv)
        if known is not None and (plan := known.plan) is not None:
            weight, bias, vectors, tensors, settings = _facts(pending, layouts, workspace.is_frozen)
            has_filters = plan.filters is None or known.stamp == stamp_of(weight)
            if has_filters and plan.settings == settings and plan.recognises(*tensors):
                out = workspace.new_map(plan.shape, pending.x, plan.is_channels_last)
                convolution.convolve_into(
                    out, pending.x, plan.window, weight if plan.filters is None else plan.filters, bias,
                    vectors, norm.eps if norm else 0.0, residual, activation, per_channel(slopes, out),
                )  # fmt: skip
                if norm is not None:
                    note(pending.owner, PATTERNS[residual is not None][activation])
                if layouts is not None and plan.marks:
                    layouts.mark(out)
                return out
    out = pending.run(activation, slopes)
    with without_function_modes():
        _remember(pending, out, layouts, workspace.is_frozen)
    return out
