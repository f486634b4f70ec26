"""Helpers shared by the Triton kernels.

Note [Triton conventions]
- Sizes that a model fixes (channels, positions, widths) are compile-time constants, which removes
  masks and lets loops pipeline. Sizes that change between calls (rows, memory length, classes) are
  run-time arguments in `do_not_specialize`, so they never recompile.
- Grids are one-dimensional, since the other two axes stop at 65,535, and ids are widened to int64
  before they meet a stride.
- A loop over a run-time bound is a `while`: Triton 3.6's interpreter rejects the `for`.
- Values are widened to float32 on load. No kernel uses float atomics, so results are repeatable.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

# Programs that keep the largest cards (132 multiprocessors) busy and even out their tails.
PROGRAMS = 132 * 8

# Elements per program of a streaming kernel: 16 per thread with four warps.
TILE = 2048


@triton.jit
def program_id():
    return tl.program_id(0).to(tl.int64)


@triton.jit
def load_float(pointer, mask):
    return tl.load(pointer, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def relu(x):
    return tl.where(x < 0, 0.0, x)  # tl.maximum would drop a NaN


def block_size(size: int, limit: int, least: int = 1) -> int:
    """The smallest power of two that covers `size`, kept within [least, limit]."""
    return max(least, min(triton.next_power_of_2(max(size, 1)), limit))


def map_layout(x: Tensor) -> tuple[int, int, bool]:
    """Channels, positions and whether channels are adjacent in memory, for a dense map."""
    positions = math.prod(x.shape[2:])
    return x.shape[1], positions, positions == 1 or not x.is_contiguous()
