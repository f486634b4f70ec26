"""Reads a folder per identity or class, or a flat folder, alone or under train/, query/ and so on."""

import re
from dataclasses import replace
from itertools import islice
from pathlib import Path

from cdkernels._errors import InputError
from cdkernels._files import is_run_folder
from cdkernels.data.image_set import SPLITS, Domain, ImageSet, as_files, labelled_domain
from cdkernels.data.labels import SPLIT_WORDS, plain_word
from cdkernels.data.readers.listing import contents, holds_images, images_below

_SPLITS = SPLIT_WORDS | {"trainall": "train"}
# Market-1501 has these beside its splits. They repeat images of the others.
_EXTRAS = ("multiquery", "gtbbox", "gtquery")
_WRAPPERS = {"images", "imgs", "unlabeled", "unlabelled", *SPLIT_WORDS}
_CACHED = re.compile(r"[0-9a-f]{32}\.(pixels|lock)")


def split_folders(root: Path) -> dict[str, list[str]]:
    """The names of each split's folders, or nothing if the root is not divided into splits."""
    names = contents(root)[1]
    words = {name: plain_word(name) for name in names if plain_word(name) in _SPLITS}
    if "query" not in map(_SPLITS.get, words.values()):
        words = {name: word for name, word in words.items() if word != "database"}
    # valid/ beside invalid/ is a class. The plain names of splits never are.
    others = (root / name for name in names if name not in words)
    if not words or (not set(words.values()) & set(SPLITS) and any(map(holds_images, others))):
        return {}
    parts: dict[str, list[str]] = {}
    for name, word in words.items():
        is_repeated = "trainall" in words.values() and word in ("train", "val")
        if not is_repeated:
            parts.setdefault(_SPLITS[word], []).append(name)
    return parts


def has_labelled_splits(root: Path) -> bool:
    parts = split_folders(root)
    has_classes = (contents(root / names[0])[1] for names in parts.values())
    return len(parts) > 1 and ("query" in parts or any(has_classes))


def _holds_only_our_files(folder: Path) -> bool:
    """Runs or a cache, which may appear within the data after a run has begun."""
    are_ours = (
        _holds_only_our_files(entry) if entry.is_dir() else _CACHED.match(entry.name)
        for entry in folder.iterdir()
    )
    return is_run_folder(folder) or (any(folder.iterdir()) and all(are_ours))


def without_wrappers(root: Path) -> Path:
    """A lone folder that holds only folders is an archive's top, not the one identity of a set."""
    while True:
        images, names = contents(root)
        names = list(islice((name for name in names if not _holds_only_our_files(root / name)), 2))
        if images or len(names) != 1 or split_folders(root) or (root / names[0]).is_symlink():
            return root
        inner_images, inner_names = contents(root / names[0])
        if inner_images or not inner_names:
            return root
        root /= names[0]


def _as_pattern(root: Path) -> str:
    return f". To read one folder per identity all the same, write '{root}/{{id}}/*'"


def _why_not_splits(root: Path, parts: dict[str, list[str]]) -> str | None:
    first = next(iter(parts.values()))[0]
    for name in contents(root)[1]:
        if plain_word(name) not in (*_SPLITS, *_EXTRAS) and holds_images(root / name):
            found = f"{name}/ lies beside {first}/, but is not one of {', '.join(SPLITS)}"
            return found + _as_pattern(root)
    for names in parts.values():
        if len(names) > 1 and set(map(plain_word, names)) != {"publictest", "privatetest"}:
            return f"{names[0]}/ and {names[1]}/ would be the same split"
    return None


def _without_labels(root: Path, doubt: str) -> Domain:
    """Every other folder trains, but none that is named for testing."""
    files: dict[str, list[str]] = {}
    for name in contents(root)[1]:
        if (word := plain_word(name)) not in _EXTRAS:
            files.setdefault(_SPLITS.get(word, "train"), []).extend(images_below(root / name))
    splits = {split: ImageSet(as_files(own)) for split, own in files.items()}
    return Domain(root, splits, doubt=doubt, left_out=len(contents(root)[0]))


def _is_one_wrapper(split: str, ids: list[str], trained: list[str]) -> bool:
    """An unlabelled split is often put in a folder such as test/images/, for torchvision to read."""
    may_be_a_label = split in ("query", "gallery") or ids[0] in trained
    return len(set(ids)) == 1 and (plain_word(ids[0]) in _WRAPPERS or not may_be_a_label)


def read_folders(root: Path) -> Domain:
    if (parts := split_folders(root)) and (reason := _why_not_splits(root, parts)):
        return _without_labels(root, reason)
    splits, texts, doubt = {}, {}, None
    for split, tops in (parts or {"train": [""]}).items():
        files, ids = [], []
        for folder in (root / top for top in tops):
            loose, names = contents(folder)
            files += [f"{folder}/{name}" for name in loose]  # they come first, and have no ids
            for name in names:
                files += (own := images_below(f"{folder}/{name}"))
                ids += [name] * len(own)
                if loose and own and not doubt:
                    both = f"found both {loose[0]} and {name}/"
                    doubt = f"expected either images or a folder per identity or class, {both}"
                    doubt += "" if parts else _as_pattern(root)
        splits[split] = ImageSet(as_files(files))
        if len(ids) == len(files) > 0:
            texts[split] = ids
    if not any(map(len, splits.values())):
        raise InputError(f"{root}: holds no images")
    if len(set(trained := texts.get("train", []))) > 1:
        texts = {s: ids for s, ids in texts.items() if not _is_one_wrapper(s, ids, trained)}
    beside_splits = len(contents(root)[0]) if parts else 0
    return replace(labelled_domain(root, splits, texts, {}, doubt), left_out=beside_splits)
