"""The registry of methods. Each is imported when it is first used."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

from cdkernels._errors import InputError, suggestion
from cdkernels.inference.evaluation import Scores
from cdkernels.trainers.loop import Run
from cdkernels.trainers.settings import Data, Settings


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
    "supervised": Entry(
        "cdkernels.trainers.methods.supervised", "train on labelled identities or classes"
    ),
}


def method_named(name: str) -> Method:
    if not isinstance(name, str) or name not in METHODS:
        raise InputError(
            f"expected a method among {', '.join(METHODS)}, got {name!r}"
            + suggestion(str(name), METHODS)
        )
    return importlib.import_module(METHODS[name].place).METHOD
