from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from cdkernels._errors import InputError
from cdkernels.data.image_set import ImageSet
from cdkernels.data.pictures import Transform
from cdkernels.trainers.settings import Settings, option

PIPELINES = ("individually", "jstl", "jstl+dropout", "jstl+dgd", "ft-jstl", "ft-jstl+dgd")


@dataclass(frozen=True)
class CaffeCrop:
    """Resizes with a border, crops and mirrors, and gives BGR in 0..255 less the authors' mean."""

    height: int
    width: int

    def __call__(self, images: ImageSet, row: int, augment: bool) -> Tensor:
        from torchvision.transforms import v2

        picture = v2.Resize((self.height + 16, self.width + 8))(images.picture(row))
        if augment:
            picture = v2.RandomHorizontalFlip()(v2.RandomCrop((self.height, self.width))(picture))
        else:
            picture = v2.CenterCrop((self.height, self.width))(picture)
        return v2.functional.pil_to_tensor(picture).flip(0) - torch.tensor([102.0, 102, 101]).view(
            3, 1, 1
        )


@dataclass(frozen=True, kw_only=True)
class DgdSettings(Settings):
    method: ClassVar[str] = "dgd"
    recipes: ClassVar[dict[str, dict[str, Any]]] = {
        "small": {
            "epochs": 6,
            "iters": 500,
            "batch_size": 64,
            "lr": 4e-3,
            "weight_decay": 0.05,
            "eval_step": 6,
        },
        "paper": {
            "epochs": 55,
            "iters": 1000,
            "batch_size": 100,
            "lr": 0.1,
            "eval_step": 5,
            "height": 144,
            "width": 56,
            "arch": "inception",
            "unit_features": False,
        },
    }
    # Later stages start from JSTL's end, so its length is fixed once a run has begun.
    may_change: ClassVar[set[str]] = Settings.may_change - {"epochs"} | {"pipeline"}

    domain: tuple[str, ...] = option((), "labelled data; give it once per domain")
    pipeline: tuple[str, ...] = option(
        ("jstl+dgd",),
        "what to train; jstl+dropout is jstl+dgd with ordinary dropout",
        choices=(*PIPELINES, "all"),
    )
    arch: str = option("small", "network", choices=("small", "inception"))
    score_method: str = option("exact", "impact scores", choices=("exact", "taylor"))
    score_head: str = option(
        "refit",
        "score with a classifier refitted per domain, or the joint one",
        choices=("refit", "joint"),
    )
    reuse_scores: bool = option(False, "fine-tune with JSTL's scores, as the authors' code does")
    temperature: float = option(1.0, "of the stochastic masks in fine-tuning", least=1e-30)
    convention: str = option("code", "how masks are scaled", choices=("code", "paper"))
    unit_features: bool = option(True, "scale retrieval features to length 1")
    masked_features: bool = option(False, "score with the masked feature, as the paper describes")

    def transform(self) -> Transform | None:
        return CaffeCrop(self.height, self.width) if self.recipe == "paper" else None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.recipe == "paper" and (self.batch_size % 4 or self.batch_size < 8):
            raise InputError(
                f"--batch-size: the paper recipe normalises in quarters, so expected a multiple "
                f"of 4 from 8, got {self.batch_size}"
            )
        if self.arch == "inception" and (self.height % 16 or self.width % 16 != 8):
            raise InputError(
                f"the inception network's branches do not line up at {self.height} x {self.width}; "
                "try 144 x 56"
            )
