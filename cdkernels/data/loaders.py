"""Turns rows of an ImageSet into network input."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

from cdkernels._console import progress
from cdkernels.data.levels import Levels

JITTER = 0.15


class Loader(Protocol):
    def batches(
        self, rows: Sequence[np.ndarray] | np.ndarray, seeds: np.ndarray | None = None
    ) -> Iterator[Any]:
        """A tensor, or a sequence of them, per entry of `rows`. `seeds` turns augmentation on."""


class MemoryLoader:
    """Small images, resized once and kept in memory.

    Augmentation is a random affine jitter. They are never mirrored.
    """

    def __init__(
        self,
        picture: Callable[[int], Image.Image],
        count: int,
        height: int,
        width: int,
        levels: Levels,
    ) -> None:
        pixels = np.empty((count, height, width, 3), np.uint8)
        with progress("reading", count, leave=False, delay=2) as bar:
            for row in range(count):
                pixels[row] = np.asarray(
                    picture(row).resize((width, height), Image.Resampling.BILINEAR)
                )
                bar.update()
        self._pixels, self._levels = torch.from_numpy(pixels), levels

    def _batch(self, rows: np.ndarray, warp: Tensor | None) -> Any:
        x = self._pixels.index_select(0, torch.from_numpy(rows)).permute(0, 3, 1, 2) / 255
        if warp is None:
            return self._levels(x)
        grid = affine_grid(warp, list(x.shape), align_corners=False)
        return self._levels(grid_sample(x, grid, padding_mode="border", align_corners=False))

    def batches(
        self, rows: Sequence[np.ndarray] | np.ndarray, seeds: np.ndarray | None = None
    ) -> Iterator[Any]:
        for step, batch in enumerate(rows):
            warp = None
            if seeds is not None:
                # Six of a seed's eight bytes perturb the six entries of the identity transform.
                noise = seeds[step].astype("<u8").view(np.uint8).reshape(-1, 2, 4)[..., :3]
                warp = torch.eye(2, 3) + JITTER * (torch.from_numpy(noise) / 127.5 - 1)
            yield self._batch(batch, warp)
