"""Accepts lists, arrays and tensors, and names what is wrong with them."""

import numbers
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cdkernels._errors import InputError

# Elements of any block that stands in for a full matrix: 128 MiB of float32.
BLOCK_ELEMENTS = 1 << 25


def row_blocks(count: int, row_length: int) -> Iterator[slice]:
    step = max(1, BLOCK_ELEMENTS // max(row_length, 1))
    step -= step % 64 if step > 64 else 0  # whole distance tiles
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def as_matrix(name: str, value: Any) -> Tensor:
    """A 2-d tensor that shares the memory of `value` where it can. It must not be written to."""
    if isinstance(value, list | tuple) and value and isinstance(value[0], Tensor):
        value = torch.stack(list(value))
    if not isinstance(value, Tensor):
        array = np.asarray(value)
        if array.dtype.kind not in "fiub":
            raise InputError(f"{name}: expected real numbers, got {array.dtype}")
        dtype = np.float64 if array.dtype == np.longdouble else array.dtype.newbyteorder("=")
        with warnings.catch_warnings(action="ignore"):  # a read-only array, such as a mapped file
            value = torch.from_numpy(np.asarray(array, dtype=dtype, order="C"))
    if value.dim() != 2 or 0 in value.shape or value.is_complex():
        raise InputError(f"{name}: expected a non-empty real matrix, got shape {list(value.shape)}")
    return value.detach()


def _first_row(flags: Tensor) -> int | None:
    return int(flags.nonzero()[0]) if flags.any() else None


def as_features(name: str, value: Any) -> Tensor:
    """Contiguous, finite float32 rows."""
    x = as_matrix(name, value).float().contiguous()
    row = _first_row(~(torch.linalg.vector_norm(x, dim=1) < 1e18))
    if row is not None:
        problem = (
            "is too large to square in float32"
            if x[row].isfinite().all()
            else "holds NaN or infinity"
        )
        raise InputError(f"{name}: row {row} {problem}")
    return x


def as_unit_features(value: Any) -> Tensor:
    x = as_features("features", value)
    norms = torch.linalg.vector_norm(x, dim=1, keepdim=True)
    if (row := _first_row(norms[:, 0] == 0)) is not None:
        raise InputError(f"features: row {row} is zero, so it has no direction")
    deviation = (norms - 1).abs().max()
    if deviation > 1e-2:  # more than the rounding of 16-bit features
        warnings.warn(
            f"the features' lengths run from {norms.min():.3g} to {norms.max():.3g}; the Jaccard "
            "distance is defined on unit vectors, so each row is scaled to length 1",
            stacklevel=3,
        )
    return x if deviation < 1e-5 else x / norms


def as_codes(name: str, query: Any, gallery: Any, shape: tuple[int, int]) -> list[np.ndarray]:
    """Numbers the ids or cameras of both sides alike, from 0."""
    sides = []
    for side, values, count in zip(("query", "gallery"), (query, gallery), shape, strict=True):
        array = np.asarray(values.cpu() if isinstance(values, Tensor) else values)
        if array.shape != (count,):
            raise InputError(
                f"{side} {name}: expected {count} values, got shape {list(array.shape)}"
            )
        sides.append(array)
    return np.split(
        np.unique(np.concatenate(sides), return_inverse=True)[1].astype(np.int64), [shape[0]]
    )


def check_counts(**counts: int) -> None:
    for name, value in counts.items():
        if not isinstance(value, numbers.Integral) or value < 1:
            raise InputError(f"{name}: expected a positive integer, got {value!r}")
