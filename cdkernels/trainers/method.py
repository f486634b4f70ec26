"""What a method supplies. `launch` trains it, and `deployed` uses what it has trained."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from torch import Tensor, nn

from cdkernels.data.image_set import Domain, ImageSet
from cdkernels.trainers.run import Run
from cdkernels.trainers.settings import Settings

if TYPE_CHECKING:
    from cdkernels.trainers.deployed import Deployed

S = TypeVar("S", bound=Settings)
Architecture = dict[str, Any]  # plain values from which a method rebuilds its network
Data = Mapping[str, Sequence[Domain]]  # the sets that each data setting names
Scores = dict[str, Any]


@dataclass(frozen=True)
class Signature:
    """A deployed network's inputs and outputs, in order. The first output is the features."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    example: Callable[[int], tuple[Tensor, ...]]  # random inputs with that many rows
    classes: list[str] | None = None  # the columns of an output named "logits"


class Foreign(NamedTuple):
    """A checkpoint of a method's authors, described as one of ours would be."""

    settings: dict[str, Any]
    architecture: Architecture
    weights: dict[str, Tensor]


class Method(ABC, Generic[S]):
    settings: type[S]

    @abstractmethod
    def train(self, settings: S, data: Data, open_run: Callable[[], Run]) -> Scores:
        """Checks the data and the network first, so that a fault in them leaves no folder."""

    @abstractmethod
    def rebuild(self, architecture: Architecture) -> nn.Module:
        """The untrained network that a checkpoint describes."""

    def deploy(self, network: nn.Module, architecture: Architecture, domain: str) -> nn.Module:
        """The form that serves the "source" or the "target" domain."""
        return network

    @abstractmethod
    def signature(self, settings: S, architecture: Architecture) -> Signature: ...

    @abstractmethod
    def evaluate(
        self, model: "Deployed", data: Domain, *, rerank: bool | str, plot: Path | None
    ) -> Scores: ...

    def recognise(self, weights: dict[str, Tensor]) -> Foreign | None:
        """Describes a state dict that has the keys of this method's authors."""
        return None

    def export_weights(self, network: nn.Module) -> dict[str, Tensor]:
        """A deployed network's state dict, without what only training used."""
        return network.state_dict()

    def remark_on(self, origin: object, parts: Sequence[ImageSet]) -> None:
        """Tells the user what this method will make up for these images."""

    def report(self, scores: Scores) -> str:
        """The scores for people to read."""
        return "  ".join(f"{name} {v:.1%}" for name, v in scores.items() if isinstance(v, float))
