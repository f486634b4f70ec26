"""Feeds a set's images to a network: augmented for training, or all in order for their features."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from cdkernels._console import progress
from cdkernels._errors import NotFiniteError
from cdkernels.data.decoding import Decoder, Framing
from cdkernels.data.image_set import ImageSet
from cdkernels.data.preparation import Drawn, RawBatch
from cdkernels.data.samplers import augmentation_seeds
from cdkernels.data.store import Store, gathered
from cdkernels.models.folded import folded_copy
from cdkernels.trainers import processes
from cdkernels.trainers.cudnn import repeatable_convolutions
from cdkernels.trainers.devices import resolve_device
from cdkernels.trainers.settings import Settings

Inputs = tuple[Tensor, ...]  # a network's arguments
Use = Literal["training", "scoring", "once"]  # images that are used once are streamed, not stored
# On a CPU, a batch is run in pieces of this many pixels per thread, whose maps stay in cache.
PIXELS_PER_THREAD = 1 << 16


def _call(network: nn.Module, *inputs: Tensor) -> Tensor:
    return network(*inputs)


class Feed:
    """An ImageSet, decoded and prepared as the settings say."""

    def __init__(self, images: ImageSet, settings: Settings, use: Use = "training") -> None:
        self.images, self.settings = images, settings
        self.preparation, self.device = settings.preparation(), resolve_device(settings.device)
        self._place = "off" if use == "once" else settings.cache
        self._stores: dict[Framing, Store] = {}
        self.store(augment=use == "training")

    @property
    def ids(self) -> np.ndarray:
        assert self.images.ids is not None
        return self.images.ids

    def store(self, augment: bool) -> Store:
        if (framing := self.preparation.framing(augment)) not in self._stores:
            decoder = Decoder(self.images, framing, self.settings.workers)
            self._stores[framing] = Store(decoder, self._place, self.device)
        return self._stores[framing]

    def inputs(self, rows: np.ndarray) -> Iterator[Inputs]:
        """These rows without augmentation, batch by batch."""
        size = self.settings.test_batch_size
        if self.device.type == "cpu":
            pixels = PIXELS_PER_THREAD * torch.get_num_threads()
            size = min(size, max(1, pixels // (self.settings.height * self.settings.width)))
        plan = np.split(rows, range(size, len(rows), size))
        return _prepared([self], [plan], None, torch.channels_last)

    @torch.no_grad()
    @repeatable_convolutions()
    def extract(
        self,
        network: nn.Module,
        call: Callable[..., Tensor] = _call,
        rows: np.ndarray | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> Tensor:
        """call(network, *inputs) in eval mode, for these rows or all. The processes share the work.

        It runs a folded copy, so the network is left as it is. The result is float32.
        """
        rows = np.arange(len(self.images)) if rows is None else rows
        (first,) = self.inputs(rows[:1])
        network = folded_copy(network, lambda copy: call(copy, *first), dtype)

        def own_share(rows: np.ndarray) -> Tensor:
            """Fills one buffer, since joining the batches would need the features' memory twice."""
            results, filled = torch.empty(0), 0
            with progress("features", len(rows), unit="image", leave=False, delay=2) as bar:
                for inputs in self.inputs(rows):
                    with torch.autocast(self.device.type, dtype, enabled=dtype != torch.float32):
                        batch = call(network, *inputs).float()
                    results = results if filled else batch.new_empty(len(rows), *batch.shape[1:])
                    results[filled : filled + len(batch)] = batch
                    filled += len(batch)
                    bar.update(len(batch))
            return results

        results = processes.map_rows(own_share, rows)
        if not (finite := results.reshape(len(rows), -1).sum(1).isfinite()).all():
            culprit = rows[int((~finite).nonzero()[0])]
            raise NotFiniteError(
                f"the network gives NaN or infinity for {self.images.name(culprit)}"
            )
        return results


def _prepared(
    feeds: Sequence[Feed],
    plans: Sequence[Any],
    seeds: np.ndarray | None,
    layout: torch.memory_format,
) -> Iterator[Inputs]:
    stores = [feed.store(augment=seeds is not None) for feed in feeds]
    for step, pixels in enumerate(gathered(stores, plans, feeds[0].device)):
        parts = [
            Drawn(store.images, plan[step], store.sizes[plan[step]])
            for store, plan in zip(stores, plans, strict=True)
        ]
        yield feeds[0].preparation(
            RawBatch(pixels, None if seeds is None else seeds[step], parts, layout)
        )


class Draw:
    """A feed's rows for each step of an epoch, [steps, batch], and a seed for each of them.

    Of each of a batch's `parts` equal runs, this process keeps its share.
    """

    def __init__(
        self, feed: Feed, rows: np.ndarray, rng: np.random.Generator, parts: int = 1
    ) -> None:
        self.feed, self.rows = feed, processes.share(rows, parts)
        self.seeds = processes.share(augmentation_seeds(rows, rng), parts)


def augmented(*draws: Draw) -> Iterator[Inputs]:
    """For each step, the draws' images one after another in one batch."""
    feeds, plans = [draw.feed for draw in draws], [draw.rows for draw in draws]
    seeds = np.concatenate([draw.seeds for draw in draws], axis=1)
    return _prepared(feeds, plans, seeds, feeds[0].settings.layout)
