"""What became of each norm."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

from torch import nn

BARE = "no ReLU or add follows it, so torch runs it as before"


def pattern_name(add: bool = False, relu: bool = False) -> str:
    return "norm" + " + add" * add + " + ReLU" * relu


@dataclass
class Outcome:
    """One module's new forward, if any, and what that does for the norms in and below it."""

    forward: Callable[..., Any] | None = None
    fused: dict[nn.Module, str] = field(default_factory=dict)
    skipped: dict[nn.Module, str] = field(default_factory=dict)
    reason: str = "its parent's forward does not call it"  # for the children that are in neither

    def suspend(self, norm: nn.Module) -> None:
        del self.fused[norm]
        self.skipped[norm] = "a layer that it would be fused with, or itself, has a hook for now"

    def suspended(self) -> Self:
        for norm in list(self.fused):
            self.suspend(norm)
        return self


@dataclass(frozen=True)
class FusionReport:
    """`fused` gives each fused norm's pattern by its path, and `skipped` each other's reason."""

    fused: dict[str, str]
    skipped: dict[str, str]

    def __str__(self) -> str:
        rows = self.fused | {path: f"skipped: {why}" for path, why in self.skipped.items()}
        width = max(map(len, rows), default=0)
        lines = [f"  {path:{width}}  {text}" for path, text in rows.items()]
        return "\n".join([f"{len(self.fused)} of {len(rows)} norms fused", *lines])

    __repr__ = __str__
