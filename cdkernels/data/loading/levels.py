"""How pixels in 0..255 become a network's input."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CAFFE_MEAN = (102.0, 102.0, 101.0)
NORMALIZATIONS = ("unit", "standard", "per-image", "caffe")


@dataclass(frozen=True)
class Levels:
    """`kind` is one of NORMALIZATIONS. `mean` and `std` belong to "standard"."""

    kind: str
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @property
    def per_channel(self) -> dict[str, Any]:
        """The arguments of `augment_windows` that give these levels, but for `finish`."""
        if self.kind == "standard":
            return {"mean": self.mean, "std": self.std}
        if self.kind == "caffe":
            mean = [level / 255 for level in CAFFE_MEAN]
            return {"mean": mean, "std": [1 / 255] * 3, "bgr": True}
        return {"mean": [0] * 3, "std": [1] * 3}

    def finish(self, x: Tensor) -> Tensor:
        if self.kind != "per-image":
            return x
        x = x - x.mean((1, 2, 3), keepdim=True)
        return x.div_(x.square().mean((1, 2, 3), keepdim=True).sqrt() + 1e-3)

    def __str__(self) -> str:
        return {
            "unit": "divided by 255",
            "standard": f"divided by 255, less {self.mean}, divided by {self.std}",
            "per-image": "divided by 255, less its mean, over (its standard deviation + 0.001)",
            "caffe": f"reordered to BGR, in 0..255 less {CAFFE_MEAN}",
        }[self.kind]
