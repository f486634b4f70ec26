"""What the class numbers of expression sets stand for. Each set has its own order."""

import re
from dataclasses import replace
from pathlib import Path

from cdkernels._errors import InputError
from cdkernels.data.image_set import EXPRESSIONS, Domain
from cdkernels.data.labels import SPLIT_WORDS, plain_word

# The name of each number from 0 on. RAF-DB has no class 0.
ORDERS: dict[str, tuple[str | None, ...]] = {
    "agra": EXPRESSIONS,
    "raf-db": (None, *EXPRESSIONS),
    "fer2013": ("angry", "disgust", "fear", "happy", "sad", "surprise", "neutral"),
    "affectnet": ("neutral", "happy", "sad", "surprise", "fear", "disgust", "angry", "contempt"),
    "ferplus": ("neutral", "happy", "surprise", "sad", "angry", "disgust", "fear", "contempt"),
    "alphabetical": tuple(sorted(EXPRESSIONS)),
}
_SET_NAMES = {"rafdb": "raf-db", "raf": "raf-db", "fer13": "fer2013"}
_SET_NAMES |= {name: name for name in ("fer2013", "affectnet", "ferplus")}


def order_in_name(path: Path) -> str | None:
    """The set for which the folder is named exactly. A split or a plain data folder takes its parent's."""
    is_part = plain_word(path.name) in (*SPLIT_WORDS, "data", "dataset", "images")
    name = path.parent.name if is_part else path.name
    return _SET_NAMES.get(plain_word(name.replace("+", "plus")))


def _numbers(domain: Domain) -> set[int]:
    """The classes, if they are bare numbers."""
    return set() if domain.id_names else set(domain.ids.tolist()) - {-1}


def _fits(numbers: set[int], order: str) -> bool:
    return numbers <= {number for number, name in enumerate(ORDERS[order]) if name}


def evident_order(domain: Domain) -> str | None:
    """Folders come numbered as their set was issued. Whoever writes a manifest may have renumbered."""
    if domain.layout != "folders" or not (numbers := _numbers(domain)):
        return None
    firsts = (Path(part.name(0)).stem for part in domain.splits.values() if len(part))
    is_raf = 7 in numbers and all(re.fullmatch(r"(train|test)_\d+_aligned", f) for f in firsts)
    order = order_in_name(domain.path.absolute()) or ("raf-db" if is_raf else None)
    return order if order and _fits(numbers, order) else None


def named(domain: Domain, order: str) -> Domain:
    """The same set with its class numbers read in that order. Named classes stay as they are."""
    if not (numbers := _numbers(domain)):
        return replace(domain, layout=order)
    if not _fits(numbers, order):
        raise InputError(
            f"{domain.path}: has the classes {min(numbers)} to {max(numbers)}, which are not {order}'s"
        )
    names = [name for k, name in enumerate(ORDERS[order]) if name in EXPRESSIONS or k in numbers]
    first = int(ORDERS[order][0] is None)
    splits = {
        split: part if part.ids is None else replace(part, ids=part.ids - first * (part.ids >= 0))
        for split, part in domain.splits.items()
    }
    return replace(domain, splits=splits, id_names=tuple(map(str, names)), layout=order)
