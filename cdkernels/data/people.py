"""How the two re-identification papers prepare a picture of a person."""

from typing import Any

import torch
from PIL import Image
from torch import Tensor

from cdkernels.data.image_set import ImageSet
from cdkernels.data.pictures import IMAGENET_MEAN, normalized


class PersonTransform:
    """IDM's. As in the authors' code, erasing fills the normalised image with the raw means."""

    def __init__(self, height: int, width: int) -> None:
        from torchvision.transforms import v2

        self._size = width, height
        self._move = v2.Compose([v2.RandomHorizontalFlip(), v2.RandomCrop((height, width), 10)])
        fill: Any = IMAGENET_MEAN
        self._erase = v2.RandomErasing(scale=(0.02, 0.4), ratio=(0.3, 1 / 0.3), value=fill)

    def __call__(self, images: ImageSet, row: int, augment: bool) -> Tensor:
        picture = images.picture(row).resize(self._size, Image.Resampling.BICUBIC)
        return self._erase(normalized(self._move(picture))) if augment else normalized(picture)


class CaffeCrop:
    """DGD's. It resizes with a border, crops and mirrors, and gives BGR in 0..255 less a mean."""

    MEAN = (102.0, 102.0, 101.0)

    def __init__(self, height: int, width: int) -> None:
        from torchvision.transforms import v2

        self._size, self._centre = (width + 8, height + 16), v2.CenterCrop((height, width))
        self._move = v2.Compose([v2.RandomCrop((height, width)), v2.RandomHorizontalFlip()])
        self._pixels = v2.PILToTensor()

    def __call__(self, images: ImageSet, row: int, augment: bool) -> Tensor:
        picture = images.picture(row).resize(self._size, Image.Resampling.BILINEAR)
        pixels = self._pixels((self._move if augment else self._centre)(picture))
        return pixels.flip(0) - torch.tensor(self.MEAN).view(3, 1, 1)
