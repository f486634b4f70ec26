"""Settings are dataclass fields, from which the command line makes its flags."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch

from cdkernels._errors import InputError

if TYPE_CHECKING:
    from cdkernels.data.pictures import Transform


def option(
    default: Any,
    meaning: str,
    *,
    least: float | None = None,
    choices: Sequence[str] | None = None,
    aliases: Sequence[str] = (),
) -> Any:
    details = {"help": meaning, "least": least, "choices": choices, "aliases": aliases}
    return field(default=default, metadata=details)


def resolve_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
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
    }

    recipe: str = option("small", "the settings that flags override", choices=("small", "paper"))
    seed: int = option(1, "seed of every random choice", least=0)
    backend: str = option(
        "auto", "force a back end", choices=("auto", "reference", "cpu", "triton", "cuda")
    )
    device: str = option("auto", "torch device; auto takes a GPU if there is one")
    epochs: int = option(8, "epochs of the main stage", least=1)
    iters: int = option(100, "steps per epoch of the main stage", least=1)
    batch_size: int = option(32, "images per domain and step", least=2, aliases=("-b",))
    test_batch_size: int = option(256, "images per forward pass when evaluating", least=1)
    height: int = option(32, "input height", least=16)
    width: int = option(32, "input width", least=16)
    lr: float = option(1.5e-3, "learning rate of the main stage", least=0)
    weight_decay: float = option(5e-4, "weight decay", least=0)
    eval_step: int = option(1, "evaluate every this many epochs, and after the last", least=1)
    channels_last: bool = option(True, "keep feature maps channels-last")
    workers: int = option(
        4, "processes that decode images, in the paper recipes", least=0, aliases=("-j",)
    )

    def transform(self) -> "Transform | None":
        """How to prepare each image, or None to keep the resized set in memory."""
        return None

    @classmethod
    def from_recipe(cls, **given: Any) -> Self:
        return cls(**cls.recipes[given.get("recipe", "small")] | given)

    def __post_init__(self) -> None:
        for entry in fields(self):
            value, least = getattr(self, entry.name), entry.metadata.get("least")
            if least is not None and not least <= value < math.inf:
                raise InputError(f"{flag(entry.name)}: expected at least {least}, got {value}")
