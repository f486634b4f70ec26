"""Distance tiles, shared by triplet mining and retrieval. See Note [Triton conventions]."""

import triton
import triton.language as tl

from cdkernels.ops._triton import in_fours, load_float, pinned, times_transposed


@triton.jit
def _cut_to_tf32(x):
    """What the tensor cores do to an operand, spelled out so that the interpreter does it too."""
    return (x.to(tl.int32, bitcast=True) & -0x2000).to(tl.float32, bitcast=True)


@triton.jit
def distance_tile(
    a, a_rows, a_present, b, b_rows, b_present, centre,
    D: tl.constexpr, BLOCK_D: tl.constexpr, SCREENING: tl.constexpr,
):  # fmt: skip
    """Squared distances between rows of a and of b, and each side's squared norms about `centre`.

    With SCREENING the products are TF32, and a distance is within `screening_slack` times the sum
    of the two norms. Otherwise they are IEEE float32.
    """
    dots = tl.zeros((a_rows.shape[0], b_rows.shape[0]), tl.float32)
    a_squares = tl.zeros((a_rows.shape[0], BLOCK_D), tl.float32)
    b_squares = tl.zeros((b_rows.shape[0], BLOCK_D), tl.float32)
    for first in range(0, D, BLOCK_D):
        k = in_fours(first, BLOCK_D)
        origin = load_float(centre + k, k < D)[None, :]
        x = load_float(a + a_rows[:, None] * D + k, a_present[:, None] & (k < D)[None, :]) - origin
        y = load_float(b + b_rows[:, None] * D + k, b_present[:, None] & (k < D)[None, :]) - origin
        a_squares = tl.fma(x, x, a_squares)
        b_squares = tl.fma(y, y, b_squares)
        if SCREENING:
            left, right = pinned(_cut_to_tf32(x)), pinned(_cut_to_tf32(y))
            dots = tl.dot(left, tl.trans(right), dots, input_precision="tf32")
        else:
            dots = times_transposed(x, y, dots)
    a_norms, b_norms = tl.sum(a_squares, 1)[:, None], tl.sum(b_squares, 1)[None, :]
    return a_norms + b_norms - 2 * dots, a_norms, b_norms


def screening_slack(width: int) -> float:
    """Each operand loses at most 2^-10 of itself, and each of `width` additions one last place."""
    return 2**-9 + (width + 32) * 2**-22
