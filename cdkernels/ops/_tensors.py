"""Layout, precision and argument helpers shared by the ops."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from cdkernels._internals import is_transformed


def memory_format(x: Tensor) -> torch.memory_format:
    """Channels-last for a 4-d tensor whose channels are adjacent in memory, else contiguous."""
    strides = x.stride()
    if len(strides) != 4 or strides[1] != 1 or not strides[0] >= strides[2] >= strides[3]:
        return torch.contiguous_format
    # 1 x 1 maps and single channels can be dense in both layouts; the last stride tells which.
    ambiguous = strides[3] == 1 and x.is_contiguous()
    return torch.contiguous_format if ambiguous else torch.channels_last


def dense(x: Tensor | None, layout: torch.memory_format = torch.contiguous_format) -> Any:
    """`x` itself where it already has that layout, else a copy. None passes through."""
    return None if x is None else x.contiguous(memory_format=layout)


def dense_map(x: Tensor) -> Tensor:
    """`x` itself where it is contiguous or channels-last, else a copy in the nearer of the two."""
    return x if x.is_contiguous() else x.contiguous(memory_format=memory_format(x))


def dense_float(x: Tensor) -> Tensor:
    return x if x.dtype is torch.float32 and x.is_contiguous() else x.float().contiguous()


def empty_map(like: Tensor, rows: int) -> Tensor:
    """An uninitialised feature map in the layout of `like`, with another number of rows."""
    shape = (rows, *like.shape[1:])
    return torch.empty(
        shape, dtype=like.dtype, device=like.device, memory_format=memory_format(like)
    )


def moved(x: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """`x` on that device, ready to read.

    A copy to a GPU is ordered with the kernels that follow it, so the host need not wait. A copy to
    the host is not. Nor is the read of a pinned source, which its owner may overwrite at once.
    """
    if x.device == device:
        return x if dtype is None or x.dtype is dtype else x.to(dtype)
    if device.type != "cuda" or not x.is_cpu:
        return x.to(device, dtype)
    if not torch.compiler.is_compiling() and x.is_pinned():
        x = x.clone()
    return x.to(device, dtype, non_blocking=True)


def accumulation_dtype(*tensors: Tensor) -> torch.dtype:
    return torch.float64 if any(t.dtype == torch.float64 for t in tensors) else torch.float32


def widened(x: Tensor) -> Tensor:
    return x.to(accumulation_dtype(x))


def without_autocast(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Keeps a reference's products in the precision of their operands."""
    if x.device.type == "meta":
        return contextlib.nullcontext()
    return torch.autocast(x.device.type, enabled=False)


def check_floating(name: str, x: Tensor) -> None:
    if not (isinstance(x, Tensor) and x.is_floating_point()):
        kind = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(f"{name}: expected a floating-point tensor, got {kind}")


def check_shape(name: str, x: Tensor, *shape: int | str) -> None:
    """A string in `shape` names a size that is free."""
    sizes = x.shape
    wrong = len(sizes) != len(shape)
    for dim in range(0 if wrong else len(shape)):
        wrong = wrong or (not isinstance(shape[dim], str) and sizes[dim] != shape[dim])
    if wrong:
        expected = ", ".join(str(size) for size in shape)
        raise ValueError(f"{name}: expected shape [{expected}], got {list(x.shape)}")


def check_ids(name: str, ids: Tensor, rows: int) -> None:
    if not isinstance(ids, Tensor):
        raise TypeError(f"{name}: expected a tensor, got {type(ids).__name__}")
    if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        raise TypeError(f"{name}: expected integers, got {ids.dtype}")
    if ids.shape != (rows,):
        check_shape(name, ids, rows)


def check_same_device(first: Tensor, *others: Tensor | None) -> None:
    device = first.device
    for other in others:
        if other is not None and other.device != device:
            raise ValueError(f"expected every tensor on {device}, got one on {other.device}")


def is_readable(ids: Tensor) -> bool:
    """Whether the values can be looked at. On a GPU that would force a sync; a tracer has none."""
    return ids.is_cpu and not torch.compiler.is_compiling() and not is_transformed()


def check_id_range(name: str, ids: Tensor, count: int) -> None:
    """Raises for a readable id outside [0, count)."""
    if is_readable(ids) and ids.numel():
        low, high = (int(end) for end in torch.aminmax(ids.long()))
        if low < 0 or high >= count:
            raise IndexError(
                f"{name}: expected ids in 0..{count - 1}, got {low if low < 0 else high}"
            )


def root(squared: Tensor) -> Tensor:
    """A square root whose gradient is 0, not infinite, at 0."""
    return squared.clamp(min=1e-12).sqrt()
