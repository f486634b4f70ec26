"""A convolution, a norm and an add that wait for what follows, and then run in as few kernels as can be."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from cdkernels._internals import SetAside, convolve_as_torch, parameter_of, weight_and_bias
from cdkernels.nn.dsbn import normalize_branches
from cdkernels.nn.fusion.inference import Fixed, Operands, operands_of, per_channel
from cdkernels.nn.fusion.layouts import (
    Layouts,
    is_channels_last,
    keep_gradient_contiguous,
    keep_operands_gradient_contiguous,
)
from cdkernels.nn.fusion.passes import PATTERNS, active_layouts, current_workspace, note, state
from cdkernels.nn.fusion.repeats import run_or_repeat
from cdkernels.ops import conv as convolution
from cdkernels.ops._activations import NONE, RELU, activated
from cdkernels.ops._relayout import copy_in, in_layout
from cdkernels.ops.conv import narrow
from cdkernels.ops.dsbn import normalize_domains


@dataclass(slots=True)
class Training:
    branches: Sequence[Any]
    group_size: int | None


@dataclass(slots=True, eq=False)
class Pending:
    """Stands for combine(norm(conv(x)), residual), of which any step may be missing.

    It is in `state.waiting` until it is finished.
    """

    x: Any
    backend: str
    conv: nn.Conv2d | None = None
    norm: Fixed | Training | None = None
    owner: Any = None  # what the report knows the norm by
    residual: Tensor | None = None
    combine: Callable[[Tensor, Tensor], Tensor] = operator.add  # the user's own operator
    residual_leads: bool = False  # whether it is the sum's first operand, which decides the layout
    is_added: bool = False  # whether a kernel has taken the residual
    takes_new_strides: bool = False  # whether torch's activation would work out its own strides
    value: Tensor | None = None
    # If one kernel did it all, what that took and wrote.
    inferred: tuple[Operands, Tensor] | None = None

    def takes_activation(self, activation: int) -> bool:
        if self.value is not None or (self.norm is None and self.backend != "cpu"):
            return False
        has_backward = self.norm is not None and (self.residual is None or activation == RELU)
        return has_backward or not torch.is_grad_enabled()

    def finish(self, activation: int = NONE, slopes: Tensor | float | None = None) -> Tensor:
        if self.value is None:
            state.waiting.remove(self)
            if self.backend == "cpu" and not (
                type(self.norm) is Training or torch.is_grad_enabled()
            ):
                self.value = run_or_repeat(self, activation, slopes)
            else:
                self.value = self.run(activation, slopes)
            self.x = self.residual = self.inferred = None
        return self.value

    def run(self, activation: int, slopes: Any) -> Tensor:
        if state.layouts is None and state.recipes is None:
            out = self._run(activation, slopes, None)
        else:
            with SetAside(state.layouts, state.recipes):
                out = self._run(activation, slopes, active_layouts())
        if self.residual is None or self.is_added:
            return out
        # The modes see this sum as they would the user's own, so it gets eager's strides.
        out = self.combine(out, self.residual)
        return activated(out, activation, per_channel(slopes, out)) if activation else out

    def _run(self, activation: int, slopes: Any, layouts: Layouts | None) -> Tensor:
        """Computes the value, in the layout that torch would give it, or marked.

        It stops before a residual that no kernel takes.
        """
        x, conv = self.x, self.conv
        if conv is not None and self.backend != "cpu":  # a GPU's convolutions are torch's
            x, conv = convolve_as_torch(conv, x), None
        if conv is None and self.backend != "cpu" and layouts is None and not self.residual_leads:
            return self._normalized(x, None, activation, slopes)

        is_seen_channels_last = layouts.is_seen_channels_last if layouts else is_channels_last
        if conv is not None:
            wanted = is_seen_channels_last(x) or is_channels_last(parameter_of(conv, "weight"))
        else:  # unlike a convolution, torch's norm ignores the stride of a lone image
            is_unmarked = layouts is None or not layouts.is_marked(x)
            is_dense = x.is_contiguous(memory_format=torch.channels_last) and not x.is_contiguous()
            wanted = is_unmarked and (is_dense or is_channels_last(x))
        if layouts is not None and not wanted and self.residual is not None:
            keep_operands_gradient_contiguous(self.residual)
        if conv is None:
            out = self._normalized(x, None, activation, slopes)
        else:
            out = self._convolved(conv, wanted, layouts, activation, slopes)
        # In torch, a norm, a sum or an activation makes such a map contiguous, unless it works in
        # place or an operand has gaps.
        is_either = self.backend == "cpu" and _is_dense_in_both_layouts(out)
        if wanted and is_either and self.norm is not None:
            wanted = conv is None and not x.is_contiguous()
        if self.residual is not None and self.is_added:
            wanted = is_seen_channels_last(self.residual) if self.residual_leads else wanted
            if wanted and is_either and self.combine is not operator.iadd:
                wanted = not self.residual.is_contiguous()
        if is_either and self.takes_new_strides and (self.residual is None or self.is_added):
            wanted = False
        if out.dim() != 4 or (wanted == is_channels_last(out) and (wanted or out.is_contiguous())):
            return out
        if layouts is not None and not wanted:
            layouts.mark(out)
            return out
        layout = torch.channels_last if wanted else torch.contiguous_format
        if is_either and not out.requires_grad:
            return out.resize_(out.shape, memory_format=layout)  # which changes only its strides
        return copy_in(out, layout)

    def _is_addend(self, shape: Sequence[int], like: Tensor) -> bool:
        if (added := self.residual) is None:
            return True
        if self.residual_leads and not (added.is_contiguous() or is_channels_last(added)):
            return False  # the sum takes its strides
        return added.shape == shape and added.dtype is like.dtype and added.device == like.device

    def _convolved(
        self, conv: nn.Conv2d, wanted: bool, layouts: Layouts | None, activation: int, slopes: Any
    ) -> Tensor:
        """`wanted` is whether torch's result would be channels-last."""
        x, norm, window = self.x, self.norm, None
        may_be_channels_last = wanted or layouts is not None
        if may_be_channels_last and not (isinstance(norm, Training) or torch.is_grad_enabled()):
            workspace = current_workspace()
            operands = operands_of(conv, x, norm, workspace.is_frozen)
            if operands is not None and self._is_addend(operands.shape, x):
                is_spared = layouts is not None and layouts.spares(operands.shape, x.dtype)
                out = workspace.new_map(operands.shape, x, wanted or not is_spared)
                eps = 0.0 if norm is None else norm.eps
                epilogue = eps, self.residual, activation, per_channel(slopes, out)
                convolution.convolve_into(out, x, *operands[1:], *epilogue)
                self.is_added = self.residual is not None
                self._note(activation)
                self.inferred = operands, out
                return out
        weight, bias = weight_and_bias(conv)
        if may_be_channels_last:
            window = convolution.window_of_layer(conv, x, weight, bias)
        if window is None:
            if may_be_channels_last and norm is not None and not is_channels_last(x):
                x = _as_channels_last(x)
            return self._normalized(narrow.convolve_safely(conv, x), None, activation, slopes)
        gathers = isinstance(norm, Training) and len(norm.branches) == 1 and norm.group_size is None
        return self._normalized(
            *convolution.convolve(x, weight, bias, window, gathers), activation, slopes
        )

    def _normalized(
        self, x: Tensor, gathered: Tensor | None, activation: int, slopes: Any
    ) -> Tensor:
        norm, residual = self.norm, self.residual
        if norm is not None:
            added = residual if residual is None or self._is_addend(x.shape, x) else None
            # torch keeps no input for a norm that learns nothing, and only a ReLU can do without it.
            is_constant = isinstance(norm, Fixed) and torch.is_grad_enabled() and not norm.learns()
            joins_any = residual is None and not is_constant
            joined = activation if joins_any or (activation == RELU and added is residual) else NONE
            vectors = [per_channel(slopes, x)] if joined and slopes is not None else []
            if isinstance(norm, Training):
                x = normalize_branches(
                    norm.branches,
                    x,
                    added,
                    joined,
                    norm.group_size,
                    self.backend,
                    vectors,
                    gathered,
                )
            else:
                running = [norm.mean, norm.variance]
                x, _ = normalize_domains(
                    x,
                    [*norm.affine(), *vectors],
                    running,
                    [True],
                    added,
                    joined,
                    None,
                    norm.eps,
                    is_constant,
                )
            self.is_added = added is not None
            self._note(joined)
            activation = NONE if joined else activation
        is_due = activation and (residual is None or self.is_added)
        return activated(x, activation, per_channel(slopes, x)) if is_due else x

    def _note(self, activation: int) -> None:
        if self.owner is not None:
            note(self.owner, PATTERNS[self.is_added][activation])


def _is_dense_in_both_layouts(x: Tensor) -> bool:
    """Such a map has one channel or one pixel. Its strides still decide the next convolution's layout."""
    return x.is_contiguous() and x.is_contiguous(memory_format=torch.channels_last)


def _as_channels_last(x: Tensor) -> Tensor:
    """Its gradient goes back contiguous, as torch's convolution would have given it."""
    converted = in_layout(x, torch.channels_last)
    if converted is not x:
        keep_gradient_contiguous(converted)
    return converted
