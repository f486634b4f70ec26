"""See csrc/dropout/params.h and Note [Triton conventions]."""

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
    split_program_id,
)
from cdkernels.ops._triton.launch import Launch, planned
from cdkernels.ops._triton.philox import draw_uniform
from cdkernels.ops.dropout import reference

SIGN, DRAW, NONE = (tl.constexpr(kind) for kind in (reference.SIGN, reference.DRAW, reference.NONE))
CLOSE_DRAW = tl.constexpr(4e-6)


@triton.jit
def _sigmoid(logit):
    small = tl.exp(-tl.abs(logit))
    return tl.where(logit < 0, small, 1.0) / (1 + small)


@triton.jit
def _keep_probability(score, temperature, MASK: tl.constexpr):
    if MASK == SIGN:
        keep = tl.where(score > 0, 1.0, 0.0)
    elif MASK == NONE:
        keep = tl.full(score.shape, 1.0, tl.float32)
    else:
        keep = _sigmoid(score / temperature)
    return keep


@triton.jit(do_not_specialize=["domain", "domain_count"])
def _dropout_kernel(
    x, scores, domains, seed, out, domain, domain_count, temperature, s,
    MASK: tl.constexpr, RESCALE: tl.constexpr, C: tl.constexpr, CHANNELS_LAST: tl.constexpr,
    BLOCK_C: tl.constexpr, BLOCK_S: tl.constexpr,
):  # fmt: skip
    rest, run = split_program_id(tl.cdiv(tl.cast(s, tl.int64), BLOCK_S))
    row, first = rest // tl.cdiv(C, BLOCK_C), rest % tl.cdiv(C, BLOCK_C) * BLOCK_C
    positions = run * BLOCK_S + tl.arange(0, BLOCK_S)
    channels = first + tl.arange(0, BLOCK_C)
    own = domain.to(tl.int64) if domains is None else tl.load(domains + row)
    known = (own >= 0) & (own < domain_count)
    scores += tl.where(known, own, 0) * C

    score = load_float(scores + channels, channels < C)
    multiplier = _keep_probability(score, temperature, MASK)
    if MASK == DRAW:
        u = tl.reshape(
            draw_uniform(seed, row + tl.zeros((1,), tl.int64), first, BLOCK_C), (BLOCK_C,)
        )
        kept = u < multiplier
        if tl.min(tl.abs(u - multiplier), 0) <= CLOSE_DRAW:
            kept = u.to(tl.float64) < _sigmoid(
                score.to(tl.float64) / tl.cast(temperature, tl.float32)
            )
        multiplier = kept.to(tl.float32)
    if RESCALE:
        expected = tl.zeros((BLOCK_C,), tl.float32)
        for start in range(0, C, BLOCK_C):
            unit = start + tl.arange(0, BLOCK_C)
            keep = _keep_probability(load_float(scores + unit, unit < C), temperature, MASK)
            expected += tl.where(unit < C, keep, 0.0)
        total = tl.sum(expected, 0)
        multiplier = tl.where(multiplier > 0, C / tl.where(total > 0, total, C), 0.0)
    multiplier = tl.where(known, multiplier, float("nan"))

    if CHANNELS_LAST:
        at = (row * s + positions[None, :]) * C + channels[:, None]
    else:
        at = (row * C + channels[:, None]) * s + positions[None, :]
    inside = (channels < C)[:, None] & (positions < s)[None, :]
    tl.store(out + at, load_float(x + at, inside) * multiplier[:, None], mask=inside)


@planned
def _plan(
    shape: torch.Size, contiguous: bool, domain: int, domain_count: int,
    mask: int, temperature: float, rescale: bool,
) -> Launch:  # fmt: skip
    c, s, channels_last = map_layout(shape, contiguous)
    if s == 1:
        block_c, block_s = block_size(c, 512, 4), 1
    else:
        block_c = block_size(c, 64 if channels_last else 16, 4)
        block_s = TILE // block_c
    return Launch(
        _dropout_kernel, shape[0] * ceil_div(c, block_c) * ceil_div(s, block_s),
        domain=domain, domain_count=domain_count, temperature=float(temperature), s=s,
        MASK=mask, RESCALE=rescale, C=c, CHANNELS_LAST=channels_last,
        BLOCK_C=block_c, BLOCK_S=block_s,
    )  # fmt: skip


def guided_dropout(
    x: Tensor, scores: Tensor, domains: Tensor | None, domain: int, seed: Tensor | None,
    mask: int, temperature: float, rescale: bool, out: Tensor,
) -> None:  # fmt: skip
    drop = _plan(x.shape, x.is_contiguous(), domain, scores.shape[0], mask, temperature, rescale)
    drop(x=x, scores=scores, domains=domains, seed=seed, out=out)
