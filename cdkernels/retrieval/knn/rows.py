"""Features as they are stored, read as float32 a block at a time."""

import hashlib
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cdkernels._errors import InputError
from cdkernels.retrieval._inputs import as_matrix, checked_lengths, row_blocks


@dataclass(frozen=True)
class Rows:
    """Row i stands for data[i] in float32, over lengths[i]. `data` may be a mapped file."""

    data: Tensor
    lengths: Tensor | None = None

    def __len__(self) -> int:
        return len(self.data)

    @property
    def width(self) -> int:
        return self.data.shape[1]

    @property
    def device(self) -> torch.device:
        return self.data.device

    def __getitem__(self, index: Any) -> Tensor:
        values = self.data[index].float()
        return values if self.lengths is None else values / self.lengths[index][..., None]

    def blocks(self, cost: int = 0) -> Iterator[slice]:
        """`cost` is the number of values that the caller makes of each row."""
        return row_blocks(len(self), 4 * max(self.width, cost))

    def on_host(self) -> tuple[np.ndarray, np.ndarray | None]:
        """As the array routines take them."""
        return self.data.cpu().numpy(), None if self.lengths is None else self.lengths.cpu().numpy()


def as_unit_rows(value: Any) -> Rows:
    data = as_matrix("features", value)
    is_readable = data.dtype in (torch.float16, torch.float32, torch.float64)
    stored = Rows((data if is_readable else data.float()).contiguous())
    lengths = torch.cat([checked_lengths("features", stored[b], b.start) for b in stored.blocks()])
    if not lengths.all():
        raise InputError(f"features: row {int(lengths.argmin())} is zero, so it has no direction")
    deviation = (lengths - 1).abs().max()
    if deviation > 1e-2:  # more than the rounding of 16-bit features
        warnings.warn(
            f"the features' lengths run from {lengths.min():.3g} to {lengths.max():.3g}; the Jaccard "
            "distance is defined on unit vectors, so each row is scaled to length 1",
            stacklevel=4,
        )
    return stored if deviation < 1e-5 else Rows(stored.data, lengths)


def identical_rows(rows: Rows, cameras: np.ndarray | None, more_than: int) -> list[np.ndarray]:
    """Each set of more than that many equal rows of one camera, in rising order."""
    # A few columns rule out nearly every row. Adding zero makes -0 and 0 the same bits.
    columns = Rows(rows.data[:, :: -(-rows.width // 8)], rows.lengths)[:] + 0.0
    bits = columns.cpu().contiguous().view(torch.int32).numpy().astype(np.int64)
    sums = bits @ np.random.default_rng(0).integers(2**62, size=bits.shape[1])
    _, groups, sizes = np.unique(sums, return_inverse=True, return_counts=True)
    suspects, equal = np.flatnonzero(sizes[groups] > more_than), defaultdict(list)
    for block in row_blocks(len(suspects), 8 * rows.width):
        values = (rows[torch.from_numpy(suspects[block])] + 0.0).cpu().numpy()
        for row, vector in zip(suspects[block], values, strict=True):
            digest = hashlib.sha256(vector).digest()
            equal[digest, None if cameras is None else cameras[row]].append(row)
    return [np.array(members) for members in equal.values() if len(members) > more_than]
