"""How the re-identification recipes turn a batch of stored pixels into a network's input."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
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
class Preparation(ABC):
    """An output depends on its image and its seed alone. `str` describes it without augmentation."""

    height: int
    width: int
    levels: Levels

    @abstractmethod
    def framing(self, augment: bool) -> Framing:
        """What to store of each picture."""

    @abstractmethod
    def __call__(self, batch: RawBatch) -> tuple[Tensor, ...]: ...

    def _windows(self, batch: RawBatch, pad: int = 0, flip: float = 0, erase: float = 0) -> Tensor:
        """The fused op does it all, but for statistics per image."""
        rows = torch.arange(len(batch.pixels), device=batch.pixels.device)
        seeds = None if batch.seeds is None else torch.from_numpy(batch.seeds.view(np.int64))
        x = augment_windows(
            batch.pixels, rows, seeds, **self.levels.per_channel, pad=pad, flip=flip, erase=erase,
            memory_format=batch.layout, size=(self.height, self.width),
        )  # fmt: skip
        return self.levels.finish(x)

    def _resampled(self, batch: RawBatch, transforms: Tensor) -> Tensor:
        """`transforms`, [N, 2, 3], map output positions to stored ones, both in -1..1."""
        rows = torch.arange(len(batch.pixels), device=batch.pixels.device)
        plain: dict[str, Any] = {
            "pad": 0,
            "flip": 0,
            "erase": 0,
            "memory_format": torch.channels_last,
        }
        x = augment_windows(batch.pixels, rows, **self.levels.per_channel, **plain)
        shape = [len(x), 3, self.height, self.width]
        grid = affine_grid(moved(transforms, x.device), shape, align_corners=False)
        x = self.levels.finish(grid_sample(x, grid, padding_mode="border", align_corners=False))
        return x.contiguous(memory_format=batch.layout)


def jitters(seeds: np.ndarray) -> Tensor:
    """Six of a seed's eight bytes perturb the six entries of the identity transform."""
    noise = seeds.astype("<u8").view(np.uint8).reshape(-1, 2, 4)[..., :3]
    return torch.eye(2, 3) + JITTER * (torch.from_numpy(noise) / 127.5 - 1)


class Warp(Preparation):
    """For small images: a random affine jitter. They are never mirrored."""

    def framing(self, augment: bool) -> Framing:
        return Framing(self.height, self.width)

    def __call__(self, batch: RawBatch) -> tuple[Tensor, ...]:
        if batch.seeds is None:
            return (self._windows(batch),)
        return (self._resampled(batch, jitters(batch.seeds)),)

    def __str__(self) -> str:
        return f"RGB, resized to {self.height} x {self.width} (bilinear), {self.levels}"


class PadCrop(Preparation):
    """IDM's. As in the authors' code, erasing fills the normalised image with the raw means."""

    def framing(self, augment: bool) -> Framing:
        return Framing(self.height, self.width, "bicubic")

    def __call__(self, batch: RawBatch) -> tuple[Tensor, ...]:
        return (self._windows(batch, pad=10, flip=0.5, erase=0.5),)

    def __str__(self) -> str:
        return f"RGB, resized to {self.height} x {self.width} (bicubic), {self.levels}"


class Photograph(PadCrop):
    """The paper's shift of 10 pixels is for a height of 256. This one keeps that proportion."""

    def __call__(self, batch: RawBatch) -> tuple[Tensor, ...]:
        return (self._windows(batch, pad=round(self.height * 10 / 256), flip=0.5, erase=0.5),)


class Window(Preparation):
    """Domain Guided Dropout's: a window of a slightly larger picture, mirrored at random."""

    def framing(self, augment: bool) -> Framing:
        return Framing(self.height + 16, self.width + 8)

    def __call__(self, batch: RawBatch) -> tuple[Tensor, ...]:
        return (self._windows(batch, flip=0.5),)

    def __str__(self) -> str:
        stored = self.framing(False)
        return (
            f"RGB, resized to {stored.height} x {stored.width} (bilinear), cropped centrally to "
            f"{self.height} x {self.width}, {self.levels}"
        )
