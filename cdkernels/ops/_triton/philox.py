import triton
import triton.language as tl


@triton.jit
def draw_uniform(seed, rows, first_unit, UNITS: tl.constexpr):
    """Draws [rows, UNITS] from `first_unit` on, a multiple of 4. See Note [Philox draws]."""
    zero = tl.zeros((rows.shape[0], UNITS // 4), tl.uint32)
    blocks = zero + (first_unit // 4 + tl.arange(0, UNITS // 4)).to(tl.uint32)[None, :]
    low, high = zero + rows.to(tl.uint32)[:, None], zero + (rows >> 32).to(tl.uint32)[:, None]
    w0, w1, w2, w3 = tl.philox(tl.load(seed), blocks, low, high, zero)
    words = tl.interleave(tl.interleave(w0, w2), tl.interleave(w1, w3))
    return ((words >> 9).to(tl.float32) + 0.5) * (1.0 / 8388608)
