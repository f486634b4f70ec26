"""Batch norm layers over one, two or three domains, with a fused residual add and ReLU."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from cdkernels._internals import add_to_each, buffer_of, child_of, lerp_each, parameter_of
from cdkernels.ops.dsbn import normalize_domains

BatchNorm = nn.BatchNorm1d | nn.BatchNorm2d


def _filled(rows: list[Any], fills: Sequence[float], x: Tensor, channels: int) -> list[Tensor]:
    """Gives a branch without parameters, or without running statistics, the neutral ones."""
    return [
        torch.full((channels,), fill, device=x.device) if row is None else row
        for row, fill in zip(rows, fills, strict=True)
    ]


def _track(branches: Sequence[Any], running: list[Any], statistics: Tensor) -> None:
    """Moves the running statistics, all means and then all variances, toward the batch's."""
    momentum, batch = branches[0].momentum, statistics.unbind()
    alike = momentum is not None
    for branch, mean in zip(branches, running, strict=False):
        alike = alike and branch.training and branch.track_running_stats
        alike = alike and branch.momentum == momentum and mean.dtype is statistics.dtype
    if alike:
        lerp_each(running, batch, momentum)
        add_to_each([buffer_of(branch, "num_batches_tracked") for branch in branches], 1)
        return
    for index, branch in enumerate(branches):
        if branch.training and branch.track_running_stats:
            count = branch.num_batches_tracked.add_(1)
            for row in (index, index + len(branches)):
                if branch.momentum is None:
                    running[row].add_((batch[row] - running[row]) / count)
                else:
                    running[row].lerp_(batch[row].to(running[row].dtype), branch.momentum)


def _normalize(
    branches: Sequence[BatchNorm],
    x: Tensor,
    residual: Tensor | None,
    relu: bool,
    group_size: int | None,
) -> Tensor:
    first = branches[0]
    first._check_input_dim(x)
    weights, biases, means, variances, frozen = [], [], [], [], []
    complete = True
    for branch in branches:
        if branch.eps != first.eps:
            raise ValueError(f"expected one eps in all branches, got {[b.eps for b in branches]}")
        weights.append(weight := parameter_of(branch, "weight"))
        biases.append(bias := parameter_of(branch, "bias"))
        means.append(mean := buffer_of(branch, "running_mean"))
        variances.append(buffer_of(branch, "running_var"))
        frozen.append(not branch.training and mean is not None)
        complete = complete and not (weight is None or bias is None or mean is None)
    running = means + variances
    used = running if any(frozen) else []
    if not complete:
        zeros, ones, channels = [0.0] * len(branches), [1.0] * len(branches), first.num_features
        weights, biases = _filled(weights, ones, x, channels), _filled(biases, zeros, x, channels)
        used = _filled(used, zeros + ones, x, channels) if used else []
    out, statistics = normalize_domains(
        x, weights, biases, used, frozen, residual, relu, group_size, first.eps
    )
    if not all(frozen):
        _track(branches, running, statistics)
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
        return self._normalize(x, residual, self.relu)

    def _normalize(self, x: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
        group_size = self.group_size if self.training else None
        return _normalize(self._branches(), x, residual, relu, group_size)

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
        return [child_of(self, name) for name in (self.branch_names if self.training else ["BN_T"])]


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
