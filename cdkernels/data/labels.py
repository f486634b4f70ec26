"""Turns the text of ids, cameras and splits into numbers and names."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainset", "trainingset"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "valset", "validationset"), "val"),
    **dict.fromkeys(("test", "testing", "testset", "publictest", "privatetest"), "test"),
    **dict.fromkeys(("query", "queries", "probe"), "query"),
    **dict.fromkeys(("gallery", "database"), "gallery"),
}


def plain_word(text: str) -> str:
    return re.sub(r"[\W_]", "", text).lower()


def split_named(word: str) -> str | None:
    return SPLIT_WORDS.get(plain_word(word))


def group_alike(first: Iterable[object], second: Iterable[object]) -> bool:
    """Whether two labellings of the same images differ in nothing but their names."""
    pairs = set(zip(first, second, strict=True))
    return len(pairs) == len({a for a, _ in pairs}) == len({b for _, b in pairs})


def printable(name: str) -> str:
    """A name from the file system, with any bytes that are not UTF-8 spelled out as \\xNN."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def _one_form(text: str) -> str:
    """Without what typing leaves unseen: other spaces, full-width letters, marks of no width.

    Nor does a whole number keep the ".0" that pandas gives it beside a blank.
    """
    normal = unicodedata.normalize("NFKC", printable(text))
    normal = re.sub(r"^(-?\d+)\.0+$", r"\1", normal)
    return re.sub("[\u200b\u200e\u200f\u2060\ufeff]", "", normal)


def spelling_clash(names: Sequence[str] | None) -> str | None:
    first: dict[str, str] = {}
    for name in names or ():
        plain = name.lstrip("0") if name.isdigit() else name.casefold()
        if (other := first.setdefault(plain, name)) != name:
            by = "leading zeros" if name.isdigit() else "case"
            return f"{other!r} and {name!r} differ only by {by}; give each one spelling"
    return None


def numbered(
    texts: Mapping[str, Sequence[str]], junk: str = "-1"
) -> tuple[dict[str, np.ndarray], tuple[str, ...] | None]:
    """Each split's ids as integers, and their names. Whole numbers stand for themselves.

    Other text is numbered in sorted order, alike in every split. "-1", MARS's "00-1", and `junk` in
    any case are -1.
    """
    forms = {text: _one_form(text) for text in set().union(*texts.values())}
    forms |= {text: "-1" for text, form in forms.items() if re.fullmatch(f"(?i){junk}|0+-1", form)}
    names = sorted(set(forms.values()))
    whole = {name: int(name) for name in names if re.fullmatch(r"-?\d{1,18}", name)}
    are_numbers = len(set(whole.values())) == len(names)
    names = [name for name in names if name != "-1"]
    codes = whole if are_numbers else {"-1": -1} | {name: i for i, name in enumerate(names)}
    code_of = {text: codes[form] for text, form in forms.items()}
    ids = {split: np.array([code_of[t] for t in own], np.int64) for split, own in texts.items()}
    return ids, None if are_numbers else tuple(names)
