"""How the two re-identification papers prepare a picture of a person."""

from typing import Any

from PIL import Image
from torch import Tensor

from cdkernels.data.image_set import ImageSet
from cdkernels.data.levels import Levels
from cdkernels.data.pictures import normalized


class PersonTransform:
    """IDM's. As in the authors' code, erasing fills the normalised image with the raw means."""

    def __init__(self, height: int, width: int, levels: Levels) -> None:
        from torchvision.transforms import v2

        self._levels = levels
        self._size = width, height
        self._move = v2.Compose([v2.RandomHorizontalFlip(), v2.RandomCrop((height, width), 10)])
        fill: Any = levels.mean
        self._erase = v2.RandomErasing(scale=(0.02, 0.4), ratio=(0.3, 1 / 0.3), value=fill)

    def __call__(self, images: ImageSet, row: int, augment: bool) -> Tensor:
        picture = images.picture(row).resize(self._size, Image.Resampling.BICUBIC)
        x = normalized(self._move(picture) if augment else picture, self._levels)
        return self._erase(x) if augment else x


class CaffeCrop:
    """DGD's. It resizes with a border, crops and mirrors."""

    def __init__(self, height: int, width: int, levels: Levels) -> None:
        from torchvision.transforms import v2

        self._levels = levels
        self._size, self._centre = (width + 8, height + 16), v2.CenterCrop((height, width))
        self._move = v2.Compose([v2.RandomCrop((height, width)), v2.RandomHorizontalFlip()])

    def __call__(self, images: ImageSet, row: int, augment: bool) -> Tensor:
        picture = images.picture(row).resize(self._size, Image.Resampling.BILINEAR)
        return normalized((self._move if augment else self._centre)(picture), self._levels)
