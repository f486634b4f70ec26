"""Full-sized images, decoded and transformed one by one in worker processes."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

from cdkernels._errors import InputError
from cdkernels.data.image_set import ImageSet
from cdkernels.data.levels import Levels

# (images, row, whether to augment) -> a tensor, or a tuple of them. It draws from torch's generator.
Transform = Callable[[ImageSet, int, bool], Any]


def normalized(picture: Image.Image, levels: Levels) -> Tensor:
    return levels(torch.from_numpy(np.array(picture)).permute(2, 0, 1) / 255)


class _Batches(Dataset):
    def __init__(self, images: ImageSet, transform: Transform) -> None:
        self.images, self.transform = images, transform

    def __getitem__(self, plan: tuple[np.ndarray, np.ndarray | None]) -> Any:
        rows, seeds = plan
        items = []
        with torch.random.fork_rng(devices=[]):
            for position, row in enumerate(rows):
                if seeds is not None:
                    torch.default_generator.manual_seed(int(seeds[position]))
                try:
                    items.append(self.transform(self.images, row, seeds is not None))
                except InputError as error:
                    return error  # raised in a worker, it would gain that worker's traceback
        return default_collate(items)


class PictureLoader:
    def __init__(self, images: ImageSet, transform: Transform, workers: int) -> None:
        self._dataset, self._workers = _Batches(images, transform), workers

    def batches(
        self, rows: Sequence[np.ndarray] | np.ndarray, seeds: np.ndarray | None = None
    ) -> Iterator[Any]:
        plan = [(batch, None if seeds is None else seeds[step]) for step, batch in enumerate(rows)]
        loader = DataLoader(
            self._dataset,
            batch_size=None,
            sampler=plan,
            num_workers=min(self._workers, len(plan)),
            pin_memory=torch.cuda.is_initialized(),
            generator=torch.Generator(),
        )
        for batch in loader:
            if isinstance(batch, InputError):
                raise batch
            yield batch
