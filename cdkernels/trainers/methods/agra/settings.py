from dataclasses import dataclass
from typing import Any, ClassVar

from cdkernels._errors import InputError
from cdkernels.data.loading.recipes import landmark_map_side
from cdkernels.data.survey import Survey
from cdkernels.models.agra.trunks import TRUNKS
from cdkernels.models.backbones import BACKBONES
from cdkernels.trainers.options import option
from cdkernels.trainers.settings import PHOTOGRAPHS, Data, Settings, auto_length

_AUTHORS_NAMES = {"ResNet18": "ir18", "ResNet50": "ir50", "VGGNet": "vgg", "MobileNet": "mobilenet"}

_WITH_AFN = {"afn": [True]}


@dataclass(frozen=True, kw_only=True)
class AgraSettings(Settings):
    method: ClassVar[str] = "agra"
    recipes: ClassVar[dict[str, dict[str, Any]]] = {
        "auto": PHOTOGRAPHS
        | {
            "preprocessing": "zoom",
            "swap_sides": True,
            "source_lr": 1e-3,
            "lr": 1e-4,
            "step_size": 3,
        },
        "small": {"epochs": 15, "lr": 1e-3, "normalization": "per-image"},
        "paper": {
            "arch": "ir50",
            "height": 112,
            "width": 112,
            "test_batch_size": 32,
            "source_epochs": 60,
            "source_iters": 0,
            "source_lr": 0.0,
            "source_weight_decay": 1e-4,
            "epochs": 60,
            "iters": 0,
            "lr": 1e-4,
            "lr_ad": 1e-3,
            "step_size": 40,
            "ramp_steps": 10000,
            "tie_domains": False,
            "preprocessing": "zoom",
            "normalization": "standard",
            "optimizer": "sgd",
            "source_schedule": "steps",
            "head_lr_factor": 10.0,
        },
    }

    from_data: ClassVar[set[str]] = Settings.from_data | {"source_iters"}

    source: str = option("", "labelled data", is_data=True, aliases=("--sourceDataset",))
    target: str = option("", "data to adapt to", is_data=True, aliases=("--targetDataset",))
    arm: str = option(
        "agra",
        "no-graph skips both graph stages; source-only never sees the target",
        choices=("agra", "no-graph", "source-only"),
    )
    arch: str = option(
        "small",
        f"{', '.join(TRUNKS)}, {BACKBONES}",
        known=tuple(TRUNKS),
        aliases=("--Backbone",),
        spellings=_AUTHORS_NAMES,
    )
    weights: str = option(
        "none",
        "none, or a file with an AGRA network or a trunk; for a ResNet or "
        "timm model also imagenet or timm/NAME.TAG",
        aliases=("--Resume_Model",),
        spellings={"None": "none"},
    )
    preprocessing: str = option(
        "warp",
        "warp jitters small faces; zoom moves the box and mirrors as the paper does",
        choices=("warp", "zoom"),
    )
    optimizer: str = option(
        "adam", "sgd is the authors', with twice the decay", choices=("adam", "sgd")
    )
    head_lr_factor: float = option(1.0, "multiplies the rate of all but the trunk", least=0)
    source_schedule: str = option(
        "one-cycle", "steps has the authors' drops for the network", choices=("one-cycle", "steps")
    )
    class_num: int = option(0, "classes; 0 counts the source's", least=0, aliases=("--class_num",))
    source_epochs: int = option(1, "epochs on the source alone before the main stage", least=0)
    source_iters: int = option(400, "steps in each of them; 0 is one pass", least=0)
    source_lr: float = option(
        3e-3, "their learning rate; 0 is the authors' for the network", least=0, is_rate=True
    )
    source_weight_decay: float = option(5e-4, "their weight decay", least=0)
    iters: int = option(
        100, "steps per epoch of the main stage; 0 is one pass of the larger set", least=0
    )
    lr_ad: float = option(
        1e-3, "the discriminator's learning rate", least=0, is_rate=True, aliases=("--lr_ad",)
    )
    momentum: float = option(0.9, "of the optimiser", least=0, below=1.0)
    step_size: int = option(12, "the epoch after which the learning rate drops tenfold", least=1)
    ramp_steps: int = option(4000, "the time scale on which gradient reversal sets in", least=1)
    dropout: float = option(0.5, "in the graph and the discriminator", least=0, below=1.0)
    local: bool = option(
        True, "use landmark features, banks and the graph", aliases=("--useLocalFeature",)
    )
    intra: bool = option(True, "use the intra-domain graph layers", aliases=("--useIntraGCN",))
    inter: bool = option(True, "use the inter-domain graph layer", aliases=("--useInterGCN",))
    tie_domains: bool = option(
        True,
        "keep the target's side of the graph equal to the source's",
    )
    adjacency: str = option(
        "links",
        "the graph's first edge weights",
        choices=("links", "random", "ones"),
        switches={"--useRandomMatrix": "random", "--useAllOneMatrix": "ones"},
    )
    bank: str = option(
        "cluster",
        "where prototypes come from",
        choices=("mean", "cluster", "gaussian"),
        switches={"--useCluster": "cluster", "--useCov": "gaussian"},
    )
    adversarial: bool = option(True, "train against a domain discriminator", aliases=("--useDAN",))
    adversary: str = option(
        "cdan-e", "its loss", choices=("cdan-e", "cdan", "dann"), aliases=("--methodOfDAN",)
    )
    random_layer: bool = option(False, "project CDAN's input at random", aliases=("--randomLayer",))
    afn: bool = option(False, "add a feature-norm loss", aliases=("--useAFN",))
    afn_method: str = option(
        "safn", "which", choices=("safn", "hafn"), aliases=("--methodOfAFN",), only_with=_WITH_AFN
    )
    afn_weight: float = option(
        0.05, "its weight", least=0, aliases=("--weight_L2norm",), only_with=_WITH_AFN
    )
    radius: float = option(25.0, "HAFN's norm", least=0, only_with=_WITH_AFN)
    delta_radius: float = option(
        1.0, "SAFN's step", least=0, aliases=("--deltaRadius",), only_with=_WITH_AFN
    )
    swap_sides: bool = option(False, "swap left and right landmarks when mirroring")
    compat: bool = option(
        False, "update, initialise and look up the banks as the authors' code does"
    )

    @classmethod
    def suited_to(cls, data: Data, survey: Survey, given: dict[str, Any]) -> dict[str, Any]:
        """The authors' trunks are made for a side of 112."""
        own_side = 112 if given.get("arch") in TRUNKS else 96
        side = given.get("height") or given.get("width") or own_side
        length = auto_length(len(data["source"][0].split("train")), 1.5, epochs=4)
        return {"height": side, "width": side, **length, "source_iters": 12 * length["iters"]}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.height != self.width or landmark_map_side(self.arch, self.height) < 7:
            raise InputError(
                f"`height` and `width`: expected a square whose landmark map has a side of 7 or "
                f"more, got {self.height} x {self.width}"
            )
        if self.random_layer and self.adversary == "dann":
            raise InputError("`random_layer` is part of CDAN, and cannot be used with dann")
