"""How a batch of stored pixels becomes a network's input."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

from cdkernels.data.image_set import ImageSet
from cdkernels.data.loading.decoding import Framing
from cdkernels.data.loading.levels import Levels
from cdkernels.ops._tensors import moved
from cdkernels.ops.augment import augment_windows

JITTER = 0.15


class BatchPart(NamedTuple):
    """Some of a batch's images: rows of one set, and the width and height of their pictures."""

    images: ImageSet
    rows: np.ndarray
    sizes: np.ndarray


class RawBatch(NamedTuple):
    pixels: Tensor  # uint8 [N, H, W, 3]
    seeds: np.ndarray | None  # uint64, one per image; they turn augmentation on
    parts: list[BatchPart]
    layout: torch.memory_format


@dataclass(frozen=True)
class Preparation:
    """An output depends on its image and its seed alone. `str` describes it without augmentation."""

    height: int
    width: int
    levels: Levels
    _: KW_ONLY
    resample: str = "bilinear"
    slack: tuple[int, int] = (0, 0)  # how much higher and wider a picture is stored than its window
    pad: int = 0  # this and the next two are arguments of `augment_windows`
    flip: float = 0
    erase: float = 0
    warps: bool = False  # whether a random affine jitter takes the place of those three

    def framing(self, augment: bool) -> Framing:
        """What to store of each picture."""
        return Framing(self.height + self.slack[0], self.width + self.slack[1], self.resample)

    def __call__(self, batch: RawBatch) -> tuple[Tensor, ...]:
        if self.warps and batch.seeds is not None:
            return (self._resampled(batch, jitters(batch.seeds)),)
        return (self._windows(batch),)

    def __str__(self) -> str:
        stored = self.framing(False)
        resized = f"resized to {stored.height} x {stored.width} ({self.resample})"
        cropped = f", cropped centrally to {self.height} x {self.width}" if any(self.slack) else ""
        return f"RGB, {resized}{cropped}, {self.levels}"

    def _windows(self, batch: RawBatch) -> Tensor:
        """The fused op does it all, but for statistics per image."""
        rows = torch.arange(len(batch.pixels), device=batch.pixels.device)
        seeds = None if batch.seeds is None else torch.from_numpy(batch.seeds.view(np.int64))
        x = augment_windows(
            batch.pixels, rows, seeds, **self.levels.per_channel, pad=self.pad, flip=self.flip,
            erase=self.erase, memory_format=batch.layout, size=(self.height, self.width),
        )  # fmt: skip
        return self.levels.finish(x)

    def _resampled(self, batch: RawBatch, transforms: Tensor) -> Tensor:
        """`transforms`, [N, 2, 3], map output positions to stored ones, both in -1..1."""
        rows = torch.arange(len(batch.pixels), device=batch.pixels.device)
        plain: dict[str, Any] = self.levels.per_channel | {"pad": 0, "flip": 0, "erase": 0}
        x = augment_windows(batch.pixels, rows, **plain, memory_format=torch.channels_last)
        shape = [len(x), 3, self.height, self.width]
        grid = affine_grid(moved(transforms, x.device), shape, align_corners=False)
        x = self.levels.finish(grid_sample(x, grid, padding_mode="border", align_corners=False))
        return x.contiguous(memory_format=batch.layout)


def jitters(seeds: np.ndarray) -> Tensor:
    """Six of a seed's eight bytes perturb the six entries of the identity transform."""
    noise = seeds.astype("<u8").view(np.uint8).reshape(-1, 2, 4)[..., :3]
    return torch.eye(2, 3) + JITTER * (torch.from_numpy(noise) / 127.5 - 1)
