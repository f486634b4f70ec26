"""Each direction is two launches: one sums spans of pixels, the other merges and applies the sums.

A "part" is one group of one domain, and a "pixel" one position of one row. A program takes some
channels of one span of one part, in tiles of [channels, pixels] in either layout. Every program of
the second launch merges its part's spans for itself, out of L2, which spares a third launch.

Forward moves the map 3 times and backward 5. A residual adds 1, and with a ReLU 2 more in backward:
the first launch reads the output and writes the gated gradient, which the second reads alone.
See Note [Triton conventions].
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from cdkernels.ops._triton import (
    PROGRAMS,
    TILE,
    block_size,
    ceil_div,
    is_finite,
    load_float,
    map_layout,
    program_id,
    relu,
)
from cdkernels.ops._triton_launch import Launch, planned

# A thread then holds 16 values, of a tile or of the spans to merge. That leaves room for two to
# four programs on a multiprocessor, each with 16 KB of float32 in flight.
WARPS, WIDE_TILE = 8, 2 * TILE
SIZES = ["rows", "spans", "span_tiles", "parts", "groups", "frozen"]


@triton.jit
def _locate(spans, C: tl.constexpr, BLOCK_C: tl.constexpr):
    """This program's part, span and channels. Channels vary fastest."""
    block, rest = program_id() % tl.cdiv(C, BLOCK_C), program_id() // tl.cdiv(C, BLOCK_C)
    return rest // spans, rest % spans, block * BLOCK_C + tl.arange(0, BLOCK_C)


@triton.jit
def _tile(
    part, tile, channels, rows,
    C: tl.constexpr, S: tl.constexpr, CHANNELS_LAST: tl.constexpr, BLOCK_P: tl.constexpr,
):  # fmt: skip
    """Offsets and mask of one tile of a part that has `rows` rows."""
    pixel = tile * BLOCK_P + tl.arange(0, BLOCK_P)
    if CHANNELS_LAST:
        within = pixel[None, :] * C + channels[:, None]
    else:
        within = (pixel // S * (C * S) + pixel % S)[None, :] + channels[:, None] * S
    mask = (channels < C)[:, None] & (pixel < rows.to(tl.int64) * S)[None, :]
    return part * rows * (C * S) + within, mask


@triton.jit
def _of_domain(rows, domain, channels, C: tl.constexpr):
    """Some channels of one domain's row, from a tuple of rows."""
    values = tl.zeros(channels.shape, tl.float32)
    for index in tl.static_range(len(rows)):
        own = load_float(rows[index] + channels, (channels < C) & (domain == index))
        values = tl.where(domain == index, own, values)
    return values


@triton.jit
def _load_spans(partial, part, spans, channels, C: tl.constexpr, BLOCK_S: tl.constexpr):
    span = tl.arange(0, BLOCK_S)[:, None]
    at, mask = (part * spans + span) * 2 * C + channels, (span < spans) & (channels < C)[None, :]
    return load_float(partial + at, mask), load_float(partial + at + C, mask)


@triton.jit(do_not_specialize=SIZES)
def _span_moments_kernel(
    x, partial, rows, spans, span_tiles,
    C: tl.constexpr, S: tl.constexpr, CHANNELS_LAST: tl.constexpr,
    BLOCK_C: tl.constexpr, BLOCK_P: tl.constexpr,
):  # fmt: skip
    """A span's mean and squared deviations, summed about its first tile's mean so as not to cancel."""
    part, span, channels = _locate(spans, C, BLOCK_C)
    tile = span * span_tiles
    left = rows.to(tl.int64) * S - tile * BLOCK_P
    at, mask = _tile(part, tile, channels, rows, C, S, CHANNELS_LAST, BLOCK_P)
    values = load_float(x + at, mask)
    pivot = tl.sum(values, 1) / tl.minimum(left, BLOCK_P).to(tl.float32)
    pivot = tl.where(is_finite(pivot), pivot, 0.0)  # an infinite mean stays one
    total = tl.where(mask, values - pivot[:, None], 0.0)
    squares = total * total
    tile += 1
    while tile < (span + 1) * span_tiles:
        at, mask = _tile(part, tile, channels, rows, C, S, CHANNELS_LAST, BLOCK_P)
        deviation = tl.where(mask, load_float(x + at, mask) - pivot[:, None], 0.0)
        total += deviation
        squares = tl.fma(deviation, deviation, squares)
        tile += 1
    count = tl.minimum(left, span_tiles.to(tl.int64) * BLOCK_P).to(tl.float32)
    shift = tl.sum(total, 1) / count
    out = partial + (part * spans + span) * 2 * C + channels
    tl.store(out, pivot + shift, mask=channels < C)
    tl.store(out + C, tl.sum(squares, 1) - shift * shift * count, mask=channels < C)


@triton.jit
def _merged_moments(
    partial, part, channels, pixels, spans, span_pixels, C: tl.constexpr, BLOCK_S: tl.constexpr
):
    """A part's mean and sum of squared deviations."""
    left = pixels - tl.arange(0, BLOCK_S).to(tl.int64) * span_pixels
    counts = tl.maximum(tl.minimum(left, span_pixels), 0).to(tl.float32)[:, None]
    means, squares = _load_spans(partial, part, spans, channels, C, BLOCK_S)
    rough = tl.sum(means * counts, 0) / pixels
    mean = rough + tl.where(is_finite(rough), tl.sum((means - rough) * counts, 0) / pixels, 0.0)
    return mean, relu(tl.sum(squares + (means - mean) * (means - mean) * counts, 0))


@triton.jit(do_not_specialize=SIZES)
def _normalize_kernel(
    x, residual, weights, biases, running_means, running_vars, partial, out, moments, statistics,
    rows, spans, span_tiles, parts, groups, frozen, eps, RELU: tl.constexpr,
    C: tl.constexpr, S: tl.constexpr, CHANNELS_LAST: tl.constexpr,
    BLOCK_C: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_S: tl.constexpr,
):  # fmt: skip
    """Without `partial` every domain is frozen, and without `running_means` none is."""
    part, span, channels = _locate(spans, C, BLOCK_C)
    part = parts - 1 - part  # what was read last is likeliest to be in L2
    domain, present = part // groups, channels < C
    pixels, span_pixels = rows.to(tl.int64) * S, span_tiles.to(tl.int64) * BLOCK_P
    publishes_domain = (span == 0) & (part % groups == 0)

    if partial is not None:
        mean, m2 = _merged_moments(partial, part, channels, pixels, spans, span_pixels, C, BLOCK_S)
        mean_sum, m2_sum = mean, m2
        other = part + 1
        while publishes_domain & (other < part + groups):
            other_mean, other_m2 = _merged_moments(
                partial, other, channels, pixels, spans, span_pixels, C, BLOCK_S
            )
            mean_sum += other_mean
            m2_sum += other_m2
            other += 1
        var, domain_mean, domain_var = (
            m2 / pixels,
            mean_sum / groups,
            m2_sum / groups / (pixels - 1),
        )
    if running_means is not None:
        running_mean = _of_domain(running_means, domain, channels, C)
        running_var = _of_domain(running_vars, domain, channels, C)
        if partial is None:
            mean, var, domain_mean, domain_var = (
                running_mean,
                running_var,
                running_mean,
                running_var,
            )
        else:
            is_frozen = (frozen >> domain & 1) != 0
            mean = tl.where(is_frozen, running_mean, mean)
            var = tl.where(is_frozen, running_var, var)
            domain_mean = tl.where(is_frozen, running_mean, domain_mean)
            domain_var = tl.where(is_frozen, running_var, domain_var)
    rstd = 1 / tl.sqrt_rn(var + eps)
    tl.store(moments + part * C + channels, mean, mask=present & (span == 0))
    tl.store(moments + (part + parts) * C + channels, rstd, mask=present & (span == 0))
    statistics += domain * C + channels
    tl.store(statistics, domain_mean, mask=present & publishes_domain)
    tl.store(statistics + len(weights) * C, domain_var, mask=present & publishes_domain)

    scale = (_of_domain(weights, domain, channels, C) * rstd)[:, None]
    shift = _of_domain(biases, domain, channels, C)[:, None]
    tile = (span + 1) * span_tiles - 1
    while tile >= span * span_tiles:
        at, mask = _tile(part, tile, channels, rows, C, S, CHANNELS_LAST, BLOCK_P)
        y = tl.fma(load_float(x + at, mask) - mean[:, None], scale, shift)
        if residual is not None:
            y += load_float(residual + at, mask)
        tl.store(out + at, relu(y) if RELU else y, mask=mask)
        tile -= 1


@triton.jit
def _affine(moments, weights, biases, part, parts, groups, channels, C: tl.constexpr):
    """Forward's mean, scale and bias, as columns."""
    mean = load_float(moments + part * C + channels, channels < C)
    rstd = load_float(moments + (part + parts) * C + channels, channels < C)
    scale = _of_domain(weights, part // groups, channels, C) * rstd
    return mean[:, None], scale[:, None], _of_domain(biases, part // groups, channels, C)[:, None]


@triton.jit(do_not_specialize=SIZES)
def _replay_kernel(
    x, residual, weights, biases, moments, out,
    rows, spans, span_tiles, parts, groups, RELU: tl.constexpr,
    C: tl.constexpr, S: tl.constexpr, CHANNELS_LAST: tl.constexpr,
    BLOCK_C: tl.constexpr, BLOCK_P: tl.constexpr,
):  # fmt: skip
    """Forward's output again, rounded as it was."""
    part, span, channels = _locate(spans, C, BLOCK_C)
    mean, scale, shift = _affine(moments, weights, biases, part, parts, groups, channels, C)
    tile = span * span_tiles
    while tile < (span + 1) * span_tiles:
        at, mask = _tile(part, tile, channels, rows, C, S, CHANNELS_LAST, BLOCK_P)
        y = tl.fma(load_float(x + at, mask) - mean, scale, shift)
        if residual is not None:
            y += load_float(residual + at, mask)
        tl.store(out + at, relu(y) if RELU else y, mask=mask)
        tile += 1


@triton.jit(do_not_specialize=SIZES)
def _span_gradients_kernel(
    grad_out, x, out, moments, weights, biases, partial, gated,
    rows, spans, span_tiles, parts, groups, RELU: tl.constexpr,
    C: tl.constexpr, S: tl.constexpr, CHANNELS_LAST: tl.constexpr,
    BLOCK_C: tl.constexpr, BLOCK_P: tl.constexpr,
):  # fmt: skip
    """A span's sums of g and of g (x - mean), with g the gradient behind the ReLU.

    After a residual, `out` tells where the ReLU was open and g goes to `gated`. Otherwise the
    fused multiply-add tells, which rounds as it did in forward.
    """
    part, span, channels = _locate(spans, C, BLOCK_C)
    mean, scale, shift = _affine(moments, weights, biases, part, parts, groups, channels, C)
    total = tl.zeros((BLOCK_C, BLOCK_P), tl.float32)
    moment = tl.zeros((BLOCK_C, BLOCK_P), tl.float32)
    tile = span * span_tiles
    while tile < (span + 1) * span_tiles:
        at, mask = _tile(part, tile, channels, rows, C, S, CHANNELS_LAST, BLOCK_P)
        centred, grad = load_float(x + at, mask) - mean, load_float(grad_out + at, mask)
        if out is not None:
            grad = tl.where(load_float(out + at, mask) <= 0, 0.0, grad)
            tl.store(gated + at, grad, mask=mask)
        elif RELU:
            grad = tl.where(tl.fma(centred, scale, shift) <= 0, 0.0, grad)
        total += grad
        moment = tl.fma(grad, centred, moment)
        tile += 1
    at = (part * spans + span) * 2 * C + channels
    tl.store(partial + at, tl.sum(total, 1), mask=channels < C)
    tl.store(partial + at + C, tl.sum(moment, 1), mask=channels < C)


@triton.jit
def _merged_gradients(
    partial, moments, part, parts, channels, spans, C: tl.constexpr, BLOCK_S: tl.constexpr
):
    """A part's shares of the gradients of bias and weight, and its 1 / sqrt(var + eps)."""
    totals, span_moments = _load_spans(partial, part, spans, channels, C, BLOCK_S)
    rstd = load_float(moments + (part + parts) * C + channels, channels < C)
    return tl.sum(totals, 0), tl.sum(span_moments, 0) * rstd, rstd


@triton.jit(do_not_specialize=SIZES)
def _input_gradient_kernel(
    grad_out, x, moments, weights, biases, partial, grad_x, grad_affine,
    rows, spans, span_tiles, parts, groups, frozen, RELU: tl.constexpr,
    C: tl.constexpr, S: tl.constexpr, CHANNELS_LAST: tl.constexpr,
    BLOCK_C: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_S: tl.constexpr,
):  # fmt: skip
    part, span, channels = _locate(spans, C, BLOCK_C)
    part = parts - 1 - part
    domain = part // groups
    total, moment, rstd = _merged_gradients(
        partial, moments, part, parts, channels, spans, C, BLOCK_S
    )
    if (span == 0) & (part % groups == 0):
        grad_bias, grad_weight = total, moment
        other = part + 1
        while other < part + groups:
            other_total, other_moment, _ = _merged_gradients(
                partial, moments, other, parts, channels, spans, C, BLOCK_S
            )
            grad_bias += other_total
            grad_weight += other_moment
            other += 1
        row = grad_affine + domain * C + channels
        tl.store(row, grad_weight, mask=channels < C)
        tl.store(row + len(weights) * C, grad_bias, mask=channels < C)

    count, is_frozen = tl.maximum(rows.to(tl.int64) * S, 1), (frozen >> domain & 1) != 0
    offset, slope = (total / count)[:, None], (moment * rstd / count)[:, None]
    mean, scale, shift = _affine(moments, weights, biases, part, parts, groups, channels, C)
    tile = (span + 1) * span_tiles - 1
    while tile >= span * span_tiles:
        at, mask = _tile(part, tile, channels, rows, C, S, CHANNELS_LAST, BLOCK_P)
        centred, grad = load_float(x + at, mask) - mean, load_float(grad_out + at, mask)
        if RELU:
            grad = tl.where(tl.fma(centred, scale, shift) <= 0, 0.0, grad)
        grad = tl.where(is_frozen, grad, tl.fma(-centred, slope, grad - offset))
        tl.store(grad_x + at, grad * scale, mask=mask)
        tile -= 1


class _Grid(NamedTuple):
    programs: int
    partial_size: int
    numbers: dict[str, Any]  # what every kernel takes
    block_s: int


def _grid(shape: Sequence[int], contiguous: bool, parts: int, merges: bool = True) -> _Grid:
    c, s, channels_last = map_layout(shape, contiguous)
    # 32 channels are a whole 128-byte line in float32, and two of L2's sectors in 16 bits.
    block_c = block_size(c, 32 if channels_last else WIDE_TILE // block_size(s, 512, 32))
    block_p, pixels = WIDE_TILE // block_c, shape[0] // parts * s
    tiles, columns = max(1, ceil_div(pixels, block_p)), parts * ceil_div(c, block_c)
    block_s, spans = min(WIDE_TILE // block_c, 256), ceil_div(PROGRAMS // 2, max(columns, 1))
    if merges:
        # A program reads two sums for every span. This keeps them to a quarter of its own pixels.
        spans = max(1, min(spans, block_s, math.isqrt(pixels // 8)))
    span_tiles = ceil_div(tiles, spans)
    spans = ceil_div(tiles, span_tiles)
    numbers = {"rows": pixels // max(s, 1), "spans": spans, "span_tiles": span_tiles}
    numbers |= {"C": c, "S": max(s, 1), "CHANNELS_LAST": channels_last}
    numbers |= {"BLOCK_C": block_c, "BLOCK_P": block_p, "num_warps": WARPS}
    return _Grid(columns * spans, parts * spans * 2 * c, numbers, block_s)


@planned
def _plan_forward(
    shape: Sequence[int], contiguous: bool, domains: int, parts: int, frozen: int, eps: float,
    relu: bool,
) -> tuple[int, Launch | None, Launch]:  # fmt: skip
    gathers = frozen != 2**domains - 1
    grid = _grid(shape, contiguous, parts, merges=gathers)
    normalize = Launch(
        _normalize_kernel, grid.programs, **grid.numbers, BLOCK_S=grid.block_s,
        parts=parts, groups=parts // domains, frozen=frozen, eps=float(eps), RELU=relu,
    )  # fmt: skip
    gather = Launch(_span_moments_kernel, grid.programs, **grid.numbers) if gathers else None
    return grid.partial_size, gather, normalize


def dsbn_forward(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor], residual: Tensor | None,
    running: Sequence[Tensor], frozen: int, eps: float, relu: bool,
    out: Tensor, moments: Tensor, statistics: Tensor,
) -> None:  # fmt: skip
    domains, partial = len(weights), None
    partial_size, gather, normalize = _plan_forward(
        x.shape, x.is_contiguous(), domains, moments.shape[1], frozen, eps, relu
    )
    if gather is not None:
        partial = moments.new_empty(partial_size)
        gather(x=x, partial=partial)
    normalize(
        x=x, residual=residual, weights=tuple(weights), biases=tuple(biases),
        running_means=tuple(running[:domains]) or None, running_vars=tuple(running[domains:]) or None,
        partial=partial, out=out, moments=moments, statistics=statistics,
    )  # fmt: skip


@planned
def _plan_replay(
    shape: Sequence[int], contiguous: bool, domains: int, parts: int, relu: bool
) -> Launch:
    grid = _grid(shape, contiguous, parts, merges=False)
    numbers = grid.numbers | {"parts": parts, "groups": parts // domains, "RELU": relu}
    return Launch(_replay_kernel, grid.programs, **numbers)


def dsbn_replay(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor], moments: Tensor,
    residual: Tensor | None, relu: bool, out: Tensor,
) -> None:  # fmt: skip
    replay = _plan_replay(x.shape, x.is_contiguous(), len(weights), moments.shape[1], relu)
    replay(
        x=x, residual=residual, weights=tuple(weights), biases=tuple(biases), moments=moments,
        out=out,
    )  # fmt: skip


@planned
def _plan_backward(
    shape: Sequence[int], contiguous: bool, domains: int, parts: int, frozen: int, gates_by_x: bool
) -> tuple[int, Launch, Launch]:
    grid = _grid(shape, contiguous, parts)
    numbers = grid.numbers | {"parts": parts, "groups": parts // domains, "RELU": gates_by_x}
    gather = Launch(_span_gradients_kernel, grid.programs, **numbers)
    apply = Launch(
        _input_gradient_kernel, grid.programs, **numbers, frozen=frozen, BLOCK_S=grid.block_s
    )
    return grid.partial_size, gather, apply


def dsbn_backward(
    grad_out: Tensor, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor],
    moments: Tensor, out: Tensor | None, frozen: int, relu: bool,
    grad_x: Tensor, grad_residual: Tensor | None, grad_affine: Tensor,
) -> None:  # fmt: skip
    weights, biases = tuple(weights), tuple(biases)
    partial_size, gather, apply = _plan_backward(
        x.shape, x.is_contiguous(), len(weights), moments.shape[1], frozen, relu and out is None
    )
    partial = moments.new_empty(partial_size)
    gather(
        grad_out=grad_out, x=x, out=out, moments=moments, weights=weights, biases=biases,
        partial=partial, gated=grad_residual,
    )  # fmt: skip
    apply(
        grad_out=grad_out if grad_residual is None else grad_residual, x=x, moments=moments,
        weights=weights, biases=biases, partial=partial, grad_x=grad_x, grad_affine=grad_affine,
    )  # fmt: skip
