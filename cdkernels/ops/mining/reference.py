import torch
from torch import Tensor

from cdkernels.ops._tensors import accumulation_dtype, root, without_autocast


@torch.no_grad()
def _choose(
    anchors: Tensor, labels: Tensor, candidates: Tensor, candidate_labels: Tensor
) -> Tensor:
    # Moving the origin to the anchors' mean keeps the expanded square from cancelling.
    usable = anchors.isfinite().all(1, keepdim=True)
    centre = anchors.where(usable, 0).sum(0) / usable.sum().clamp(min=1)
    a, c = anchors - centre, candidates - centre
    norms = torch.linalg.vector_norm(c, dim=1).square()
    ranking = torch.addmm(norms, a, c.T, alpha=-2)  # the squared distance less |a|^2
    same, usable = labels[:, None] == candidate_labels, usable & norms.isfinite()
    farthest = ranking.where(same & usable, -torch.inf).max(1)
    nearest = ranking.where(~same & usable, torch.inf).min(1)
    return torch.stack([i.where(value.isfinite(), -1) for value, i in (farthest, nearest)], dim=1)


def hardest_pairs(
    anchors: Tensor, labels: Tensor, candidates: Tensor, candidate_labels: Tensor
) -> tuple[Tensor, Tensor]:
    """Batch-hard mining (Hermans et al., 2017) of anchors [N, D] among candidates [M, D].

    Returns distances and candidate rows, both [N, 2]. Column 0 is the farthest candidate with the
    anchor's label, column 1 the nearest with another. A distance is sqrt(max(|a - c|^2, 1e-12)).
    Ties go to the lowest row, and non-finite candidates are ignored. Where there is no candidate
    the row is -1 and the distance -inf or +inf, with no gradient. A non-finite anchor gets rows -1
    and NaN distances and gradients.

    In float32 this chooses only as finely as the expanded square resolves. The fused back ends
    choose as it does in float64.
    """
    dtype = accumulation_dtype(anchors, candidates)
    anchors = anchors.to(dtype)
    if candidates.shape[0] == 0:
        rows = labels.new_full((anchors.shape[0], 2), -1)
        chosen = candidates.sum(0).to(dtype)
    else:
        with without_autocast(anchors):
            rows = _choose(anchors, labels, candidates, candidate_labels)
        chosen = candidates.index_select(0, rows.clamp(min=0).flatten()).to(dtype)
        chosen = chosen.unflatten(0, (-1, 2)).where(rows[..., None] >= 0, 0)
    finite = anchors.isfinite().all(1, keepdim=True)
    difference = (anchors[:, None] - chosen) * torch.where(finite, 1, torch.nan)[..., None]
    absent = torch.where(torch.arange(2, device=anchors.device) == 0, -torch.inf, torch.inf)
    return root(difference.square().sum(2)).where((rows >= 0) | ~finite, absent), rows


def mean_hinge(distances: Tensor, margin: float | Tensor | None) -> Tensor:
    """A missing positive is at -inf and a missing negative at +inf, so such an anchor adds 0."""
    positive, negative = distances.unbind(1)
    if margin is None:
        return torch.nn.functional.softplus(positive - negative).mean()
    return (positive - negative + margin).relu().mean()
