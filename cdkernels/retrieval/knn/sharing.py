"""Shares work among the processes of a `torch.distributed` group. Without one there is one process."""

from typing import Any

import torch
from torch import Tensor, distributed

from cdkernels._errors import InputError
from cdkernels.retrieval._inputs import row_blocks
from cdkernels.retrieval.knn.lists import Lists, merged


class WorkSplit:
    """Divides rows among the ranks of a process group. Without one, the world size is 1."""

    def __init__(self, group: Any = None) -> None:
        if group is not None and not isinstance(group, distributed.ProcessGroup):
            raise InputError(
                f"group: expected a process group that has this process, got {group!r}"
            )
        self._group = group
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())

    def share(self, count: int) -> slice:
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def _sendable(self, x: Tensor) -> Tensor:
        has_host = "cpu:" in distributed.get_backend_config(self._group)
        return x.to("cpu" if has_host else "cuda", copy=True).contiguous()

    def reduced(self, x: Tensor, operation: str = "SUM") -> Tensor:
        """A sum is exact where only one process has a value other than zero."""
        if self.size == 1:
            return x
        total = self._sendable(x)
        distributed.all_reduce(total, getattr(distributed.ReduceOp, operation), self._group)
        return total.to(x.device)

    def check_same(self, what: str, *numbers: int) -> None:
        own = torch.tensor(numbers)
        if not torch.equal(self.reduced(own, "MAX"), self.reduced(own, "MIN")):
            raise InputError(f"group: its processes were given different {what}")

    def from_first(self, x: Tensor) -> Tensor:
        return self.reduced(x if self.rank == 0 else torch.zeros_like(x))

    def merge(self, lists: Lists) -> None:
        """Gives every process the best of what each has found."""
        if self.size == 1:
            return
        for keys in lists.keys:
            for rows in row_blocks(len(keys) if keys.numel() else 0, 8 * self.size * keys.shape[1]):
                own = self._sendable(keys[rows])
                found = [torch.empty_like(own) for _ in range(self.size)]
                distributed.all_gather(found, own, self._group)
                keys[rows] = merged(found[0], torch.cat(found[1:], 1)).to(keys.device)
        if lists.largest is not None:
            lists.largest = self.reduced(lists.largest, "MAX")
