"""See Note [Folded gate] and Note [Triton conventions].

A pair does not fit on one multiprocessor, so forward reads it twice: 7 half-batches each way.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from cdkernels.ops._triton import (
    TILE,
    block_size,
    ceil_div,
    load_float,
    map_layout,
    program_id,
    split_program_id,
)
from cdkernels.ops._triton.launch import Launch, planned


@triton.jit
def _load_left(left, index, mask, ROWS: tl.constexpr, DIFFERENCE: tl.constexpr):
    """The vector on a weight's left: u as stored, or d = W3[0] - W3[1]."""
    value = load_float(left + index, mask)
    if DIFFERENCE:
        value -= load_float(left + ROWS + index, mask)
    return value


@triton.jit
def _fold_kernel(
    left, weight, bias, out, offsets,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DIFFERENCE: tl.constexpr,
    BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    """out = left W. left . bias goes to `offsets`, first for the DIFFERENCE and second otherwise."""
    columns = program_id() * BLOCK_C + tl.arange(0, BLOCK_C)
    total = tl.zeros((BLOCK_R, BLOCK_C), tl.float32)
    offset = tl.zeros((BLOCK_R,), tl.float32)
    for first in range(0, ROWS, BLOCK_R):
        rows = first + tl.arange(0, BLOCK_R).to(tl.int64)
        scale = _load_left(left, rows, rows < ROWS, ROWS, DIFFERENCE)
        mask = (rows < ROWS)[:, None] & (columns < COLUMNS)[None, :]
        total += scale[:, None] * load_float(weight + rows[:, None] * COLUMNS + columns, mask)
        offset += scale * load_float(bias + rows, rows < ROWS)
    tl.store(out + columns, tl.sum(total, 0), mask=columns < COLUMNS)
    if program_id() == 0:
        tl.store(offsets + (0 if DIFFERENCE else 1), tl.sum(offset, 0))


@triton.jit
def _pool_kernel(
    x, v, out, pooled, logit_parts, s,
    C: tl.constexpr, CHANNELS_LAST: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_S: tl.constexpr,
):  # fmt: skip
    """Copies and pools some channels of one image, and takes their share of the gate's logit."""
    row = program_id() // tl.cdiv(C, BLOCK_C)
    channels = program_id() % tl.cdiv(C, BLOCK_C) * BLOCK_C + tl.arange(0, BLOCK_C)
    present = channels < C
    total = tl.zeros((BLOCK_C, BLOCK_S), tl.float32)
    top = tl.full((BLOCK_C, BLOCK_S), float("-inf"), tl.float32)
    first = tl.zeros((), tl.int64)
    while first < s:
        positions = first + tl.arange(0, BLOCK_S)
        if CHANNELS_LAST:
            at = (row * s + positions[None, :]) * C + channels[:, None]
        else:
            at = (row * C + channels[:, None]) * s + positions[None, :]
        mask = present[:, None] & (positions < s)[None, :]
        stored = tl.load(x + at, mask=mask, other=0.0)
        tl.store(out + at, stored, mask=mask)
        values = stored.to(tl.float32)
        total += values
        top = tl.where(mask & (values > top), values, top)  # the mean carries any NaN
        first += BLOCK_S
    mean = tl.sum(total, 1) / s
    peak = tl.where(present, tl.max(top, 1), 0.0)
    tl.store(pooled + row * 2 * C + channels, mean, mask=present)
    tl.store(pooled + row * 2 * C + C + channels, peak, mask=present)
    share = mean * load_float(v + channels, present) + peak * load_float(v + C + channels, present)
    tl.store(logit_parts + program_id(), tl.sum(share, 0))


@triton.jit(do_not_specialize=["pairs"])
def _mix_kernel(
    x, logit_parts, offsets, b3, out, lam, pairs, s,
    C: tl.constexpr, PARTS: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    size = tl.cast(s, tl.int64) * C
    pairs_after, tile = split_program_id(tl.cdiv(size, BLOCK))
    # Last pair first: what the pooling read last is likeliest to be in L2.
    pair = pairs - 1 - pairs_after
    part = tl.arange(0, BLOCK_P)
    shares = load_float(logit_parts + pair * PARTS + part, part < PARTS)
    shares += load_float(logit_parts + (pairs + pair) * PARTS + part, part < PARTS)
    offset = tl.load(offsets) + 2 * tl.load(offsets + 1) + (tl.load(b3) - tl.load(b3 + 1))
    logit = tl.sum(shares, 0) + offset
    logit = tl.where(tl.abs(logit) < float("inf"), logit, float("nan"))
    lam_s, lam_t = tl.sigmoid(logit), tl.sigmoid(-logit)
    if tile == 0:
        tl.store(lam + 2 * pair, lam_s)
        tl.store(lam + 2 * pair + 1, lam_t)
    at = tile * BLOCK + tl.arange(0, BLOCK)
    source = load_float(x + pair * size + at, at < size)
    target = load_float(x + (pairs + pair) * size + at, at < size)
    mixed = tl.fma(lam_s, source, lam_t * target)
    tl.store(out + (pair + pairs + pairs) * size + at, mixed, at < size)


@planned
def _plan_forward(
    shape: torch.Size, contiguous: bool, element_size: int
) -> tuple[int, Launch, Launch, Launch, Launch]:
    (c, s, channels_last), pairs = map_layout(shape, contiguous), shape[0] // 2
    fold_second, fold_first = (
        Launch(
            _fold_kernel, ceil_div(columns, 16), ROWS=columns // 2, COLUMNS=columns,
            DIFFERENCE=columns == c, BLOCK_R=128, BLOCK_C=16,
        )
        for columns in (c, 2 * c)
    )  # fmt: skip
    if channels_last:
        # 64-byte runs split even 64 channels into enough programs to fill the card.
        block_c = block_size(c, max(64 // element_size, block_size(c // 8, 128)))
    else:
        # A network's narrow maps are its large ones, so fewer channels get longer runs.
        block_c = block_size(c // 16, 32, 4)
    parts = ceil_div(c, block_c)
    pool = Launch(
        _pool_kernel, 2 * pairs * parts, s=s, C=c, CHANNELS_LAST=channels_last,
        BLOCK_C=block_c, BLOCK_S=2 * TILE // block_c, num_warps=8,
    )  # fmt: skip
    mix = Launch(
        _mix_kernel, pairs * ceil_div(c * s, TILE), pairs=pairs,
        s=s, C=c, PARTS=parts, BLOCK_P=triton.next_power_of_2(parts), BLOCK=TILE,
    )  # fmt: skip
    return 2 * pairs * parts, fold_second, fold_first, pool, mix


def idm_forward(
    x: Tensor, gate: Sequence[Tensor], out: Tensor, lam: Tensor, pooled: Tensor, u: Tensor
) -> None:
    w1, b1, w2, b2, w3, b3 = gate
    parts, fold_second, fold_first, pool, mix = _plan_forward(
        x.shape, x.is_contiguous(), x.element_size()
    )
    v, offsets, logit_parts = u.new_empty(w1.shape[1]), u.new_empty(2), u.new_empty(parts)
    fold_second(left=w3, weight=w2, bias=b2, out=u, offsets=offsets)
    fold_first(left=u, weight=w1, bias=b1, out=v, offsets=offsets)
    pool(x=x, v=v, out=out, pooled=pooled, logit_parts=logit_parts)
    mix(x=x, logit_parts=logit_parts, offsets=offsets, b3=b3, out=out, lam=lam)


@triton.jit(do_not_specialize=["pairs"])
def _unmix_kernel(
    grad_out, x, lam, grad_x, partial, pairs, s, C: tl.constexpr, BLOCK: tl.constexpr
):
    """grad_x for one tile of one pair, and that tile's <grad_mixed, source - target>."""
    size = tl.cast(s, tl.int64) * C
    pair, tile = split_program_id(tl.cdiv(size, BLOCK))
    at = tile * BLOCK + tl.arange(0, BLOCK)
    mask = at < size
    source, target = pair * size + at, (pair + pairs) * size + at
    mixed = load_float(grad_out + (pair + pairs + pairs) * size + at, mask)
    difference = load_float(x + source, mask) - load_float(x + target, mask)
    if grad_x is not None:
        grad_s = tl.fma(tl.load(lam + 2 * pair), mixed, load_float(grad_out + source, mask))
        grad_t = tl.fma(tl.load(lam + 2 * pair + 1), mixed, load_float(grad_out + target, mask))
        tl.store(grad_x + source, grad_s, mask=mask)
        tl.store(grad_x + target, grad_t, mask=mask)
    tl.store(partial + program_id(), tl.sum(mixed * difference, 0))


@triton.jit(do_not_specialize=["pairs", "tiles"])
def _logit_gradient_kernel(
    partial, grad_lam, lam, pooled, weighted, grad_b3, pairs, tiles,
    WIDTH: tl.constexpr, BLOCK_B: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_W: tl.constexpr,
):  # fmt: skip
    """Some columns of P, and G as the gradient of b3."""
    columns = program_id() * BLOCK_W + tl.arange(0, BLOCK_W)
    columns_sum = tl.zeros((BLOCK_W,), tl.float32)
    total = tl.zeros((BLOCK_B,), tl.float32)
    first = 0
    while first < pairs:
        pair = first + tl.arange(0, BLOCK_B).to(tl.int64)
        present = pair < pairs
        products = tl.zeros((BLOCK_B, BLOCK_T), tl.float32)
        first_tile = 0
        while first_tile < tiles:
            tile = first_tile + tl.arange(0, BLOCK_T)
            mask = present[:, None] & (tile < tiles)[None, :]
            products += load_float(partial + pair[:, None] * tiles + tile, mask)
            first_tile += BLOCK_T
        grad = load_float(grad_lam + 2 * pair, present) - load_float(
            grad_lam + 2 * pair + 1, present
        )
        grad += tl.sum(products, 1)
        grad *= load_float(lam + 2 * pair, present) * load_float(lam + 2 * pair + 1, present)
        inside = present[:, None] & (columns < WIDTH)[None, :]
        both = load_float(pooled + pair[:, None] * WIDTH + columns, inside)
        both += load_float(pooled + (pair[:, None] + pairs) * WIDTH + columns, inside)
        columns_sum += tl.sum(grad[:, None] * both, 0)
        total += grad
        first += BLOCK_B
    tl.store(weighted + columns, columns_sum, mask=columns < WIDTH)
    if program_id() == 0:
        tl.store(grad_b3, tl.sum(total, 0))
        tl.store(grad_b3 + 1, -tl.sum(total, 0))


@triton.jit
def _layer_backward_kernel(
    weight, bias, left, right, grad_b3, grad_weight, grad_bias, out,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, SECOND: tl.constexpr,
    BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    """Some rows of one layer's gradients, and of E (first layer) or [H; -H] (second)."""
    rows = program_id() * BLOCK_R + tl.arange(0, BLOCK_R)
    present = rows < ROWS
    scale = _load_left(left, rows, present, ROWS, SECOND)
    total = tl.zeros((BLOCK_R, BLOCK_C), tl.float32)
    for first in range(0, COLUMNS, BLOCK_C):
        columns = first + tl.arange(0, BLOCK_C)
        values = load_float(right + columns, columns < COLUMNS)[None, :]
        at = rows[:, None] * COLUMNS + columns
        mask = present[:, None] & (columns < COLUMNS)[None, :]
        total += values * load_float(weight + at, mask)
        tl.store(grad_weight + at, scale[:, None] * values, mask=mask)
    count = tl.load(grad_b3) * (1 if SECOND else 2)
    tl.store(grad_bias + rows, count * scale, mask=present)
    result = tl.sum(total, 1) + count * load_float(bias + rows, present)
    tl.store(out + rows, result, mask=present)
    if SECOND:
        tl.store(out + ROWS + rows, -result, mask=present)


@planned
def _plan_backward(shape: torch.Size) -> tuple[int, Launch, Launch, Launch, Launch]:
    pairs, c, s = shape[0] // 2, shape[1], shape[2:].numel()
    tiles = ceil_div(c * s, TILE)
    unmix = Launch(_unmix_kernel, pairs * tiles, pairs=pairs, s=s, C=c, BLOCK=TILE)
    weigh = Launch(
        _logit_gradient_kernel, ceil_div(2 * c, 32), pairs=pairs, tiles=tiles, WIDTH=2 * c,
        BLOCK_B=64, BLOCK_T=32, BLOCK_W=32,
    )  # fmt: skip
    first_layer, second_layer = (
        Launch(
            _layer_backward_kernel, columns // 2, ROWS=columns // 2, COLUMNS=columns,
            SECOND=columns == c, BLOCK_R=1, BLOCK_C=block_size(2 * c, 1024),
        )
        for columns in (2 * c, c)
    )  # fmt: skip
    return pairs * tiles, unmix, weigh, first_layer, second_layer


def idm_backward(
    grad_out: Tensor,
    grad_lam: Tensor,
    x: Tensor,
    gate: Sequence[Tensor],
    lam: Tensor,
    pooled: Tensor,
    u: Tensor,
    grad_x: Tensor | None,
    grad_gate: Sequence[Tensor],
) -> None:
    w1, b1, w2, b2, w3, _ = gate
    grad_w1, grad_b1, grad_w2, grad_b2, grad_w3, grad_b3 = grad_gate
    tiles, unmix, weigh, first_layer, second_layer = _plan_backward(x.shape)
    partial, weighted, e = u.new_empty(tiles), u.new_empty(w1.shape[1]), torch.empty_like(u)
    unmix(grad_out=grad_out, x=x, lam=lam, grad_x=grad_x, partial=partial)
    weigh(
        partial=partial,
        grad_lam=grad_lam,
        lam=lam,
        pooled=pooled,
        weighted=weighted,
        grad_b3=grad_b3,
    )
    first_layer(
        weight=w1, bias=b1, left=u, right=weighted, grad_b3=grad_b3,
        grad_weight=grad_w1, grad_bias=grad_b1, out=e,
    )  # fmt: skip
    second_layer(
        weight=w2, bias=b2, left=w3, right=e, grad_b3=grad_b3,
        grad_weight=grad_w2, grad_bias=grad_b2, out=grad_w3,
    )  # fmt: skip
