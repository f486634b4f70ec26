"""Reads weight files and checkpoints without running code from them."""

import argparse
import re
import tarfile
import warnings
import zipfile
from collections.abc import Iterator
from datetime import date, datetime, timedelta, timezone
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cdkernels._errors import InputError
from cdkernels._files import is_run_folder

CHECKPOINT = "checkpoint.pt"


def _plain_values() -> list[Any]:
    """What pickled flags, dates and NumPy values need, in NumPy 1 and 2. Object dtypes stay refused."""
    makers = {"scalar": np.float64().__reduce__()[0], "_reconstruct": np.empty(0).__reduce__()[0]}
    names = [
        (maker, f"numpy.{core}.multiarray.{name}")
        for name, maker in makers.items()
        for core in ("core", "_core")
    ]
    dtypes = [type(np.dtype(code)) for code in "?bBhHiIlLqQefdSU"]
    paths = [
        (kind, f"{module}.{kind.__name__.removeprefix('Pure')}")
        for kind in (PurePosixPath, PureWindowsPath)
        for module in ("pathlib", "pathlib._local")
    ]
    notes = argparse.Namespace, SimpleNamespace, type(torch.__version__)
    return [
        *names,
        *paths,
        *dtypes,
        np.dtype,
        np.ndarray,
        *notes,
        date,
        datetime,
        timedelta,
        timezone,
    ]


def _check_sums(path: Path) -> None:
    """torch writes a CRC for each tensor and never reads it, so damaged weights would load."""
    try:
        with zipfile.ZipFile(path) as archive:
            has_sums = any(member.CRC for member in archive.infolist())  # they can be switched off
            broken = archive.testzip() if has_sums else None
    except (zipfile.BadZipFile, EOFError, NotImplementedError, RuntimeError, ValueError) as error:
        raise InputError(f"{path}: damaged ({error})") from error
    if broken:
        raise InputError(f"{path}: damaged; {broken} does not match its checksum (CRC)")


def _is_legacy_tar(path: Path) -> bool:
    try:
        with tarfile.open(path, "r:") as archive:
            return {"storages", "tensors"} <= set(archive.getnames())
    except tarfile.TarError:
        return False


def read_weight_file(path: Path) -> dict[str, Any]:
    """The contents of a checkpoint file, or of a run folder's main one."""
    if path.is_dir():
        path = path / CHECKPOINT
    if not path.exists():
        is_unfinished = path.name == CHECKPOINT and is_run_folder(path.parent)
        cure = "; the run has not got that far, so resume it" * is_unfinished
        raise InputError(f"{path}: no such checkpoint{cure}")
    if path.suffix != ".safetensors" and zipfile.is_zipfile(path):
        _check_sums(path)
    try:
        if path.suffix == ".safetensors":
            from safetensors.torch import load_file

            return load_file(path)
        # Python 2 stored a NumPy number as a string of raw bytes, which only Latin-1 keeps whole.
        with torch.serialization.safe_globals(_plain_values()), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "pickle_load_args only works")  # `encoding` does
            contents = torch.load(path, map_location="cpu", weights_only=True, encoding="latin1")
    except Exception as error:  # a damaged pickle can raise anything
        if _is_legacy_tar(path):
            raise InputError(
                f"{path}: is in PyTorch's legacy tar format, which cannot be read without running code "
                "from it. If you trust it, convert it: torch.save(torch.load(OLD, weights_only=False), NEW)"
            ) from error
        if unknown := re.search(r"GLOBAL (\S+)", str(error)):
            raise InputError(
                f"{path}: holds a {unknown[1]}, and objects other than tensors and plain values are never "
                "loaded. If you trust it, load it with weights_only=False, and save its state dict alone"
            ) from error
        raise InputError(
            f"{path}: damaged, not a checkpoint, or holding objects other than tensors and plain "
            f"values, which are never loaded ({type(error).__name__})"
        ) from error
    if not isinstance(contents, dict):
        raise InputError(f"{path}: expected a checkpoint, found a {type(contents).__name__}")
    return contents


def _flattened(entries: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in entries.items():
        name = prefix + re.sub(r"^(module\.)+", "", str(key).replace("_orig_mod.", ""))
        if isinstance(value, dict):
            yield from _flattened(value, f"{name}.")
        else:
            is_numbers = isinstance(value, np.ndarray) and value.dtype.kind in "fiub"
            yield name, torch.tensor(value) if is_numbers else value


def weights_in(contents: dict[str, Any]) -> dict[str, Tensor]:
    """A checkpoint's state dict, bare or under a usual key, without the prefixes of wrappers.

    State dicts under other keys get those keys as their prefixes.
    """
    for key in ("state_dict", "model", "model_state_dict", "net"):
        held = dict(_flattened(contents[key])) if isinstance(contents.get(key), dict) else {}
        if any(map(torch.is_tensor, held.values())):  # "model" may hold only settings
            return held
    return dict(_flattened(contents))
