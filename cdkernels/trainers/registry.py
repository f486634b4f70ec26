"""The registry of methods. Each is imported when it is first used."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from cdkernels._errors import InputError, suggestion
from cdkernels.data.image_set import Domain
from cdkernels.inference.evaluation import Scores
from cdkernels.trainers.loop import Run
from cdkernels.trainers.settings import Settings

Data = Mapping[str, Sequence[Domain]]  # the sets that each data setting names


class Method(NamedTuple):
    """`train` checks the data and the network before it opens the run, so a fault leaves no folder."""

    settings: type[Settings]
    train: Callable[[Any, Data, Run], Scores]


class Entry(NamedTuple):
    place: str  # the module that defines METHOD
    summary: str


METHODS = {
    "idm": Entry(
        "cdkernels.trainers.methods.idm", "adapt re-identification to an unlabelled target"
    ),
    "dgd": Entry(
        "cdkernels.trainers.methods.dgd", "train re-identification on several domains at once"
    ),
    "agra": Entry(
        "cdkernels.trainers.methods.agra", "adapt a classifier of faces to an unlabelled target"
    ),
    "cluster-contrast": Entry(
        "cdkernels.trainers.methods.contrast", "train re-identification without labels"
    ),
}


def method_named(name: str) -> Method:
    if not isinstance(name, str) or name not in METHODS:
        raise InputError(
            f"expected a method among {', '.join(METHODS)}, got {name!r}"
            + suggestion(str(name), METHODS)
        )
    return importlib.import_module(METHODS[name].place).METHOD
