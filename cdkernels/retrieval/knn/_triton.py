import triton
import triton.language as tl
from torch import Tensor

from cdkernels.ops._triton import ceil_div, program_id
from cdkernels.ops._triton.distance import distance_tile
from cdkernels.ops._triton.launch import Launch


@triton.jit(do_not_specialize=["n", "m"])
def _distance_block_kernel(
    queries, gallery, centre, out, n, m,
    D: tl.constexpr, BLOCK: tl.constexpr, BLOCK_D: tl.constexpr, SCREENING: tl.constexpr,
):  # fmt: skip
    i = program_id() % tl.cdiv(n, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    j = program_id() // tl.cdiv(n, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    distances, _, _ = distance_tile(
        queries, i, i < n, gallery, j, j < m, centre, D, BLOCK_D, SCREENING
    )
    tl.store(out + i[:, None] * m + j, distances, mask=(i < n)[:, None] & (j < m)[None, :])


def distance_block(queries: Tensor, gallery: Tensor, centre: Tensor, screening: bool) -> Tensor:
    (n, width), m = queries.shape, gallery.shape[0]
    out = queries.new_empty(n, m)
    measure = Launch(
        _distance_block_kernel, ceil_div(n, 64) * ceil_div(m, 64), n=n, m=m,
        D=width, BLOCK=64, BLOCK_D=32 if screening else 16, SCREENING=screening,
    )  # fmt: skip
    measure(queries=queries, gallery=gallery, centre=centre, out=out)
    return out
