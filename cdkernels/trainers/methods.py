"""The registry of methods. Each is imported when it is first used."""

import pkgutil
from typing import TYPE_CHECKING, Any, NamedTuple

from cdkernels._errors import InputError, suggestion

if TYPE_CHECKING:
    from cdkernels.trainers.method import Method


class Entry(NamedTuple):
    place: str  # "module:Class"
    summary: str


METHODS = {
    "idm": Entry("cdkernels.trainers.idm:Idm", "adapt re-identification to an unlabelled target"),
    "dgd": Entry(
        "cdkernels.trainers.dgd:Dgd", "train re-identification on several domains at once"
    ),
    "agra": Entry(
        "cdkernels.trainers.agra:Agra", "adapt a classifier of faces to an unlabelled target"
    ),
    "cluster-contrast": Entry(
        "cdkernels.trainers.contrast:ClusterContrast", "train re-identification without labels"
    ),
}


def method_named(name: str) -> "Method[Any]":
    if not isinstance(name, str) or name not in METHODS:
        raise InputError(
            f"expected a method among {', '.join(METHODS)}, got {name!r}"
            + suggestion(str(name), METHODS)
        )
    return pkgutil.resolve_name(METHODS[name].place)()
