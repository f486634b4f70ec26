"""Batch norm per domain and per group of rows, with the residual add and ReLU that follow it."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cdkernels._backends import select
from cdkernels._errors import InputError
from cdkernels._internals import mark_without_gradient
from cdkernels.ops._fused import Launch, distinct, fused_op, refuse_double_backward
from cdkernels.ops._replay import current_scope, note_plain_norm
from cdkernels.ops._tensors import (
    check_floating,
    check_same_device,
    check_shape,
    dense,
    dense_float,
    memory_format,
)
from cdkernels.ops.dsbn import reference

_LAYOUTS = {1: "[batch]", 2: "[source; target]", 3: "[source; target; mixed]"}


@fused_op
def dsbn_forward(
    launch: Launch,
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    residual: Tensor | None,
    running: Sequence[Tensor],
    groups: int,
    frozen: int,
    eps: float,
    relu: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Expects one dense float32 row per domain, and in `running` all means, then all variances."""
    domains, channels, layout = len(weights), x.shape[1], memory_format(x)
    outputs = (
        torch.empty_like(x, memory_format=layout),
        weights[0].new_empty(2, domains * groups, channels),
        weights[0].new_empty(2 * domains, channels),
    )
    x, residual = dense(x, layout), dense(residual, layout)
    launch(x, weights, biases, residual, running, frozen, eps, relu, *outputs)
    return outputs


@fused_op
def dsbn_replay(
    launch: Launch,
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    moments: Tensor,
    residual: Tensor | None,
    relu: bool,
) -> Tensor:
    """The output of `dsbn_forward` from its `moments`, bit for bit."""
    layout = memory_format(x)
    out = torch.empty_like(x, memory_format=layout)
    launch(dense(x, layout), weights, biases, moments, dense(residual, layout), relu, out)
    return out


def _replay(
    backend: str, relu: bool, residual: Tensor | None, x: Tensor, moments: Tensor, *affine: Tensor
) -> Tensor:
    domains = len(affine) // 2
    return dsbn_replay(backend, x, affine[:domains], affine[domains:], moments, residual, relu)


@fused_op
def dsbn_backward(
    launch: Launch,
    grad_out: Tensor,
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    moments: Tensor,
    out: Tensor | None,
    frozen: int,
    relu: bool,
) -> list[Tensor]:
    """The gradients of x, of the weights over the biases and, given `out`, of the residual."""
    layout = memory_format(x)
    grad_x = torch.empty_like(x, memory_format=layout)
    grad_residual = None if out is None else torch.empty_like(grad_x)
    grad_affine = moments.new_empty(2 * len(weights), x.shape[1])
    launch(
        dense(grad_out, layout), dense(x, layout), weights, biases, moments, dense(out, layout),
        frozen, relu, grad_x, grad_residual, grad_affine,
    )  # fmt: skip
    return [grad_x, grad_affine] if grad_residual is None else [grad_x, grad_affine, grad_residual]


class _Normalize(torch.autograd.Function):
    """Takes each domain's own parameters, so that autograd has no stack to undo."""

    @staticmethod
    def forward(
        ctx: Any,
        options: tuple[str, int, int, int, float, bool],
        x: Tensor,
        residual: Tensor | None,
        *rows: Tensor,
    ) -> tuple[Tensor, Tensor]:
        backend, domains, groups, frozen, eps, relu = options
        affine, running = rows[: 2 * domains], rows[2 * domains :]
        out, moments, statistics = dsbn_forward(
            backend, x, affine[:domains], affine[domains:], residual, running,
            groups, frozen, eps, relu,
        )  # fmt: skip
        ctx.options, ctx.has_residual = options, residual is not None
        if (scope := current_scope()) is not None and any(ctx.needs_input_grad):
            replay = functools.partial(_replay, backend, relu)
            scope.offer(out, replay, residual, x, moments, *affine)
        # Without a residual, backward finds the ReLU's mask from x.
        ctx.save_for_backward(x, moments, out if relu and residual is not None else None, *affine)
        mark_without_gradient(ctx, statistics)
        return out, statistics

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, _: Any) -> tuple[Tensor | None, ...]:
        refuse_double_backward("batch norm")
        backend, domains, _, frozen, _, relu = ctx.options
        x, moments, out, *affine = ctx.saved_tensors
        grad_x, grad_affine, *gated = dsbn_backward(
            backend, grad_out, x, affine[:domains], affine[domains:], moments, out, frozen, relu
        )
        grad_residual = (gated[0] if relu else grad_out) if ctx.has_residual else None
        of_running = [None] * (2 * domains if frozen else 0)
        return None, grad_x, grad_residual, *grad_affine.unbind(), *of_running


def count_groups(x: Tensor, frozen: Sequence[bool], group_size: int | None) -> int:
    rows, domains = x.shape[0], len(frozen)
    layout = _LAYOUTS.get(domains, f"{domains} domains")
    if rows % domains:
        raise ValueError(
            f"x: expected {layout} in equal parts, so a multiple of {domains} rows, got {rows}"
        )
    if all(frozen):
        return 1
    size = rows // domains if group_size is None else group_size
    if size * math.prod(x.shape[2:]) < 2:
        raise InputError(
            f"expected more than one value per channel in each group of {layout} when training, "
            f"got groups of {size} rows in shape {list(x.shape)}"
        )
    if rows == 0 or rows % (domains * size):
        raise ValueError(
            f"x: expected {layout} with each part made of groups of {size} rows, so a positive "
            f"multiple of {domains * size} rows, got {rows}"
        )
    return rows // (domains * size)


def _conformed(rows: list[Tensor], x: Tensor) -> list[Tensor]:
    """The per-channel vectors as the kernels take them: dense and float32, beside x."""
    shape, device = x.shape[1:2], x.device
    for row in rows:
        usual = row.dtype is torch.float32 and row.shape == shape and row.device == device
        if not (usual and row.is_contiguous()):
            _check_rows(rows, x)
            return [dense_float(row) for row in rows]
    return rows


def _check_rows(rows: list[Tensor], x: Tensor) -> None:
    check_same_device(x, *rows)
    for row in rows:
        check_shape("a domain's weight, bias or running statistic", row, x.shape[1])


def _as_addends(x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    """Promotes the dtypes as `+` does, and broadcasts the residual."""
    check_same_device(x, residual)
    sizes = zip(reversed(residual.shape), reversed(x.shape), strict=False)
    if residual.dim() > x.dim() or any(own != 1 and own != size for own, size in sizes):
        check_shape("residual", residual, *x.shape)
    dtype = x.dtype if residual.dim() == 0 else torch.promote_types(x.dtype, residual.dtype)
    return x.to(dtype), residual.to(dtype).expand_as(x)


def normalize_domains(
    x: Tensor,
    weights: list[Tensor],
    biases: list[Tensor],
    running: list[Tensor],
    frozen: list[bool],
    residual: Tensor | None,
    relu: bool,
    group_size: int | None,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """`domain_batch_norm` with one [C] tensor per domain, as modules hold them.

    `running` is empty unless a domain is frozen. It lists all means and then all variances, and so
    do the rows of the statistics that come back, [2D, C].
    """
    check_floating("x", x)
    domains, channels = len(weights), weights[0].shape[0]
    if x.dim() < 2 or x.shape[1] != channels:
        raise ValueError(f"x: expected shape [N, {channels}, ...], got {list(x.shape)}")
    if residual is not None and (
        residual.dtype is not x.dtype or residual.shape != x.shape or residual.device != x.device
    ):
        x, residual = _as_addends(x, residual)
    groups, backend = count_groups(x, frozen, group_size), select(x)
    rows = weights + biases + running
    if backend == "reference":
        _check_rows(rows, x)
        note_plain_norm()
        return reference.normalize_domains(
            x, weights, biases, running, frozen, residual, relu, groups, eps
        )

    rows, frozen_bits = _conformed(rows, x), 0
    for domain in range(domains if running else 0):
        frozen_bits |= frozen[domain] << domain
    if not torch.is_grad_enabled():
        out, _, statistics = dsbn_forward(
            backend, x, rows[:domains], rows[domains : 2 * domains], residual, rows[2 * domains :],
            groups, frozen_bits, eps, relu,
        )  # fmt: skip
        return out, statistics
    options = backend, domains, groups, frozen_bits, eps, relu
    return _Normalize.apply(options, *distinct(x, residual, *rows))


def domain_batch_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    *,
    residual: Tensor | None = None,
    relu: bool = False,
    group_size: int | None = None,
    eps: float = 1e-5,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    frozen: Sequence[bool] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The function behind the DSBN layers: relu(norm(x) + residual). No input is changed.

    Args:
        x: [N, C, ...], made of D equal domains.
        weight, bias: [D, C].
        residual: Added before the ReLU; it is promoted and broadcast as in a sum.
        relu: Whether a ReLU ends it.
        group_size: The rows that share their statistics; by default a whole domain.
        eps: Added to the variance.
        running_mean, running_var: [D, C], for the frozen domains.
        frozen: For each domain, whether it uses its running statistics.

    Returns:
        The output, in the layout of x, and each domain's mean and unbiased variance, [D, C], averaged
        over its groups.

    Raises:
        ValueError: The rows do not divide into domains and groups, or a shape does not fit.

    Example:
        >>> import torch, cdkernels
        >>> x = torch.tensor([[1.0], [3.0], [10.0], [30.0]])
        >>> out, mean, var = cdkernels.functional.domain_batch_norm(x, torch.ones(2, 1), torch.zeros(2, 1))
        >>> mean.tolist()
        [[2.0], [20.0]]
    """
    check_shape("weight", weight, "domains", "C")
    domains, channels = weight.shape
    frozen = [False] * domains if frozen is None else [bool(flag) for flag in frozen]
    if domains == 0 or len(frozen) != domains:
        raise ValueError(f"frozen: expected one flag for each of {domains} domains, got {frozen}")
    check_shape("bias", bias, domains, channels)
    running = []
    if any(frozen):
        if running_mean is None or running_var is None:
            raise ValueError("a frozen domain needs running_mean and running_var")
        check_shape("running_mean", running_mean, domains, channels)
        check_shape("running_var", running_var, domains, channels)
        running = [*running_mean.unbind(), *running_var.unbind()]
    weights, biases = list(weight.unbind()), list(bias.unbind())
    out, statistics = normalize_domains(
        x, weights, biases, running, frozen, residual, relu, group_size, eps
    )
    return out, statistics[:domains], statistics[domains:]
