"""Cluster Contrast's memory and its loss (Dai et al., ACCV 2022)."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from cdkernels._internals import KeepsWideBuffers
from cdkernels.ops._fused import refuse_double_backward
from cdkernels.ops._tensors import accumulation_dtype, check_shape, moved, widened, without_autocast
from cdkernels.ops.centres import checked_targets, moved_centres

_SHORTEST = 1e-12  # `normalize` divides a shorter row by this


def _loss_and_logs(units: Tensor, targets: Tensor, centres: Tensor, temp: float) -> list[Tensor]:
    """The loss, the log-probabilities and the targets as a column. A bad id makes its row NaN."""
    known = targets.clamp(0, centres.shape[0] - 1)[:, None]
    scale = torch.where(known == targets[:, None], 1 / temp, torch.nan)
    logs = (units @ centres.T * scale).log_softmax(1)
    return [-logs.gather(1, known).mean(), logs, known]


class _Contrast(torch.autograd.Function):
    """Forward takes the gradient too, while the centres are those that the loss saw."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, targets: Tensor, centres: Tensor, temp: float, update: Any
    ) -> Tensor:
        lengths = torch.linalg.vector_norm(inputs, dim=1, keepdim=True)
        divisors = lengths.clamp(min=_SHORTEST)
        units = inputs / divisors
        loss, logs, known = _loss_and_logs(units, targets, centres, temp)
        errors = logs.exp_().scatter_add_(1, known, logs.new_full(known.shape, -1))

        # The units' gradient d becomes the inputs' as (d - unit (unit . d)) / length.
        direction = errors @ centres
        along_unit = torch.linalg.vecdot(units, direction)[:, None] * (lengths >= _SHORTEST)
        direction.addcmul_(units, along_unit, value=-1)
        # A checkpoint would compute saved tensors again, from centres that may have moved by then.
        ctx.gradient = direction, 1 / (divisors * (max(inputs.shape[0], 1) * temp))
        ctx.update = None if update is None else functools.partial(update, units, targets.clone())
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("cluster memory")
        direction, scales = ctx.gradient
        if ctx.update is not None:
            ctx.update()
            ctx.update = None  # a second backward does not move the centres again
        return direction * (grad * scales), None, None, None, None


class ClusterMemory(KeepsWideBuffers):
    """A unit row for each cluster, with a contrastive loss against all of them.

    Called with `inputs` [B, num_features] and `targets` [B], it returns the mean cross-entropy of
    the logits features . unit(inputs) / temp. Backward then moves each sample's row, in batch order:

        row <- unit(momentum row + (1 - momentum) unit(sample))

    Each call's gradient comes from the rows that its forward saw, and it updates once. Samples that
    are not finite are skipped. Assign unit rows to `features` before the first call.

    Args:
        num_features: The width of a feature.
        num_samples: The number of clusters, under the authors' name.
        temp: The temperature.
        momentum: The weight of the old row.
        use_hard: Move a row once per batch, by the sample that is least like it.
        defer: Leave the rows alone in backward, and move them in `update(inputs, targets)`. This
            form runs under `torch.compile(fullgraph=True)`.

    Raises:
        ValueError: `features` is given another shape than [num_samples, num_features].
        IndexError: A target is no cluster, as an outlier's -1 is. On a GPU the loss is NaN instead.

    Example:
        >>> import torch, cdkernels
        >>> memory = cdkernels.ClusterMemory(16, 5)
        >>> memory.features = torch.nn.functional.normalize(torch.randn(5, 16))
        >>> inputs = torch.randn(8, 16, requires_grad=True)
        >>> memory(inputs, torch.arange(8) % 5).backward()
    """

    features: Tensor

    def __init__(
        self,
        num_features: int,
        num_samples: int,
        temp: float = 0.05,
        momentum: float = 0.2,
        use_hard: bool = False,
        *,
        defer: bool = False,
    ) -> None:
        super().__init__()
        if num_features < 1 or num_samples < 1:
            raise ValueError(
                f"expected at least one cluster and one feature, got {num_samples} x {num_features}; "
                "if clustering found none, raise its eps"
            )
        if not (temp > 0 and 0 <= momentum <= 1):
            raise ValueError(f"expected temp > 0 and momentum in 0..1, got {temp} and {momentum}")
        self.num_features, self.num_samples = num_features, num_samples
        self.temp, self.momentum, self.use_hard, self.defer = temp, momentum, use_hard, defer
        self.register_buffer("features", torch.zeros(num_samples, num_features))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "features":
            check_shape("features", value, self.num_samples, self.num_features)
            value = widened(value.detach() if value.grad_fn is not None else value)
            if not torch.compiler.is_compiling() and value.is_inference():
                with torch.inference_mode(False):  # or backward could not update it
                    value = value.clone()
        super().__setattr__(name, value)

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        check_shape("features", self.features, self.num_samples, self.num_features)
        if torch.compiler.is_compiling() and not self.defer:
            return torch.compiler.disable(self._loss)(inputs, targets)
        return self._loss(inputs, targets)

    def _loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        targets = checked_targets(inputs, targets, self.features)
        dtype = accumulation_dtype(inputs, self.features)
        with without_autocast(inputs):
            inputs, centres = inputs.to(dtype), self.features.to(dtype)
            if not (inputs.requires_grad and torch.is_grad_enabled()):
                return _loss_and_logs(normalize(inputs), targets, centres, self.temp)[0]
            update = None if self.defer else self.update
            return _Contrast.apply(inputs, targets, centres, self.temp, update)

    @torch.no_grad()
    def update(self, inputs: Tensor, targets: Tensor) -> None:
        """Moves the rows toward these samples. Only `defer=True` needs this call."""
        rows = moved_centres(inputs, targets, self.features, self.momentum, self.use_hard)
        known = moved(targets, rows.device, torch.int64).clamp(0, self.features.shape[0] - 1)
        self.features.index_copy_(0, known, rows.to(self.features.dtype))

    def extra_repr(self) -> str:
        return (
            f"{self.num_features}, {self.num_samples}, temp={self.temp}, momentum={self.momentum}"
        )
