"""Batch norm per domain and per group of rows, with the residual add and ReLU that follow it."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cdkernels._backends import select
from cdkernels.ops._fused import (
    Launch,
    distinct,
    fused_op,
    mark_without_gradient,
    refuse_double_backward,
)
from cdkernels.ops._tensors import (
    check_floating,
    check_same_device,
    check_shape,
    dense,
    empty_map,
    memory_format,
)
from cdkernels.ops.dsbn import reference

_LAYOUTS = {1: "[batch]", 2: "[source; target]", 3: "[source; target; mixed]"}


@fused_op
def dsbn_forward(
    launch: Launch,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    residual: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    groups: int,
    frozen: int,
    eps: float,
    relu: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    domains, channels = weight.shape
    layout = memory_format(x)
    outputs = (
        empty_map(x, x.shape[0]),
        weight.new_empty(2, domains * groups, channels),
        weight.new_empty(domains, channels),
        weight.new_empty(domains, channels),
    )
    launch(
        dense(x, layout), dense(weight), dense(bias), dense(residual, layout),
        dense(running_mean), dense(running_var), frozen, eps, relu, *outputs,
    )  # fmt: skip
    return outputs


@fused_op
def dsbn_backward(
    launch: Launch,
    grad_out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    moments: Tensor,
    out: Tensor | None,
    frozen: int,
    relu: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    layout = memory_format(x)
    grad_x = empty_map(x, x.shape[0])
    grad_residual = empty_map(x, 0 if out is None else x.shape[0])
    grad_weight, grad_bias = weight.new_empty(weight.shape), weight.new_empty(weight.shape)
    launch(
        dense(grad_out, layout), dense(x, layout), dense(weight), dense(bias), moments,
        dense(out, layout), frozen, relu,
        grad_x, None if out is None else grad_residual, grad_weight, grad_bias,
    )  # fmt: skip
    return grad_x, grad_residual, grad_weight, grad_bias


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        backend: str,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        residual: Tensor | None,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        groups: int,
        frozen: int,
        eps: float,
        relu: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        out, moments, mean, var = dsbn_forward(
            backend, x, weight, bias, residual, running_mean, running_var, groups, frozen, eps, relu
        )
        ctx.backend, ctx.frozen, ctx.relu = backend, frozen, relu
        ctx.has_residual = residual is not None
        # Without a residual, backward finds the ReLU's mask from x.
        ctx.save_for_backward(x, weight, bias, moments, out if relu and ctx.has_residual else None)
        mark_without_gradient(ctx, mean, var)
        return out, mean, var

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
        refuse_double_backward("batch norm")
        x, weight, bias, moments, out = ctx.saved_tensors
        grad_x, gated, grad_weight, grad_bias = dsbn_backward(
            ctx.backend, grad_out, x, weight, bias, moments, out, ctx.frozen, ctx.relu
        )
        grad_residual = (gated if ctx.relu else grad_out) if ctx.has_residual else None
        return None, grad_x, grad_weight, grad_bias, grad_residual, *[None] * 6


def _count_groups(x: Tensor, frozen: Sequence[bool], group_size: int | None) -> int:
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
        raise ValueError(
            f"expected more than one value per channel in each group of {layout} when training, "
            f"got groups of {size} rows in shape {list(x.shape)}"
        )
    if rows == 0 or rows % (domains * size):
        raise ValueError(
            f"x: expected {layout} with each part made of groups of {size} rows, so a positive "
            f"multiple of {domains * size} rows, got {rows}"
        )
    return rows // (domains * size)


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
    """relu(norm(x) + residual) for x, [N, C, ...], made of D equal domains.

    `weight`, `bias` and the running statistics are [D, C]. Each run of `group_size` rows (default:
    a whole domain) is normalised by its own statistics, except in the domains that `frozen` flags,
    which use the running ones. Returns the output, in the dtype and layout of x, and each domain's
    mean and unbiased variance averaged over its groups. No input is changed.
    """
    check_floating("x", x)
    check_shape("weight", weight, "domains", "C")
    domains, channels = weight.shape
    if x.dim() < 2 or x.shape[1] != channels:
        raise ValueError(f"x: expected shape [N, {channels}, ...], got {list(x.shape)}")
    frozen = [False] * domains if frozen is None else list(frozen)
    if domains == 0 or len(frozen) != domains:
        raise ValueError(f"frozen: expected one flag for each of {domains} domains, got {frozen}")
    check_shape("bias", bias, domains, channels)
    if any(frozen):
        if running_mean is None or running_var is None:
            raise ValueError("a frozen domain needs running_mean and running_var")
        check_shape("running_mean", running_mean, domains, channels)
        check_shape("running_var", running_var, domains, channels)
    if residual is not None:
        check_shape("residual", residual, *x.shape)
        residual = residual.to(x.dtype)
    check_same_device(x, weight, bias, residual, running_mean, running_var)
    groups = _count_groups(x, frozen, group_size)
    backend = select(x)
    if backend == "reference":
        return reference.domain_batch_norm(
            x, weight, bias, residual, running_mean, running_var, frozen, groups, eps, relu
        )
    running = [None if t is None else t.float() for t in (running_mean, running_var)]
    frozen_bits = sum([1 << domain for domain in range(domains) if frozen[domain]])
    tensors = distinct(x, weight.float(), bias.float(), residual, *running)
    return _Normalize.apply(backend, *tensors, groups, frozen_bits, eps, relu)
