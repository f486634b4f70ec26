"""Layout, precision and argument helpers shared by the ops."""

import contextlib
from typing import Any

import torch
from torch import Tensor


def memory_format(x: Tensor) -> torch.memory_format:
    """Channels-last for a 4-d tensor whose channels are adjacent in memory, else contiguous."""
    if x.dim() != 4 or x.stride(1) != 1:
        return torch.contiguous_format
    # 1 x 1 maps and single channels can be dense in both layouts; the last stride tells which.
    ambiguous = x.is_contiguous() and x.stride(3) == 1
    return torch.contiguous_format if ambiguous else torch.channels_last


def dense(x: Tensor | None, layout: torch.memory_format = torch.contiguous_format) -> Any:
    """`x` itself where it already has that layout, else a copy. None passes through."""
    return None if x is None else x.contiguous(memory_format=layout)


def dense_float(x: Tensor) -> Tensor:
    return x if x.dtype is torch.float32 and x.is_contiguous() else x.float().contiguous()


def empty_map(like: Tensor, rows: int) -> Tensor:
    """An uninitialised feature map in the layout of `like`, with another number of rows."""
    shape = (rows, *like.shape[1:])
    return torch.empty(
        shape, dtype=like.dtype, device=like.device, memory_format=memory_format(like)
    )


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
    if not x.is_floating_point():
        raise TypeError(f"{name}: expected a floating-point tensor, got {x.dtype}")


def check_shape(name: str, x: Tensor, *shape: int | str) -> None:
    """A string in `shape` names a size that is free."""
    wrong = x.dim() != len(shape)
    for got, want in zip(x.shape, shape, strict=False):
        wrong = wrong or (not isinstance(want, str) and got != want)
    if wrong:
        expected = ", ".join(str(size) for size in shape)
        raise ValueError(f"{name}: expected shape [{expected}], got {list(x.shape)}")


def check_ids(name: str, ids: Tensor, rows: int) -> None:
    if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        raise TypeError(f"{name}: expected integers, got {ids.dtype}")
    check_shape(name, ids, rows)


def check_same_device(first: Tensor, *others: Tensor | None) -> None:
    for other in others:
        if other is not None and other.device != first.device:
            raise ValueError(f"expected every tensor on {first.device}, got one on {other.device}")


def check_id_range(name: str, ids: Tensor, count: int) -> None:
    """Raises for a host-resident id outside [0, count). Elsewhere looking would force a sync."""
    if ids.device.type == "cpu" and ids.numel() and not torch.compiler.is_compiling():
        low, high = (int(end) for end in torch.aminmax(ids))
        if low < 0 or high >= count:
            raise IndexError(
                f"{name}: expected ids in 0..{count - 1}, got {low if low < 0 else high}"
            )


def root(squared: Tensor) -> Tensor:
    """A square root whose gradient is 0, not infinite, at 0."""
    return squared.clamp(min=1e-12).sqrt()
