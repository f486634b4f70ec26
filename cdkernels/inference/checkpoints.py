"""Our own checkpoints: their format version, and the upgrade of what inference reads in them.

The tables are frozen. They say what each recipe meant when it was stored, whatever it means today.
"""

from pathlib import Path
from typing import Any

import torch

from cdkernels._errors import InputError
from cdkernels._files import atomic_file
from cdkernels.models.weights.files import read_weight_file

FORMAT_VERSION = 3


_ENTRIES = {"method": str, "settings": dict, "architecture": dict, "state_dict": dict}


def save_checkpoint(path: Path, contents: dict[str, Any]) -> None:
    try:
        with atomic_file(path) as file:
            torch.save({"format_version": FORMAT_VERSION, **contents}, file)
    except (OSError, RuntimeError) as error:
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise OSError(
            f"{path}: not saved, and any earlier checkpoint is intact ({cause})"
        ) from error


def check_version(path: Path, version: Any) -> None:
    if not isinstance(version, int):
        raise InputError(f"{path}: expected a whole number as its format version, got {version!r}")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path}: has format version {version}, and this release reads up to {FORMAT_VERSION}; "
            "upgrade cdkernels"
        )


# Format 1 chose the preprocessing and the normalisation by the recipe's name. It built timm models at
# their own size, and mixed over dimension 1 of any map.
_FORMAT_1_INPUTS = {
    ("idm", "small"): ("warp", "unit"),
    ("idm", "paper"): ("pad-crop", "standard"),
    ("dgd", "small"): ("warp", "unit"),
    ("dgd", "paper"): ("window", "caffe"),
    ("agra", "small"): ("warp", "per-image"),
    ("agra", "paper"): ("zoom", "standard"),
}
_FORMAT_1_NETWORK_ARGUMENTS = {"idm": {"channel_dim": 1, "fit_size": False}}


def with_input_settings(method: str, settings: dict[str, Any]) -> dict[str, Any]:
    """Format 1's settings, with those added that say how to prepare an image."""
    stored = _FORMAT_1_INPUTS.get((method, str(settings.get("recipe"))), ())
    added = dict(zip(("preprocessing", "normalization"), stored, strict=False))
    return {"mean": [], "std": []} | added | settings


def load_checkpoint(path: Path) -> dict[str, Any]:
    """`read_weight_file`, which also checks and upgrades a checkpoint of ours."""
    contents = read_weight_file(path)
    if "format_version" not in contents:
        return contents
    check_version(path, contents["format_version"])
    if lacking := [
        key for key, kind in _ENTRIES.items() if not isinstance(contents.get(key), kind)
    ]:
        raise InputError(f"{path}: not a whole checkpoint; it lacks {', '.join(lacking)}")
    if contents["format_version"] >= 2:
        return contents
    method, architecture = contents["method"], contents["architecture"]
    if "create" in architecture:
        added = _FORMAT_1_NETWORK_ARGUMENTS.get(method, {})
        architecture = architecture | {"create": added | architecture["create"]}
    settings = with_input_settings(method, contents["settings"])
    return contents | {"settings": settings, "architecture": architecture, "data": None}
