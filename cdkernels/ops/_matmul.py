"""A batch of rows times a large float32 matrix on the CPU, without gradients.

torch multiplies with MKL, which on AMD processors reaches half of the arithmetic's peak. A GPU keeps
cuBLAS, and `@` is the reference.
"""

import torch
from torch import Tensor

from cdkernels._backends import active_instruction_set, select
from cdkernels.ops._fused import Launch, fused_op

# With fewer rows, copying the matrix costs more than the products. Smaller products take no time.
LEAST_ROWS, LEAST_WORK = 16, 1 << 24


@fused_op
def wide_matmul(launch: Launch, left: Tensor, right: Tensor, is_transposed: bool) -> Tensor:
    out = left.new_empty(left.shape[0], right.shape[0 if is_transposed else 1])
    launch(left.contiguous(), right.contiguous(), is_transposed, out)
    return out


def matmul(left: Tensor, right: Tensor, *, is_transposed: bool = False) -> Tensor:
    """left @ right, or left @ right.T. They share a dtype and a device."""
    suits = (
        not torch.compiler.is_compiling()
        and left.is_cpu
        and left.dtype is torch.float32
        and len(left) >= LEAST_ROWS
        and len(left) * right.numel() >= LEAST_WORK
        and select(left) == "cpu"
        and active_instruction_set() != "portable"
    )
    if suits:
        return wide_matmul("cpu", left, right, is_transposed)
    return left @ (right.T if is_transposed else right)
