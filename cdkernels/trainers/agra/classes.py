"""Gives the classes of any data set the network's numbers, and scores predictions."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support

from cdkernels._console import say
from cdkernels._errors import InputError
from cdkernels.data.image_set import EXPRESSIONS, Domain, ImageSet
from cdkernels.trainers.plots import plot_matrix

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
    if source.id_names is None:
        highest = int(np.max(np.asarray(source.split("train", labelled=True).ids)))
        names = [str(number) for number in range(max(highest + 1, count))]
    elif {_plain(name) for name in source.id_names} <= set(EXPRESSIONS):
        names = list(EXPRESSIONS)
    else:
        names = list({_plain(name): name for name in source.id_names}.values())
    if len(names) < 2 or count not in (0, len(names)):
        raise InputError(
            f"{source.path}: expected {count or 'at least 2'} classes, found {len(names)}"
        )
    return names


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


def class_scores(
    truth: np.ndarray, predicted: np.ndarray, classes: Sequence[str]
) -> dict[str, Any]:
    """Precision, recall and F1 are means over all classes, with 0 / 0 as 0, as the authors count."""
    precision, recall, f1, support = precision_recall_fscore_support(
        truth, predicted, labels=range(len(classes)), zero_division=0
    )
    means = {"precision": precision, "recall": recall, "f1": f1}
    return {
        "accuracy": float((truth == predicted).mean()),
        **{name: float(values.mean()) for name, values in means.items()},
        "class_recall": {
            name: float(r) for name, r, n in zip(classes, recall, support, strict=True) if n
        },
    }


def plot_confusion(
    path: Path, truth: np.ndarray, predicted: np.ndarray, classes: Sequence[str]
) -> None:
    shares = confusion_matrix(truth, predicted, labels=range(len(classes)), normalize="true")
    plot_matrix(
        path, shares, classes, "True class (rows) and prediction (columns)", "{:.2f}", (0, 1)
    )
