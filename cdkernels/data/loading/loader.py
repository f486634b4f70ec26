"""Turns a set's images into batches: augmented for training, or all in order for their features."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cdkernels import _distributed
from cdkernels.data.image_set import ImageSet
from cdkernels.data.loading.decoding import Decoder, Framing
from cdkernels.data.loading.preparation import BatchPart, Preparation, RawBatch
from cdkernels.data.loading.store import Store, gathered

Inputs = tuple[Tensor, ...]  # a network's arguments
# On a CPU, a batch is run in pieces of this many pixels per thread, whose maps stay in cache.
PIXELS_PER_THREAD = 1 << 17


@dataclass(frozen=True)
class LoaderOptions:
    preparation: Preparation
    device: torch.device
    cache: str = "off"  # the `place` of a `Store`
    workers: int = 4
    batch_size: int = 256  # without augmentation
    layout: torch.memory_format = torch.channels_last  # of training batches


class ImageLoader:
    """An ImageSet with its decoded pixels. They are first decoded for training if `augment` is set."""

    def __init__(self, images: ImageSet, options: LoaderOptions, augment: bool = True) -> None:
        self.images, self.options = images, options
        self.preparation, self.device = options.preparation, options.device
        self._stores: dict[Framing, Store] = {}
        self.store(augment)

    @property
    def ids(self) -> np.ndarray:
        assert self.images.ids is not None
        return self.images.ids

    def store(self, augment: bool) -> Store:
        if (framing := self.preparation.framing(augment)) not in self._stores:
            decoder = Decoder(self.images, framing, self.options.workers)
            self._stores[framing] = Store(decoder, self.options.cache, self.device)
        return self._stores[framing]

    def inputs(self, rows: np.ndarray) -> Iterator[Inputs]:
        """These rows without augmentation, batch by batch."""
        size = self.options.batch_size
        if self.device.type == "cpu":
            pixels = PIXELS_PER_THREAD * torch.get_num_threads()
            size = min(size, max(1, pixels // (self.preparation.height * self.preparation.width)))
        plan = np.split(rows, range(size, len(rows), size))
        return _prepared([self], [plan], None, torch.channels_last)


def _prepared(
    loaders: Sequence[ImageLoader],
    plans: Sequence[Any],
    seeds: np.ndarray | None,
    layout: torch.memory_format,
) -> Iterator[Inputs]:
    stores = [loader.store(augment=seeds is not None) for loader in loaders]
    for step, pixels in enumerate(gathered(stores, plans, loaders[0].device)):
        parts = [
            BatchPart(store.images, plan[step], store.sizes[plan[step]])
            for store, plan in zip(stores, plans, strict=True)
        ]
        batch = RawBatch(pixels, None if seeds is None else seeds[step], parts, layout)
        yield loaders[0].preparation(batch)


class BatchPlan:
    """A loader's rows for each step of an epoch, [steps, batch], and a seed for each of them.

    A batch is made of `parts` equal parts, and this rank keeps its share of each.
    """

    def __init__(
        self, loader: ImageLoader, rows: np.ndarray, rng: np.random.Generator, parts: int = 1
    ) -> None:
        self.loader, self.rows = loader, _distributed.share(rows, parts)
        # One seed per drawn image, so its augmentation depends on no worker or process count.
        self.seeds = _distributed.share(rng.integers(2**64, size=rows.shape, dtype="u8"), parts)


def augmented(*parts: BatchPlan) -> Iterator[Inputs]:
    """For each step, the plans' images one after another in one batch."""
    loaders, plans = [part.loader for part in parts], [part.rows for part in parts]
    seeds = np.concatenate([part.seeds for part in parts], axis=1)
    return _prepared(loaders, plans, seeds, loaders[0].options.layout)
