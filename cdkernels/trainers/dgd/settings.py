from dataclasses import dataclass
from typing import Any, ClassVar

from cdkernels._errors import InputError
from cdkernels.data.image_set import ImageSet
from cdkernels.data.loaders import Loader
from cdkernels.data.people import CaffeCrop
from cdkernels.data.pictures import PictureLoader
from cdkernels.trainers.settings import Settings, option

PIPELINES = ("individually", "jstl", "jstl+dropout", "jstl+dgd", "ft-jstl", "ft-jstl+dgd")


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

    def loader(self, images: ImageSet) -> Loader:
        if self.recipe == "small":
            return super().loader(images)
        return PictureLoader(images, CaffeCrop(self.height, self.width), self.workers)

    def input_note(self) -> str:
        if self.recipe == "small":
            return super().input_note()
        return (
            f"BGR in 0..255 less {CaffeCrop.MEAN}, resized to {self.height + 16} x {self.width + 8} "
            f"(bilinear), cropped centrally to {self.height} x {self.width}"
        )

    @property
    def group_rows(self) -> int | None:
        """The authors accumulate two batches, each over two GPUs."""
        return super().group_rows or (self.batch_size // 4 if self.recipe == "paper" else None)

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
