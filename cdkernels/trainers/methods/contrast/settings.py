from dataclasses import dataclass
from typing import Any, ClassVar, Self

from cdkernels._errors import InputError
from cdkernels.data.survey import Survey
from cdkernels.retrieval.variants import VARIANTS
from cdkernels.trainers.options import option
from cdkernels.trainers.settings import PHOTOGRAPHS, Data, auto_length
from cdkernels.trainers.shared.clustering import AUTO_CLUSTERING, JACCARD_HELP, ClusteringSettings


@dataclass(frozen=True, kw_only=True)
class ContrastSettings(ClusteringSettings):
    method: ClassVar[str] = "cluster-contrast"
    recipes: ClassVar[dict[str, dict[str, Any]]] = {
        "auto": PHOTOGRAPHS | AUTO_CLUSTERING | {"pooling": "average", "eval_step": 4},
        "small": {"batch_size": 64, "epochs": 12, "iters": 50, "step_size": 10},
        "paper": {
            "arch": "resnet50",
            "weights": "imagenet",
            "preprocessing": "pad-crop",
            "normalization": "standard",
            "height": 256,
            "width": 128,
            "batch_size": 256,
            "num_instances": 16,
            "group_size": 64,
            "epochs": 50,
            "iters": 200,
            "eval_step": 10,
            "lr": 3.5e-4,
            "step_size": 20,
            "k1": 30,
            "eps": 0.6,
        },
    }

    target: str = option(
        "", "images; no labels are needed", is_data=True, aliases=("-d", "--dataset")
    )
    jaccard: str = option("spcl", JACCARD_HELP, choices=VARIANTS)
    pooling: str = option(
        "gem",
        "of a ResNet's last map; the other networks keep their own. With `jaccard` camera it is "
        "average unless given, as CA-Jaccard's authors have it",
        choices=("gem", "average"),
        aliases=("--pooling-type",),
        spellings={"avg": "average"},
    )
    temp: float = option(0.05, "temperature of the contrastive loss", least=1e-6)
    momentum: float = option(0.1, "weight of a cluster's old row in an update", least=0, below=1.0)
    use_hard: bool = option(False, "update a cluster once per batch, by its hardest image")
    cam: bool = option(True, "draw a cluster's other images from other cameras, where it has any")

    @classmethod
    def suited_to(cls, data: Data, survey: Survey, given: dict[str, Any]) -> dict[str, Any]:
        return super().suited_to(data, survey, given) | auto_length(survey.count, 10, epochs=12)

    @classmethod
    def for_data(cls, data: Data, given: dict[str, Any]) -> Self:
        settings = super().for_data(data, given)
        if settings.arch.endswith("_idm") and settings.pooling == "gem":
            plain = settings.arch.removesuffix("_idm")
            raise InputError(
                f"`arch` {settings.arch} keeps its average pooling; give {plain} for gem"
            )
        return settings

    @classmethod
    def from_recipe(cls, **given: Any) -> Self:
        is_by_camera = cls.checked(given).get("jaccard") == "camera"
        return super().from_recipe(**({"pooling": "average"} if is_by_camera else {}) | given)
