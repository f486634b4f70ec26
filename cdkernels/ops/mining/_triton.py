"""Mining in two steps: tensor cores screen every tile, then float32 scores the survivors.

For each anchor, side and tile of 64 candidates the screen keeps the least lower bound, the least
upper bound, and one bit per candidate that could win the tile. Side 0 negates its distances, so
both sides look for a minimum. These summaries lie as [tiles, sides, anchors], so that a program of
the screen writes whole lines. See Note [Triton conventions].
"""

import triton
import triton.language as tl
from torch import Tensor

from cdkernels.ops._triton import block_size, ceil_div, in_fours, load_float, program_id, relu
from cdkernels.ops._triton.distance import distance_tile, screening_slack
from cdkernels.ops._triton.launch import Launch, planned

CANDIDATES_PER_TILE = tl.constexpr(64)
INF = tl.constexpr(float("inf"))


@triton.jit(do_not_specialize=["n"])
def _centre_kernel(
    anchors, centre, n, D: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr
):
    """The mean of the anchors' finite values. Any centre gives the same rows; this screens best."""
    k = program_id() * BLOCK_D + tl.arange(0, BLOCK_D)
    total = tl.zeros((BLOCK_N, BLOCK_D), tl.float32)
    first = 0
    while first < n:
        rows = first + tl.arange(0, BLOCK_N).to(tl.int64)[:, None]
        values = load_float(anchors + rows * D + k, (rows < n) & (k < D)[None, :])
        total += tl.where(tl.abs(values) < INF, values, 0.0)
        first += BLOCK_N
    tl.store(centre + k, tl.sum(total, 0) / tl.maximum(n, 1), mask=k < D)


@triton.jit
def _summarise(lower, upper, eligible, bounds, survivors, at, present):
    least_upper = tl.min(tl.where(eligible, upper, INF), 1)
    bit = tl.full((), 1, tl.int64) << tl.arange(0, CANDIDATES_PER_TILE).to(tl.int64)
    could_win = eligible & (lower <= least_upper[:, None])
    both = tl.join(tl.min(tl.where(eligible, lower, INF), 1), least_upper)
    tl.store(bounds + 2 * at[:, None] + tl.arange(0, 2), both, mask=present[:, None])
    tl.store(survivors + at, tl.sum(tl.where(could_win, bit[None, :], 0), 1), mask=present)


@triton.jit(do_not_specialize=["n", "m"])
def _screen_kernel(
    anchors, labels, candidates, candidate_labels, centre, bounds, survivors, n, m,
    SLACK: tl.constexpr, D: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    # Programs that share candidates are adjacent, so the memory crosses the bus once.
    tile = program_id() // tl.cdiv(n, BLOCK_N)
    i = program_id() % tl.cdiv(n, BLOCK_N) * BLOCK_N + tl.arange(0, BLOCK_N)
    j = tile * CANDIDATES_PER_TILE + tl.arange(0, CANDIDATES_PER_TILE)
    estimate, a_norms, c_norms = distance_tile(
        anchors, i, i < n, candidates, j, j < m, centre, D, BLOCK_D, True
    )
    margin = (a_norms + c_norms) * SLACK + 1e-30
    usable = (j < m)[None, :] & (margin < INF)
    same = (
        tl.load(labels + i, mask=i < n)[:, None]
        == tl.load(candidate_labels + j, mask=j < m)[None, :]
    )
    lower, upper, at = estimate - margin, estimate + margin, 2 * tile * n + i
    _summarise(-upper, -lower, usable & same, bounds, survivors, at, i < n)
    _summarise(lower, upper, usable & ~same, bounds, survivors, at + n, i < n)


@triton.jit
def _difference(anchor, candidate, first, D: tl.constexpr, BLOCK_D: tl.constexpr):
    k = in_fours(first, BLOCK_D)
    return load_float(anchor + k, k < D) - load_float(candidate + k, k < D)


@triton.jit(do_not_specialize=["n", "tiles"])
def _decide_kernel(
    anchors, candidates, bounds, survivors, distances, rows, directions, n, tiles,
    D: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """One anchor and side: scores, in rising order, the candidates that could still win."""
    slot = program_id()
    anchor, sign = anchors + slot // 2 * D, tl.where(slot % 2 == 0, -1.0, 1.0)
    own, stride = slot % 2 * n + slot // 2, 2 * n.to(tl.int64)
    limit = tl.full((), INF, tl.float32)
    first = 0
    while first < tiles:
        t = first + tl.arange(0, BLOCK_T)
        upper = tl.load(bounds + 2 * (t * stride + own) + 1, mask=t < tiles, other=INF)
        limit = tl.minimum(limit, tl.min(upper, 0))
        first += BLOCK_T

    best, best_row = tl.full((), INF, tl.float32), tl.full((), -1, tl.int64)
    lane = tl.arange(0, CANDIDATES_PER_TILE).to(tl.int64)
    first = 0
    while first < tiles:
        t = first + tl.arange(0, BLOCK_T)
        lower = tl.load(bounds + 2 * (t * stride + own), mask=t < tiles, other=INF)
        live = (lower <= limit) & (lower < INF)
        tile = tl.min(tl.where(live, t, tiles), 0)
        while tile < tiles:
            bits = tl.load(survivors + tile * stride + own)
            while bits != 0:
                lowest = tl.min(tl.where((bits >> lane & 1) != 0, lane, CANDIDATES_PER_TILE), 0)
                row = tile.to(tl.int64) * CANDIDATES_PER_TILE + lowest
                squares = tl.zeros((BLOCK_D,), tl.float32)
                for start in range(0, D, BLOCK_D):
                    gap = _difference(anchor, candidates + row * D, start, D, BLOCK_D)
                    squares = tl.fma(gap, gap, squares)
                key = sign * tl.sum(squares, 0)
                best_row = tl.where(key < best, row, best_row)
                best = tl.minimum(key, best)
                bits ^= tl.full((), 1, tl.int64) << lowest
            tile = tl.min(tl.where(live & (t > tile), t, tiles), 0)
        first += BLOCK_T

    poison = tl.zeros((BLOCK_D,), tl.float32)
    for start in range(0, D, BLOCK_D):
        poison += _difference(anchor, anchor, start, D, BLOCK_D)
    nan_if_not_finite = tl.sum(poison, 0)
    distance = tl.sqrt_rn(tl.maximum(tl.abs(best), 1e-12))
    tl.store(distances + slot, tl.where(best_row < 0, sign, 1.0) * distance + nan_if_not_finite)
    tl.store(rows + slot, best_row)
    moves = (best_row >= 0) & (tl.abs(best) >= 1e-12)
    for start in range(0, D, BLOCK_D):
        k = in_fours(start, BLOCK_D)
        inside = moves & (k < D)
        gap = load_float(anchor + k, inside) - load_float(candidates + best_row * D + k, inside)
        tl.store(directions + slot * D + k, gap / distance + nan_if_not_finite, mask=k < D)


@planned
def _plan_forward(n: int, m: int, width: int) -> tuple[int, Launch, Launch, Launch]:
    tiles = ceil_div(m, CANDIDATES_PER_TILE.value)
    find_centre = Launch(_centre_kernel, ceil_div(width, 16), n=n, D=width, BLOCK_N=128, BLOCK_D=16)
    screen = Launch(
        _screen_kernel, tiles * ceil_div(n, 64), n=n, m=m,
        SLACK=screening_slack(width), D=width, BLOCK_N=64, BLOCK_D=32,
    )  # fmt: skip
    decide = Launch(
        _decide_kernel, 2 * n, n=n, tiles=tiles,
        D=width, BLOCK_T=512, BLOCK_D=block_size(width, 2048), num_warps=8,
        maxnreg=64,  # left to itself, the ptxas of Triton 3.6 stops at 40 registers and spills
    )  # fmt: skip
    return tiles, find_centre, screen, decide


def mining_forward(
    anchors: Tensor, labels: Tensor, candidates: Tensor, candidate_labels: Tensor,
    distances: Tensor, rows: Tensor, directions: Tensor,
) -> None:  # fmt: skip
    n, width = anchors.shape
    tiles, find_centre, screen, decide = _plan_forward(n, candidates.shape[0], width)
    centre, bounds = anchors.new_empty(width), anchors.new_empty(tiles, 2, n, 2)
    survivors = rows.new_empty(tiles, 2, n)
    find_centre(anchors=anchors, centre=centre)
    screen(
        anchors=anchors, labels=labels, candidates=candidates, candidate_labels=candidate_labels,
        centre=centre, bounds=bounds, survivors=survivors,
    )  # fmt: skip
    decide(
        anchors=anchors, candidates=candidates, bounds=bounds, survivors=survivors,
        distances=distances, rows=rows, directions=directions,
    )  # fmt: skip


@triton.jit(do_not_specialize=["n"])
def _hinge_kernel(distances, loss, slopes, n, margin, BLOCK: tl.constexpr):
    total = tl.zeros((BLOCK,), tl.float32)
    first = 0
    while first < n:
        i = first + tl.arange(0, BLOCK).to(tl.int64)
        gap = (
            load_float(distances + 2 * i, i < n) - load_float(distances + 2 * i + 1, i < n) + margin
        )
        total += tl.where(i < n, relu(gap), 0.0)
        slope = tl.where(gap <= 0, 0.0, 1.0) / n
        tl.store(slopes + 2 * i, slope, mask=i < n)
        tl.store(slopes + 2 * i + 1, -slope, mask=i < n)
        first += BLOCK
    tl.store(loss, tl.sum(total, 0) / n)


@planned
def _plan_hinge(n: int, margin: float) -> Launch:
    return Launch(_hinge_kernel, 1, n=n, margin=float(margin), BLOCK=256)


def mining_hinge(distances: Tensor, margin: float, loss: Tensor, slopes: Tensor) -> None:
    _plan_hinge(distances.shape[0], margin)(distances=distances, loss=loss, slopes=slopes)


@triton.jit
def _choosers(rows, row, slots, SCAN: tl.constexpr):
    """The first and the last slot that chose `row`."""
    first, last, start = slots, slots * 0, 0
    while start < slots:
        others = start + tl.arange(0, SCAN)
        chose = tl.load(rows + others, mask=others < slots, other=-1) == row
        first = tl.minimum(first, tl.min(tl.where(chose, others, slots), 0))
        last = tl.maximum(last, tl.max(tl.where(chose, others, 0), 0))
        start += SCAN
    return first, last


@triton.jit(do_not_specialize=["n", "m"])
def _gradient_kernel(
    grad_distances, rows, directions, grad_anchors, grad_candidates, n, m,
    D: tl.constexpr, SCAN: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """Of all the slots that chose one row, the first sums that row's gradient, so none collide."""
    slot = program_id() // tl.cdiv(D, BLOCK_D)
    k = program_id() % tl.cdiv(D, BLOCK_D) * BLOCK_D + tl.arange(0, BLOCK_D)
    if slot % 2 == 0:
        grad = tl.load(grad_distances + slot) * load_float(directions + slot * D + k, k < D)
        grad += tl.load(grad_distances + slot + 1) * load_float(
            directions + (slot + 1) * D + k, k < D
        )
        tl.store(grad_anchors + slot // 2 * D + k, grad, mask=k < D)
    row = tl.load(rows + slot)
    if (row >= 0) & (row < m):
        first, last = _choosers(rows, row, 2 * n, SCAN)
        if first == slot:
            total = tl.zeros((BLOCK_S, BLOCK_D), tl.float32)
            while first <= last:
                others = first + tl.arange(0, BLOCK_S).to(tl.int64)
                chose = tl.load(rows + others, mask=others <= last, other=-1) == row
                along = load_float(
                    directions + others[:, None] * D + k, chose[:, None] & (k < D)[None, :]
                )
                total -= load_float(grad_distances + others, chose)[:, None] * along
                first += BLOCK_S
            tl.store(grad_candidates + row * D + k, tl.sum(total, 0), mask=k < D)


@planned
def _plan_backward(n: int, m: int, width: int) -> Launch:
    block = block_size(width, 256)
    programs = 2 * n * ceil_div(width, block)
    return Launch(
        _gradient_kernel, programs, n=n, m=m, D=width, SCAN=256, BLOCK_S=16, BLOCK_D=block
    )


def mining_backward(
    grad_distances: Tensor,
    rows: Tensor,
    directions: Tensor,
    grad_anchors: Tensor,
    grad_candidates: Tensor,
) -> None:
    n, _, width = directions.shape
    _plan_backward(n, grad_candidates.shape[0], width)(
        grad_distances=grad_distances, rows=rows, directions=directions,
        grad_anchors=grad_anchors, grad_candidates=grad_candidates,
    )  # fmt: skip
