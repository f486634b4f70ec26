"""See Note [Impact scores] and Note [Triton conventions]. The working memory is the logits."""

import triton
import triton.language as tl
from torch import Tensor

from cdkernels.ops._triton import block_size, ceil_div, load_float, program_id, times_transposed
from cdkernels.ops._triton.launch import Launch, planned

# Stands in for -inf, which would make NaN of an empty running sum.
LOWEST = tl.constexpr(-1e30)


@triton.jit(do_not_specialize=["n", "m"])
def _logits_kernel(features, weight, bias, logits, n, m, D: tl.constexpr, BLOCK: tl.constexpr):
    i = program_id() % tl.cdiv(n, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    c = program_id() // tl.cdiv(n, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for first in range(0, D, 16):
        k = first + tl.arange(0, 16)
        g = load_float(features + i[:, None] * D + k, (i < n)[:, None] & (k < D)[None, :])
        w = load_float(weight + c[:, None] * D + k, (c < m)[:, None] & (k < D)[None, :])
        total = times_transposed(g, w, total)
    total += load_float(bias + c, c < m)[None, :]
    tl.store(logits + i[:, None] * m + c, total, mask=(i < n)[:, None] & (c < m)[None, :])


@triton.jit
def _log1p(x):
    """Scaling by x / (u - 1) takes back the rounding of u = 1 + x."""
    u = 1 + x
    return tl.where(u == 1, x, tl.log(u) * (x / tl.where(u == 1, 1.0, u - 1)))


@triton.jit
def _softplus(r):
    return tl.where(r > 0, r, 0.0) + _log1p(tl.exp(-tl.abs(r)))


@triton.jit
def _expm1(a):
    """For |a| <= 2, by the series through degree 13 in Horner's form."""
    total = tl.fma(
        tl.fma(tl.fma(a, 1 / 6227020800, 1 / 479001600), a, 1 / 39916800), a, 1 / 3628800
    )
    total = tl.fma(tl.fma(tl.fma(total, a, 1 / 362880), a, 1 / 40320), a, 1 / 5040)
    total = tl.fma(tl.fma(tl.fma(total, a, 1 / 720), a, 1 / 120), a, 1 / 24)
    return tl.fma(tl.fma(tl.fma(total, a, 1 / 6), a, 1 / 2), a, 1.0) * a


@triton.jit
def _add_to_log_sum(top, total, terms):
    """One step of a running log-sum-exp in each lane, with a single exponential."""
    smaller = tl.exp(-tl.abs(terms - top))
    return tl.where(terms > top, terms, top), tl.where(
        terms > top, tl.fma(total, smaller, 1.0), total + smaller
    )


@triton.jit
def _finish_log_sum(top, total):
    highest = tl.max(top, 0)
    return highest + tl.log(tl.sum(total * tl.exp(top - highest), 0))


@triton.jit
def _margins(logits, classes, label, m):
    own = tl.load(logits + label)
    return tl.where(
        (classes < m) & (classes != label), load_float(logits + classes, classes < m) - own, LOWEST
    )


@triton.jit(do_not_specialize=["m"])
def _impact_kernel(
    features, weight, spread, logits, labels, scores, m,
    D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """Some neurons of one sample."""
    sample = program_id() // tl.cdiv(D, BLOCK_D)
    k = program_id() % tl.cdiv(D, BLOCK_D) * BLOCK_D + tl.arange(0, BLOCK_D)
    label = tl.load(labels + sample)
    known = (label >= 0) & (label < m)
    label = tl.where(known, label, 0)
    logits += sample * m

    top, total = tl.full((512,), LOWEST, tl.float32), tl.zeros((512,), tl.float32)
    first = 0
    while first < m:
        top, total = _add_to_log_sum(
            top, total, _margins(logits, first + tl.arange(0, 512), label, m)
        )
        first += 512
    nan_if_not_finite = 0 * tl.load(logits + label)
    loss = _softplus(_finish_log_sum(top, total)) + nan_if_not_finite

    g, own = load_float(features + sample * D + k, k < D), load_float(weight + label * D + k, k < D)
    small = tl.abs(g) * load_float(spread + k, k < D) <= 2
    any_large = tl.min(small.to(tl.int32), 0) == 0
    series = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    tops = tl.full((BLOCK_M, BLOCK_D), LOWEST, tl.float32)
    totals = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    first = 0
    while first < m:
        classes = first + tl.arange(0, BLOCK_M).to(tl.int64)
        inside = (classes < m)[:, None] & (k < D)[None, :]
        shift = tl.where(
            inside, (own - load_float(weight + classes[:, None] * D + k, inside)) * g, 0.0
        )
        margins = _margins(logits, classes, label, m)
        change = _expm1(tl.where(small[None, :], shift, 0.0))
        series = tl.fma(tl.exp(margins - loss)[:, None], change, series)
        if any_large:
            tops, totals = _add_to_log_sum(tops, totals, margins[:, None] + shift)
        first += BLOCK_M
    score = _log1p(tl.sum(series, 0))
    if any_large:
        score = tl.where(small, score, _softplus(_finish_log_sum(tops, totals)) - loss)
    score = tl.where(known, tl.where(g == 0, 0.0, score), float("nan"))
    tl.store(scores + sample * D + k, score, mask=k < D)


@planned
def _plan(n: int, width: int, classes: int) -> tuple[Launch, Launch]:
    tiles, block = ceil_div(n, 64) * ceil_div(classes, 64), block_size(width, 64)
    return (
        Launch(_logits_kernel, tiles, n=n, m=classes, D=width, BLOCK=64),
        Launch(
            _impact_kernel,
            n * ceil_div(width, block),
            m=classes,
            D=width,
            BLOCK_M=16,
            BLOCK_D=block,
        ),
    )


def impact_exact(
    features: Tensor, weight: Tensor, bias: Tensor, spread: Tensor, labels: Tensor, scores: Tensor
) -> None:
    (n, width), classes = features.shape, weight.shape[0]
    classify, score = _plan(n, width, classes)
    logits = features.new_empty(n, classes)
    classify(features=features, weight=weight, bias=bias, logits=logits)
    score(
        features=features, weight=weight, spread=spread, logits=logits, labels=labels, scores=scores
    )
