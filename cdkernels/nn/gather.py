"""Joins the rows that the processes of a distributed run computed."""

from typing import Any

import torch
from torch import Tensor, distributed, nn


def _check_equal_shares(x: Tensor) -> None:
    sizes = torch.tensor([len(x), -len(x)])
    distributed.all_reduce(sizes, distributed.ReduceOp.MAX)
    if (most := int(sizes[0])) != (least := -int(sizes[1])):
        raise ValueError(
            f"expected as many rows in each process, got {least} to {most}; drop the last batch"
        )


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        if x.is_cpu:  # on a GPU, the check would wait for the device
            _check_equal_shares(x)
        shares = [torch.empty_like(x) for _ in range(distributed.get_world_size())]
        distributed.all_gather(shares, x)
        return torch.stack(shares)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        # Every process holds the whole loss, and DistributedDataParallel averages the gradients.
        return grad[distributed.get_rank()] * len(grad)


class GatherRows(nn.Module):
    """Joins every process's rows into the whole batch, for losses that need all of it.

    Called `(x, parts=1)`, where x is `parts` equal runs such as [source; target], it returns each run
    from all processes in turn. Every process must give as many rows, which only a CPU checks, and then
    compute the same loss. Under DistributedDataParallel, that has the gradient of a single process.

    Args:
        enabled: It returns x itself until this attribute is set, and in eval mode.

    Example:
        >>> import torch, cdkernels
        >>> gather = cdkernels.GatherRows(enabled=torch.distributed.is_initialized())
        >>> gather(torch.randn(8, 16), parts=2).shape
        torch.Size([8, 16])
    """

    def __init__(self, enabled: bool = False) -> None:
        super().__init__()
        self.enabled = enabled

    def forward(self, x: Tensor, parts: int = 1) -> Tensor:
        if not (self.enabled and self.training):
            return x
        gather = (
            torch.compiler.disable(_AllGather.apply)
            if torch.compiler.is_compiling()
            else _AllGather.apply
        )
        return gather(x.contiguous()).unflatten(1, (parts, -1)).transpose(0, 1).flatten(0, 2)
