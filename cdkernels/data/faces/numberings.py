"""What the class numbers of expression sets stand for. Each set has its own order."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from cdkernels._console import warn
from cdkernels._errors import InputError
from cdkernels.data.image_set import EXPRESSIONS, Domain

# The name of each number from 0 on. RAF-DB has no class 0.
ORDERS: dict[str, tuple[str | None, ...]] = {
    "agra": EXPRESSIONS,
    "raf-db": (None, *EXPRESSIONS),
    "fer2013": ("angry", "disgust", "fear", "happy", "sad", "surprise", "neutral"),
    "affectnet": ("neutral", "happy", "sad", "surprise", "fear", "disgust", "angry", "contempt"),
    "alphabetical": tuple(sorted(EXPRESSIONS)),
}
_SET_NAMES = {
    "raf-db": r"raf(?:[-_ ]?db|(?![a-z]))",
    "fer2013": r"fer[-_ ]?(?:20)?13",
    "affectnet": r"affect[-_ ]?net",
}


def order_in_name(path: Path) -> str | None:
    """The one set that the path's last part names, or that the part before it starts with."""
    for part, start in ((path.name, "(?<![a-z])"), (path.parent.name, "^")):
        if found := [k for k, name in _SET_NAMES.items() if re.search(start + name, part.lower())]:
            return found[0] if len(found) == 1 else None
    return None


def _numbers(domain: Domain) -> set[int]:
    """The classes, if they are bare numbers."""
    columns = [part.ids for part in domain.splits.values() if part.ids is not None]
    return (
        set(np.unique(np.concatenate(columns)).tolist())
        if columns and not domain.id_names
        else set()
    )


def _fits(numbers: set[int], order: str) -> bool:
    return numbers <= {number for number, name in enumerate(ORDERS[order]) if name}


def evident_order(domain: Domain) -> str | None:
    """Folders come numbered as their set was issued. Whoever writes a manifest may have renumbered."""
    if domain.layout != "folders" or not (numbers := _numbers(domain)):
        return None
    order = order_in_name(domain.path.absolute())
    firsts = (Path(part.name(0)).stem for part in domain.splits.values() if len(part))
    if (
        order is None
        and 7 in numbers
        and all(re.fullmatch(r"(train|test)_\d+_aligned", f) for f in firsts)
    ):
        order = "raf-db"
    return order if order and _fits(numbers, order) else None


def named(domain: Domain, order: str) -> Domain:
    """The same set with its class numbers read in that order. Named classes stay as they are."""
    if not (numbers := _numbers(domain)):
        return domain
    if not _fits(numbers, order):
        raise InputError(
            f"{domain.path}: has the classes {min(numbers)} to {max(numbers)}, which are not {order}'s"
        )
    names = [name for k, name in enumerate(ORDERS[order]) if name in EXPRESSIONS or k in numbers]
    first = int(ORDERS[order][0] is None)
    splits = {
        split: part if part.ids is None else replace(part, ids=part.ids - first)
        for split, part in domain.splits.items()
    }
    return replace(domain, splits=splits, id_names=tuple(map(str, names)), layout=order)


def warn_of_unknown_order(domain: Domain, least_classes: int = 1) -> None:
    """For a set that may be of expressions."""
    numbers, hinted = _numbers(domain), order_in_name(domain.path.absolute())
    is_in_doubt = domain.layout == "folders" or hinted is not None
    if is_in_doubt and len(numbers) >= least_classes and numbers <= set(range(8)):
        others = ", ".join(
            f"{order}:" for order in ORDERS if order != "agra" and _fits(numbers, order)
        )
        warn(
            f"{domain.path}: its class numbers are read in AGRA's order ({', '.join(EXPRESSIONS)}, from "
            f"0), and nothing shows that this is theirs. Write agra:{domain.path} if it is"
            + (f", or else one of {others} before the path" if others else "")
        )
