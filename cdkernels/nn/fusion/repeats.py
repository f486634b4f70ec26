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
from torch import Tensor, nn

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
from cdkernels.ops._tensors import dense_float, memory_format
from cdkernels.ops.dsbn.passes import dsbn_forward


@dataclass(slots=True)
class _Plan:
    """Serves every call that has these settings, and tensors of the kinds that it `recognises`."""

    settings: tuple[Any, ...]
    recognises: Callable[..., bool]
    shape: tuple[int, ...]
    window: convolution.Window | None  # None for a norm alone
    filters: Tensor | None  # what a frozen layer made of its weight; None for the weight itself
    is_channels_last: bool  # of the output
    marks: bool


def _facts(pending: Any, layouts: Layouts | None, is_frozen: bool) -> tuple[Any, ...]:
    """The weight, the bias and the norm's vectors. Then all tensors of the call, and all else about it."""
    x, conv, norm, residual = pending.x, pending.conv, pending.norm, pending.residual
    weight, bias = (None, None) if conv is None else weight_and_bias(conv)
    vectors = () if norm is None else (norm.mean, norm.variance, *norm.affine())
    tensors = [x, *vectors] if conv is None else [x, weight, *vectors]
    if bias is not None:
        tensors.append(bias)
    if residual is not None and residual is not x:
        tensors.append(residual)
    leads = pending.residual_leads
    settings = (
        conv is None or (conv.stride, conv.padding, conv.dilation, conv.groups, conv.padding_mode),
        (len(tensors), bias is None, residual is None, leads),
        (pending.combine is operator.iadd, pending.takes_new_strides),
        layouts
        and (layouts.marks_small_maps, layouts.is_marked(x), leads and layouts.is_marked(residual)),
        (is_frozen, instruction_set_is_portable()),
    )
    return weight, bias, vectors, tensors, settings


def _remember(
    layer: nn.Module, pending: Any, out: Tensor, layouts: Layouts | None, is_frozen: bool
) -> None:
    """A plan hands on its tensors as they are. Nor would it notice another dtype for autocast."""
    is_norm_alone = pending.conv is None and pending.residual is None
    if not (is_norm_alone or pending.inferred) or torch.is_autocast_enabled("cpu"):
        return
    weight, bias, vectors, tensors, settings = _facts(pending, layouts, is_frozen)
    if is_norm_alone:
        window, filters = None, None
        layout = memory_format(x := pending.x)
        written = torch.empty_like(x, memory_format=layout)
        is_uncopied = x.is_contiguous(memory_format=layout) and written.stride() == out.stride()
        may_repeat = is_uncopied and all(dense_float(v) is v for v in vectors)
    else:
        taken, written = pending.inferred
        window, filters = taken.window, None if taken.filters is weight else taken.filters
        uncopied = map(operator.is_, (written, taken.bias, *taken.norm), (out, bias, *vectors))
        may_repeat = all(uncopied) and (is_frozen or filters is None)
    if may_repeat:
        prepared_for(layer, tensors[1]).plan = _Plan(
            copy.deepcopy(settings),  # a stride may be a list, which its owner can change
            recogniser_of(*tensors),
            tuple(out.shape),
            window,
            filters,
            is_channels_last(out),
            layouts is not None and layouts.is_marked(out),
        )


def run_or_repeat(pending: Any, activation: int, slopes: Any) -> Tensor:
    """`pending.run`, for steps on the CPU that need no gradient and move no statistics."""
    workspace, x, norm, residual = state.workspace, pending.x, pending.norm, pending.residual
    layer = pending.owner if pending.conv is None else pending.conv
    is_watched = state.recipes is not None or not is_only_function_mode(state.layouts)
    if workspace is None or is_watched or type(layer) is Tensor:
        return pending.run(activation, slopes)
    with without_function_modes():
        layouts, known = active_layouts(), prepared.get(layer)
        if known is not None and (plan := known.plan) is not None:
            weight, bias, vectors, tensors, settings = _facts(pending, layouts, workspace.is_frozen)
            has_filters = plan.filters is None or known.stamp == stamp_of(weight)
            if has_filters and plan.settings == settings and plan.recognises(*tensors):
                if plan.window is None:
                    affine = (
                        vectors[2:] if slopes is None else (*vectors[2:], per_channel(slopes, x))
                    )
                    out, _, _ = dsbn_forward(
                        "cpu", x, affine, None, vectors[:2], 1, 1, norm.eps, activation
                    )
                else:
                    out = workspace.new_map(plan.shape, x, plan.is_channels_last)
                    convolution.convolve_into(
                        out, x, plan.window, weight if plan.filters is None else plan.filters, bias,
                        vectors, norm.eps if norm else 0.0, residual, activation, per_channel(slopes, out),
                    )  # fmt: skip
                if norm is not None:
                    note(pending.owner, PATTERNS[residual is not None][activation])
                if layouts is not None and plan.marks:
                    layouts.mark(out)
                return out
    out = pending.run(activation, slopes)
    with without_function_modes():
        _remember(layer, pending, out, layouts, workspace.is_frozen)
    return out
