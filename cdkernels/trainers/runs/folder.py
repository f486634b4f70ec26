"""Locks a run folder, and checks that its files belong to one run.

A run is identified by its settings and its data. Both are in settings.json and in every checkpoint.
"""

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import filelock

from cdkernels._console import warn
from cdkernels._errors import InputError
from cdkernels._files import read_text, write_text
from cdkernels.data.faces.numberings import ORDERS
from cdkernels.data.image_set import Domain
from cdkernels.inference.checkpoints import FORMAT_VERSION, check_version, load_checkpoint
from cdkernels.models.weights.files import CHECKPOINT
from cdkernels.trainers.options import option_of
from cdkernels.trainers.runs.upgrade import upgraded_settings
from cdkernels.trainers.settings import Data, Settings

SETTINGS, LOCK = "settings.json", ".lock"
START_ANEW = "To go on from its weights, give this folder as `weights` of a run with another `out`"
# For each setting that names data, each set's {"name": ..., "layout": ..., "splits": {split: digest}}.
DataRecord = dict[str, list[dict[str, Any]]]


@dataclass
class Description:
    """The contents of settings.json."""

    method: str
    settings: dict[str, Any]
    data: DataRecord | None  # format 1 has none
    diverged_at: list[dict[str, float]] = field(default_factory=list)  # the rates, each time
    start_scores: dict[str, float] = field(default_factory=dict)  # of the first weights
    version: int = FORMAT_VERSION  # in which it was stored

    def write(self, folder: Path) -> None:
        entries = {"method": self.method, **self.settings, "data": self.data}
        if "data" in self.settings:  # that key has the digests
            entries["data_path"] = self.settings["data"]
        entries |= {"diverged_at": self.diverged_at, "start_scores": self.start_scores}
        entries |= {"format_version": FORMAT_VERSION}
        write_text(folder / SETTINGS, json.dumps(entries, indent=2) + "\n")


def _is_data_record(data: Any) -> bool:
    return isinstance(data, dict) and all(
        isinstance(sets, list)
        and all(
            isinstance(s, dict) and "name" in s and isinstance(s.get("splits"), dict) for s in sets
        )
        for sets in data.values()
    )


def read_description(folder: Path) -> Description | None:
    if not (file := folder / SETTINGS).exists():
        return None
    try:
        entries = dict(json.loads(read_text(file)))
    except (ValueError, TypeError) as error:
        raise InputError(f"{file}: not the settings of a run ({error})") from error
    check_version(file, version := entries.pop("format_version", 0))
    method, data = entries.pop("method", None), entries.pop("data", None)
    if "data_path" in entries:
        entries["data"] = entries.pop("data_path")
    diverged_at, scores = entries.pop("diverged_at", []), entries.pop("start_scores", {})
    has_notes = isinstance(diverged_at, list) and isinstance(scores, dict)
    if not (method and (data is None or _is_data_record(data)) and has_notes):
        raise InputError(f"{file}: not the settings of a run")
    return Description(
        method, upgraded_settings(method, entries, version), data, diverged_at, scores, version
    )


def data_record(data: Data) -> DataRecord:
    def record(domain: Domain) -> dict[str, Any]:
        digests = {split: part.digest() for split, part in domain.splits.items()}
        return {"name": domain.name, "layout": domain.layout, "splits": digests}

    return {name: list(map(record, sets)) for name, sets in data.items()}


def rates_of(kind: type[Settings], values: dict[str, Any]) -> dict[str, float]:
    return {
        entry.name: values.get(entry.name, 0) for entry in fields(kind) if option_of(entry).is_rate
    }


def checkpoints_in(folder: Path) -> list[Path]:
    return [*folder.glob(CHECKPOINT), *sorted(folder.glob("stages/*.pt"))]


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The operating system releases the lock when its process ends, however that happens."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"{folder} is locked: another process is training in it") from None
    with lock:
        yield


def check_is_free(folder: Path, resume: bool) -> None:
    """Refuses a folder in which a new run would destroy something."""
    if resume and (folder / SETTINGS).exists():
        return
    found = {f.name for f in folder.glob("*") if f.suffix != ".partial"} - {LOCK}
    # A run that ended before its first checkpoint leaves only these.
    if found - {SETTINGS} or (found and not _holds_a_run(folder)):
        raise InputError(f"{folder} is not empty: choose another `out`, or `resume` its run")


def _holds_a_run(folder: Path) -> bool:
    with contextlib.suppress(InputError):
        return read_description(folder) is not None
    return False


def _first_change(
    kind: type[Settings], before: dict[str, Any], now: dict[str, Any], free: set[str]
) -> str | None:
    before, now = kind.checked(before), kind.checked(now)
    for name, value in before.items():
        if name not in free and now.get(name) != value:
            return f"`{name}` {value}, not {now.get(name)}"
    return None


def _changed_splits(before: DataRecord | None, now: DataRecord | None) -> Iterator[tuple[str, str]]:
    """(setting, split) wherever the images, their order or their labels differ."""
    if not (before and now):  # format 1 has no digests
        return
    for setting, sets in now.items():
        if len(before.get(setting, ())) != len(sets):
            yield setting, "train"
            continue
        for old, new in zip(before[setting], sets, strict=True):
            # The same numbers in another order of the expressions are other labels.
            is_reordered = len({old.get("layout"), new.get("layout")} & ORDERS.keys()) > 1
            for split in sorted({*old["splits"], *new["splits"]}):
                if is_reordered or old["splits"].get(split) != new["splits"].get(split):
                    yield setting, split


def _free_settings(kind: type[Settings], stored: Description, values: dict[str, Any]) -> set[str]:
    """The settings that may differ from `values`. After a run diverges, so may its learning rates."""
    rates = rates_of(kind, values)
    # The data may move where digests tell it from other data. Format 1 has only the paths to go by.
    places = kind.data_settings() if stored.data else set()
    return kind.may_change | places | (set(rates) if rates in stored.diverged_at else set())


def _check_checkpoint(path: Path, kind: type[Settings], stored: Description) -> None:
    saved = load_checkpoint(path)
    if "format_version" not in saved:
        raise InputError(f"{path}: holds bare weights, not a checkpoint that a run can resume from")
    if saved["method"] != stored.method:
        raise InputError(f"{path}: belongs to another run, of {saved['method']}")
    settings = upgraded_settings(stored.method, saved["settings"], saved["format_version"])
    free = _free_settings(kind, stored, settings) | {"weights"}
    if change := _first_change(kind, settings, stored.settings, free):
        raise InputError(
            f"{path} was trained with {change} as {SETTINGS} says: it belongs to another run, or "
            f"{SETTINGS} was edited"
        )
    for setting, split in _changed_splits(saved.get("data"), stored.data):
        if split == "train":
            raise InputError(f"{path}: belongs to another run, with other images as `{setting}`")


def _check_resumable(
    folder: Path, stored: Description, now: Description, kind: type[Settings]
) -> None:
    for path in checkpoints_in(folder):
        _check_checkpoint(path, kind, stored)
    free = _free_settings(kind, stored, stored.settings)
    weights = str(stored.settings.get("weights"))
    if not re.fullmatch("none|imagenet|timm/.*", weights) and not Path(weights).exists():
        free |= {"weights"}  # the file has moved
    if change := _first_change(kind, stored.settings, now.settings, free):
        raise InputError(f"{folder} was trained with {change}")
    for setting, split in _changed_splits(stored.data, now.data):
        if split == "train":
            raise InputError(
                f"{folder} was trained on other data: the training images or labels of `{setting}` "
                f"have changed, or are read differently now. {START_ANEW}"
            )
        warn(f"the {split} images of `{setting}` have changed, so scores differ from earlier ones")


def claim(folder: Path, settings: Settings, data: DataRecord, resume: bool) -> Description:
    """Writes settings.json, unless the folder holds anything but the same run to be resumed."""
    check_is_free(folder, resume)
    now = Description(settings.method, asdict(settings), data)
    if resume and (stored := read_description(folder)):
        _check_resumable(folder, stored, now, type(settings))
        now.diverged_at, now.start_scores = stored.diverged_at, stored.start_scores
    now.write(folder)
    return now
