"""See Note [Triton conventions]. Backward gathers too: each cell of the map asks every patch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cdkernels.ops._triton import TILE, ceil_div, load_float, split_program_id
from cdkernels.ops._triton.launch import Launch, planned

BLOCK = tl.constexpr(TILE // 2)


@triton.jit
def _own_cells(C: tl.constexpr, h, w, CHANNELS_LAST: tl.constexpr):
    """This program's image, and the offsets, channels, rows and columns of its cells there."""
    image, block = split_program_id(tl.cdiv(C * h * w, BLOCK))
    at = block.to(tl.int32) * BLOCK + tl.arange(0, BLOCK)
    if CHANNELS_LAST:
        channel, position = at % C, at // C
    else:
        # Rows of a patch are short and unaligned, so each load takes one value. Neighbouring cells
        # then belong to neighbouring threads, whose loads share sectors, and not to the same one.
        at = tl.max_contiguous(tl.multiple_of(at, 1), 1)
        channel, position = at // (h * w), at % (h * w)
    return image, at, channel, position // w, position % w


@triton.jit
def _read(image, channel, y, x, wanted, C: tl.constexpr, h, w, CHANNELS_LAST: tl.constexpr):
    at = (y * w + x) * C + channel if CHANNELS_LAST else (channel * h + y) * w + x
    return load_float(image + at, wanted & (y >= 0) & (y < h) & (x >= 0) & (x < w))


@triton.jit
def _corner(coordinate, SIZE: tl.constexpr, side):
    return tl.minimum(tl.maximum(tl.load(coordinate), -SIZE), side + SIZE).to(tl.int32) - SIZE // 2


@triton.jit(do_not_specialize=["h", "w"])
def _crop_kernel(
    feature_map, locations, patches, h, w,
    L: tl.constexpr, SIZE: tl.constexpr, C: tl.constexpr, CHANNELS_LAST: tl.constexpr,
):  # fmt: skip
    patch, at, channel, u, v = _own_cells(C, SIZE, SIZE, CHANNELS_LAST)
    x, y = _corner(locations + 2 * patch, SIZE, w), _corner(locations + 2 * patch + 1, SIZE, h)
    wanted, image = at < C * SIZE * SIZE, feature_map + patch // L * (C * h * w)
    values = _read(image, channel, y + u, x + v, wanted, C, h, w, CHANNELS_LAST)
    tl.store(patches + patch * (C * SIZE * SIZE) + at, values, mask=wanted)


@triton.jit(do_not_specialize=["h", "w"])
def _uncrop_kernel(
    grad, locations, grad_map, h, w,
    L: tl.constexpr, SIZE: tl.constexpr, C: tl.constexpr, CHANNELS_LAST: tl.constexpr,
):  # fmt: skip
    image, at, channel, row, column = _own_cells(C, h, w, CHANNELS_LAST)
    wanted, total = at < C * h * w, tl.zeros((BLOCK,), tl.float32)
    for landmark in range(L):
        patch = image * L + landmark
        x, y = _corner(locations + 2 * patch, SIZE, w), _corner(locations + 2 * patch + 1, SIZE, h)
        own = grad + patch * (C * SIZE * SIZE)
        total += _read(own, channel, row - y, column - x, wanted, C, SIZE, SIZE, CHANNELS_LAST)
    tl.store(grad_map + image * (C * h * w) + at, total, mask=wanted)


@planned
def _plan(
    backward: bool, map_shape: torch.Size, patch_shape: torch.Size, landmarks: int, contiguous: bool
) -> Launch:
    if map_shape[1:].numel() >= 2**31 - TILE:
        raise ValueError(f"expected fewer than 2^31 values per image, got {list(map_shape[1:])}")
    kernel, written = (_uncrop_kernel, map_shape) if backward else (_crop_kernel, patch_shape)
    _, channels, height, width = map_shape
    return Launch(
        kernel, written[0] * ceil_div(written[1:].numel(), BLOCK.value), h=height, w=width,
        L=landmarks, SIZE=patch_shape[2], C=channels, CHANNELS_LAST=not contiguous,
    )  # fmt: skip


def crop_forward(feature_map: Tensor, locations: Tensor, patches: Tensor) -> None:
    contiguous = feature_map.is_contiguous() and patches.is_contiguous()
    crop = _plan(False, feature_map.shape, patches.shape, locations.shape[1], contiguous)
    crop(feature_map=feature_map, locations=locations, patches=patches)


def crop_backward(grad: Tensor, locations: Tensor, grad_map: Tensor) -> None:
    contiguous = grad_map.is_contiguous() and grad.is_contiguous()
    uncrop = _plan(True, grad_map.shape, grad.shape, locations.shape[1], contiguous)
    uncrop(grad=grad, locations=locations, grad_map=grad_map)
