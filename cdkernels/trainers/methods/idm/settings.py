from dataclasses import dataclass
from typing import Any, ClassVar

from cdkernels.data.survey import Survey
from cdkernels.trainers.options import option
from cdkernels.trainers.settings import PHOTOGRAPHS, Data, auto_length
from cdkernels.trainers.shared.clustering import AUTO_CLUSTERING, ClusteringSettings

_WITH_MEMORY = {"use_xbm": [True]}


@dataclass(frozen=True, kw_only=True)
class IdmSettings(ClusteringSettings):
    method: ClassVar[str] = "idm"
    recipes: ClassVar[dict[str, dict[str, Any]]] = {
        # The bridge loss on features is 0 where nothing is mixed. At the paper's weight it drives the
        # mixing weight there within a few steps. On photographs it also takes a stronger diversity loss.
        "auto": PHOTOGRAPHS
        | AUTO_CLUSTERING
        | {"mu2": 0.01, "mu3": 10.0, "warmup_iters": 0, "eval_step": 4},
        "small": {"mu2": 0.01},
        "paper": {
            "arch": "resnet50_idm",
            "weights": "imagenet",
            "preprocessing": "pad-crop",
            "normalization": "standard",
            "height": 256,
            "width": 128,
            "batch_size": 64,
            "group_size": 16,
            "warmup_iters": 0,
            "epochs": 50,
            "iters": 400,
            "lr": 3.5e-4,
            "step_size": 20,
            "k1": 30,
            "eps": 0.6,
            "use_xbm": True,
        },
    }

    source: str = option("", "labelled data", is_data=True, aliases=("-ds", "--dataset-source"))
    target: str = option("", "data to adapt to", is_data=True, aliases=("-dt", "--dataset-target"))
    data_dir: str = option("", "a folder that `source` and `target` are relative to")
    arm: str = option(
        "idm",
        "no-idm keeps pseudo-labels and DSBN but does not mix; source-only never sees the target",
        choices=("idm", "no-idm", "source-only"),
    )
    features: int = option(0, "width of a linear layer before the neck; 0 for none", least=0)
    dropout: float = option(0.0, "dropout before the classifier", least=0, below=1.0)
    layer: str = option("", "the layer of a timm/ network after which IDM mixes")
    channel_dim: int = option(
        0, "where that layer keeps channels: 1, -1, or 0 to find out", least=-1, below=2
    )
    stage: int = option(0, "the trunk stage after which IDM mixes", least=0)
    warmup_iters: int = option(600, "steps on the source alone before the main stage", least=0)
    warmup_lr: float = option(4e-3, "their highest learning rate", least=0, is_rate=True)
    margin: float = option(0.3, "margin of the triplet losses", least=0)
    mu1: float = option(0.7, "weight of the bridge loss on predictions", least=0)
    mu2: float = option(0.1, "weight of the bridge loss on features", least=0)
    mu3: float = option(1.0, "weight of the diversity loss", least=0)
    use_xbm: bool = option(False, "add the triplet loss against a cross-batch memory")
    ratio: float = option(
        1.0, "memory size over the number of training images", least=0, only_with=_WITH_MEMORY
    )
    drop_stale_targets: bool = option(
        False, "forget the memory's target rows at each clustering", only_with=_WITH_MEMORY
    )

    @classmethod
    def suited_to(cls, data: Data, survey: Survey, given: dict[str, Any]) -> dict[str, Any]:
        """A step has a batch of each domain, and one of mixed rows."""
        return super().suited_to(data, survey, given) | auto_length(survey.count // 2, 4, epochs=8)

    @classmethod
    def data_settings(cls) -> set[str]:
        return super().data_settings() | {"data_dir"}
