"""Batch-hard triplet losses, within a batch and against a cross-batch memory."""

from torch import Tensor, nn
from torch.nn.functional import normalize

from cdkernels.ops._tensors import widened
from cdkernels.ops.mining import batch_hard_loss


def _unit(features: Tensor) -> Tensor:
    return normalize(widened(features), dim=1)


class TripletLoss(nn.Module):
    """The mean of max(0, farthest positive - nearest negative + margin) within one batch."""

    def __init__(self, margin: float, normalize_feature: bool = False) -> None:
        super().__init__()
        self.margin = margin
        self.normalize_feature = normalize_feature

    def forward(self, emb: Tensor, label: Tensor) -> Tensor:
        emb = _unit(emb) if self.normalize_feature else widened(emb)
        return batch_hard_loss(emb, label, emb, label, self.margin)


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
        return batch_hard_loss(inputs_col, targets_col, inputs_row, targets_row, self.margin)
