"""Batch-hard triplet losses, within a batch and against a cross-batch memory."""

from torch import Tensor, nn
from torch.nn.functional import normalize

from cdkernels.ops._tensors import widened
from cdkernels.ops.mining import batch_hard_loss


def _unit(features: Tensor) -> Tensor:
    return normalize(widened(features), dim=1)


class TripletLoss(nn.Module):
    """The batch-hard triplet loss, called with `emb` [N, D] and `label` [N].

        loss = mean over anchors of max(0, farthest positive - nearest negative + margin)

    Distances are Euclidean. Mining picks the rows that float64 would, unless two distances are within
    float32 rounding. An anchor with no negative adds 0.

    Args:
        margin: The margin. None is the soft margin, softplus(farthest positive - nearest negative).
        normalize_feature: Scale the rows to unit length first.

    Example:
        >>> import torch, cdkernels
        >>> emb = torch.tensor([[0.0], [1.0], [1.5], [4.0]])
        >>> cdkernels.TripletLoss(0.5)(emb, torch.tensor([0, 0, 1, 1]))
        tensor(0.8750)
    """

    def __init__(self, margin: float | None, normalize_feature: bool = False) -> None:
        super().__init__()
        self.margin = margin
        self.normalize_feature = normalize_feature

    def forward(self, emb: Tensor, label: Tensor) -> Tensor:
        emb = _unit(emb) if self.normalize_feature else widened(emb)
        return batch_hard_loss(emb, label, emb, label, self.margin)


class TripletLossXBM(nn.Module):
    """`TripletLoss` for anchors against other candidates, such as a memory's.

    It is called with anchors [N, D], their labels [N], candidates [M, D] and their labels [M]. No N x M
    matrix is stored. An anchor with no positive or no negative adds 0, and candidates that are not finite
    are ignored.

    Args:
        margin: As in `TripletLoss`.
        norm: Scale all rows to unit length first.

    Example:
        >>> import torch, cdkernels
        >>> features, labels = torch.randn(8, 16), torch.arange(8) % 4
        >>> memory = cdkernels.XBM(100, 16)
        >>> memory.enqueue_dequeue(features, labels)
        >>> cdkernels.TripletLossXBM()(features, labels, *memory.get()).shape
        torch.Size([])
    """

    def __init__(self, margin: float | None = 0.3, norm: bool = False) -> None:
        super().__init__()
        self.margin = margin
        self.norm = norm

    def forward(
        self, inputs_col: Tensor, targets_col: Tensor, inputs_row: Tensor, targets_row: Tensor
    ) -> Tensor:
        if self.norm:
            inputs_col, inputs_row = _unit(inputs_col), _unit(inputs_row)
        return batch_hard_loss(inputs_col, targets_col, inputs_row, targets_row, self.margin)
