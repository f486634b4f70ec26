"""Turns the text of ids, cameras and splits into numbers and names."""

import re
import unicodedata
from collections.abc import Mapping, Sequence

import numpy as np

from cdkernels._console import warn

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainset", "trainingset"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "valset", "validationset"), "val"),
    **dict.fromkeys(("test", "testing", "testset", "publictest", "privatetest"), "test"),
    "query": "query",
    "gallery": "gallery",
}


def plain_word(text: str) -> str:
    return re.sub(r"[\W_]", "", text).lower()


def printable(name: str) -> str:
    """A name from the file system, with any bytes that are not UTF-8 spelled out as \\xNN."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def _one_form(text: str) -> str:
    """Without what typing leaves unseen: other spaces, full-width letters, marks of no width."""
    return re.sub(
        "[\u200b\u200e\u200f\u2060\ufeff]", "", unicodedata.normalize("NFKC", printable(text))
    )


def _warn_of_case(names: Sequence[str], what: str) -> None:
    first: dict[str, str] = {}
    pairs = [(other, n) for n in names if (other := first.setdefault(n.casefold(), n)) != n]
    if pairs:
        shown = ", ".join(f"{a!r} and {b!r}" for a, b in pairs[:5])
        more = f" and {len(pairs) - 5} more pairs" if len(pairs) > 5 else ""
        warn(
            f"{what} {shown}{more} differ only by case; as identities or cameras they count as two"
        )


def numbered(
    texts: Mapping[str, Sequence[str]], what: str
) -> tuple[dict[str, np.ndarray], tuple[str, ...] | None]:
    """Each split's ids as integers, and their names. Whole numbers stand for themselves.

    Other text is numbered in sorted order, alike in every split, and "-1" stays junk. `what` starts a
    warning about the names.
    """
    forms = {text: _one_form(text) for text in set().union(*texts.values())}
    names = sorted(set(forms.values()))
    _warn_of_case(names, what)
    whole = {n: int(found[1]) for n in names if (found := re.fullmatch(r"(-?\d{1,18})(\.0+)?", n))}
    are_numbers = len(set(whole.values())) == len(names)
    names = [name for name in names if name != "-1"]
    codes = whole if are_numbers else {"-1": -1} | {name: i for i, name in enumerate(names)}
    code_of = {text: codes[form] for text, form in forms.items()}
    ids = {
        split: np.array([code_of[t] for t in column], np.int64) for split, column in texts.items()
    }
    return ids, None if are_numbers else tuple(names)
