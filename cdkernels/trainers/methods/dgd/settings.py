from dataclasses import dataclass
from typing import Any, ClassVar, Self

from cdkernels._errors import InputError
from cdkernels.data.survey import Survey
from cdkernels.models.backbones import BACKBONES
from cdkernels.models.dgd import OWN_TRUNKS
from cdkernels.trainers.options import option
from cdkernels.trainers.settings import PHOTOGRAPHS, Data, Settings, auto_length

PIPELINES = ("individually", "jstl", "jstl+dropout", "jstl+dgd", "ft-jstl", "ft-jstl+dgd")
# The pipelines that go on from another's network. The rest begin with a new one.
STARTS_FROM = {
    "jstl+dropout": "jstl",
    "jstl+dgd": "jstl",
    "ft-jstl": "jstl",
    "ft-jstl+dgd": "jstl+dgd",
}


@dataclass(frozen=True, kw_only=True)
class DgdSettings(Settings):
    method: ClassVar[str] = "dgd"
    recipes: ClassVar[dict[str, dict[str, Any]]] = {
        "auto": PHOTOGRAPHS | {"lr": 1e-3, "weight_decay": 0.05, "eval_step": 4},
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
            "preprocessing": "window",
            "normalization": "caffe",
            "optimizer": "caffe-sgd",
            "schedule": "steps",
            "label_smoothing": 0.0,
            "quarter_batches": True,
        },
    }
    # Later stages start from JSTL's end, so its length is fixed once a run has begun.
    may_change: ClassVar[set[str]] = Settings.may_change - {"epochs"} | {"pipeline"}

    domain: tuple[str, ...] = option((), "labelled data; give it once per domain", is_data=True)
    pipeline: tuple[str, ...] = option(
        ("jstl+dgd",),
        "what to train; jstl+dropout is jstl+dgd with ordinary dropout",
        choices=(*PIPELINES, "all"),
    )
    arch: str = option("small", f"small, inception, {BACKBONES}", known=tuple(OWN_TRUNKS))
    preprocessing: str = option(
        "warp",
        "warp jitters small images; window crops and mirrors as the paper does; "
        "photograph flips, shifts and erases",
        choices=("warp", "window", "photograph"),
    )
    optimizer: str = option("adamw", "caffe-sgd is the authors'", choices=("adamw", "caffe-sgd"))
    schedule: str = option(
        "one-cycle",
        "steps has the authors' stage lengths and rates",
        choices=("one-cycle", "steps"),
    )
    label_smoothing: float = option(0.1, "of the cross-entropy", least=0, below=1.0)
    quarter_batches: bool = option(
        False,
        "normalise maps in quarters of a batch and the embedding in halves, as the authors do",
    )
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
    masked_features: bool = option(
        False, "log the masked feature's scores, as the paper does; evaluate never masks"
    )

    @classmethod
    def suited_to(cls, data: Data, survey: Survey, given: dict[str, Any]) -> dict[str, Any]:
        size = super().suited_to(data, survey, given)
        if given.get("arch") == "inception":  # its branches line up at few sizes
            size = {"height": 144, "width": 56}
        return size | auto_length(survey.count, 6, epochs=4)

    @classmethod
    def resumed(cls, stored: dict[str, Any], given: dict[str, Any]) -> Self:
        """Pipelines are added to those that the run has, so that it keeps their results."""
        pipelines = dict.fromkeys((*stored.get("pipeline", ()), *given.get("pipeline", ())))
        return super().resumed(stored, given | {"pipeline": tuple(pipelines)})

    @property
    def group_rows(self) -> int | None:
        """The authors accumulate two batches, each over two GPUs."""
        return super().group_rows or (self.batch_size // 4 if self.quarter_batches else None)

    @property
    def embedding_group_rows(self) -> int | None:
        return self.batch_size // 2 if self.quarter_batches else None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.pipeline:
            raise InputError("`pipeline`: expected at least one")
        if self.quarter_batches and (self.batch_size % 4 or self.batch_size < 8):
            raise InputError(
                f"`batch_size`: with `quarter_batches`, expected a multiple "
                f"of 4 from 8, got {self.batch_size}"
            )
        if self.arch == "inception" and (self.height % 16 or self.width % 16 != 8):
            raise InputError(
                f"the inception network's branches do not line up at {self.height} x {self.width}; "
                "try 144 x 56"
            )
