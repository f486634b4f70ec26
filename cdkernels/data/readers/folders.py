"""Reads a folder per identity or class, or a flat folder, alone or under train/, query/ and so on."""

from dataclasses import replace
from pathlib import Path

from cdkernels._errors import InputError
from cdkernels.data.image_set import SPLITS, Domain, ImageSet, as_files, labelled_domain
from cdkernels.data.labels import SPLIT_WORDS, plain_word
from cdkernels.data.readers.listing import contents, holds_images, images_below

_SPLITS = SPLIT_WORDS | {"trainall": "train"}
# Market-1501 has these beside its splits. They repeat images of the others.
_EXTRAS = ("multiquery", "gtbbox", "gtquery")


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


def without_wrappers(root: Path) -> Path:
    """A lone folder that holds only folders is an archive's top, not the one identity of a set."""
    while True:
        images, names = contents(root)
        if images or len(names) != 1 or split_folders(root) or (root / names[0]).is_symlink():
            return root
        inner_images, inner_names = contents(root / names[0])
        if inner_images or not inner_names:
            return root
        root /= names[0]


def _files_and_ids(folder: Path) -> tuple[list[str], list[str]]:
    """The loose images come first. They have no ids."""
    loose, names = contents(folder)
    files, ids = [f"{folder}/{name}" for name in loose], []
    for name in names:
        files += (own := images_below(f"{folder}/{name}"))
        ids += [name] * len(own)
    return files, ids


def _why_not_splits(root: Path, parts: dict[str, list[str]]) -> str | None:
    first = next(iter(parts.values()))[0]
    for name in contents(root)[1]:
        if plain_word(name) not in (*_SPLITS, *_EXTRAS) and holds_images(root / name):
            return f"{name}/ lies beside {first}/, but is not one of {', '.join(SPLITS)}"
    for names in parts.values():
        if len(names) > 1 and set(map(plain_word, names)) != {"publictest", "privatetest"}:
            return f"{names[0]}/ and {names[1]}/ would be the same split"
    return None


def _without_labels(root: Path, doubt: str) -> Domain:
    """Every other folder trains, but none that is named for testing."""
    files: dict[str, list[str]] = {}
    for name in contents(root)[1]:
        if plain_word(name) not in _EXTRAS:
            files.setdefault(_SPLITS.get(plain_word(name), "train"), []).extend(
                images_below(root / name)
            )
    return Domain(
        root, {split: ImageSet(as_files(own)) for split, own in files.items()}, doubt=doubt
    )


def read_folders(root: Path) -> Domain:
    if (parts := split_folders(root)) and (reason := _why_not_splits(root, parts)):
        return _without_labels(root, reason)
    splits, texts, doubt = {}, {}, None
    for split, names in (parts or {"train": [""]}).items():
        listed = [_files_and_ids(root / name) for name in names]
        splits[split] = ImageSet(as_files(file for files, _ in listed for file in files))
        if all(len(ids) == len(files) for files, ids in listed):
            texts[split] = [text for _, ids in listed for text in ids]
        elif mixed := next(
            ((files[0], ids[0]) for files, ids in listed if 0 < len(ids) < len(files)), None
        ):
            both = f"{Path(mixed[0]).name} and {mixed[1]}/"
            doubt = f"expected either images or a folder per identity or class, found both {both}"
    if not any(map(len, splits.values())):
        raise InputError(f"{root}: holds no images")
    domain = labelled_domain(root, splits, {split: ids for split, ids in texts.items() if ids}, {})
    return replace(domain, doubt=doubt or domain.doubt)
