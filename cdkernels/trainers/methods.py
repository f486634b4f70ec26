"""What the command line needs to know of each method."""

from types import ModuleType
from typing import NamedTuple

from cdkernels.trainers import agra, dgd, idm
from cdkernels.trainers.settings import Settings


class Method(NamedTuple):
    """`code` has the functions train, rebuild, deploy and evaluate."""

    summary: str
    settings: type[Settings]
    data_flags: tuple[str, ...]
    code: ModuleType


METHODS = {
    "idm": Method(
        "adapt re-identification to an unlabelled target",
        idm.IdmSettings,
        ("source", "target"),
        idm,
    ),
    "dgd": Method(
        "train re-identification on several domains at once", dgd.DgdSettings, ("domain",), dgd
    ),
    "agra": Method(
        "adapt a classifier of faces to an unlabelled target",
        agra.AgraSettings,
        ("source", "target"),
        agra,
    ),
}
