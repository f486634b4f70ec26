"""The processes of a run under torchrun. Without torchrun, the rank is 0 and the world size is 1.

Every process draws the same batch plan and reads its share of the images. The networks gather the
pooled features, so each process computes the whole loss and keeps the same memory and banks.
"""

import contextlib
import contextvars
import importlib
import os
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, distributed, nn

Result = TypeVar("Result")


# A caller's own group does not count outside a run: one of its processes may embed images alone.
_joined = contextvars.ContextVar("joined", default=False)


def has_process_group() -> bool:
    """A group with a world size of 1 counts too, and takes the same code paths as a larger one."""
    return _joined.get()


def world_size() -> int:
    return distributed.get_world_size() if has_process_group() else 1


def rank() -> int:
    return distributed.get_rank() if has_process_group() else 0


def group() -> Any:
    return distributed.group.WORLD if has_process_group() else None


def _backends() -> str:
    """torch for Windows has CUDA but no NCCL. Gloo also takes CUDA tensors."""
    has_nccl = torch.cuda.is_available() and distributed.is_nccl_available()
    return "cpu:gloo,cuda:nccl" if has_nccl else "gloo"


@contextlib.contextmanager
def process_group() -> Iterator[None]:
    """Uses the caller's process group, or makes one under torchrun and destroys it afterwards."""
    with contextlib.ExitStack() as stack:
        launched = (
            int(os.environ.get("WORLD_SIZE", 1)) > 1 or distributed.is_torchelastic_launched()
        )
        if launched and not distributed.is_initialized():
            # torch imports this lazily, and its default arguments would then hold the group for ever.
            # Gloo's threads would outlive the run, and abort it if they wanted the GIL at exit.
            importlib.import_module("torch.distributed.nn")
            # The timeout is long because the others wait while the first reads or saves a large set.
            distributed.init_process_group(_backends(), timeout=timedelta(hours=2))
            stack.callback(distributed.destroy_process_group)
        stack.callback(_joined.reset, _joined.set(distributed.is_initialized()))
        yield


def on_rank_zero(function: Callable[..., Result], *args: Any, **options: Any) -> Result:
    """Calls `function` on rank 0, and returns its result, or raises its error, on every rank.

    Only rank 0 touches the run folder, so machines need no shared disk for it.
    """
    if not has_process_group():
        return function(*args, **options)
    outcome: list[Any] = [None, None]
    if rank() == 0:
        try:
            outcome[0] = function(*args, **options)
        except (ValueError, OSError) as error:
            outcome[1] = error
    distributed.broadcast_object_list(outcome)
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]


def share(batches: np.ndarray, parts: int = 1) -> np.ndarray:
    """This process's columns of [steps, batch], taken alike from each of `parts` equal runs."""
    return batches.reshape(len(batches), parts, world_size(), -1)[:, :, rank()].reshape(
        len(batches), -1
    )


def map_rows(function: Callable[[np.ndarray], Tensor], rows: np.ndarray) -> Tensor:
    """function(rows), with the rows divided among the ranks and the results gathered."""
    if not has_process_group():
        return function(rows)
    padded = np.resize(rows, (world_size(), -(-len(rows) // world_size())))
    own = function(padded[rank()]).contiguous()
    shares = [torch.empty_like(own) for _ in padded]
    distributed.all_gather(shares, own)
    return torch.cat(shares)[: len(rows)]


def average_batch_norm(network: nn.Module) -> None:
    """Makes the running statistics those of one process that had normalised in groups."""
    for module in network.modules() if has_process_group() else ():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            for statistic in filter(Tensor.is_floating_point, module.buffers()):
                distributed.all_reduce(statistic)
                statistic.div_(world_size())
