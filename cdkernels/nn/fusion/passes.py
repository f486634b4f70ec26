"""What the layers of one forward pass share, and what they leave for the report."""

import threading
import weakref
from typing import Any, NamedTuple

from cdkernels.nn.fusion.layouts import Layouts
from cdkernels.nn.fusion.workspace import Workspace
from cdkernels.ops._activations import ACTIVATIONS
from cdkernels.ops._recipes import Recipes, outer_pack_hook


class Options(NamedTuple):
    save_memory: bool = False
    frozen: bool = False


class State(threading.local):
    """Of the fused forward pass that this thread is in."""

    options: Options | None = None
    hook: Any = None  # the saved-tensor hook under which it began
    layouts: Layouts | None = None
    recipes: Recipes | None = None
    workspace: Workspace | None = None

    def __init__(self) -> None:
        self.waiting: list[Any] = []  # each a `Pending`


state = State()
# For the report, by the id of a norm: the pattern of its last call, or why that was not fused.
outcomes: dict[int, str] = {}
PATTERNS = [
    ["norm" + add + (name and f" + {name}") for name, _ in ACTIVATIONS] for add in ("", " + add")
]


def note(owner: Any, outcome: str) -> None:
    """`owner` is a norm, or the running mean that `F.batch_norm` got. A weak dictionary would be slower."""
    if (key := id(owner)) not in outcomes:
        weakref.finalize(owner, outcomes.pop, key, None)
    outcomes[key] = outcome


def current_workspace() -> Workspace:
    """A checkpoint runs its code again outside the pass."""
    return state.workspace or Workspace(None)


def active_layouts() -> Layouts | None:
    if (layouts := state.layouts) is None or not layouts.may_mark():
        return None
    if layouts.hook is outer_pack_hook():
        return layouts
    layouts.restore_all()  # a checkpoint has begun, and will run again without the marks
    return None
