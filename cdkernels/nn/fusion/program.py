"""One path through a forward, as straight-line code in which every value is assigned once."""

from dataclasses import dataclass, field
from typing import Any, Literal

from torch import nn

# "read" fetches an attribute of a module, and "child" calls a module on one value. "iadd" is `+=`.
Kind = Literal["argument", "read", "child", "add", "iadd", "relu", "other"]


@dataclass(frozen=True)
class Constant:
    """A literal, or a global such as `torch.cat`."""

    text: str
    value: Any


@dataclass(frozen=True)
class Child:
    """`self`, or a module that is reached from it."""

    text: str
    value: nn.Module


@dataclass(eq=False)
class Step:
    """The statement `text = code`."""

    text: str
    code: str
    inputs: list["Step"]
    kind: Kind = "other"
    child: Child | None = None  # of a "child" step
    value: Any = None  # of a "read" step, when it was traced


Value = Constant | Child | Step


@dataclass
class Program:
    """Where all `guards` hold on entry, forward runs `steps` and returns the last."""

    steps: list[Step] = field(default_factory=list)
    guards: list[str] = field(default_factory=list)

    def guard(self, condition: str) -> None:
        if condition not in self.guards:
            self.guards.append(condition)

    def users(self, step: Step) -> list[Step]:
        """A step that reads the value twice is listed twice."""
        return [user for user in self.steps for used in user.inputs if used is step]

    def statements(self) -> list[str]:
        """Each value is deleted after its last use, so that none outlives the original's."""
        steps = [step for step in self.steps if step.kind != "read" or self.users(step)]
        last_user = {used: user for user in steps for used in (user, *user.inputs)}
        lines = []
        for step in steps[:-1]:
            lines.append(f"{step.text} = {step.code}")
            ended = [used for used, user in last_user.items() if user is step]
            if names := [used.text for used in ended if used.kind != "argument"]:
                lines.append(f"del {', '.join(names)}")
        return [*lines, f"return {steps[-1].code}"]
