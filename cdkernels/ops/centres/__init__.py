"""Moves the rows of a cluster memory toward a batch's samples."""

import torch
from torch import Tensor

from cdkernels._backends import select
from cdkernels.ops._fused import Launch, fused_op
from cdkernels.ops._tensors import (
    check_floating,
    check_id_range,
    check_ids,
    check_same_device,
    check_shape,
    dense,
    dense_float,
    moved,
)
from cdkernels.ops.centres import reference

WIDEST_ON_TRITON = 16384  # a program holds a whole row in registers


@fused_op
def centres_update(
    launch: Launch, inputs: Tensor, targets: Tensor, centres: Tensor, momentum: float, hard: bool
) -> Tensor:
    out = inputs.new_empty(inputs.shape, dtype=torch.float32)
    launch(dense(inputs), dense(targets), dense_float(centres), momentum, hard, out)
    return out


def checked_targets(inputs: Tensor, targets: Tensor, centres: Tensor) -> Tensor:
    """As int64, beside the inputs."""
    check_floating("inputs", inputs)
    check_shape("features", centres, "clusters", "D")
    check_shape("inputs", inputs, "B", centres.shape[1])
    check_same_device(inputs, centres)
    check_ids("targets", targets, inputs.shape[0])
    if centres.numel() == 0:
        raise ValueError(f"features: expected at least one cluster, got {list(centres.shape)}")
    check_id_range("targets", targets, centres.shape[0])
    return moved(targets, inputs.device, torch.int64)


def moved_centres(
    inputs: Tensor, targets: Tensor, centres: Tensor, momentum: float, hard: bool = False
) -> Tensor:
    """See the reference. Samples of one cluster get the same bits, so any of them may be stored."""
    targets, backend = checked_targets(inputs, targets, centres), select(inputs)
    inputs, centres = inputs.detach(), centres.detach()
    is_too_wide = backend == "triton" and inputs.shape[1] > WIDEST_ON_TRITON
    if backend == "reference" or is_too_wide or centres.dtype is torch.float64:
        return reference.moved_centres(inputs, targets, centres, momentum, hard)
    return centres_update(backend, inputs, targets, centres, float(momentum), hard)
