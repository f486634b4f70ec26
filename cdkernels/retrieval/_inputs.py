"""Accepts lists, arrays and tensors, and names what is wrong with them."""

import math
import numbers
import os
import re
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cdkernels._errors import InputError

# Elements of any block that stands in for a full matrix: 128 MiB of float32.
BLOCK_ELEMENTS = 1 << 25


def slices(count: int, step: int) -> Iterator[slice]:
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def row_blocks(count: int, row_length: int) -> Iterator[slice]:
    step = max(1, BLOCK_ELEMENTS // max(row_length, 1))
    step -= step % 64 if step > 64 else 0  # whole distance tiles
    return slices(count, step)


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


def checked_lengths(name: str, x: Tensor, first_row: int = 0) -> Tensor:
    lengths = torch.linalg.vector_norm(x, dim=1)
    if not (is_fine := lengths < 1e18).all():
        row = int(is_fine.byte().argmin())
        is_finite = x[row].isfinite().all()
        problem = "is too large to square in float32" if is_finite else "holds NaN or infinity"
        raise InputError(f"{name}: row {first_row + row} {problem}")
    return lengths


def as_features(name: str, value: Any) -> Tensor:
    """Contiguous, finite float32 rows."""
    x = as_matrix(name, value).float().contiguous()
    checked_lengths(name, x)
    return x


def _as_vector(name: str, values: Any, count: int) -> np.ndarray:
    array = np.asarray(values.cpu() if isinstance(values, Tensor) else values)
    if isinstance(values, list | tuple) and array.dtype.kind in "fU":
        # A large id must not be rounded, nor NaN become a name.
        array = np.asarray([v.tolist() if hasattr(v, "tolist") else v for v in values], object)
    if array.shape != (count,):
        raise InputError(f"{name}: expected {count} values, got shape {list(array.shape)}")
    if array.dtype.kind in "fO" and any(map(_is_missing, array.tolist())):
        raise InputError(f"{name}: a value is missing or NaN")
    return array


def _is_missing(value: Any) -> bool:
    return value is None or (
        math.isnan(value) if isinstance(value, float | np.floating) else repr(value) == "<NA>"
    )


def _as_number(value: Any) -> Any:
    """Text that spells a whole number is that number."""
    found = re.fullmatch(r"(-?\d+)(\.0+)?", value) if isinstance(value, str) else None
    return int(found[1]) if found else value


def _numbered(*parts: np.ndarray) -> np.ndarray:
    """Each value's place among the distinct ones of all parts, in sorted order."""
    if all(part.dtype.kind == parts[0].dtype.kind != "O" for part in parts):
        return np.unique(np.concatenate(parts), return_inverse=True)[1].astype(np.int64)
    # NumPy would join them as floats, which merges large numbers, or as text, where 1.0 is not 1.
    values = [value for part in parts for value in part.tolist()]
    values = [os.fsdecode(value) if isinstance(value, bytes) else value for value in values]
    if not all(isinstance(value, str) for value in values):
        values = list(map(_as_number, values))
    distinct = sorted(set(values), key=lambda value: (isinstance(value, str), value))
    places = {value: place for place, value in enumerate(distinct)}
    return np.array([places[value] for value in values], np.int64)


def as_labels(name: str, values: Any, count: int) -> np.ndarray:
    """Numbers ids or cameras from 0."""
    return _numbered(_as_vector(name, values, count))


def as_codes(name: str, query: Any, gallery: Any, shape: tuple[int, int]) -> list[np.ndarray]:
    """Numbers the ids or cameras of both sides alike."""
    sides = (
        _as_vector(f"query {name}", query, shape[0]),
        _as_vector(f"gallery {name}", gallery, shape[1]),
    )
    return np.split(_numbered(*sides), [shape[0]])


def check_counts(*, least: int = 1, **counts: int) -> None:
    for name, value in counts.items():
        if not isinstance(value, numbers.Integral) or value < least:
            kind = "a positive integer" if least else "0 or a positive integer"
            raise InputError(f"{name}: expected {kind}, got {value!r}")
