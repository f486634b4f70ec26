"""See Note [Augmentation draws] and Note [Triton conventions].

A program writes a run of one output in the order of its memory, so stores are 16 bytes wide. The
pixels that it gathers are a quarter as many bytes, and neighbours share their lines in L1.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from cdkernels.ops._triton import TILE, ceil_div, split_program_id
from cdkernels.ops._triton.launch import Launch, planned
from cdkernels.ops.augment import reference

ERASE_TRIES = tl.constexpr(reference.ERASE_TRIES)
# Each program repeats its output's draws. This many tiles make that a small part of its work.
BLOCK, TILES = tl.constexpr(TILE // 2), tl.constexpr(8)


@triton.jit
def _uniform(word):
    return ((word >> 9).to(tl.float64) + 0.5) / 8388608


@triton.jit
def _four_draws(seed, block):
    zero = tl.zeros((), tl.uint32)
    w0, w1, w2, w3 = tl.philox(seed, block.to(tl.uint32), zero, zero, zero)
    return _uniform(w0), _uniform(w1), _uniform(w2), _uniform(w3)


@triton.jit
def _exact(VALUE: tl.constexpr):
    """A bare literal would be rounded to float32."""
    return tl.full((), VALUE, tl.float64)


@triton.jit
def _erased_box(seed, erases, image_h, image_w):
    """Top, left, height and width. The last two are 0 where nothing is erased."""
    zero = tl.zeros((), tl.int32)
    top, left, height, width, attempt = zero, zero, zero, zero, tl.where(erases, 0, ERASE_TRIES)
    while attempt < ERASE_TRIES:
        attempt += 1
        v0, v1, v2, v3 = _four_draws(seed, attempt)
        area = (_exact(0.02) + _exact(0.38) * v0) * (image_h * image_w)
        ratio = _exact(0.3) + _exact(1 / 0.3 - 0.3) * v1
        h = (tl.sqrt(area * ratio) + 0.5).to(tl.int32)
        w = (tl.sqrt(area / ratio) + 0.5).to(tl.int32)
        if (h < image_h) & (w < image_w):
            top, left = ((image_h - h + 1) * v2).to(tl.int32), ((image_w - w + 1) * v3).to(tl.int32)
            height, width, attempt = h, w, zero + ERASE_TRIES
    return top, left, height, width


@triton.jit
def _of_channel(channel, first, second, third):
    return tl.where(channel == 0, first, tl.where(channel == 1, second, third))


@triton.jit(do_not_specialize=["count", "source_h", "source_w"])
def _augment_kernel(
    images, rows, seeds, out, count, source_h, source_w, h, w,
    scale_0, scale_1, scale_2, shift_0, shift_1, shift_2, fill_0, fill_1, fill_2,
    BGR: tl.constexpr, PAD: tl.constexpr, FLIP: tl.constexpr, ERASE: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
):  # fmt: skip
    size = 3 * h * w
    output, run = split_program_id(tl.cdiv(size, BLOCK * TILES))
    row = tl.load(rows + output)
    known = (row >= 0) & (row < count)
    image = images + tl.where(known, row, 0) * (source_h * source_w * 3)
    if seeds is None:
        top, left = (source_h - h) // 2, (source_w - w) // 2
    else:
        seed = tl.load(seeds + output)
        u0, u1, u2, u3 = _four_draws(seed, tl.zeros((), tl.int32))
        top = ((source_h - h + 2 * PAD + 1) * u2).to(tl.int32) - PAD
        left = ((source_w - w + 2 * PAD + 1) * u1).to(tl.int32) - PAD
        mirrored = u0 < _exact(FLIP)
        box_top, box_left, box_height, box_width = _erased_box(seed, u3 < _exact(ERASE), h, w)

    tile = run.to(tl.int32) * TILES
    end = tl.minimum(tile + TILES, tl.cdiv(size, BLOCK))
    while tile < end:
        at = tile * BLOCK + tl.arange(0, BLOCK)
        # Either layout takes a single division by a number that the compiler does not know.
        if CHANNELS_LAST:
            channel, y = at % 3, at // (3 * w)
            x = at // 3 - y * w
        else:
            line = at // w
            channel = (line >= h).to(tl.int32) + (line >= 2 * h).to(tl.int32)
            y, x = line - channel * h, at - line * w
        source_y = top + y
        source_x = left + (x if seeds is None else tl.where(mirrored, w - 1 - x, x))
        inside = (source_y >= 0) & (source_y < source_h) & (source_x >= 0) & (source_x < source_w)
        byte = (source_y * source_w + source_x) * 3 + (2 - channel if BGR else channel)
        pixel = tl.load(image + byte, mask=inside & known & (at < size), other=0)
        scale = _of_channel(channel, scale_0, scale_1, scale_2)
        value = tl.fma(pixel.to(tl.float32), scale, _of_channel(channel, shift_0, shift_1, shift_2))
        if seeds is not None:
            in_rows = (y >= box_top) & (y < box_top + box_height)
            in_box = in_rows & (x >= box_left) & (x < box_left + box_width)
            value = tl.where(in_box, _of_channel(channel, fill_0, fill_1, fill_2), value)
        value = tl.where(known, value, float("nan"))
        tl.store(out + output * size + at, value, mask=at < size)
        tile += 1


@planned
def _plan(
    source: torch.Size, shape: torch.Size, contiguous: bool,
    levels: tuple[float, ...], bgr: bool, pad: int, flip: float, erase: float,
) -> Launch:  # fmt: skip
    names = [f"{kind}_{channel}" for kind in ("scale", "shift", "fill") for channel in range(3)]
    return Launch(
        _augment_kernel, shape[0] * ceil_div(shape[1:].numel(), BLOCK.value * TILES.value),
        count=source[0], source_h=source[1], source_w=source[2], h=shape[2], w=shape[3],
        **dict(zip(names, levels, strict=True)), BGR=bgr, PAD=pad, FLIP=flip, ERASE=erase,
        CHANNELS_LAST=not contiguous,
    )  # fmt: skip


def augment(
    images: Tensor, rows: Tensor, seeds: Tensor | None, levels: Sequence[float],
    bgr: bool, pad: int, flip: float, erase: float, out: Tensor,
) -> None:  # fmt: skip
    launch = _plan(
        images.shape, out.shape, out.is_contiguous(), tuple(levels), bgr, pad, flip, erase
    )
    launch(images=images, rows=rows, seeds=seeds, out=out)
