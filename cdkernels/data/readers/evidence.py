"""Finds the evidence that a tree is not one folder per identity, and suggests a pattern for it."""

import collections
import itertools
import re
from collections.abc import Collection
from os.path import commonprefix
from pathlib import Path

import numpy as np

from cdkernels.data.faces.classes import plain_class
from cdkernels.data.image_set import EXPRESSIONS, Domain
from cdkernels.data.readers.folders import split_folders
from cdkernels.data.readers.listing import examples
from cdkernels.data.readers.other_lists import OTHER_LABELS, against_ids
from cdkernels.data.readers.patterns import fits

_CAMERA = re.compile(
    r"(?i:(?<![a-z])(?:camera|cam|cctv|view|channel))(?:[ _-]?\d.*|[_-][a-z]+|[ _-][A-Za-z]|[A-Za-d])$"
    r"|^ch\d+$|(?i:.+[ _-]cam(?:era)?$)"
)
# Classes are named so too, so these two count only together with the tree's shape.
_RECORDING = re.compile(r"(?i)^(c|ch|seq|sequence|video|scene|mot\d\d)[ _-]?\d+$")
_PART = re.compile(r"(?i)^(part|set)[ _-]?\d+$")
_NUMBERED = re.compile(r"\d+$")
_BARE_NUMBER, _PADDED_NUMBER = re.compile(r"^\d+$"), re.compile(r"^0\d\d+$")
_OCCASION = re.compile(
    r"(?i)^((19|20)\d\d.*|jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|(session|day|visit)\W?\d+)"
)
_CLIP = re.compile(r"(?i)(clip|video|track|seq).*")
_DAY = re.compile(r"^20\d\d[-_.]\d\d[-_.]\d\d")
# Days, folds, batches, videos, a camera's own folders, and images beside their masks.
_HOLDER = re.compile(
    r"(?i)^(fold|split|batch|shard|chunk|site|session|day)[ _-]?(\d+|(?-i:[A-Z]))$"
    r"|^mot\d\d-\d+|.+\.(mp4|avi|mov|mkv)$|^20\d\d[-_.]\d\d[-_.]\d\d$"
    r"|^1\d\d(?-i:[A-Z][A-Z_]{4})$|^(images|imgs|masks|annotations|thumbnails)$"
)
_ARE_HOLDERS = "its folders are named like days, recordings or parts of a set"
_ARE_WITHIN = "the folders within its folders look like the identities"
_ARE_INNERMOST = "its innermost folders look like the identities"
_ARE_IN_NAMES = "the numbers that start its files' names look like the identities"
# 012_ of 012_003.jpg, but no date or time.
_SERIES = re.compile(r"((?!(19|20)\d\d_)\d{1,5}_)+(?=\d{1,6}\.)")
_SPLIT = re.compile(
    r"(?:(?<![A-Za-z])|(?=[A-Z]))(?i:train(?:ing|val)?|val(?:id|idation)?|test(?:ing)?|holdout"
    r"|(?:dev|eval(?:uation)?)(?=set|data|im|[\d_-]|$)|query|queries|probe|gallery|database)(?=set|data|im|[^a-z]|$)"
)
_PERSON = re.compile(r"(?i)(person|p?id|subject|individual)[ _-]?\d+$")


def _are(kind: re.Pattern[str], names: Collection[str]) -> bool:
    """Whether half of the names, and two different ones, are of this kind."""
    found = ["".join(match[0] for match in kind.finditer(name)).lower() for name in names]
    return len(set(found) - {""}) > 1 and 2 * found.count("") <= len(names)


def _are_expressions(names: Collection[str]) -> bool:
    return 2 * sum(plain_class(name) in EXPRESSIONS for name in names) > len(names)


def _holds_many_series(tops: set[str], paths: list[list[str]]) -> bool:
    """Whether a few folders each hold many numbered series of pictures, as the parts of a set do."""
    series = [(path[0], found[0]) for path in paths if (found := _SERIES.match(path[-1]))]
    are_many = 10 * len(tops) <= len(set(series)) <= len(series) / 2
    return len(tops) <= 5 and are_many and 2 * len(series) > len(paths)


def _in_folder_names(paths: list[list[str]], is_a_split: bool) -> str | None:
    """Each path starts with the folder that would be its identity."""
    tops = {path[0] for path in paths}
    inner = {(path[0], path[1]) for path in paths if len(path) > 2}
    below = {name for _, name in inner}
    for kind, what in ((_CAMERA, "cameras"), (_SPLIT, "splits")):
        if _are(kind, tops):
            return f"its folders are named like {what}"
    if _are(_PERSON, tops) or _are_expressions(tops):
        return None
    innermost = {path[-2] for path in paths if len(path) > 3}
    are_places = len(tops) <= 3 or _are(_DAY, tops)
    are_classes = len(innermost) > 4 and _are_expressions(innermost)
    are_labels = are_classes or _are(_PADDED_NUMBER, innermost)
    if _are(_PERSON, innermost) or (are_places and are_labels):
        return _ARE_INNERMOST
    # Whoever made splits chose their folders, such as real/ and fake/ over frames of many videos.
    in_names = _ARE_IN_NAMES if not is_a_split and _holds_many_series(tops, paths) else None
    if _are(_CAMERA, below) or _are(_OCCASION, below):  # these are a person's occasions
        return in_names
    come_again = len(inner) >= 1.5 * len(below) > 0
    are_few_and_full = not is_a_split and len(tops) <= 8 and len(paths) >= 100 * len(tops)
    share_people = come_again and len(below) >= len(tops)
    if _are(_RECORDING, tops) and (share_people or are_few_and_full or _are(_NUMBERED, below)):
        return "its folders are named like cameras"
    # Identities outnumber the places that they were seen at, and come again at several of them.
    many = len(tops) + 1 if _are(_PADDED_NUMBER, below) else max(6, 2 * len(tops))
    repeat_and_outnumber = come_again and len(below) >= many
    are_numbers = are_places and len(below) > len(tops) and _are(_BARE_NUMBER, below)
    is_by_day = _are(_DAY, tops) and len(below) > 1
    are_clips = _are(_CLIP, below) or all(name.startswith(top) for top, name in inner)
    # Species or sexes are few, and each holds many identities.
    are_groups = len(tops) <= 5 and len(below) >= 10 * len(tops) and not are_clips
    if repeat_and_outnumber or are_numbers or is_by_day or are_groups or _are(_PERSON, below):
        return _ARE_WITHIN
    are_holders = _are(_HOLDER, tops) or (are_few_and_full and _are(_PART, tops))
    return _ARE_HOLDERS if are_holders else in_names


def _field(names: set[str]) -> str:
    """What stands for one level of folders in a pattern."""
    if len(names) == 1:
        return min(names)
    if _are(_CAMERA, names) or _are(_RECORDING, names):
        # Their shared start, up to a separator if it has one, and never into a number.
        start = commonprefix(list(names))  # noqa: RUF071
        return re.sub(r"(?<=[ _-])[^ _-]*$|\d+$", "", start) + "{camera}"
    if _are(_SPLIT, names):
        *_, word = _SPLIT.finditer(name := min(filter(_SPLIT.search, names)))
        return f"{name[: word.start()]}{{split}}{name[word.end() :]}"
    return "*"


def with_cures(reason: str, root: Path, files: list[str]) -> str:
    paths = [file.removeprefix(f"{root}/").split("/") for file in files]
    depth = collections.Counter(map(len, paths)).most_common(1)[0][0]
    *folders, names = zip(*(path for path in paths if len(path) == depth), strict=True)
    fields = [_field(set(level)) for level in folders]
    free = [place for place, field in enumerate(fields) if field == "*"]
    if places := free[{_ARE_WITHIN: 1, _ARE_HOLDERS: 1, _ARE_INNERMOST: -1}.get(reason, 0) :]:
        fields[places[0]] = "{id}"
    starts = {name.partition("_")[0] for name in names}
    has_id_in_name = not places and 1 < len(starts) < len(names) and all(map(str.isdigit, starts))
    pattern = "/".join([*fields, "{id}_" * has_id_in_name + f"*{Path(names[0]).suffix}"])
    found = f"{reason}{examples(['/'.join(path) for path in paths])}. Give a manifest"
    if reason.endswith(OTHER_LABELS):
        return found
    found += ", or a pattern that says where {id}, {camera} and {split} stand"
    sample = ["/".join(path) for path in paths[:: len(paths) // 999 + 1]]
    # Such numbers may start anew in each folder, or stand behind another one.
    if reason == _ARE_IN_NAMES or not fits(pattern, sample):
        return found
    are_tracks = any(level[0].lower().startswith("track") for level in folders)
    caution = ". A tracker's numbers are no {id} if each camera has its own" * are_tracks
    caution = caution if "{id}" in pattern else ", which gives no identities"
    return f"{found}, such as '{root}/{pattern}'{caution}"


def labelled_files(domain: Domain) -> list[str]:
    """In the order of `domain.ids`."""
    return [file for part in domain.splits.values() if part.ids is not None for file in part.images]


def _trains_within_one_folder(domain: Domain) -> bool:
    """As in train/train/ID/."""
    files = domain.splits["train"].images if "train" in domain.splits else ()
    below = {tuple(file.removeprefix(f"{domain.path}/").split("/")[:-1][:3]) for file in files}
    return len(below) > 1 and len({folders[:2] for folders in below}) == 1


def against_folders(domain: Domain, given: Path) -> str | None:
    """For a set that `read_folders` has read, at the path that the user gave or below it."""
    root, files, ids = domain.path, labelled_files(domain), domain.ids.tolist()
    parts = [part for part in domain.splits.values() if part.ids is not None]
    start = int(bool(split_folders(root)))
    trees = ([f.removeprefix(f"{root}/").split("/")[start:] for f in part.images] for part in parts)
    in_lists = (against_ids(top, files, ids) for top in dict.fromkeys((root, given)))
    in_folders = (_in_folder_names(tree, bool(start)) for tree in trees)
    reason = next(filter(None, itertools.chain(in_folders, in_lists)), None)
    if reason is None and (len(set(ids)) == 1 or _trains_within_one_folder(domain)):
        reason = "it would have a single identity"
    way_out = f"To read one folder per identity all the same, write folders:{root}"
    return reason and f"{with_cures(reason, root, files)}. {way_out}"


def against_names(domain: Domain) -> str | None:
    """For a set whose ids come from its files' names alone. A camera sees an identity more than once."""
    root, files, ids = domain.path, labelled_files(domain), domain.ids.tolist()
    cameras = (camera for part in domain.splits.values() for camera in np.asarray(part.cameras))
    reason = against_ids(root, files, ids)
    if "query" not in domain.splits:  # whoever chose queries knew the identities
        if len(set(zip(ids, cameras, strict=True))) > 0.9 * len(files):
            reason = "the number that starts a name comes once per camera, as a frame's does"
        elif len(set(ids)) == 1:
            reason = "every name starts with the same number"
    shown = examples([file.removeprefix(f"{root}/") for file in files])
    way_out = f"To take that number for the identity all the same, write market-names:{root}"
    return reason and f"{reason}{shown}. Give a manifest, or a folder per identity. {way_out}"
