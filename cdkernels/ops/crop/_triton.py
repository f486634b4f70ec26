"""See Note [Triton conventions]. Backward gathers too: each cell of the map asks every patch."""

import triton
import triton.language as tl
from torch import Tensor

from cdkernels.ops._triton import TILE, load_float, program_id

BLOCK = tl.constexpr(TILE // 2)


@triton.jit
def _own_cells(C: tl.constexpr, H: tl.constexpr, W: tl.constexpr, CHANNELS_LAST: tl.constexpr):
    """This program's image, and the offsets, channels, rows and columns of its cells there."""
    blocks = tl.cdiv(C * H * W, BLOCK)
    at = (program_id() % blocks).to(tl.int32) * BLOCK + tl.arange(0, BLOCK)
    if CHANNELS_LAST:
        channel, position = at % C, at // C
    else:
        channel, position = at // (H * W), at % (H * W)
    return program_id() // blocks, at, channel, position // W, position % W


@triton.jit
def _read(
    image, channel, y, x, wanted,
    C: tl.constexpr, H: tl.constexpr, W: tl.constexpr, CHANNELS_LAST: tl.constexpr,
):  # fmt: skip
    at = (y * W + x) * C + channel if CHANNELS_LAST else (channel * H + y) * W + x
    return load_float(image + at, wanted & (y >= 0) & (y < H) & (x >= 0) & (x < W))


@triton.jit
def _corner(coordinate, SIZE: tl.constexpr, SIDE: tl.constexpr):
    return tl.minimum(tl.maximum(tl.load(coordinate), -SIZE), SIDE + SIZE).to(tl.int32) - SIZE // 2


@triton.jit
def _crop_kernel(
    feature_map, locations, patches, L: tl.constexpr, SIZE: tl.constexpr,
    C: tl.constexpr, H: tl.constexpr, W: tl.constexpr, CHANNELS_LAST: tl.constexpr,
):  # fmt: skip
    patch, at, channel, u, v = _own_cells(C, SIZE, SIZE, CHANNELS_LAST)
    x, y = _corner(locations + 2 * patch, SIZE, W), _corner(locations + 2 * patch + 1, SIZE, H)
    wanted, image = at < C * SIZE * SIZE, feature_map + patch // L * (C * H * W)
    values = _read(image, channel, y + u, x + v, wanted, C, H, W, CHANNELS_LAST)
    tl.store(patches + patch * (C * SIZE * SIZE) + at, values, mask=wanted)


@triton.jit
def _uncrop_kernel(
    grad, locations, grad_map, L: tl.constexpr, SIZE: tl.constexpr,
    C: tl.constexpr, H: tl.constexpr, W: tl.constexpr, CHANNELS_LAST: tl.constexpr,
):  # fmt: skip
    image, at, channel, row, column = _own_cells(C, H, W, CHANNELS_LAST)
    wanted, total = at < C * H * W, tl.zeros((BLOCK,), tl.float32)
    for landmark in range(L):
        patch = image * L + landmark
        x, y = _corner(locations + 2 * patch, SIZE, W), _corner(locations + 2 * patch + 1, SIZE, H)
        own = grad + patch * (C * SIZE * SIZE)
        total += _read(own, channel, row - y, column - x, wanted, C, SIZE, SIZE, CHANNELS_LAST)
    tl.store(grad_map + image * (C * H * W) + at, total, mask=wanted)


def _launch(
    kernel: triton.JITFunction,
    source: Tensor,
    locations: Tensor,
    out: Tensor,
    whole: Tensor,
    size: int,
) -> None:
    if whole.shape[1:].numel() >= 2**31 - TILE:
        raise ValueError(f"expected fewer than 2^31 values per image, got {list(whole.shape[1:])}")
    channels_last = not (source.is_contiguous() and out.is_contiguous())
    programs = len(out) * triton.cdiv(out.shape[1:].numel(), BLOCK.value)
    kernel[(programs,)](
        source, locations, out, locations.shape[1], size, *whole.shape[1:], channels_last
    )


def crop_forward(feature_map: Tensor, locations: Tensor, patches: Tensor) -> None:
    _launch(_crop_kernel, feature_map, locations, patches, feature_map, patches.shape[2])


def crop_backward(grad: Tensor, locations: Tensor, grad_map: Tensor) -> None:
    _launch(_uncrop_kernel, grad, locations, grad_map, grad_map, grad.shape[2])
