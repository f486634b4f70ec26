"""The update of a norm layer's running statistics."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cdkernels._backends import select
from cdkernels._internals import add_to_each, is_observed, lerp_each


def untracked(running: list[Any]) -> list[Any]:
    """Aliases whose changes autograd does not see. None passes through.

    torch's batch norm saves these tensors for backward, and updates them behind autograd's back. If it
    has just run on the same layer, a visible update would make its backward raise.
    """
    if torch.compiler.is_compiling():
        return running
    return [None if row is None else row.data for row in running]


def _suits_one_call(
    statistics: Tensor, running: Sequence[Tensor], counts: Sequence[Tensor]
) -> bool:
    if torch.compiler.is_compiling() or select(statistics) != "cpu" or is_observed():
        return False
    for row in running:
        if not (type(row) is Tensor and row.dtype is torch.float32 and row.is_contiguous()):
            return False
    return all(count.dtype is torch.int64 and count.dim() == 0 for count in counts)


def track_alike(
    statistics: Tensor, momentum: float, running: list[Tensor], counts: list[Tensor]
) -> None:
    """Moves each of `running` toward its row of `statistics`, and adds 1 to each count.

    A GPU takes two launches. On a CPU torch would call an op per tensor, which is a quarter of a small
    layer's time.
    """
    if _suits_one_call(statistics, running, counts):
        torch.ops.cdkernels_cpu.dsbn_track.default(statistics, momentum, running, counts)
    else:
        lerp_each(untracked(running), statistics.unbind(), momentum)
        add_to_each(counts, 1)
