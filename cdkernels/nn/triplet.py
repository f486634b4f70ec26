"""Batch-hard triplet losses, within a batch and against a cross-batch memory."""

from torch import Tensor, nn
from torch.nn.functional import normalize

from cdkernels.ops._tensors import widened
from cdkernels.ops.mining import hardest_pairs


def _unit(features: Tensor) -> Tensor:
    return normalize(widened(features), dim=1)


def _batch_hard(
    anchors: Tensor, labels: Tensor, candidates: Tensor, candidate_labels: Tensor, margin: float
) -> Tensor:
    # A missing positive is at -inf and a missing negative at +inf, so such an anchor adds 0.
    positive, negative = hardest_pairs(anchors, labels, candidates, candidate_labels)[0].unbind(1)
    return (positive - negative + margin).relu().mean()


class TripletLoss(nn.Module):
    """The mean of max(0, farthest positive - nearest negative + margin) within one batch."""

    def __init__(self, margin: float, normalize_feature: bool = False) -> None:
        super().__init__()
        self.margin = margin
        self.normalize_feature = normalize_feature

    def forward(self, emb: Tensor, label: Tensor) -> Tensor:
        emb = _unit(emb) if self.normalize_feature else widened(emb)
        return _batch_hard(emb, label, emb, label, self.margin)


class TripletLossXBM(nn.Module):
    """The same loss for anchors (`_col`) against other candidates (`_row`), such as `XBM.get()`."""

    def __init__(self, margin: float = 0.3, norm: bool = False) -> None:
        super().__init__()
        self.margin = margin
        self.norm = norm

    def forward(
        self, inputs_col: Tensor, targets_col: Tensor, inputs_row: Tensor, targets_row: Tensor
    ) -> Tensor:
        if self.norm:
            inputs_col, inputs_row = _unit(inputs_col), _unit(inputs_row)
        return _batch_hard(inputs_col, targets_col, inputs_row, targets_row, self.margin)
