"""Impact scores averaged per domain."""

import torch
from torch import Tensor

from cdkernels.ops._tensors import check_id_range, check_ids, check_shape, moved
from cdkernels.ops.impact import sample_impact_scores

_LOGITS_PER_CALL = 1 << 24


class ImpactAccumulator:
    """`impact_scores` for a data set that comes in batches: `update` for each, then `scores`.

    Args:
        num_domains: The number of domains.
        method: "exact" or "taylor".

    Raises:
        ValueError: From `scores`, if a domain has had no sample or a score is not finite.

    Example:
        >>> import torch, cdkernels
        >>> accumulator, head = cdkernels.ImpactAccumulator(2), torch.nn.Linear(16, 5)
        >>> for domain in range(2):
        ...     labels = torch.randint(5, (8,))
        ...     accumulator.update(torch.rand(8, 16), head.weight, head.bias, labels, domain)
        >>> accumulator.scores().shape
        torch.Size([2, 16])
    """

    def __init__(self, num_domains: int, *, method: str = "exact") -> None:
        if num_domains < 1:
            raise ValueError(f"num_domains: expected at least 1, got {num_domains}")
        self.num_domains, self.method = num_domains, method
        self._sums: Tensor | None = None  # [domains, d + 1], float64: the last column counts
        self._dtype = torch.float32

    def update(
        self,
        features: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        domains: Tensor | int,
    ) -> None:
        """Adds a batch, without waiting for the device. Each call may bring its own classifier."""
        check_shape(
            "features", features, "N", "d" if self._sums is None else self._sums.shape[1] - 1
        )
        domains = torch.as_tensor(domains)
        domains = domains.expand(len(features)) if domains.dim() == 0 else domains
        check_ids("labels", labels, len(features))
        check_ids("domains", domains, len(features))
        check_id_range("domains", domains, self.num_domains)
        domains = moved(domains, features.device, torch.int64)
        step, sums = max(1, _LOGITS_PER_CALL // max(len(weight), 1)), self._sums
        for g, y, ids in zip(
            features.split(step), labels.split(step), domains.split(step), strict=True
        ):
            scores = sample_impact_scores(g, weight, bias, y, method=self.method)
            # A product with the membership matrix sums in a fixed order on every device.
            members = ids == torch.arange(self.num_domains, device=ids.device)[:, None]
            counted = torch.nn.functional.pad(scores.double(), (0, 1), value=1)
            total = members.double() @ counted.where(members.any(0)[:, None], torch.nan)
            sums = total if sums is None else sums + total
        self._sums, self._dtype = sums, scores.dtype

    def scores(self) -> Tensor:
        """The mean score of each neuron in each domain, [domains, d]."""
        if self._sums is None:
            raise ValueError("domain 0 has no samples: call update first")
        if not self._sums.isfinite().all():
            raise ValueError(
                "the impact scores are NaN or infinite: a feature or weight is not finite, or a "
                "label or domain id is out of range"
            )
        if empty := (self._sums[:, -1] == 0).nonzero()[:, 0].tolist():
            raise ValueError(
                f"domain {empty[0]} has no samples, of domains 0..{self.num_domains - 1}"
            )
        return (self._sums[:, :-1] / self._sums[:, -1:]).to(self._dtype)


def impact_scores(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    domains: Tensor | int,
    *,
    method: str = "exact",
) -> Tensor:
    """How much each domain's mean cross-entropy rises when each neuron is zeroed, in one pass.

    Args:
        features: [N, d], the classifier's input.
        weight, bias: The classifier, [M, d] and [M] or None.
        labels: [N].
        domains: [N], or one int. Every domain up to the largest id needs a sample.
        method: "exact", or "taylor" for the paper's second-order approximation.

    Returns:
        [domains, d], without a gradient.

    Raises:
        ValueError: A domain has no sample, or a score is not finite.

    Example:
        >>> import torch, cdkernels
        >>> head, rows = torch.nn.Linear(16, 5), torch.arange(40)
        >>> cdkernels.impact_scores(torch.rand(40, 16), head.weight, head.bias, rows % 5, rows % 2).shape
        torch.Size([2, 16])
    """
    domains = torch.as_tensor(domains)
    count = int(domains.long().max()) + 1 if domains.numel() else 1
    accumulator = ImpactAccumulator(max(count, 1), method=method)
    accumulator.update(features, weight, bias, labels, domains)
    return accumulator.scores()
