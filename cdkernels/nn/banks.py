"""AGRA's statistics banks, which give a face the other domain's prototype.

Nothing here loops over samples or waits for the device. Queues are kept as sums and counts, in
buffers outside the state dict, which therefore has the authors' keys. Non-finite rows are skipped.
"""

from typing import Any

import torch
from torch import Tensor, nn

from cdkernels._internals import KeepsWideBuffers, is_recomputed
from cdkernels.ops._tensors import accumulation_dtype, check_shape, without_autocast


def unsaved_buffers(module: nn.Module) -> dict[str, Tensor]:
    """Those that its state dict leaves out, such as the queues of its banks."""
    saved = module.state_dict()
    return {name: value for name, value in module.named_buffers() if name not in saved}


def _empty_queue(bank: "_Bank", _: Any) -> None:
    """After loading, a queue holds another state's rows, or nothing defined if it was built on `meta`."""
    device = bank.running_mean.device
    for name, queue in unsaved_buffers(bank).items():
        if queue.device == device:
            queue.zero_()
        else:
            setattr(bank, name, torch.zeros_like(queue, device=device))


class _Bank(KeepsWideBuffers):
    running_mean: Tensor
    num_batches_tracked: Tensor

    def __init__(self, shape: tuple[int, ...], momentum: float | None, track: bool) -> None:
        super().__init__()
        self.num_features, self.momentum, self.track_running_stats = shape[-1], momentum, track
        self.register_buffer("running_mean", torch.zeros(shape))

    def _add_counter_and_queue(self, **queue: Tensor) -> None:
        self.register_buffer("num_batches_tracked", torch.tensor(0))
        for name, empty in queue.items():
            self.register_buffer(name, empty, persistent=False)
        self.register_load_state_dict_post_hook(_empty_queue)

    def _rows(self, input: Tensor) -> Tensor:
        check_shape("input", input, "B", self.num_features)
        return input.detach().to(accumulation_dtype(self.running_mean))

    @staticmethod
    def _move(statistic: Tensor, goal: Tensor, rate: Any, ready: Tensor) -> None:
        statistic.copy_(torch.where(ready, statistic + rate * (goal - statistic), statistic))

    def _update(self, rows: Tensor, finite: Tensor, rate: Any) -> None:
        """`rows` holds zeros where `finite`, [B, 1], is false."""
        count = finite.sum()
        self._move(self.running_mean, rows.sum(0) / count, rate, count > 0)

    def forward(self, input: Tensor) -> Tensor:
        """In training mode, learns from the rows of `input`, [B, D]. Returns it unchanged."""
        if self.training and self.track_running_stats and not is_recomputed():
            rows = self._rows(input)
            self.num_batches_tracked.add_(1)
            rate = (
                1 / self.num_batches_tracked.to(rows.dtype)
                if self.momentum is None
                else self.momentum
            )
            finite = rows.sum(1, keepdim=True).isfinite()
            with without_autocast(rows):
                self._update(rows.where(finite, 0), finite, rate)
        return input

    def _overwrite(self, name: str, statistic: Tensor, values: Any) -> None:
        values = torch.as_tensor(values).detach()
        check_shape(name, values, *statistic.shape)
        if not values.isfinite().all():
            raise ValueError(f"{name}: expected finite values, got NaN or infinity")
        statistic.copy_(values)

    def sample(self, input: Tensor) -> Tensor:
        """One prototype per row of `input`, in its dtype and with no gradient."""
        return self._prototypes(input).to(input.dtype)

    def _prototypes(self, input: Tensor) -> Tensor:
        return self.running_mean.repeat(self._rows(input).shape[0], 1)


class MeanBank(_Bank):
    """A running mean of one domain's features, which is every face's prototype of that domain.

    A call in training mode learns from its rows, [B, D], and returns them. It skips any that are not
    finite. `sample(x)` gives a prototype for each row of x.

    Args:
        num_features: D.
        momentum: The weight of a batch. With None, all batches weigh the same.
        track_running_stats: With False, a call changes nothing.

    Example:
        >>> import torch, cdkernels
        >>> bank = cdkernels.MeanBank(2, momentum=0.5)
        >>> _ = bank(torch.ones(4, 2))
        >>> bank.sample(torch.zeros(1, 2))
        tensor([[0.5000, 0.5000]])
    """

    def __init__(
        self, num_features: int, momentum: float | None = 0.1, track_running_stats: bool = True
    ) -> None:
        super().__init__((num_features,), momentum, track_running_stats)
        self._add_counter_and_queue()

    def init(self, static_mean: Any) -> None:
        """Sets the mean, [D]."""
        self._overwrite("static_mean", self.running_mean, static_mean)


class GaussianBank(_Bank):
    """A `MeanBank` that also keeps a covariance, updated every 8 batches.

    In training mode `sample(x)` draws from that Gaussian, and in eval mode it gives the mean.

    Args:
        num_features: D.
        momentum: The weight of a batch. With None, all batches weigh the same.
        track_running_stats: With False, a call changes nothing.

    Example:
        >>> import torch, cdkernels
        >>> bank = cdkernels.GaussianBank(4)
        >>> bank.init(torch.zeros(4), torch.eye(4))
        >>> bank.sample(torch.zeros(8, 4)).shape
        torch.Size([8, 4])
    """

    running_cov: Tensor
    queued: Tensor
    queued_mean: Tensor
    queued_scatter: Tensor

    def __init__(
        self, num_features: int, momentum: float | None = 0.1, track_running_stats: bool = True
    ) -> None:
        super().__init__((num_features,), momentum, track_running_stats)
        self.register_buffer("running_cov", torch.zeros(num_features, num_features))
        self._add_counter_and_queue(
            queued=torch.tensor(0),
            queued_mean=torch.zeros(num_features),
            queued_scatter=torch.zeros(num_features, num_features),
        )

    def init(self, static_mean: Any, static_cov: Any) -> None:
        """Sets the mean, [D], and the covariance, [D, D]."""
        self._overwrite("static_mean", self.running_mean, static_mean)
        self._overwrite("static_cov", self.running_cov, static_cov)

    def _update(self, rows: Tensor, finite: Tensor, rate: Any) -> None:
        super()._update(rows, finite, rate)
        # The queue's scatter is kept about its own mean (Chan et al., 1979), so nothing cancels.
        total = self.queued + finite.sum()
        mean = self.queued_mean + ((rows - self.queued_mean) * finite).sum(0) / total.clamp(min=1)
        moved = self.queued_mean - mean
        centred = (rows - mean) * finite
        offset = mean - self.running_mean
        scatter = self.queued_scatter + self.queued * moved.outer(moved) + centred.T @ centred
        due = (self.num_batches_tracked % 8 == 0) & (total > 1)
        self._move(
            self.running_cov, (scatter + total * offset.outer(offset)) / (total - 1), rate, due
        )
        self.queued.copy_(total * ~due)
        self.queued_mean.copy_(mean)
        self.queued_scatter.copy_(scatter * ~due)

    def _prototypes(self, input: Tensor) -> Tensor:
        means = super()._prototypes(input)
        if not self.training:
            return means
        # The covariance is often singular. A ridge just above its rounding lets Cholesky through,
        # which unlike an eigendecomposition does not wait for the device.
        covariance = self.running_cov.double()
        ridge = 8 * torch.finfo(self.running_cov.dtype).eps * covariance.diagonal().sum() + 1e-300
        factor = torch.linalg.cholesky_ex(covariance + ridge.expand(len(covariance)).diag())[0]
        return means + torch.randn_like(means, dtype=torch.float64) @ factor.T


class ClusterBank(_Bank):
    """One centre per cluster, AGRA's published bank. `sample(x)` gives each row's nearest centre.

    In a call in training mode, the finite rows of [B, D] queue at their nearest centres. A centre with
    more than `threshold` of them moves towards their mean.

    Args:
        num_features: D.
        class_num: The number of centres.
        momentum, track_running_stats: As in `MeanBank`.
        threshold: The rows that must be exceeded.
        scalar_update: Take that mean over the features too, as the authors' code does.

    Example:
        >>> import torch, cdkernels
        >>> bank = cdkernels.ClusterBank(1, class_num=2)
        >>> bank.init([[0.0], [10.0]])
        >>> bank.sample(torch.tensor([[8.0]]))
        tensor([[10.]])
    """

    queued: Tensor
    queued_sums: Tensor

    def __init__(
        self,
        num_features: int,
        class_num: int = 7,
        momentum: float | None = 0.1,
        track_running_stats: bool = True,
        *,
        threshold: int = 32,
        scalar_update: bool = False,
    ) -> None:
        if class_num < 1 or threshold < 0:
            raise ValueError(
                f"expected class_num >= 1 and threshold >= 0, got {class_num}, {threshold}"
            )
        super().__init__((class_num, num_features), momentum, track_running_stats)
        self.class_num, self.threshold, self.scalar_update = class_num, threshold, scalar_update
        self._add_counter_and_queue(
            queued=torch.zeros(class_num, 1, dtype=torch.int64),
            queued_sums=torch.zeros(class_num, num_features),
        )

    def init(self, static_mean: Any) -> None:
        """Sets the centres, [class_num, D], and empties the queues."""
        self._overwrite("static_mean", self.running_mean, static_mean)
        self.queued.zero_()
        self.queued_sums.zero_()

    def assign(self, input: Tensor) -> Tensor:
        """The index of each row's nearest centre. Ties go to the lowest."""
        differences = (self._rows(input)[:, None] - self.running_mean).add_(1e-6)
        return torch.linalg.vector_norm(differences, dim=2).argmin(1)

    def _prototypes(self, input: Tensor) -> Tensor:
        return self.running_mean.index_select(0, self.assign(input))

    def _update(self, rows: Tensor, finite: Tensor, rate: Any) -> None:
        clusters = torch.arange(self.class_num, device=rows.device)[:, None]
        members = (self.assign(rows) == clusters) & finite.T
        counts = self.queued + members.sum(1, keepdim=True)
        sums = torch.addmm(self.queued_sums.to(rows.dtype), members.to(rows.dtype), rows)
        due = counts > self.threshold
        means = (sums.mean(1, keepdim=True) if self.scalar_update else sums) / counts
        self._move(self.running_mean, means, rate, due)
        self.queued.copy_(counts.masked_fill(due, 0))
        self.queued_sums.copy_(sums.masked_fill(due, 0))


Bank = MeanBank | GaussianBank | ClusterBank


def initialize_bank(
    bank: Bank, features: Tensor, *, seed: int = 0, recurrence_batch: int | None = None
) -> None:
    """Sets a bank from a whole set's features: by seeded k-means, or by their mean and covariance.

    Args:
        bank: A `MeanBank`, `GaussianBank` or `ClusterBank`.
        features: [N, D]. Rows that are not finite are skipped.
        seed: Of k-means.
        recurrence_batch: Follow the authors' recurrence over batches of this size, in which the last
            batch dominates the mean and covariance.

    Raises:
        ValueError: There are fewer finite rows than centres, or than 2.

    Example:
        >>> import torch, cdkernels
        >>> bank = cdkernels.MeanBank(1)
        >>> cdkernels.initialize_bank(bank, torch.tensor([[1.0], [3.0]]))
        >>> bank.running_mean
        tensor([2.])
    """
    rows = bank._rows(features).cpu().double()
    rows = rows[rows.isfinite().all(1)]
    needed = bank.class_num if isinstance(bank, ClusterBank) else 2
    if len(rows) < needed:
        raise ValueError(
            f"expected at least {needed} finite rows to initialise a bank, got {len(rows)}"
        )
    if isinstance(bank, ClusterBank):
        from sklearn.cluster import KMeans
        from threadpoolctl import threadpool_limits

        with threadpool_limits(1, "openmp"):  # its threads add their sums in no fixed order
            bank.init(
                KMeans(needed, n_init=10, random_state=seed).fit(rows.numpy()).cluster_centers_
            )
        return
    mean = covariance = rows.new_zeros(())
    for step, batch in enumerate(rows.split(recurrence_batch or len(rows))):
        weight = step / (step + 1) if step else 1
        mean = weight * batch.mean(0) + (1 - weight) * mean
        centred = batch - mean
        covariance = (
            weight * centred.T @ centred / max(len(batch) - 1, 1) + (1 - weight) * covariance
        )
    if isinstance(bank, GaussianBank):
        bank.init(mean, covariance)
    else:
        bank.init(mean)
