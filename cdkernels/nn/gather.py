"""Joins the rows that the processes of a distributed run computed."""

from typing import Any

import torch
from torch import Tensor, distributed, nn


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        shares = [torch.empty_like(x) for _ in range(distributed.get_world_size())]
        distributed.all_gather(shares, x)
        return torch.stack(shares)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        # Every process holds the whole loss, and DistributedDataParallel averages the gradients.
        return grad[distributed.get_rank()] * len(grad)


class GatherRows(nn.Module):
    """Turns each process's rows, in `parts` equal runs such as [source; target], into the whole batch.

    It does nothing until `enabled` is set, nor in eval mode. From there on every process must
    compute the same loss, which under DistributedDataParallel then has one process's gradient.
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
