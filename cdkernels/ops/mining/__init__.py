"""Batch-hard triplet mining."""

from torch import Tensor

from cdkernels.ops._tensors import check_floating, check_ids, check_same_device, check_shape
from cdkernels.ops.mining import reference


def hardest_pairs(
    anchors: Tensor, labels: Tensor, candidates: Tensor, candidate_labels: Tensor
) -> tuple[Tensor, Tensor]:
    """Each anchor's farthest positive and nearest negative: (distances, rows), both [N, 2].

    Distances are Euclidean, at least 1e-6, float32 (float64 for float64 input) and differentiable
    in both ends. Ties go to the lowest row and non-finite candidates are ignored. A missing
    positive is row -1 at -inf, a missing negative row -1 at +inf.
    """
    check_floating("anchors", anchors)
    check_floating("candidates", candidates)
    check_shape("anchors", anchors, "N", "D")
    check_shape("candidates", candidates, "M", anchors.shape[1])
    check_ids("labels", labels, anchors.shape[0])
    check_ids("candidate_labels", candidate_labels, candidates.shape[0])
    check_same_device(anchors, labels, candidates, candidate_labels)
    labels, candidate_labels = labels.long(), candidate_labels.long()
    return reference.hardest_pairs(anchors, labels, candidates, candidate_labels)
