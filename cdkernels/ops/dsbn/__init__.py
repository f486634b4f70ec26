"""Batch norm per domain and per group of rows, with the residual add and activation that follow it."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cdkernels._backends import select
from cdkernels._errors import InputError
from cdkernels._internals import is_batched, mark_without_gradient, take_saved_tensors
from cdkernels.ops._activations import PRELU, RELU, RELU6
from cdkernels.ops._fused import Launch, apply, fused_op, refuse_double_backward
from cdkernels.ops._recipes import current_recipes
from cdkernels.ops._relayout import dense_as
from cdkernels.ops._tensors import (
    check_floating,
    check_same_device,
    check_shape,
    dense,
    dense_float,
    dense_map,
    memory_format,
)
from cdkernels.ops.dsbn import reference

_LAYOUTS = {1: "[batch]", 2: "[source; target]", 3: "[source; target; mixed]"}


# In the passes, `affine` lists every domain's weight, then every bias, then the activation's slopes if
# it has any. `running` lists every mean and then every variance. Each is a dense float32 vector, wherever
# its module keeps it. Only a ReLU may follow a residual.
#
# Forward leaves a group's `moments`: its mean, 1 / sqrt(var + eps), weight times that, bias and slopes.
# They fix the output, whatever becomes of the parameters before backward.
MOMENTS = 5


@fused_op(variant="activation")
def dsbn_forward(
    launch: Launch,
    x: Tensor,
    affine: Sequence[Tensor],
    residual: Tensor | None,
    running: Sequence[Tensor],
    groups: int,
    frozen: int,
    eps: float,
    activation: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, each group's moments for backward, and each domain's statistics."""
    channels, layout = x.shape[1], memory_format(x)
    outputs = (
        torch.empty_like(x, memory_format=layout),
        affine[0].new_empty(MOMENTS, len(affine) // 2 * groups, channels),
        affine[0].new_empty(len(affine) // 2 * 2, channels),
    )
    launch(
        dense(x, layout),
        affine,
        dense(residual, layout),
        running,
        frozen,
        eps,
        activation,
        *outputs,
    )
    return outputs


@fused_op(mutates=("running", "counts"), variant="activation")
def dsbn_forward_and_track(
    launch: Launch,
    x: Tensor,
    affine: Sequence[Tensor],
    residual: Tensor | None,
    running: Sequence[Tensor],
    counts: Sequence[Tensor],
    gathered: Tensor | None,
    groups: int,
    momentum: float,
    eps: float,
    activation: int,
) -> tuple[Tensor, Tensor]:
    """`dsbn_forward` with no frozen domain, whose statistics move `running` and add 1 to `counts`.

    As in torch's batch norm, autograd does not see the update. torch's layer saves these buffers for
    backward, which a visible update would make raise. `gathered` is the mean and variance of a single
    group, where a convolution has found them.
    """
    x = dense_map(x)
    residual = None if residual is None else dense_as(residual, x)
    out, moments = (
        torch.empty_like(x),
        running[0].new_empty(MOMENTS, len(counts) * groups, x.shape[1]),
    )
    launch(x, affine, residual, running, counts, gathered, momentum, eps, activation, out, moments)
    return out, moments


@fused_op(variant="activation")
def dsbn_replay(
    launch: Launch,
    x: Tensor,
    moments: Tensor,
    residual: Tensor | None,
    activation: int,
) -> Tensor:
    """The output of `dsbn_forward` from its `moments`, bit for bit."""
    layout = memory_format(x)
    out = torch.empty_like(x, memory_format=layout)
    launch(dense(x, layout), moments, dense(residual, layout), activation, out)
    return out


@fused_op(variant="activation")
def dsbn_backward(
    launch: Launch,
    grad_out: Tensor,
    x: Tensor,
    weights: Sequence[Tensor],
    moments: Tensor,
    out: Tensor | None,
    frozen: int,
    activation: int,
    overwrites_x: bool,
    overwrites_out: bool,
) -> list[Tensor]:
    """The gradients of x, of `affine` as one matrix and, given `out`, of the residual."""
    x, grad_residual = dense_map(x), None
    grad_x = x if overwrites_x and activation <= RELU6 else torch.empty_like(x)
    grad_affine = moments.new_empty(2 * len(weights) + (activation == PRELU), x.shape[1])
    grads = [grad_x, grad_affine]
    if out is not None:
        out = dense_as(out, x)
        grad_residual = out if overwrites_out else torch.empty_like(x)
        grads.append(grad_residual)
    grad_out = dense_as(grad_out, x)
    launch(
        grad_out, x, weights, moments, out, frozen, activation, grad_x, grad_residual, grad_affine
    )
    return grads


def _save_for_backward(
    ctx: Any, backend: str, frozen: int, activation: int, x: Tensor, residual: Tensor | None,
    out: Tensor, moments: Tensor, affine: Sequence[Tensor], keeps_x: bool = True,
) -> None:  # fmt: skip
    residual_layout = None if residual is None else memory_format(residual)
    ctx.options = backend, frozen, activation, residual_layout, len(affine)
    if (recipes := current_recipes()) is not None and any(ctx.needs_input_grad):
        recipes.record(
            out, lambda x, added: dsbn_replay(backend, x, moments, added, activation), x, residual
        )
    # Without a residual, backward finds the activation's input from x.
    kept = x if keeps_x else None
    gate = out if activation == RELU and (residual is not None or kept is None) else None
    ctx.save_for_backward(kept, gate, moments, *affine[: len(affine) // 2])


def _gradients(ctx: Any, grad_out: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    """One for each argument of either function below."""
    refuse_double_backward("batch norm")
    if is_batched(grad_out):
        raise RuntimeError(
            "the fused batch norm takes no batched gradients; "
            'run its forward under cdkernels.backend("reference")'
        )
    backend, frozen, activation, residual_layout, vectors = ctx.options
    if backend == "cpu":
        (x, out, moments, *weights), overwrites = take_saved_tensors(ctx, maps=2)
    else:  # a GPU's allocator keeps its memory
        (x, out, moments, *weights), overwrites = ctx.saved_tensors, [False, False]
    if x is None:  # any map will do
        x = grad_out if out is None else out
    grads = dsbn_backward(
        backend, grad_out, x, weights, moments, out, frozen, activation, *overwrites
    )
    grad_residual = None
    if residual_layout is not None:
        grad_residual = dense(grad_out if out is None else grads[2], residual_layout)
    of_affine = grads[1].unbind()
    return None, grads[0], grad_residual, *of_affine, *[None] * (vectors - len(of_affine))


class _Normalize(torch.autograd.Function):
    """Takes each domain's own parameters, so that autograd has no stack to undo.

    Autograd inspects each argument, so those that take no gradient come as one.
    """

    @staticmethod
    def forward(
        ctx: Any, options: tuple[Any, ...], x: Tensor, residual: Tensor | None, *affine: Tensor
    ) -> tuple[Tensor, Tensor]:
        backend, running, groups, frozen, eps, activation, keeps_x = options
        out, moments, statistics = dsbn_forward(
            backend, x, affine, residual, running, groups, frozen, eps, activation
        )
        _save_for_backward(
            ctx, backend, frozen, activation, x, residual, out, moments, affine, keeps_x
        )
        mark_without_gradient(ctx, statistics)
        return out, statistics

    backward = staticmethod(_gradients)


class _NormalizeAndTrack(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, options: tuple[Any, ...], x: Tensor, residual: Tensor | None, *affine: Tensor
    ) -> Tensor:
        backend, running, counts, gathered, groups, momentum, eps, activation = options
        out, moments = dsbn_forward_and_track(
            backend,
            x,
            affine,
            residual,
            running,
            counts,
            gathered,
            groups,
            momentum,
            eps,
            activation,
        )
        _save_for_backward(ctx, backend, 0, activation, x, residual, out, moments, affine)
        return out

    backward = staticmethod(_gradients)


def count_groups(x: Tensor, frozen: Sequence[bool], group_size: int | None) -> int:
    shape, domains = x.shape, len(frozen)
    rows = shape[0]
    if group_size is None and rows >= 2 * domains and rows % domains == 0 and 0 not in shape:
        return 1  # the usual batch, which needs none of the checks below
    layout = _LAYOUTS.get(domains, f"{domains} domains")
    if rows % domains:
        raise ValueError(
            f"x: expected {layout} in equal parts, so a multiple of {domains} rows, got {rows}"
        )
    if all(frozen):
        return 1
    size = rows // domains if group_size is None else group_size
    if size * math.prod(shape[2:]) < 2:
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


def _are_kernel_vectors(vectors: list[Tensor], channels: int, device: torch.device) -> bool:
    """Whether the kernels can take these per-channel vectors as they are."""
    shape, float32 = (channels,), torch.float32
    for vector in vectors:
        if vector.dtype is not float32 or vector.shape != shape or vector.device != device:
            return False
        if not vector.is_contiguous():
            return False
    return True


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
    affine: list[Tensor],
    running: list[Tensor],
    frozen: list[bool],
    residual: Tensor | None,
    activation: int,
    group_size: int | None,
    eps: float,
    is_constant: bool = False,
) -> tuple[Tensor, Tensor]:
    """`domain_batch_norm` with one [C] tensor per domain, as modules hold them.

    `running` is empty unless a domain is frozen. The rows of the statistics that come back, [2D, C],
    are in its order. `is_constant` says that every domain is frozen, no parameter learns, and at most a
    ReLU follows, so that x need not be kept.
    """
    check_floating("x", x)
    if x.dim() < 2 or x.shape[1] != affine[0].shape[0]:
        raise ValueError(f"x: expected shape [N, {len(affine[0])}, ...], got {list(x.shape)}")
    if residual is not None and (
        residual.dtype is not x.dtype or residual.shape != x.shape or residual.device != x.device
    ):
        x, residual = _as_addends(x, residual)
    groups, backend = count_groups(x, frozen, group_size), select(x)
    if backend == "reference":
        _check_rows(affine + running, x)
        return reference.normalize_domains(
            x, affine, running, frozen, residual, activation, groups, eps
        )

    if not _are_kernel_vectors(affine + running, x.shape[1], x.device):
        _check_rows(affine + running, x)
        affine, running = list(map(dense_float, affine)), list(map(dense_float, running))
    frozen_bits = 0
    for domain in range(len(frozen) if running else 0):
        frozen_bits |= frozen[domain] << domain
    if not torch.is_grad_enabled():
        out, _, statistics = dsbn_forward(
            backend, x, affine, residual, running, groups, frozen_bits, eps, activation
        )
        return out, statistics
    options = backend, running, groups, frozen_bits, eps, activation, not is_constant
    return apply(_Normalize, options, x, residual, *affine)


def _is_usual_step(
    x: Tensor, residual: Tensor | None, affine: list[Tensor], running: list[Tensor], counts: list[Tensor]
) -> bool:  # fmt: skip
    """Whether the kernel can take every tensor as it is, and no two domains share a buffer."""
    shape, device = x.shape, x.device
    if residual is not None and (
        residual.dtype is not x.dtype or residual.shape != shape or residual.device != device
    ):
        return False
    for buffer in running:
        if type(buffer) is not Tensor:
            return False
    for count in counts:
        if count.dtype is not torch.int64 or count.ndim or count.device != device:
            return False
    if len(counts) > 1 and len({id(buffer) for buffer in running + counts}) < 3 * len(counts):
        return False
    return _are_kernel_vectors(affine + running, shape[1], device)


def normalize_and_track(
    x: Tensor,
    affine: list[Tensor],
    running: list[Tensor],
    counts: list[Tensor],
    momentum: float,
    residual: Tensor | None,
    activation: int,
    group_size: int | None,
    eps: float,
    backend: str | None = None,
    gathered: Tensor | None = None,
) -> Tensor:
    """A training step of every domain, which also moves `running` and adds 1 to each of `counts`.

    A caller that has already selected the back end for x passes it on.
    """
    frozen, backend = [False] * len(counts), backend or select(x)
    if backend != "reference" and _is_usual_step(x, residual, affine, running, counts):
        groups = count_groups(x, frozen, group_size)
        gathered = gathered if groups * len(counts) == 1 else None
        options = backend, running, counts, gathered, groups, momentum, eps, activation
        return apply(_NormalizeAndTrack, options, x, residual, *affine)

    out, statistics = normalize_domains(
        x, affine, [], frozen, residual, activation, group_size, eps
    )
    _check_rows(running, x)
    for index, count in enumerate(counts):
        rows = slice(index, None, len(counts))
        reference.track(running[rows], count, statistics[rows], momentum)
    return out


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
    affine = [*weight.unbind(), *bias.unbind()]
    out, statistics = normalize_domains(
        x, affine, running, frozen, residual, int(relu), group_size, eps
    )
    return out, statistics[:domains], statistics[domains:]
