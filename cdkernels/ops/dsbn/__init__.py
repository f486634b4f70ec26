"""Batch norm per domain and per group of rows, with the residual add and activation that follow it."""

import math
from collections.abc import Sequence
from itertools import combinations

import torch
from torch import Tensor

from cdkernels._backends import select
from cdkernels._errors import InputError
from cdkernels.ops._fused import apply
from cdkernels.ops._tensors import check_floating, check_same_device, check_shape, dense_float
from cdkernels.ops.dsbn import reference, repeats
from cdkernels.ops.dsbn.passes import Normalize, NormalizeAndTrack, dsbn_forward

_LAYOUTS = {1: "[batch]", 2: "[source; target]", 3: "[source; target; mixed]"}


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


def _check_rows(rows: Sequence[Tensor], x: Tensor) -> None:
    check_same_device(x, *rows)
    for row in rows:
        check_shape("a domain's weight, bias or running statistic", row, x.shape[1])


def _is_alike(residual: Tensor, x: Tensor) -> bool:
    return residual.dtype is x.dtype and residual.shape == x.shape and residual.device == x.device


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
    if residual is not None and not _is_alike(residual, x):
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
    return apply(Normalize, options, x, residual, *affine)


def _is_usual_step(
    x: Tensor, affine: Sequence[Tensor], running: Sequence[Tensor], counts: Sequence[Tensor],
    residual: Tensor | None,
) -> bool:  # fmt: skip
    """Whether the kernel can take every tensor as it is, and no two domains share a buffer."""
    if residual is not None and not _is_alike(residual, x):
        return False
    if any(type(buffer) is not Tensor for buffer in running):
        return False
    if any(c.dtype is not torch.int64 or c.ndim or c.device != x.device for c in counts):
        return False
    # torch 2.11's compiler can follow `is`, but not `id`, on a tensor that was made within the graph.
    if len(counts) > 1 and any(a is b for a, b in combinations((*running, *counts), 2)):
        return False
    return _are_kernel_vectors([*affine, *running], x.shape[1], x.device)


def normalize_and_track(
    x: Tensor,
    affine: Sequence[Tensor],
    running: Sequence[Tensor],
    counts: Sequence[Tensor],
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
    backend, settings = backend or select(x), (momentum, eps, activation, group_size)
    tensors = x, affine, running, counts, residual
    if backend == "triton" and (out := repeats.repeated(tensors, settings)) is not None:
        return out

    frozen = [False] * len(counts)
    if backend != "reference" and _is_usual_step(*tensors):
        groups = count_groups(x, frozen, group_size)
        gathered = gathered if groups * len(counts) == 1 else None
        options = backend, running, counts, gathered, groups, momentum, eps, activation
        out = apply(NormalizeAndTrack, options, x, residual, *affine)
        if backend == "triton":
            repeats.remember(tensors, settings, groups)
        return out

    out, statistics = normalize_domains(
        x, list(affine), [], frozen, residual, activation, group_size, eps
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
