"""Batch-hard triplet mining."""

from typing import Any

import torch
from torch import Tensor

from cdkernels._backends import select
from cdkernels.ops._fused import (
    Launch,
    distinct,
    fused_op,
    mark_without_gradient,
    refuse_double_backward,
)
from cdkernels.ops._tensors import check_floating, check_ids, check_same_device, check_shape, dense
from cdkernels.ops.mining import reference


@fused_op
def mining_forward(
    launch: Launch, anchors: Tensor, labels: Tensor, candidates: Tensor, candidate_labels: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    count, width = anchors.shape
    outputs = (
        anchors.new_empty(count, 2),
        labels.new_empty(count, 2),
        anchors.new_empty(count, 2, width),
    )
    launch(dense(anchors), dense(labels), dense(candidates), dense(candidate_labels), *outputs)
    return outputs


@fused_op
def mining_backward(
    launch: Launch, grad_distances: Tensor, rows: Tensor, directions: Tensor, candidate_count: int
) -> tuple[Tensor, Tensor]:
    count, _, width = directions.shape
    grads = directions.new_empty(count, width), directions.new_zeros(candidate_count, width)
    launch(dense(grad_distances), rows, directions, *grads)
    return grads


class _Mine(torch.autograd.Function):
    """Saves the unit vector along each chosen pair, so the memory may change before backward."""

    @staticmethod
    def forward(
        ctx: Any,
        backend: str,
        anchors: Tensor,
        labels: Tensor,
        candidates: Tensor,
        candidate_labels: Tensor,
    ) -> tuple[Tensor, Tensor]:
        distances, rows, directions = mining_forward(
            backend, anchors, labels, candidates, candidate_labels
        )
        ctx.backend, ctx.count, ctx.dtype = backend, candidates.shape[0], candidates.dtype
        ctx.save_for_backward(rows, directions)
        mark_without_gradient(ctx, rows)
        return distances, rows

    @staticmethod
    def backward(ctx: Any, grad_distances: Tensor, _: Any) -> tuple[Tensor | None, ...]:
        refuse_double_backward("triplet mining")
        rows, directions = ctx.saved_tensors
        wanted = ctx.needs_input_grad[3]
        grad_anchors, grad_candidates = mining_backward(
            ctx.backend, grad_distances, rows, directions, ctx.count if wanted else 0
        )
        return None, grad_anchors, None, grad_candidates.to(ctx.dtype) if wanted else None, None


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
    backend = select(anchors if anchors.dtype == torch.float64 else candidates)
    if backend == "reference":
        return reference.hardest_pairs(anchors, labels, candidates, candidate_labels)
    return _Mine.apply(backend, *distinct(anchors.float(), labels, candidates, candidate_labels))
