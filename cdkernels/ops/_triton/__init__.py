"""Helpers shared by the Triton kernels.

Note [Triton conventions]
- Sizes that a model fixes (channels, widths) are compile-time constants, which removes masks and
  lets loops pipeline. Sizes that change between calls (rows, memory length, classes) are run-time
  arguments in `do_not_specialize`, so they never recompile.
- An image's size (height, width, or their product, the positions) is a run-time argument too, and
  block sizes do not follow it, beyond a coarse class such as vectors against maps. Where it decides
  alignment it is left out of `do_not_specialize`: Triton then compiles once for 1, once for the
  multiples of 16, whose accesses it vectorises, and once for the rest. Such an argument is a
  Python constant when it is 1, so it is widened by `tl.cast` and not by `.to`.
- Grids are one-dimensional, since the other two axes stop at 65,535, and ids are widened to int64
  before they meet a stride. A 64-bit division is a long routine, so none is in an inner loop.
- A loop over a run-time bound is a `while`: Triton 3.6's interpreter rejects the `for`.
- Values are widened to float32 on load. No kernel uses float atomics, so results are repeatable.
- The compiler may not fuse a product into a sum; a kernel that wants that says `tl.fma`. Triton
  keeps a copy of each scalar in every thread and may compute a value twice. Left to fuse, it rounds
  the copies differently, and threads then disagree on a comparison.
- A host function plans its launches once per shape; see `Launch`.
"""

import math
from collections.abc import Sequence

import triton
import triton.language as tl

# Programs that keep the largest cards (132 multiprocessors) busy and even out their tails.
PROGRAMS = 132 * 8

# Elements per program of a streaming kernel: 16 per thread with four warps.
TILE = 2048


@triton.jit
def program_id():
    return tl.program_id(0).to(tl.int64)


@triton.jit
def split_program_id(count):
    """The id's quotient and remainder by `count`, as int64. Both fit 32 bits, and are found there."""
    own, count = tl.program_id(0), tl.cast(count, tl.int32)
    return (own // count).to(tl.int64), (own % count).to(tl.int64)


@triton.jit
def load_float(pointer, mask):
    return tl.load(pointer, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def in_fours(first, COUNT: tl.constexpr):
    """COUNT indices from `first`, a multiple of COUNT, of which a thread takes four at a time.

    Beside a 16-bit tensor it would take eight, and each of its two float32 loads would then use
    half of every 32-byte sector.
    """
    RUN: tl.constexpr = min(COUNT, 4)
    return first + tl.max_contiguous(tl.multiple_of(tl.arange(0, COUNT), RUN), RUN)


@triton.jit
def is_finite(x):
    return tl.abs(x) < float("inf")


@triton.jit
def relu(x):
    return tl.where(x < 0, 0.0, x)  # tl.maximum would drop a NaN


@triton.jit
def pinned(tile):
    """The same values, which change their layout here at the earliest, in swizzled shared memory.

    The compiler would move that change up through element-wise steps to the load, and read the
    tile across the rows of a pipeline's buffer that is not swizzled, so that they meet in the same
    banks. It does not move it through a sum, even of one term.
    """
    return tl.sum(tile[:, :, None], 2)


@triton.jit
def times_transposed(a, b, total):
    """total + a bᵀ in IEEE float32, for tiles [M, K] and [N, K].

    Such a product runs on the ordinary units, out of unswizzled shared memory. `tl.trans` alone
    leaves K fastest there, so a warp's 16 columns fall into the same banks and each load takes 16
    turns. The gather changes no value, but makes the compiler store bᵀ with N fastest.
    """
    columns = tl.broadcast_to(tl.arange(0, b.shape[0])[None, :], (b.shape[1], b.shape[0]))
    return tl.dot(a, tl.gather(tl.trans(pinned(b)), columns, 1), total, input_precision="ieee")


def block_size(size: int, limit: int, least: int = 1) -> int:
    """The smallest power of two that covers `size`, kept within [least, limit]."""
    return max(least, min(1 << (max(size, 1) - 1).bit_length(), limit))


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def map_layout(shape: Sequence[int], contiguous: bool) -> tuple[int, int, bool]:
    """Channels, positions and whether channels are adjacent in memory, for a dense map."""
    positions = math.prod(shape[2:])
    return shape[1], positions, positions == 1 or not contiguous
