"""How pixels in 0..255 become a network's input."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CAFFE_MEAN = (102.0, 102.0, 101.0)
NORMALIZATIONS = ("unit", "standard", "per-image", "caffe")


@dataclass(frozen=True)
class Levels:
    """`kind` is one of NORMALIZATIONS. `mean` and `std` belong to "standard"."""

    kind: str = "standard"
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD

    @classmethod
    def of(cls, kind: str, mean: tuple[float, ...], std: tuple[float, ...]) -> Self:
        return cls(kind, mean or IMAGENET_MEAN, std or IMAGENET_STD)

    def __call__(self, x: Tensor) -> Tensor:
        """From RGB in 0..1, [..., 3, H, W]."""

        def per_channel(values: tuple[float, ...]) -> Tensor:
            return torch.tensor(values, device=x.device).view(3, 1, 1)

        if self.kind == "standard":
            return (x - per_channel(self.mean)) / per_channel(self.std)
        if self.kind == "caffe":
            return 255 * x.flip(-3) - per_channel(CAFFE_MEAN)
        if self.kind == "per-image":
            x = x - x.mean((-3, -2, -1), keepdim=True)
            return x / (x.square().mean((-3, -2, -1), keepdim=True).sqrt() + 1e-3)
        return x

    def __str__(self) -> str:
        return {
            "unit": "divided by 255",
            "standard": f"divided by 255, less {self.mean}, divided by {self.std}",
            "per-image": "divided by 255, less its mean, over (its standard deviation + 0.001)",
            "caffe": f"reordered to BGR, in 0..255 less {CAFFE_MEAN}",
        }[self.kind]
