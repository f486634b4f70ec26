"""Each direction sums per channel, finishes the sums, then applies them: 3 + 5 tensor passes.

A "part" is one group of one domain, and a "pixel" one position of one row. Tiles are
[channels, pixels] in either layout. See Note [Triton conventions].
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from cdkernels.ops._triton import (
    PROGRAMS,
    TILE,
    block_size,
    load_float,
    map_layout,
    program_id,
    relu,
)

# A part's pixels are summed in at most this many spans, which one tile then merges.
MAX_SPANS = 256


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
    pixels = tile * BLOCK_P + tl.arange(0, BLOCK_P)
    if CHANNELS_LAST:
        within = pixels[None, :] * C + channels[:, None]
    else:
        within = (pixels // S * (C * S) + pixels % S)[None, :] + channels[:, None] * S
    mask = (channels < C)[:, None] & (pixels < rows.to(tl.int64) * S)[None, :]
    return part * rows * (C * S) + within, mask


@triton.jit
def _affine(moments, weight, bias, part, parts, groups, channels, C: tl.constexpr):
    """Mean, scale and bias, as columns."""
    present, row = channels < C, part // groups * C + channels
    mean = load_float(moments + part * C + channels, present)
    rstd = load_float(moments + (part + parts) * C + channels, present)
    scale = load_float(weight + row, present) * rstd
    return mean[:, None], scale[:, None], load_float(bias + row, present)[:, None]


@triton.jit(do_not_specialize=["rows", "spans", "span_tiles"])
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
    total = tl.where(mask, values - pivot[:, None], 0.0)
    squares = total * total
    tile += 1
    while tile < (span + 1) * span_tiles:
        at, mask = _tile(part, tile, channels, rows, C, S, CHANNELS_LAST, BLOCK_P)
        deviation = tl.where(mask, load_float(x + at, mask) - pivot[:, None], 0.0)
        total += deviation
        squares += deviation * deviation
        tile += 1
    count = tl.minimum(left, span_tiles.to(tl.int64) * BLOCK_P).to(tl.float32)
    shift = tl.sum(total, 1) / count
    out = partial + (part * spans + span) * 2 * C + channels
    tl.store(out, pivot + shift, mask=channels < C)
    tl.store(out + C, tl.sum(squares, 1) - shift * shift * count, mask=channels < C)


@triton.jit
def _load_spans(partial, part, spans, channels, C: tl.constexpr, BLOCK_S: tl.constexpr):
    span = tl.arange(0, BLOCK_S)[:, None]
    at, mask = (part * spans + span) * 2 * C + channels, (span < spans) & (channels < C)[None, :]
    return load_float(partial + at, mask), load_float(partial + at + C, mask)


@triton.jit(do_not_specialize=["pixels", "spans", "span_pixels", "parts", "groups", "frozen"])
def _merge_moments_kernel(
    partial, running_mean, running_var, moments, batch_mean, batch_var,
    pixels, spans, span_pixels, parts, groups, frozen, eps,
    C: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_S: tl.constexpr,
):  # fmt: skip
    domain, _, channels = _locate(1, C, BLOCK_C)
    present = channels < C
    left = pixels - tl.arange(0, BLOCK_S).to(tl.int64) * span_pixels
    counts = tl.maximum(tl.minimum(left, span_pixels), 0).to(tl.float32)[:, None]
    count = tl.maximum(pixels.to(tl.float32), 2.0)  # fewer only where every domain is frozen
    mean_sum, var_sum = tl.zeros((BLOCK_C,), tl.float32), tl.zeros((BLOCK_C,), tl.float32)
    part = domain * groups
    while part < (domain + 1) * groups:
        means, squares = _load_spans(partial, part, spans, channels, C, BLOCK_S)
        rough = tl.sum(means * counts, 0) / count
        mean = rough + tl.sum((means - rough) * counts, 0) / count
        m2 = relu(tl.sum(squares + (means - mean) * (means - mean) * counts, 0))
        var, unbiased = m2 / count, m2 / (count - 1)
        if running_mean is not None:
            is_frozen = (frozen >> domain & 1) != 0
            mean = tl.where(
                is_frozen, load_float(running_mean + domain * C + channels, present), mean
            )
            var = tl.where(is_frozen, load_float(running_var + domain * C + channels, present), var)
            unbiased = tl.where(is_frozen, var, unbiased)
        tl.store(moments + part * C + channels, mean, mask=present)
        tl.store(moments + (part + parts) * C + channels, 1 / tl.sqrt_rn(var + eps), mask=present)
        mean_sum += mean
        var_sum += unbiased
        part += 1
    tl.store(batch_mean + domain * C + channels, mean_sum / groups, mask=present)
    tl.store(batch_var + domain * C + channels, var_sum / groups, mask=present)


@triton.jit(do_not_specialize=["rows", "tiles", "parts", "groups"])
def _normalize_kernel(
    x, residual, moments, weight, bias, out, rows, tiles, parts, groups, RELU: tl.constexpr,
    C: tl.constexpr, S: tl.constexpr, CHANNELS_LAST: tl.constexpr,
    BLOCK_C: tl.constexpr, BLOCK_P: tl.constexpr,
):  # fmt: skip
    part, tile, channels = _locate(tiles, C, BLOCK_C)
    part = parts - 1 - part  # what was read last is likeliest to be in L2
    at, mask = _tile(part, tile, channels, rows, C, S, CHANNELS_LAST, BLOCK_P)
    mean, scale, shift = _affine(moments, weight, bias, part, parts, groups, channels, C)
    y = tl.fma(load_float(x + at, mask) - mean, scale, shift)
    if residual is not None:
        y += load_float(residual + at, mask)
    tl.store(out + at, relu(y) if RELU else y, mask=mask)


@triton.jit
def _gated(grad_out, out, centred, scale, shift, at, mask, RELU: tl.constexpr):
    """The gradient behind the ReLU. The fused multiply-add rounds as it did in forward."""
    grad = load_float(grad_out + at, mask)
    if RELU:
        y = tl.fma(centred, scale, shift) if out is None else load_float(out + at, mask)
        grad = tl.where(y <= 0, 0.0, grad)
    return grad


@triton.jit(do_not_specialize=["rows", "spans", "span_tiles", "parts", "groups"])
def _span_gradients_kernel(
    grad_out, x, out, moments, weight, bias, partial,
    rows, spans, span_tiles, parts, groups, RELU: tl.constexpr,
    C: tl.constexpr, S: tl.constexpr, CHANNELS_LAST: tl.constexpr,
    BLOCK_C: tl.constexpr, BLOCK_P: tl.constexpr,
):  # fmt: skip
    """A span's sums of g and of g (x - mean)."""
    part, span, channels = _locate(spans, C, BLOCK_C)
    mean, scale, shift = _affine(moments, weight, bias, part, parts, groups, channels, C)
    total = tl.zeros((BLOCK_C, BLOCK_P), tl.float32)
    moment = tl.zeros((BLOCK_C, BLOCK_P), tl.float32)
    tile = span * span_tiles
    while tile < (span + 1) * span_tiles:
        at, mask = _tile(part, tile, channels, rows, C, S, CHANNELS_LAST, BLOCK_P)
        centred = load_float(x + at, mask) - mean
        grad = _gated(grad_out, out, centred, scale, shift, at, mask, RELU)
        total += grad
        moment += grad * centred
        tile += 1
    at = (part * spans + span) * 2 * C + channels
    tl.store(partial + at, tl.sum(total, 1), mask=channels < C)
    tl.store(partial + at + C, tl.sum(moment, 1), mask=channels < C)


@triton.jit(do_not_specialize=["pixels", "spans", "parts", "groups"])
def _merge_gradients_kernel(
    partial, moments, corrections, grad_weight, grad_bias, pixels, spans, parts, groups,
    C: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_S: tl.constexpr,
):  # fmt: skip
    domain, _, channels = _locate(1, C, BLOCK_C)
    present = channels < C
    count = tl.maximum(pixels.to(tl.float32), 1.0)
    weight_sum, bias_sum = tl.zeros((BLOCK_C,), tl.float32), tl.zeros((BLOCK_C,), tl.float32)
    part = domain * groups
    while part < (domain + 1) * groups:
        totals, span_moments = _load_spans(partial, part, spans, channels, C, BLOCK_S)
        rstd = load_float(moments + (part + parts) * C + channels, present)
        total, moment = tl.sum(totals, 0), tl.sum(span_moments, 0) * rstd
        tl.store(corrections + part * 2 * C + channels, total / count, mask=present)
        tl.store(corrections + part * 2 * C + C + channels, moment * rstd / count, mask=present)
        weight_sum += moment
        bias_sum += total
        part += 1
    tl.store(grad_weight + domain * C + channels, weight_sum, mask=present)
    tl.store(grad_bias + domain * C + channels, bias_sum, mask=present)


@triton.jit(do_not_specialize=["rows", "tiles", "parts", "groups", "frozen"])
def _input_gradient_kernel(
    grad_out, x, out, moments, weight, bias, corrections, grad_x, grad_residual,
    rows, tiles, parts, groups, frozen, RELU: tl.constexpr,
    C: tl.constexpr, S: tl.constexpr, CHANNELS_LAST: tl.constexpr,
    BLOCK_C: tl.constexpr, BLOCK_P: tl.constexpr,
):  # fmt: skip
    part, tile, channels = _locate(tiles, C, BLOCK_C)
    part = parts - 1 - part
    at, mask = _tile(part, tile, channels, rows, C, S, CHANNELS_LAST, BLOCK_P)
    mean, scale, shift = _affine(moments, weight, bias, part, parts, groups, channels, C)
    centred = load_float(x + at, mask) - mean
    grad = _gated(grad_out, out, centred, scale, shift, at, mask, RELU)
    offset = load_float(corrections + part * 2 * C + channels, channels < C)[:, None]
    slope = load_float(corrections + part * 2 * C + C + channels, channels < C)[:, None]
    is_frozen = (frozen >> (part // groups) & 1) != 0
    tl.store(grad_x + at, tl.where(is_frozen, grad, grad - offset - centred * slope) * scale, mask)
    if grad_residual is not None:
        tl.store(grad_residual + at, grad, mask=mask)


class _Plan(NamedTuple):
    rows: int  # of one part
    tiles: int  # of one part's pixels
    spans: int
    span_tiles: int
    columns: int  # parts times channel blocks
    constants: tuple[int, int, bool, int, int]


def _plan(x: Tensor, parts: int) -> _Plan:
    c, s, channels_last = map_layout(x)
    block_c = block_size(c, 64) if channels_last else block_size(c, TILE // block_size(s, 512, 32))
    block_p, rows = TILE // block_c, x.shape[0] // parts
    tiles, columns = triton.cdiv(rows * s, block_p), parts * triton.cdiv(c, block_c)
    span_tiles = max(1, triton.cdiv(tiles, min(triton.cdiv(PROGRAMS, max(columns, 1)), MAX_SPANS)))
    constants = c, s, channels_last, block_c, block_p
    return _Plan(rows, tiles, triton.cdiv(tiles, span_tiles), span_tiles, columns, constants)


def dsbn_forward(
    x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None,
    running_mean: Tensor | None, running_var: Tensor | None, frozen: int, eps: float, relu: bool,
    out: Tensor, moments: Tensor, batch_mean: Tensor, batch_var: Tensor,
) -> None:  # fmt: skip
    domains, parts = weight.shape[0], moments.shape[1]
    rows, tiles, spans, span_tiles, columns, constants = _plan(x, parts)
    c, s, _, _, block_p = constants
    if frozen == 2**domains - 1:
        spans = 0
    partial = weight.new_empty(max(parts * spans * 2 * c, 1))
    _span_moments_kernel[(columns * spans,)](x, partial, rows, spans, span_tiles, *constants)
    _merge_moments_kernel[(domains * triton.cdiv(c, 8),)](
        partial, running_mean, running_var, moments, batch_mean, batch_var,
        rows * s, spans, span_tiles * block_p, parts, parts // domains, frozen, eps, c, 8, MAX_SPANS,
    )  # fmt: skip
    _normalize_kernel[(columns * tiles,)](
        x,
        residual,
        moments,
        weight,
        bias,
        out,
        rows,
        tiles,
        parts,
        parts // domains,
        relu,
        *constants,
    )


def dsbn_backward(
    grad_out: Tensor, x: Tensor, weight: Tensor, bias: Tensor, moments: Tensor,
    out: Tensor | None, frozen: int, relu: bool,
    grad_x: Tensor, grad_residual: Tensor | None, grad_weight: Tensor, grad_bias: Tensor,
) -> None:  # fmt: skip
    domains, parts = weight.shape[0], moments.shape[1]
    rows, tiles, spans, span_tiles, columns, constants = _plan(x, parts)
    c, s, groups = *constants[:2], parts // domains
    partial, corrections = (
        weight.new_empty(max(parts * spans * 2 * c, 1)),
        weight.new_empty(parts, 2, c),
    )
    inputs = grad_out, x, out, moments, weight, bias
    _span_gradients_kernel[(columns * spans,)](
        *inputs, partial, rows, spans, span_tiles, parts, groups, relu, *constants
    )
    _merge_gradients_kernel[(domains * triton.cdiv(c, 8),)](
        partial, moments, corrections, grad_weight, grad_bias,
        rows * s, spans, parts, groups, c, 8, MAX_SPANS,
    )  # fmt: skip
    _input_gradient_kernel[(columns * tiles,)](
        *inputs,
        corrections,
        grad_x,
        grad_residual,
        rows,
        tiles,
        parts,
        groups,
        frozen,
        relu,
        *constants,
    )
