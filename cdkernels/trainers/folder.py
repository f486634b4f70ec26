"""A run folder's settings and logs."""

import functools
import json
import weakref
from dataclasses import asdict
from pathlib import Path
from typing import Any

from cdkernels._errors import InputError
from cdkernels._files import read_text, write_text
from cdkernels.trainers.settings import Settings, flag
from cdkernels.trainers.storage import FORMAT_VERSION, check_version

Record = dict[str, Any]


def stored_settings(folder: Path) -> dict[str, Any] | None:
    if not (file := folder / "settings.json").exists():
        return None
    try:
        stored = dict(json.loads(read_text(file)))
    except (ValueError, TypeError) as error:
        raise InputError(f"{file}: not the settings of a run ({error})") from error
    check_version(file, stored.pop("format_version", 0))
    return stored


def claim(folder: Path, settings: Settings, resume: bool) -> None:
    """Writes the settings, unless the folder holds anything but the same run to be resumed."""
    current = json.loads(json.dumps({"method": settings.method, **asdict(settings)}))
    if resume and (stored := stored_settings(folder)):
        for name, before in stored.items():
            if name not in settings.may_change and current.get(name) != before:
                raise InputError(
                    f"{folder} was trained with {flag(name)} {before}, not {current.get(name)}"
                )
    elif folder.exists() and any(file.suffix != ".partial" for file in folder.iterdir()):
        raise InputError(f"{folder} is not empty: choose another --out, or --resume its run")
    text = json.dumps(current | {"format_version": FORMAT_VERSION}, indent=2)
    write_text(folder / "settings.json", text + "\n")


class Log:
    """metrics.jsonl and TensorBoard's events. A resumed run writes both anew from its checkpoints."""

    def __init__(self, folder: Path, tensorboard: bool) -> None:
        self._folder, self._tensorboard, self._written = folder, tensorboard, 0

    @functools.cached_property
    def _events(self) -> Any:
        from torch.utils.tensorboard import SummaryWriter

        for stale in self._folder.glob("tensorboard/events.out.tfevents.*"):
            stale.unlink()
        writer = SummaryWriter(str(self._folder / "tensorboard"))
        weakref.finalize(self, writer.close)
        return writer

    def write(self, history: list[Record]) -> None:
        write_text(self._folder / "metrics.jsonl", "".join(json.dumps(r) + "\n" for r in history))
        if not self._tensorboard:
            return
        for record in history[self._written :]:
            for name, value in record.items():
                if name not in ("stage", "epoch"):
                    self._events.add_scalar(f"{record['stage']}/{name}", value, record["epoch"])
        self._events.flush()
        self._written = len(history)
