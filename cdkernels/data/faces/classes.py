"""Gives the classes of any data set the network's numbers."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from cdkernels._console import say
from cdkernels._errors import InputError
from cdkernels.data.faces.numberings import ORDERS, order_in_name
from cdkernels.data.image_set import EXPRESSIONS, Domain, ImageSet, without_junk

MOST_CLASSES, HIGHEST_CLASS_NUMBER = 10_000, 1000

_SAME = {
    "surprised": "surprise",
    "fearful": "fear",
    "disgusted": "disgust",
    "happiness": "happy",
    "sadness": "sad",
    "anger": "angry",
}


def plain_class(name: str) -> str:
    return _SAME.get(name.casefold(), name.casefold())


def has_classes_of(domain: Domain, classes: Sequence[str]) -> bool:
    """Whether its labels are meant as these classes. Numbers beside names may be, in some order."""
    are_numbers = all(map(str.isdecimal, classes))
    if domain.id_names is None:
        if not (are_numbers and len(domain.ids)):
            return True
        return bool(np.isin(domain.ids, list(map(int, classes))).any())
    known = {*map(plain_class, classes), *(EXPRESSIONS if are_numbers else ())}
    return not known.isdisjoint(map(plain_class, domain.id_names))


def class_names(source: Domain, count: int, only_trained: bool = False) -> list[str]:
    """The network's classes, from the source alone. Named expressions take AGRA's order."""
    if count > MOST_CLASSES:
        raise InputError(f"`class_num`: expected at most {MOST_CLASSES}, got {count}")
    source.check_labels()
    present = np.unique(np.asarray(source.split("train", labelled=True).ids))
    if source.id_names is None:
        are_names = only_trained or present[-1] >= max(HIGHEST_CLASS_NUMBER, count)  # such as dates
        numbers = present[present != -1] if are_names else range(max(present[-1] + 1, count))
        names = list(map(str, numbers))
    elif {plain_class(name) for name in source.id_names} <= set(EXPRESSIONS):
        names = list(EXPRESSIONS)
    else:
        wanted = (
            name for k, name in enumerate(source.id_names) if k in present or not only_trained
        )
        names = list({plain_class(name): name for name in wanted}.values())
    if len(names) > MOST_CLASSES:
        raise InputError(
            f"{source.path}: has {len(names)} classes, and the limit is {MOST_CLASSES}"
        )
    if len(names) < 2 or count not in (0, len(names)):
        raise InputError(
            f"{source.path}: expected {count or 'at least 2'} classes, found {len(names)}"
        )
    return names


def _in_the_networks_terms(
    domain: Domain, names: list[str], classes: Sequence[str], source: str
) -> list[str]:
    """Numbers match numbers, and names match names. Between the two, only a stated order translates.

    `source` is the network's training data. Version 0.1 kept the numbers of a folder such as fer2013.
    """
    has_expressions = [
        bool(set(map(plain_class, side)) & set(EXPRESSIONS)) for side in (names, classes)
    ]
    are_numbers = [all(map(str.isdigit, side)) for side in (names, classes)]
    if has_expressions[0] and are_numbers[1]:
        own = None if Path(source).suffix else order_in_name(Path(source))
        if own and not {str(ORDERS[own].index(name)) for name in EXPRESSIONS} <= set(classes):
            own = None  # its numbers were not that set's
        if order := ORDERS.get(own or domain.layout):
            return [str(order.index(name)) if name in order else name for name in names]
    elif not (are_numbers[0] and has_expressions[1]):
        return names
    whose = "its" if are_numbers[0] else "the network's"
    orders = "; ".join(
        f"{order}: ({', '.join(n or '-' for n in own)})" for order, own in ORDERS.items()
    )
    raise InputError(
        f"{domain.path}: {whose} classes are bare numbers, and nothing "
        f"says which expression each is. Write their order before the path, one of {orders}"
    )


def relabelled(domain: Domain, split: str, classes: Sequence[str], source: str = "") -> ImageSet:
    """A split whose ids index `classes`. Those that the network lacks follow them."""
    images = without_junk(whole := domain.split(split, labelled=True))
    if junk := len(whole) - len(images):
        say(
            f"{domain.path}: {junk} {split} images are labelled unknown or -1, and are left out; "
            "if that is a class, rename it"
        )
    present, rows = np.unique(np.asarray(images.ids), return_inverse=True)
    if len(present) and present[0] < 0:
        raise InputError(
            f"{domain.path}: {images.name(int(rows.argmin()))} has the class {present[0]}"
        )
    known = {plain_class(name): index for index, name in enumerate(classes)}
    names = [plain_class(domain.id_names[k]) if domain.id_names else str(k) for k in present]
    names = _in_the_networks_terms(domain, names, classes, source)
    difference = f"{domain.path}: the network's classes ({', '.join(classes)}) lack"
    if (unknown := [name for name in names if name not in known]) == names:
        raise InputError(f"{difference} {', '.join(unknown) or 'all of its images'}")
    if unknown:
        say(f"{difference} {', '.join(unknown)}; those images count as wrong")
        known |= {name: len(classes) + k for k, name in enumerate(unknown)}
    return replace(images, ids=np.array([known[name] for name in names])[rows])
