"""Batch-hard triplet mining."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cdkernels._backends import select
from cdkernels._internals import mark_without_gradient
from cdkernels.ops._fused import (
    Launch,
    apply,
    fused_op,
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


@fused_op
def mining_hinge(launch: Launch, distances: Tensor, margin: float) -> tuple[Tensor, Tensor]:
    """The mean hinge of the distances, and its derivative in each of them."""
    outputs = distances.new_empty(()), torch.empty_like(distances)
    launch(distances, margin, *outputs)
    return outputs


def _gradients(
    ctx: Any, grad_distances: Tensor, rows: Tensor, directions: Tensor
) -> tuple[Any, ...]:
    """One for each argument of either function below."""
    wanted = ctx.needs_input_grad[3]
    grad_anchors, grad_candidates = mining_backward(
        ctx.backend, grad_distances, rows, directions, ctx.count if wanted else 0
    )
    return None, grad_anchors, None, grad_candidates.to(ctx.dtype) if wanted else None, None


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
        return _gradients(ctx, grad_distances, *ctx.saved_tensors)


class _BatchHard(torch.autograd.Function):
    """Mining and its loss. As torch ops, the loss and its gradient would be eight more launches."""

    @staticmethod
    def forward(
        ctx: Any,
        options: tuple[str, float],
        anchors: Tensor,
        labels: Tensor,
        candidates: Tensor,
        candidate_labels: Tensor,
    ) -> Tensor:
        backend, margin = options
        distances, rows, directions = mining_forward(
            backend, anchors, labels, candidates, candidate_labels
        )
        loss, slopes = mining_hinge(backend, distances, margin)
        ctx.backend, ctx.count, ctx.dtype = backend, candidates.shape[0], candidates.dtype
        ctx.save_for_backward(slopes, rows, directions)
        return loss

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("triplet mining")
        slopes, rows, directions = ctx.saved_tensors
        return _gradients(ctx, slopes * grad_loss, rows, directions)


def _conformed(
    anchors: Tensor, labels: Tensor, candidates: Tensor, candidate_labels: Tensor
) -> tuple[str, Sequence[Tensor]]:
    """Checks the arguments. Returns the back end, and them in the dtypes that it takes."""
    check_floating("anchors", anchors)
    check_floating("candidates", candidates)
    check_shape("anchors", anchors, "N", "D")
    count, width = anchors.shape
    check_shape("candidates", candidates, "M", width)
    check_ids("labels", labels, count)
    check_ids("candidate_labels", candidate_labels, candidates.shape[0])
    check_same_device(anchors, labels, candidates, candidate_labels)
    backend = select(anchors if anchors.dtype == torch.float64 else candidates)
    anchors = anchors if backend == "reference" else anchors.float()
    return backend, (anchors, labels.long(), candidates, candidate_labels.long())


def hardest_pairs(
    anchors: Tensor, labels: Tensor, candidates: Tensor, candidate_labels: Tensor
) -> tuple[Tensor, Tensor]:
    """Each anchor's farthest positive and nearest negative, without storing the distance matrix.

    Ties go to the lowest row, and candidates that are not finite are ignored.

    Args:
        anchors, labels: [N, D] and [N].
        candidates, candidate_labels: [M, D] and [M].

    Returns:
        `(distances, rows)`, both [N, 2]. Distances are Euclidean, at least 1e-6, float32 (float64 for
        float64 input) and differentiable in both ends. A missing positive is row -1 at -inf, and a
        missing negative row -1 at +inf.

    Raises:
        ValueError: A shape does not fit.

    Example:
        >>> import torch, cdkernels
        >>> x, labels = torch.tensor([[0.0], [1.0], [3.0]]), torch.tensor([0, 0, 1])
        >>> cdkernels.functional.hardest_pairs(x[:1], labels[:1], x, labels)
        (tensor([[1., 3.]]), tensor([[1, 2]]))
    """
    backend, tensors = _conformed(anchors, labels, candidates, candidate_labels)
    if backend == "reference":
        return reference.hardest_pairs(*tensors)
    return apply(_Mine, backend, *tensors)


def batch_hard_loss(
    anchors: Tensor,
    labels: Tensor,
    candidates: Tensor,
    candidate_labels: Tensor,
    margin: float | None,
) -> Tensor:
    """The mean over anchors of max(0, farthest positive - nearest negative + margin)."""
    if margin is None or isinstance(margin, Tensor):  # it is soft, or may be learned
        return reference.mean_hinge(
            hardest_pairs(anchors, labels, candidates, candidate_labels)[0], margin
        )
    backend, tensors = _conformed(anchors, labels, candidates, candidate_labels)
    if backend == "reference":
        return reference.mean_hinge(reference.hardest_pairs(*tensors)[0], margin)
    return apply(_BatchHard, (backend, float(margin)), *tensors)
