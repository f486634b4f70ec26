from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

Batch = tuple[Tensor, ...]


class CannotGoOn(Exception):
    """From `begin_epoch`: ends the stage with the model that it has. The message gives the reason."""


@dataclass
class Epoch:
    inputs: Iterator[Batch]  # the network's, for each step
    # Each is [steps, ...]. A step's rows follow its inputs in the batch.
    labels: Sequence[np.ndarray] = ()
    facts: dict[str, float] = field(default_factory=dict)  # for the log, such as a cluster count


@dataclass
class CapturedTrunk:
    """The part of a training step that is the same on every step, and so can be a CUDA graph."""

    segments: Sequence[nn.Module]  # each maps one tensor to one tensor, once in a step
    run: Callable[[Tensor], Any]  # takes images through the segments, in their order
    images: int  # in a step, over all processes


class Stage(ABC):
    """The part of a training stage that belongs to the method. `Run.fit` does the rest."""

    name: str
    epochs: int
    steps: int  # per epoch
    network: nn.Module
    optimizer: torch.optim.Optimizer
    architecture: dict[str, Any]  # plain values from which the method rebuilds `network`
    batches = 1  # of `batch_size` images, in each step
    is_main = False  # the main stage's file is the run's checkpoint
    rate_setting = "lr"  # the one to lower if this stage diverges
    auxiliary: nn.Module | None = None  # what else is trained or saved, such as a memory

    def prepare(self) -> None:  # noqa: B027
        """Runs before the first epoch, but not when resuming."""

    def trunk(self) -> CapturedTrunk | None:
        """None where the stage trains no trunk."""
        return None

    def unused_parameters(self) -> list[nn.Parameter]:
        """Those that no step of this stage reaches. Every other must get a gradient in every step.

        They stay in the checkpoint and the optimiser, but the processes do not wait for them.
        """
        return []

    @abstractmethod
    def begin_epoch(self, epoch: int, rng: np.random.Generator) -> Epoch: ...

    @abstractmethod
    def losses(self, forward: nn.Module, batch: Batch, step: int) -> dict[str, Tensor]:
        """Scalars to log, among them "loss", which is minimised. `forward` wraps the network.

        A batch holds this process's share of the images, and the labels of all.
        """

    @abstractmethod
    def rate_factor(self, step: int, group: dict[str, Any]) -> float:
        """What multiplies a parameter group's initial learning rate at a step of this stage."""

    @abstractmethod
    def evaluate(self, draw: bool) -> dict[str, float]:
        """The scores, if there is anything to score on. With `draw`, also their picture."""

    def after_step(self) -> None:  # noqa: B027
        """Runs after each step of the optimiser."""

    def remark_on(self, records: list[dict[str, Any]]) -> None:  # noqa: B027
        """Runs after each epoch, to tell the user what this stage's records show."""

    def draw_history(self, history: list[dict[str, Any]]) -> None:  # noqa: B027
        """Runs after each epoch, with the records of this stage and of those before it."""
