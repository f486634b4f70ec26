"""A training batch from uint8 images, in one pass."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from cdkernels._backends import select
from cdkernels.ops._fused import Launch, fused_op
from cdkernels.ops._tensors import check_id_range, check_ids, check_shape, dense, moved
from cdkernels.ops.augment import reference

MOST_PIXELS, MOST_PADDING = 2**28, 2**16  # so that offsets within an image fit 32 bits


@fused_op
def augment(
    launch: Launch,
    images: Tensor,
    rows: Tensor,
    seeds: Tensor | None,
    levels: Sequence[float],
    bgr: bool,
    pad: int,
    flip: float,
    erase: float,
    height: int,
    width: int,
    dtype: torch.dtype,
    channels_last: bool,
) -> Tensor:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    shape = rows.shape[0], 3, height, width
    out = torch.empty(shape, dtype=dtype, device=images.device, memory_format=layout)
    launch(dense(images), dense(rows), dense(seeds), levels, bgr, pad, flip, erase, out)
    return out


def _per_channel(name: str, values: Sequence[float]) -> list[float]:
    numbers = [float(value) for value in values]
    if len(numbers) != 3 or not all(-math.inf < number < math.inf for number in numbers):
        raise ValueError(f"{name}: expected three finite numbers, got {values}")
    return numbers


def _check(
    images: Tensor, rows: Tensor, seeds: Tensor | None, pad: int, flip: float, erase: float
) -> None:
    if images.dtype != torch.uint8:
        raise TypeError(f"images: expected uint8 in a tensor, got {images.dtype!r}")
    check_shape("images", images, "N", "H", "W", 3)
    if images.numel() == 0 or images.shape[1] * images.shape[2] > MOST_PIXELS:
        raise ValueError(
            f"images: expected some, of 1 to 2^28 pixels, got shape {list(images.shape)}"
        )
    check_shape("rows", rows, "outputs")
    check_ids("rows", rows, rows.shape[0])
    check_id_range("rows", rows, images.shape[0])
    if seeds is not None:
        if seeds.dtype != torch.int64:
            raise TypeError(f"seeds: expected int64, got {seeds.dtype}")
        check_shape("seeds", seeds, rows.shape[0])
    if not isinstance(pad, int) or not 0 <= pad <= MOST_PADDING:
        raise ValueError(f"pad: expected a whole number from 0 to {MOST_PADDING}, got {pad!r}")
    if not (0 <= flip <= 1 and 0 <= erase <= 1):
        raise ValueError(f"flip and erase: expected probabilities, got {flip} and {erase}")


def augment_windows(
    images: Tensor,
    rows: Tensor,
    seeds: Tensor | None = None,
    *,
    mean: Sequence[float],
    std: Sequence[float],
    pad: int,
    flip: float,
    erase: float,
    dtype: torch.dtype = torch.float32,
    memory_format: torch.memory_format = torch.contiguous_format,
    size: Sequence[int] | None = None,
    bgr: bool = False,
) -> Tensor:
    """`augment_images` with an output `size` that may be smaller than the images, and as BGR."""
    _check(images, rows, seeds, pad, flip, erase)
    mean, std = _per_channel("mean", mean), _per_channel("std", std)
    if min(std) <= 0:
        raise ValueError(f"std: expected positive numbers, got {std}")
    if not dtype.is_floating_point:
        raise TypeError(f"dtype: expected a floating-point type, got {dtype}")
    if memory_format not in (torch.contiguous_format, torch.channels_last):
        raise ValueError(
            f"memory_format: expected contiguous or channels-last, got {memory_format}"
        )
    height, width = size or images.shape[1:3]
    if not (0 < height <= images.shape[1] and 0 < width <= images.shape[2]):
        raise ValueError(f"size: expected a window within {list(images.shape[1:3])}, got {size}")

    rows = moved(rows, images.device, torch.int64)
    seeds = None if seeds is None else moved(seeds, images.device)
    levels = [1 / (255 * s) for s in std] + [-m / s for m, s in zip(mean, std, strict=True)] + mean
    options = levels, bgr, pad, float(flip), float(erase), height, width, dtype
    if (backend := select(images, dtype=dtype)) == "reference":
        return reference.augment(images, rows, seeds, *options).contiguous(
            memory_format=memory_format
        )
    return augment(backend, images, rows, seeds, *options, memory_format == torch.channels_last)


def augment_images(
    images: Tensor,
    rows: Tensor,
    seeds: Tensor | None = None,
    *,
    mean: Sequence[float],
    std: Sequence[float],
    pad: int = 10,
    flip: float = 0.5,
    erase: float = 0.5,
    dtype: torch.dtype = torch.float32,
    memory_format: torch.memory_format = torch.contiguous_format,
) -> Tensor:
    """Gathers, flips, pads and crops, normalises and erases a batch in one pass.

    A pixel becomes (pixel / 255 - mean) / std. An output depends on its image and its own seed
    alone, on every back end.

    Args:
        images: uint8 [N, H, W, 3], already resized.
        rows: which image each output shows, [outputs].
        seeds: int64 [outputs]. Without them the images are only scaled and normalised.
        mean, std: of red, green and blue, for levels in 0..1.
        pad: black pixels added to each side before a random H x W crop.
        flip: the probability of mirroring.
        erase: the probability of filling a box with `mean`, after normalisation. Its area is
            uniform in 2% to 40% of the image, and its height over its width in 0.3 to 1 / 0.3.
        dtype, memory_format: of the result.

    Returns:
        [outputs, 3, H, W], beside `images`.

    Raises:
        IndexError: for a row out of range. One that is on a GPU makes its output NaN instead.

    Example:
        >>> import torch, cdkernels
        >>> images = torch.randint(256, (100, 64, 32, 3), dtype=torch.uint8)
        >>> rows, seeds = torch.tensor([7, 7, 42]), torch.randint(2**62, (3,))
        >>> cdkernels.functional.augment_images(images, rows, seeds, mean=(0.5,) * 3, std=(0.25,) * 3).shape
        torch.Size([3, 3, 64, 32])
    """
    return augment_windows(
        images, rows, seeds, mean=mean, std=std, pad=pad, flip=flip, erase=erase,
        dtype=dtype, memory_format=memory_format,
    )  # fmt: skip
