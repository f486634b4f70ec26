"""Batch norm layers over one, two or three domains, with a fused residual add and ReLU."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from cdkernels.ops.dsbn import domain_batch_norm

BatchNorm = nn.BatchNorm1d | nn.BatchNorm2d


def _table(rows: Sequence[Tensor | None], fill: float, x: Tensor, channels: int) -> Tensor:
    """One row per branch, with `fill` for a branch that has no such tensor."""
    filled = [torch.full((channels,), fill, device=x.device) if r is None else r for r in rows]
    return torch.stack(filled) if len(filled) > 1 else filled[0][None]


@torch.no_grad()
def _track(branches: Sequence[Any], means: Tensor, variances: Tensor) -> None:
    running: list[Tensor] = []
    batch: list[Tensor] = []
    counters, rates = [], []
    for branch, mean, var in zip(branches, means.unbind(), variances.unbind(), strict=True):
        if branch.training and branch.track_running_stats:
            counters.append(count := branch.num_batches_tracked)
            pair = branch.running_mean, branch.running_var
            if branch.momentum is None:
                for statistic, value in zip(pair, (mean, var), strict=True):
                    statistic.add_((value - statistic) / (count + 1))
            else:
                running += pair
                batch += mean.to(pair[0].dtype), var.to(pair[1].dtype)
                rates += [branch.momentum] * 2
    # On a GPU each of these is one launch, however many branches there are.
    if running:
        torch._foreach_lerp_(running, batch, rates)
    if counters:
        torch._foreach_add_(counters, 1)


def _normalize(
    branches: Sequence[BatchNorm],
    x: Tensor,
    residual: Tensor | None,
    relu: bool,
    group_size: int | None,
) -> Tensor:
    first = branches[0]
    first._check_input_dim(x)
    if any(branch.eps != first.eps for branch in branches):
        raise ValueError(f"expected one eps in all branches, got {[b.eps for b in branches]}")
    channels = first.num_features
    frozen = [not branch.training and branch.running_mean is not None for branch in branches]
    running_mean = running_var = None
    if any(frozen):
        running_mean = _table([branch.running_mean for branch in branches], 0.0, x, channels)
        running_var = _table([branch.running_var for branch in branches], 1.0, x, channels)
    out, means, variances = domain_batch_norm(
        x,
        _table([branch.weight for branch in branches], 1.0, x, channels),
        _table([branch.bias for branch in branches], 0.0, x, channels),
        residual=residual,
        relu=relu,
        group_size=group_size,
        eps=first.eps,
        running_mean=running_mean,
        running_var=running_var,
        frozen=frozen,
    )
    if not all(frozen):
        _track(branches, means, variances)
    return out


class _Fusing(nn.Module):
    """The options that the one-, two- and three-domain layers share."""

    def _set_options(self, relu: bool, group_size: int | None) -> None:
        if group_size is not None and group_size < 1:
            raise ValueError(f"group_size: expected a positive number of rows, got {group_size}")
        self.relu = relu
        self.group_size = group_size

    def _branches(self) -> list[Any]:
        return [self]

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        group_size = self.group_size if self.training else None
        return _normalize(self._branches(), x, residual, self.relu, group_size)

    def extra_repr(self) -> str:
        return f"{self.num_features}, relu={self.relu}, group_size={self.group_size}"


class FusedBatchNorm1d(_Fusing, nn.BatchNorm1d):
    """`nn.BatchNorm1d`, with its state-dict keys, and the call and options of `DSBN1d`."""

    def __init__(
        self, planes: int, *, relu: bool = False, group_size: int | None = None, **options: Any
    ) -> None:
        super().__init__(planes, **options)
        self._set_options(relu, group_size)


class FusedBatchNorm2d(_Fusing, nn.BatchNorm2d):
    """`nn.BatchNorm2d`, with its state-dict keys, and the call and options of `DSBN2d`."""

    def __init__(
        self, planes: int, *, relu: bool = False, group_size: int | None = None, **options: Any
    ) -> None:
        super().__init__(planes, **options)
        self._set_options(relu, group_size)


class _DSBN(_Fusing):
    branch_type: ClassVar[type[BatchNorm]]
    branch_names: ClassVar[tuple[str, ...]] = ("BN_S", "BN_T")

    def __init__(self, planes: int, *, relu: bool = False, group_size: int | None = None) -> None:
        super().__init__()
        self._set_options(relu, group_size)
        self.num_features = planes
        for name in self.branch_names:
            self.add_module(name, self.branch_type(planes))

    def _branches(self) -> list[Any]:
        return [getattr(self, name) for name in self.branch_names] if self.training else [self.BN_T]


class DSBN2d(_DSBN):
    """Batch norm with its own parameters and statistics for each half of [source; target].

    Called `(x, residual=None)`, it returns relu(norm(x) + residual), the ReLU only if `relu` is
    set. With `group_size`, each run of that many rows within a domain is normalised by its own
    statistics, as on separate GPUs, and the running statistics take the groups' mean. In eval mode
    the whole batch goes through `BN_T`.
    """

    branch_type = nn.BatchNorm2d


class DSBN1d(_DSBN):
    """`DSBN2d` for [N, C] or [N, C, L] input."""

    branch_type = nn.BatchNorm1d


class DSBN2d_idm(_DSBN):
    """`DSBN2d` for [source; target; mixed], with a third branch `BN_mix`."""

    branch_type = nn.BatchNorm2d
    branch_names = ("BN_S", "BN_T", "BN_mix")


class DSBN1d_idm(_DSBN):
    """`DSBN1d` for [source; target; mixed], with a third branch `BN_mix`."""

    branch_type = nn.BatchNorm1d
    branch_names = ("BN_S", "BN_T", "BN_mix")
