"""Runs a network over whole splits."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cdkernels._console import progress
from cdkernels._errors import NotFiniteError
from cdkernels.data.image_set import ImageSet
from cdkernels.data.samplers import augmentation_seeds
from cdkernels.trainers import processes
from cdkernels.trainers.settings import Settings

Place = Callable[[Any], Any]  # moves a batch to the network's device


class Feed:
    """An ImageSet with the loader that a recipe reads it through."""

    def __init__(self, images: ImageSet, settings: Settings) -> None:
        self.images, self._loader = images, settings.loader(images)
        self._batch_size = settings.test_batch_size

    @property
    def ids(self) -> np.ndarray:
        assert self.images.ids is not None
        return self.images.ids

    def augmented(
        self, rows: np.ndarray, rng: np.random.Generator, parts: int = 1
    ) -> Iterator[Any]:
        """This process's share of each training batch, for `rows` as [steps, batch]."""
        seeds = augmentation_seeds(rows, rng)
        return self._loader.batches(processes.share(rows, parts), processes.share(seeds, parts))

    def inputs(self, rows: np.ndarray, place: Place) -> Iterator[tuple[Tensor, ...]]:
        """The network's arguments for these rows, batch by batch and without augmentation."""
        plan = np.split(rows, range(self._batch_size, len(rows), self._batch_size))
        with progress("features", len(plan), leave=False, delay=2) as bar:
            for batch in self._loader.batches(plan):
                yield tuple(map(place, [batch] if isinstance(batch, Tensor) else batch))
                bar.update()

    @torch.no_grad()
    def apply(
        self, function: Callable[..., Any], place: Place, rows: np.ndarray | None = None
    ) -> Tensor:
        """function(*inputs) for these rows, or all, in order. The processes share the work."""

        def own_share(rows: np.ndarray) -> Tensor:
            """Fills one buffer, since joining the batches would need the features' memory twice."""
            results, filled = None, 0
            for inputs in self.inputs(rows, place):
                batch = function(*inputs)
                results = (
                    batch.new_empty(len(rows), *batch.shape[1:]) if results is None else results
                )
                results[filled : filled + len(batch)] = batch
                filled += len(batch)
            assert results is not None
            return results

        rows = np.arange(len(self.images)) if rows is None else rows
        results = processes.map_rows(own_share, rows)
        if not (finite := results.reshape(len(rows), -1).sum(1).isfinite()).all():
            first = rows[int((~finite).nonzero()[0])]
            raise NotFiniteError(f"the network gives NaN or infinity for {self.images.name(first)}")
        return results
