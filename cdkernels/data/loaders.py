"""Turns rows of an ImageSet into network input."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

from cdkernels.data.image_set import ImageSet

JITTER = 0.15


class MemoryLoader:
    """Small images, resized once and kept in memory, scaled to [0, 1]. They are never mirrored."""

    def __init__(self, images: ImageSet, height: int, width: int) -> None:
        resized = [
            np.asarray(images.picture(row).resize((width, height), Image.Resampling.BILINEAR))
            for row in range(len(images))
        ]
        self._pixels = torch.from_numpy(np.stack(resized))

    def batches(
        self, rows: Sequence[np.ndarray] | np.ndarray, seeds: np.ndarray | None = None
    ) -> Iterator[Tensor]:
        """One tensor per entry of `rows`. With `seeds`, each image gets a random affine jitter."""
        for step, batch in enumerate(rows):
            x = self._pixels.index_select(0, torch.from_numpy(batch)).permute(0, 3, 1, 2) / 255
            if seeds is not None:
                # Six of a seed's eight bytes perturb the six entries of the identity transform.
                noise = seeds[step].astype("<u8").view(np.uint8).reshape(-1, 2, 4)[..., :3]
                theta = torch.eye(2, 3) + JITTER * (torch.from_numpy(noise) / 127.5 - 1)
                grid = affine_grid(theta, list(x.shape), align_corners=False)
                x = grid_sample(x, grid, padding_mode="border", align_corners=False)
            yield x
