"""One program per sample. That of a cluster's first sample does the cluster's work, and the others end.

Each step waits for the one before, so the time is that of the largest cluster's chain of reductions.
See Note [Triton conventions].
"""

import triton
import triton.language as tl
from torch import Tensor

from cdkernels.ops._triton import block_size, is_finite, load_float, program_id
from cdkernels.ops._triton.launch import Launch, planned


@triton.jit
def _next_sample(targets, cluster, after, rows, clusters, BLOCK_B: tl.constexpr):
    """The cluster's first sample past `after`, or `rows`. A bad id counts for the nearest cluster."""
    found, start = rows.to(tl.int64), after + 1
    while (found == rows) & (start < rows):
        sample = start + tl.arange(0, BLOCK_B)
        ids = tl.minimum(tl.maximum(tl.load(targets + sample, mask=sample < rows), 0), clusters - 1)
        found = tl.min(tl.where((sample < rows) & (ids == cluster), sample, rows), 0)
        start += BLOCK_B
    return found


@triton.jit
def _unit(x):
    """And whether it is finite."""
    squared = tl.sum(x * x, 0)
    return x / tl.maximum(tl.sqrt_rn(squared), 1e-12), is_finite(squared)


@triton.jit(do_not_specialize=["rows", "clusters"])
def _update_kernel(
    inputs, targets, centres, out, rows, clusters, momentum, HARD: tl.constexpr,
    D: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_B: tl.constexpr,
):  # fmt: skip
    own, k = program_id(), tl.arange(0, BLOCK_D)
    cluster = tl.minimum(tl.maximum(tl.load(targets + own), 0), clusters - 1)
    if _next_sample(targets, cluster, own * 0 - 1, rows, clusters, BLOCK_B) == own:
        old = load_float(centres + cluster * D + k, k < D)
        row, lowest, sample = old, tl.full((), float("inf"), tl.float32), own
        while sample < rows:
            unit, takes_step = _unit(load_float(inputs + sample * D + k, k < D))
            takes_step &= tl.load(targets + sample) == cluster
            if HARD:
                similarity = tl.sum(unit * old, 0)
                takes_step &= similarity < lowest
                lowest = tl.where(takes_step, similarity, lowest)
            stepped, _ = _unit(momentum * (old if HARD else row) + (1 - momentum) * unit)
            row = tl.where(takes_step, stepped, row)
            sample = _next_sample(targets, cluster, sample, rows, clusters, BLOCK_B)
        sample = own
        while sample < rows:
            tl.store(out + sample * D + k, row, mask=k < D)
            sample = _next_sample(targets, cluster, sample, rows, clusters, BLOCK_B)


@planned
def _plan(rows: int, width: int, clusters: int, momentum: float, hard: bool) -> Launch:
    block_d = block_size(width, 2**20)
    return Launch(
        _update_kernel, rows, rows=rows, clusters=clusters, momentum=momentum, HARD=hard,
        D=width, BLOCK_D=block_d, BLOCK_B=256, num_warps=block_size(block_d // 512, 16, 4),
    )  # fmt: skip


def centres_update(
    inputs: Tensor, targets: Tensor, centres: Tensor, momentum: float, hard: bool, out: Tensor
) -> None:
    update = _plan(*inputs.shape, len(centres), momentum, hard)
    update(inputs=inputs, targets=targets, centres=centres, out=out)
