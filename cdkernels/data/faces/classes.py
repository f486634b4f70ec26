"""Gives the classes of any data set the network's numbers."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from cdkernels._console import say
from cdkernels._errors import InputError
from cdkernels.data.faces.numberings import ORDERS, order_in_name, warn_of_unknown_order
from cdkernels.data.image_set import EXPRESSIONS, Domain, ImageSet

MOST_CLASSES, HIGHEST_CLASS_NUMBER = 10_000, 1000

_SAME = {
    "surprised": "surprise",
    "fearful": "fear",
    "disgusted": "disgust",
    "happiness": "happy",
    "sadness": "sad",
    "anger": "angry",
}


def _plain(name: str) -> str:
    return _SAME.get(name.casefold(), name.casefold())


def class_names(source: Domain, count: int) -> list[str]:
    """The network's classes, from the source alone. Named expressions take AGRA's order."""
    if count > MOST_CLASSES:
        raise InputError(f"`class_num`: expected at most {MOST_CLASSES}, got {count}")
    if source.id_names is None:
        present = np.unique(np.asarray(source.split("train", labelled=True).ids))
        are_names = present[-1] >= max(HIGHEST_CLASS_NUMBER, count)  # such as dates
        names = list(map(str, present if are_names else range(max(present[-1] + 1, count))))
    elif {_plain(name) for name in source.id_names} <= set(EXPRESSIONS):
        names = list(EXPRESSIONS)
    else:
        names = list({_plain(name): name for name in source.id_names}.values())
    if len(names) > MOST_CLASSES:
        raise InputError(
            f"{source.path}: has {len(names)} classes, and the limit is {MOST_CLASSES}"
        )
    if len(names) < 2 or count not in (0, len(names)):
        raise InputError(
            f"{source.path}: expected {count or 'at least 2'} classes, found {len(names)}"
        )
    return names


def check_order(domain: Domain, classes: Sequence[str]) -> None:
    if tuple(classes) == EXPRESSIONS or len(classes) in (7, 8):
        warn_of_unknown_order(domain)


def as_its_source_numbered(data: Domain, classes: Sequence[str], source: str) -> Domain:
    """Version 0.1 took any numbered folders as they were, so its networks' classes may be FER2013's."""
    are_numbers = all(map(str.isdigit, classes))
    order = order_in_name(Path(source)) if are_numbers and not Path(source).suffix else None
    if order is None or data.id_names is None:
        return data
    numbers = {name: str(number) for number, name in enumerate(ORDERS[order])}
    return replace(data, id_names=tuple(numbers.get(_plain(name), name) for name in data.id_names))


def relabelled(domain: Domain, split: str, classes: Sequence[str]) -> ImageSet:
    """A split whose ids index `classes`. Those that the network lacks follow them."""
    images = domain.split(split, labelled=True)
    present, rows = np.unique(np.asarray(images.ids), return_inverse=True)
    if present[0] < 0:
        raise InputError(
            f"{domain.path}: {images.name(int(rows.argmin()))} has the class {present[0]}"
        )
    known = {_plain(name): index for index, name in enumerate(classes)}
    if tuple(classes) == EXPRESSIONS or (domain.id_names and list(classes) == list("0123456")):
        known |= {name: k for k, word in enumerate(EXPRESSIONS) for name in (word, str(k))}
    names = [_plain(domain.id_names[k]) if domain.id_names else str(k) for k in present]
    if unknown := [name for name in names if name not in known]:
        difference = (
            f"{domain.path}: the network's classes ({', '.join(classes)}) lack {', '.join(unknown)}"
        )
        if unknown == names:
            raise InputError(difference)
        say(f"{difference}; those images count as wrong")
        known |= {name: len(classes) + k for k, name in enumerate(unknown)}
    return replace(images, ids=np.array([known[name] for name in names])[rows])
