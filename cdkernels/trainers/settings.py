"""Settings are dataclass fields, from which the command line makes its flags."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch

from cdkernels._errors import InputError

if TYPE_CHECKING:
    from cdkernels.data.image_set import ImageSet
    from cdkernels.data.loaders import Loader


def option(
    default: Any,
    meaning: str,
    *,
    least: float | None = None,
    choices: Sequence[str] | None = None,
    aliases: Sequence[str] = (),
    spellings: Mapping[str, str] | None = None,
    switches: Mapping[str, str] | None = None,
) -> Any:
    """A field and its flag. The last three arguments admit the authors' command lines.

    `aliases` are their names for the flag, which for a boolean take a yes or no. `spellings` are
    their names for choices. `switches` are their yes-or-no flags that each stand for a choice; a no
    leaves the first choice.
    """
    details = {"help": meaning, "least": least, "choices": choices, "aliases": aliases}
    return field(
        default=default,
        metadata=details | {"spellings": spellings or {}, "switches": switches or {}},
    )


def resolve_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda" and "LOCAL_RANK" in os.environ:
        name = f"cuda:{os.environ['LOCAL_RANK']}"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"--device {name}: {str(error).splitlines()[0]}") from error


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What every trainer takes. `recipes` overrides these defaults, and flags override both."""

    method: ClassVar[str]
    recipes: ClassVar[dict[str, dict[str, Any]]]
    # What a resumed run may set anew.
    may_change: ClassVar[set[str]] = {
        "epochs",
        "backend",
        "device",
        "eval_step",
        "test_batch_size",
        "workers",
        "compile",
        "tensorboard",
    }

    recipe: str = option("small", "the settings that flags override", choices=("small", "paper"))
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
    height: int = option(32, "input height", least=16)
    width: int = option(32, "input width", least=16)
    lr: float = option(1.5e-3, "learning rate of the main stage", least=0)
    weight_decay: float = option(5e-4, "weight decay", least=0, aliases=("--weight_decay",))
    eval_step: int = option(1, "evaluate every this many epochs, and after the last", least=1)
    channels_last: bool = option(True, "keep feature maps channels-last")
    precision: str = option(
        "float32",
        "of the training steps; 16 bits use autocast",
        choices=("float32", "bfloat16", "float16"),
    )
    compile: bool = option(False, "run the network's training steps through torch.compile")
    tensorboard: bool = option(True, "write TensorBoard events into the run folder")
    workers: int = option(
        4, "processes that decode images, in the paper recipes", least=0, aliases=("-j",)
    )

    def loader(self, images: "ImageSet") -> "Loader":
        from cdkernels.data.loaders import MemoryLoader

        return MemoryLoader(images.picture, len(images), self.height, self.width)

    def input_note(self) -> str:
        """What `loader` does without augmentation, for those who run an exported model."""
        return f"RGB, resized to {self.height} x {self.width} (bilinear), divided by 255"

    @property
    def group_rows(self) -> int | None:
        return min(self.group_size, self.batch_size) or None

    def check_shares(self, processes: int) -> None:
        if self.batch_size % (processes * (self.group_rows or 1)):
            raise InputError(
                f"--batch-size {self.batch_size} does not divide among {processes} process(es) into "
                f"whole groups of --group-size {self.group_rows or 1}"
            )

    @classmethod
    def from_recipe(cls, **given: Any) -> Self:
        return cls(**cls.recipes[given.get("recipe", "small")] | given)

    def __post_init__(self) -> None:
        for entry in fields(self):
            value, least = getattr(self, entry.name), entry.metadata.get("least")
            if least is not None and not least <= value < math.inf:
                raise InputError(f"{flag(entry.name)}: expected at least {least}, got {value}")
            choices = entry.metadata.get("choices")
            if choices and isinstance(value, str) and value not in choices:
                raise InputError(
                    f"{flag(entry.name)}: expected one of {', '.join(choices)}, got {value}"
                )
