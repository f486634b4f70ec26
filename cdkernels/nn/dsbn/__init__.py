"""Batch norm layers over one, two or three domains, with a fused residual add and ReLU."""

import traceback
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from cdkernels._internals import child_of, every_child, is_called_plainly, norm_state
from cdkernels.ops.dsbn import count_groups, normalize_and_track, normalize_domains
from cdkernels.ops.dsbn.reference import track

BatchNorm = nn.BatchNorm1d | nn.BatchNorm2d
DOMAIN_NAMES = ("BN_S", "BN_T", "BN_mix")
# Each of these acts alike wherever it stands, so one call can serve all of a DSBN's branches.
_FIXED_ACTIVATIONS = (nn.Identity, nn.ReLU, nn.ReLU6, nn.SiLU, nn.Hardswish)
_CONVERTERS = "convert_sync_batchnorm", "freeze_batch_norm_2d"  # torch's and timm's
_CONVERT_FIRST = (
    "Build the model with torch's BatchNorm and ReLU, convert it, and call cdkernels.fuse"
)


def is_plain_norm_class(kind: type) -> bool:
    """True for a subclass too, unless it has a forward of its own."""
    if kind is nn.BatchNorm2d or kind is nn.BatchNorm1d:
        return True
    is_batch_norm = issubclass(kind, (nn.BatchNorm1d, nn.BatchNorm2d))
    return is_batch_norm and kind.forward is nn.BatchNorm2d.forward  # type: ignore[attr-defined]


def is_plain_norm(module: nn.Module) -> bool:
    return is_plain_norm_class(type(module)) and is_called_plainly(module)


def is_timm_norm_class(kind: type) -> bool:
    """Whether it is timm's `BatchNormAct2d`. Importing timm would take seconds."""
    return kind.__name__ == "BatchNormAct2d" and kind.__module__ == "timm.layers.norm_act"


def timm_activation(norm: Any) -> type | None:
    """The class of a `BatchNormAct2d`'s activation, if that is all that follows its norm."""
    drop, act = child_of(norm, "drop"), child_of(norm, "act")
    is_simple = type(drop) is nn.Identity and is_called_plainly(drop) and is_called_plainly(act)
    return type(act) if is_simple else None


def _filled(rows: list[Any], fills: Sequence[float], x: Tensor) -> list[Tensor]:
    """Gives a branch without parameters, or without running statistics, the neutral ones."""
    return [
        torch.full(x.shape[1:2], fill, device=x.device) if row is None else row
        for row, fill in zip(rows, fills, strict=True)
    ]


def ranks_of(norm: nn.Module) -> tuple[int, ...]:
    if isinstance(norm, nn.BatchNorm2d):
        return (4,)
    return (2, 3) if isinstance(norm, nn.BatchNorm1d) else (2, 3, 4)


def normalize_branches(
    branches: Sequence[BatchNorm],
    x: Tensor,
    residual: Tensor | None,
    activation: int,
    group_size: int | None,
    backend: str | None = None,
    slopes: Sequence[Tensor] = (),
    gathered: Tensor | None = None,
) -> Tensor:
    """`slopes` holds the activation's vector, if it has one."""
    first = branches[0]
    if x.ndim not in (ranks := ranks_of(first)):
        expected = " or ".join(f"{rank}D" for rank in ranks)
        raise ValueError(f"expected {expected} input (got {x.ndim}D input)")
    eps, momentum = first.eps, first.momentum
    if len(branches) == 1 and first.training and first.track_running_stats and momentum is not None:
        weight, bias, mean, variance, count = norm_state(first)
        if not (weight is None or bias is None or mean is None or count is None):  # most norms
            return normalize_and_track(
                x, (weight, bias, *slopes), (mean, variance), (count,), momentum, residual, activation,
                group_size, eps, backend, gathered,
            )  # fmt: skip

    weights, biases, means, variances, counts = [], [], [], [], []
    is_complete, all_track_alike = True, momentum is not None
    for branch in branches:
        if branch.eps != eps:
            raise ValueError(f"expected one eps in all branches, got {[b.eps for b in branches]}")
        weight, bias, mean, variance, count = norm_state(branch)
        weights.append(weight)
        biases.append(bias)
        means.append(mean)
        variances.append(variance)
        counts.append(count)
        if weight is None or bias is None or mean is None:
            is_complete = False
        is_tracking = branch.training and branch.track_running_stats and mean is not None
        if not is_tracking or count is None or branch.momentum != momentum:
            all_track_alike = False

    affine, running, domains = weights + biases, means + variances, len(branches)
    if not is_complete:
        affine = _filled(affine, [1.0] * domains + [0.0] * domains, x)
    affine += slopes
    if all_track_alike and momentum is not None:
        return normalize_and_track(
            x, affine, running, counts, momentum, residual, activation, group_size, eps, backend
        )

    frozen = [not b.training and mean is not None for b, mean in zip(branches, means, strict=True)]
    used = running if any(frozen) else []
    if used and not is_complete:
        used = _filled(used, [0.0] * domains + [1.0] * domains, x)
    out, statistics = normalize_domains(
        x, affine, used, frozen, residual, activation, group_size, eps
    )
    for index, branch in enumerate(branches):
        if branch.training and branch.track_running_stats:
            rows = slice(index, None, domains)
            track(running[rows], counts[index], statistics[rows], branch.momentum)
    return out


def _call_in_groups(branch: Any, rows: Tensor, groups: int) -> list[Tensor]:
    """Calls a branch on each group, so that its running statistics take one step to their mean."""
    if groups == 1 or not (branch.training and getattr(branch, "track_running_stats", False)):
        return [branch(group) for group in rows.chunk(groups)]
    momentum, outputs = branch.momentum, []
    rate = 1 / (int(branch.num_batches_tracked) + 1) if momentum is None else momentum
    try:
        for count, group in enumerate(rows.chunk(groups), start=1):
            # So far the old value weighs 1 - rate, and each group rate / groups.
            branch.momentum = rate / (groups * (1 - rate) + count * rate)
            outputs.append(branch(group))
    finally:
        branch.momentum = momentum
    branch.num_batches_tracked.sub_(groups - 1)
    return outputs


def _call_branches(branches: Sequence[Any], x: Tensor, group_size: int | None) -> Tensor:
    """For branches that do more than normalise: synced ones, hooked ones, or timm's."""
    if all(is_timm_norm_class(type(branch)) and is_called_plainly(branch) for branch in branches):
        kinds = [timm_activation(branch) for branch in branches]
        if kinds[0] in _FIXED_ACTIVATIONS and all(kind is kinds[0] for kind in kinds):
            out = normalize_branches(branches, x, None, int(kinds[0] is nn.ReLU), group_size)
            return out if kinds[0] is nn.ReLU else branches[0].act(out)
    # A synced branch may get a single row, so only the batch's division is checked here.
    groups = count_groups(x, [group_size is None] * len(branches), group_size)
    parts = zip(branches, x.tensor_split(len(branches)), strict=True)
    outputs = [out for branch, rows in parts for out in _call_in_groups(branch, rows, groups)]
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


class _NormLayer(nn.Module):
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
        return normalize_branches(self._branches(), x, residual, int(relu), group_size)

    def extra_repr(self) -> str:
        return f"{self.num_features}, relu={self.relu}, group_size={self.group_size}"


class _FusedBatchNorm(_NormLayer):
    def __init__(
        self,
        planes: int | None = None,
        *arguments: Any,
        relu: bool = False,
        group_size: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(*(() if planes is None else (planes,)), *arguments, **options)
        self._set_options(relu, group_size)

    @property
    def affine(self) -> bool:
        """A converter reads this, also where the layer has no parent that would see it replaced."""
        may_lose_relu = not torch.compiler.is_compiling() and vars(self).get("relu")
        reader = traceback.extract_stack(limit=2)[0].name if may_lose_relu else ""
        if reader in _CONVERTERS:
            raise TypeError(f"under {reader}, this layer would lose its ReLU. {_CONVERT_FIRST}")
        return vars(self)["affine"]

    @affine.setter
    def affine(self, value: bool) -> None:
        vars(self)["affine"] = value


def _refuse_to_lose_a_relu(parent: nn.Module, name: str, new: nn.Module | None) -> None:
    """torch calls this whenever a module gets a child. Tools swap a norm for a bare one, or none."""
    has_eps = new is not None and "eps" in vars(new)
    is_bare_norm = has_eps and not any(hasattr(new, name) for name in ("relu", "act", "activation"))
    old = dict(every_child(parent)).get(name) if is_bare_norm or type(new) is nn.Identity else None
    if isinstance(old, _FusedBatchNorm) and old.relu:
        raise TypeError(
            f"{name}: a {type(new).__name__} in place of a {type(old).__name__} with relu=True "
            f"would lose its ReLU. {_CONVERT_FIRST}"
        )


nn.modules.module.register_module_module_registration_hook(_refuse_to_lose_a_relu)


class FusedBatchNorm1d(_FusedBatchNorm, nn.BatchNorm1d):
    """`FusedBatchNorm2d` for x of [N, C] or [N, C, L].

    Args:
        planes, relu, group_size: As in `FusedBatchNorm2d`.

    Example:
        >>> import torch, cdkernels
        >>> x = torch.randn(6, 8)
        >>> cdkernels.FusedBatchNorm1d(8, relu=True)(x, residual=x).shape
        torch.Size([6, 8])
    """


class FusedBatchNorm2d(_FusedBatchNorm, nn.BatchNorm2d):
    """`nn.BatchNorm2d`, with its arguments and state-dict keys, and a fused add and ReLU.

    Tools that replace every BatchNorm, such as `SyncBatchNorm.convert_sync_batchnorm` and timm's
    `freeze_batch_norm_2d`, would drop the ReLU. So with `relu` they raise, as does putting a bare norm or
    `nn.Identity` in this layer's place. With such tools, keep torch's layers and call `fuse`.

    Called `(x, residual=None)` with x of [N, C, H, W], it returns

        relu(weight (x - mean) / sqrt(var + eps) + bias + residual)

    in one op, the ReLU only if `relu` is set. The residual is promoted and broadcast as in a sum.

    Args:
        planes: C. torch's `eps`, `momentum` and the rest may follow it.
        relu: Whether a ReLU ends it.
        group_size: Normalise each run of that many rows by its own statistics, as separate GPUs
            would. The running statistics take the groups' mean.

    Raises:
        ValueError: The rows do not divide as they must, or a group has one value per channel.

    Example:
        >>> import torch, cdkernels
        >>> x = torch.randn(6, 8, 4, 4)
        >>> cdkernels.FusedBatchNorm2d(8, relu=True)(x, residual=x).shape
        torch.Size([6, 8, 4, 4])
    """


class _DSBN(_NormLayer):
    branch_type: ClassVar[type[BatchNorm]]
    branch_names: ClassVar[tuple[str, ...]] = DOMAIN_NAMES[:2]

    def __init__(self, planes: int, *, relu: bool = False, group_size: int | None = None) -> None:
        super().__init__()
        self._set_options(relu, group_size)
        self.num_features = planes
        for name in self.branch_names:
            self.add_module(name, self.branch_type(planes))

    def _branches(self) -> list[Any]:
        return [child_of(self, name) for name in (self.branch_names if self.training else ["BN_T"])]

    def _normalize(self, x: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
        branches, group_size = self._branches(), self.group_size if self.training else None
        if all(map(is_plain_norm, branches)):
            return normalize_branches(branches, x, residual, int(relu), group_size)
        out = _call_branches(branches, x, group_size)
        out = out if residual is None else out + residual
        return out.relu() if relu else out


class DSBN2d(_DSBN):
    """Batch norm with its own parameters and statistics for each half of [source; target].

    Its children `BN_S` and `BN_T` hold them. In eval mode the whole batch goes through `BN_T`.
    Children that have hooks, or are no plain BatchNorm, are called one by one.

    Called `(x, residual=None)` with x of [N, C, H, W], it returns

        relu(weight (x - mean) / sqrt(var + eps) + bias + residual)

    in one op, the ReLU only if `relu` is set. The residual is promoted and broadcast as in a sum.

    Args:
        planes: C.
        relu: Whether a ReLU ends it.
        group_size: Normalise each run of that many rows by its own statistics, as separate GPUs
            would. The running statistics take the groups' mean.

    Raises:
        ValueError: The rows do not divide as they must, or a group has one value per channel.

    Example:
        >>> import torch, cdkernels
        >>> x = torch.randn(6, 8, 4, 4)
        >>> cdkernels.DSBN2d(8, relu=True)(x, residual=x).shape
        torch.Size([6, 8, 4, 4])
    """

    branch_type = nn.BatchNorm2d


class DSBN1d(_DSBN):
    """`DSBN2d` for x of [N, C] or [N, C, L].

    Args:
        planes, relu, group_size: As in `DSBN2d`.

    Example:
        >>> import torch, cdkernels
        >>> x = torch.randn(6, 8)
        >>> cdkernels.DSBN1d(8, relu=True)(x, residual=x).shape
        torch.Size([6, 8])
    """

    branch_type = nn.BatchNorm1d


class DSBN2d_idm(_DSBN):
    """Batch norm with its own parameters and statistics for each third of [source; target; mixed].

    Its children `BN_S`, `BN_T` and `BN_mix` hold them. In eval mode the whole batch goes through `BN_T`.
    It is called as `DSBN2d` is.

    Args:
        planes, relu, group_size: As in `DSBN2d`.

    Example:
        >>> import torch, cdkernels
        >>> x = torch.randn(6, 8, 4, 4)
        >>> cdkernels.DSBN2d_idm(8, relu=True)(x, residual=x).shape
        torch.Size([6, 8, 4, 4])
    """

    branch_type = nn.BatchNorm2d
    branch_names = DOMAIN_NAMES


class DSBN1d_idm(_DSBN):
    """`DSBN2d_idm` for x of [N, C] or [N, C, L].

    Args:
        planes, relu, group_size: As in `DSBN2d_idm`.

    Example:
        >>> import torch, cdkernels
        >>> x = torch.randn(6, 8)
        >>> cdkernels.DSBN1d_idm(8, relu=True)(x, residual=x).shape
        torch.Size([6, 8])
    """

    branch_type = nn.BatchNorm1d
    branch_names = DOMAIN_NAMES
