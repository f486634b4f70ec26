"""Checkpoint files: written whole or not at all, and read without running code from them."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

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


def check_version(path: Path, version: int) -> None:
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path}: has format version {version}, and this release reads up to {FORMAT_VERSION}; "
            "upgrade cdkernels"
        )


def _numpy_scalars() -> list[Any]:
    """What a pickled NumPy number needs, under NumPy 1's name and 2's. Object dtypes stay refused."""
    scalar = np.float64().__reduce__()[0]
    names = [(scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    return [*names, np.dtype, *(type(np.dtype(code)) for code in "?bBhilqefd")]


def load_checkpoint(path: Path) -> dict[str, Any]:
    """The contents of a checkpoint file, or of a run folder's main checkpoint."""
    if path.is_dir():
        path = path / CHECKPOINT
    if not path.exists():
        raise InputError(f"{path}: no such checkpoint")
    try:
        if path.suffix == ".safetensors":
            from safetensors.torch import load_file

            return load_file(path)
        with torch.serialization.safe_globals(_numpy_scalars()):
            contents = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(
            f"{path}: damaged, not a checkpoint, or holding objects other than tensors and plain "
            f"values, which are never loaded ({type(error).__name__})"
        ) from error
    if not isinstance(contents, dict):
        raise InputError(f"{path}: expected a checkpoint, found a {type(contents).__name__}")
    check_version(path, contents.get("format_version", 0))
    return contents


def weights_in(contents: dict[str, Any]) -> dict[str, Tensor]:
    """A checkpoint's state dict, bare or under `state_dict`, without DataParallel's prefix."""
    state = contents.get("state_dict", contents)
    return {str(key).removeprefix("module."): value for key, value in state.items()}
