"""What the command line needs to know of each method."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from cdkernels.trainers import dgd, idm
from cdkernels.trainers.settings import Settings


class Method(NamedTuple):
    summary: str
    settings: type[Settings]
    data_flags: tuple[str, ...]
    train: Callable[[Any, Path, bool], dict[str, Any]]
    rebuild: Callable[[dict[str, Any]], nn.Module]
    evaluate: Callable[..., dict[str, Any]]  # (network, place, settings, domain, rerank)


METHODS = {
    "idm": Method(
        "adapt re-identification to an unlabelled target",
        idm.IdmSettings,
        ("source", "target"),
        idm.train,
        idm.rebuild,
        idm.evaluate,
    ),
    "dgd": Method(
        "train re-identification on several domains at once",
        dgd.DgdSettings,
        ("domain",),
        dgd.train,
        dgd.rebuild,
        dgd.evaluate,
    ),
}
