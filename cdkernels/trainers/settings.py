"""What every trainer takes. Settings are dataclass fields, and a recipe is only values for them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, ClassVar, Self

import torch

from cdkernels._console import say, warn
from cdkernels._errors import InputError, suggestion
from cdkernels._files import user_path
from cdkernels.data.image_set import Domain
from cdkernels.data.loading.levels import NORMALIZATIONS
from cdkernels.data.loading.loader import LoaderOptions
from cdkernels.data.loading.recipes import preparation_of
from cdkernels.data.readers.layouts import split_layout, with_layout
from cdkernels.data.survey import Survey
from cdkernels.inference.devices import resolve_device
from cdkernels.models.backbones import is_backbone
from cdkernels.trainers.first_weights import first_levels, first_shape
from cdkernels.trainers.options import checked, option, option_of

Data = Mapping[str, Sequence[Domain]]  # the sets that each data setting names
# What the recipe "auto" gives every method. A ResNet-18 learns the most in a given time on a CPU.
PHOTOGRAPHS = {
    "arch": "resnet18",
    "weights": "imagenet",
    "last_stride": 2,
    "preprocessing": "photograph",
    "normalization": "standard",
}


def auto_length(images: int, passes: float, epochs: int) -> dict[str, int]:
    """A run that sees 2,400 images `passes` times. A larger set needs fewer passes, and gets them."""
    batch_size = 16 if images < 500 else 32 if images < 8000 else 64
    steps = passes * 2400 * (images / 2400) ** 0.75 / batch_size
    iters = max(1, round(steps / epochs))
    return {"batch_size": batch_size, "epochs": epochs, "iters": iters}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """`recipes` overrides these defaults, `suited_to` completes "auto", and what is given wins."""

    method: ClassVar[str]
    recipes: ClassVar[dict[str, dict[str, Any]]]
    # What `suited_to` chooses.
    from_data: ClassVar[set[str]] = {"height", "width", "batch_size", "epochs", "iters"}
    # What a resumed run may set anew.
    may_change: ClassVar[set[str]] = {
        "epochs",
        "backend",
        "device",
        "eval_step",
        "test_batch_size",
        "workers",
        "cache",
        "compile",
        "cuda_graphs",
        "save_memory",
        "tensorboard",
    }

    recipe: str = option(
        "auto",
        "the settings to start from; auto, the default, suits them to the data, and is small for "
        "images of at most 32 pixels a side",
        choices=("auto", "small", "paper"),
    )
    seed: int = option(1, "seed of every random choice", least=0)
    backend: str = option(
        "auto", "force a back end", choices=("auto", "reference", "cpu", "triton", "cuda")
    )
    device: str = option("auto", "torch device; auto takes a GPU if there is one")
    epochs: int = option(8, "epochs of the main stage", least=1)
    iters: int = option(100, "steps per epoch of the main stage", least=1)
    batch_size: int = option(
        32,
        "images per domain and step, over all processes",
        least=2,
        aliases=("-b", "--train_batch_size"),
    )
    group_size: int = option(
        0, "rows that batch norm takes together; 0 is a process's whole share", least=0
    )
    test_batch_size: int = option(
        256, "images per forward pass when evaluating", least=1, aliases=("--test_batch_size",)
    )
    arch: str = option("small", "the network")
    last_stride: int = option(
        1, "of a ResNet; 1 gives a finer map and costs more", least=1, below=3
    )
    weights: str = option(
        "none",
        "the first weights: none, imagenet, timm/NAME.TAG, a file, or a run of the same arch",
    )
    preprocessing: str = option("warp", "how images are resized and augmented", choices=("warp",))
    normalization: str = option(
        "unit",
        "unit divides pixels by 255, standard then applies mean and std, per-image each image's own, "
        "and caffe gives BGR less a mean; the weights of a ResNet or timm model bring their own",
        choices=NORMALIZATIONS,
    )
    mean: tuple[float, ...] = option((), "red, green and blue, for standard (ImageNet's)")
    std: tuple[float, ...] = option(
        (), "red, green and blue, for standard (ImageNet's)", least=1e-6
    )
    height: int = option(32, "input height", least=16)
    width: int = option(32, "input width", least=16)
    lr: float = option(1.5e-3, "learning rate of the main stage", least=0, is_rate=True)
    weight_decay: float = option(5e-4, "weight decay", least=0, aliases=("--weight_decay",))
    eval_step: int = option(1, "evaluate every this many epochs, and after the last", least=1)
    channels_last: bool = option(True, "keep feature maps channels-last")
    precision: str = option(
        "float32",
        "of the training steps; 16 bits use autocast",
        choices=("float32", "bfloat16", "float16"),
    )
    compile: bool = option(False, "run the network's training steps through torch.compile")
    save_memory: bool = option(
        False,
        "compute cheap ops' outputs again in backward: same results, about half the activations",
    )
    cuda_graphs: bool = option(
        False, "replay the trunk as CUDA graphs; this has never run on a GPU"
    )
    tensorboard: bool = option(True, "write TensorBoard events into the run folder")
    workers: int = option(4, "threads that decode images", least=0, aliases=("-j",))
    cache: str = option(
        "auto",
        "where decoded images are kept: auto, memory, a folder, or off to decode them for each batch",
    )

    @property
    def layout(self) -> torch.memory_format:
        return torch.channels_last if self.channels_last else torch.contiguous_format

    @property
    def loading(self) -> LoaderOptions:
        preparation, device = preparation_of(vars(self)), resolve_device(self.device)
        sizes = self.workers, self.test_batch_size
        return LoaderOptions(preparation, device, self.cache, *sizes, self.layout)

    @property
    def trunk_options(self) -> dict[str, int]:
        """The arguments of a network that differ from their defaults, as a checkpoint stores them."""
        return {} if self.last_stride == 1 else {"last_stride": self.last_stride}

    @classmethod
    def data_settings(cls) -> set[str]:
        """Those that say where the data is."""
        return {entry.name for entry in fields(cls) if option_of(entry).is_data}

    @classmethod
    def data_paths(cls, values: Mapping[str, Any]) -> dict[str, list[Path]]:
        """The data sets that each setting names. They are relative to `data_dir`, where a method has it."""
        named = {e.name: values.get(e.name) for e in fields(cls) if option_of(e).is_data}
        if missing := [f"`{name}`" for name, value in named.items() if not value]:
            raise InputError(f"train {cls.method} needs {' and '.join(missing)}")
        folder = user_path(values.get("data_dir", ""))

        def located(given: str) -> Path:
            if (whole := Path(folder, given)).exists():
                return whole
            layout, path = split_layout(given)
            return with_layout(layout, Path(folder, path))

        return {
            name: list(map(located, [v] if isinstance(v, str) else v or ()))
            for name, v in named.items()
        }

    @property
    def group_rows(self) -> int | None:
        return min(self.group_size, self.batch_size) or None

    def warn_of_unused(self, given: Mapping[str, Any]) -> None:
        """Scripts pass every flag, so one that has its default value is not mentioned."""
        for entry in fields(self):
            if given.get(entry.name, entry.default) != entry.default:
                for other, values in option_of(entry).only_with.items():
                    if (value := getattr(self, other)) not in values:
                        warn(f"`{entry.name}` has no effect, since `{other}` is {value}")

    def check_shares(self, processes: int) -> None:
        if self.batch_size % (processes * (self.group_rows or 1)):
            raise InputError(
                f"`batch_size` {self.batch_size} does not divide among {processes} process(es) into "
                f"whole groups of `group_size` {self.group_rows or 1}"
            )

    @classmethod
    def checked(cls, given: dict[str, Any]) -> dict[str, Any]:
        entries = {entry.name: entry for entry in fields(cls)}
        if unknown := [name for name in given if name not in entries]:
            raise InputError(
                f"{cls.method} has no setting `{unknown[0]}`"
                + suggestion(unknown[0], entries, "`{}`")
            )
        return {name: checked(entries[name], value) for name, value in given.items()}

    @classmethod
    def suited_to(cls, data: Data, survey: Survey, given: dict[str, Any]) -> dict[str, Any]:
        """The part of the recipe "auto" that depends on the data."""
        return survey.input_size(given.get("height"), given.get("width"))

    @classmethod
    def for_data(cls, data: Data, given: dict[str, Any]) -> Self:
        """The settings of a new run. They never depend on the machine."""
        if max(given.get("mean", ()), default=0) > 1:
            raise InputError(
                f"`mean` and `std` are for levels in 0..1; divide {given['mean']} by 255"
            )
        if given.get("recipe", "auto") != "auto":
            return cls.from_recipe(**given)
        survey = Survey.of([domain.split("train") for sets in data.values() for domain in sets])
        shape = first_shape(given.get("weights", "none"), given.get("arch"))
        is_small = survey.is_small or (shape | given).get("arch") == "small"
        is_small = is_small or "auto" not in cls.recipes
        # The small recipe takes only an earlier run's shape from this, and it may read images.
        suited = shape | cls.suited_to(data, survey, shape | given) if shape or not is_small else {}
        if is_small:
            say("recipe auto chose the recipe small")
            inherited = {name: suited[name] for name in shape}
            if "." in given.get("arch", ""):  # timm/NAME.TAG names weights
                inherited["weights"] = "imagenet"
            return cls.from_recipe(**inherited | given | {"recipe": "small"})
        settings = cls.from_recipe(**suited | given | {"recipe": "auto"})
        names = [name for name in cls.recipes["auto"] | suited if name not in given]
        say(
            "recipe auto chose "
            + ", ".join(f"`{name}` {getattr(settings, name)}" for name in names)
        )
        return settings

    @classmethod
    def from_recipe(cls, **given: Any) -> Self:
        given = cls.checked(given)
        if given.get("weights", "").startswith("~"):
            given["weights"] = str(Path(given["weights"]).expanduser())
        given = {"recipe": "small"} | given  # without data, there is nothing for auto to go by
        values = cls.recipes[given["recipe"]] | given
        has_weights_to_fetch = is_backbone(values.get("arch", cls.arch).removesuffix("_idm"))
        if given["recipe"] == "auto" and not has_weights_to_fetch:
            values["weights"] = given.get("weights", "none")
        if "normalization" not in given:
            own = first_levels(values.get("weights", cls.weights), values.get("arch", cls.arch))
            if own or given.keys() & {"mean", "std"}:
                values |= {"normalization": "standard"} | own | given
        return cls(**values)

    @classmethod
    def resumed(cls, stored: dict[str, Any], given: dict[str, Any]) -> Self:
        if given.get("recipe") == "auto":  # it has chosen already
            given = given | {"recipe": stored.get("recipe", "small")}
        return cls.from_recipe(**stored | given)

    def __post_init__(self) -> None:
        for entry in fields(self):
            object.__setattr__(self, entry.name, checked(entry, getattr(self, entry.name)))
        if self.cuda_graphs and self.compile:
            raise InputError("`cuda_graphs` and `compile` exclude each other")
        if self.cuda_graphs and self.arch.startswith("timm/"):
            raise InputError("`cuda_graphs` is not offered for timm/ networks")
        for name in ("mean", "std"):
            if len(values := getattr(self, name)) not in (0, 3):
                raise InputError(f"`{name}`: expected red, green and blue, got {values}")
            if values and self.normalization != "standard":
                raise InputError(
                    f"`{name}` is for `normalization` standard, not {self.normalization}"
                )
