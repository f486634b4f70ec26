"""Checkpoint files: written whole or not at all, and read without running code from them."""

import pickle
from pathlib import Path
from typing import Any

import torch

from cdkernels._errors import InputError
from cdkernels._files import atomic_file

FORMAT_VERSION = 1
CHECKPOINT = "checkpoint.pt"


def save_checkpoint(path: Path, contents: dict[str, Any]) -> None:
    try:
        with atomic_file(path) as file:
            torch.save({"format_version": FORMAT_VERSION, **contents}, file)
    except (OSError, RuntimeError) as error:
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise OSError(
            f"{path}: not saved, and any earlier checkpoint is intact ({cause})"
        ) from error


def load_checkpoint(path: Path) -> dict[str, Any]:
    """The contents of a checkpoint file, or of a run folder's main checkpoint."""
    if path.is_dir():
        path = path / CHECKPOINT
    if not path.exists():
        raise InputError(f"{path}: no such checkpoint")
    try:
        contents = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, KeyError, IndexError) as error:
        raise InputError(
            f"{path}: damaged, not a checkpoint, or holding objects other than tensors and plain "
            "values, which are never loaded"
        ) from error
    if not isinstance(contents, dict):
        raise InputError(f"{path}: expected a checkpoint, found a {type(contents).__name__}")
    if contents.get("format_version", 0) > FORMAT_VERSION:
        raise InputError(
            f"{path}: has format version {contents['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}; upgrade cdkernels"
        )
    return contents
