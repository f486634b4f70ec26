"""Brings what an earlier release stored up to the current format.

The tables are frozen. They say what each recipe meant when it was stored, whatever it means today.
"""

from typing import Any

# Format 1 had a switch on the recipe's name where format 2 has these settings. It built timm models
# at their own size, and mixed over dimension 1 of any map.
_EVERY_RUN: dict[str, Any] = {"mean": [], "std": []}
_IDM = {"warmup_lr": 4e-3, "channel_dim": 1, "fit_size": False}
_FORMAT_2_SETTINGS: dict[tuple[str, str], dict[str, Any]] = {
    ("idm", "small"): _IDM | {"preprocessing": "warp", "normalization": "unit"},
    ("idm", "paper"): _IDM | {"preprocessing": "pad-crop", "normalization": "standard"},
    ("dgd", "small"): {
        "weights": "none",
        "preprocessing": "warp",
        "normalization": "unit",
        "optimizer": "adamw",
        "schedule": "one-cycle",
        "label_smoothing": 0.1,
        "quarter_batches": False,
    },
    ("dgd", "paper"): {
        "weights": "none",
        "preprocessing": "window",
        "normalization": "caffe",
        "optimizer": "caffe-sgd",
        "schedule": "steps",
        "label_smoothing": 0.0,
        "quarter_batches": True,
    },
    ("agra", "small"): {
        "preprocessing": "warp",
        "normalization": "per-image",
        "optimizer": "adam",
        "source_schedule": "one-cycle",
        "head_lr_factor": 1.0,
    },
    ("agra", "paper"): {
        "preprocessing": "zoom",
        "normalization": "standard",
        "optimizer": "sgd",
        "source_schedule": "steps",
        "head_lr_factor": 10.0,
    },
}
_FORMAT_2_NETWORK_ARGUMENTS = {"idm": {"channel_dim": 1, "fit_size": False}}


def upgraded_settings(method: Any, settings: dict[str, Any], version: int) -> dict[str, Any]:
    if version >= 2:
        return settings
    added = _FORMAT_2_SETTINGS.get((str(method), str(settings.get("recipe"))), {})
    return _EVERY_RUN | added | settings


def upgraded_checkpoint(contents: dict[str, Any]) -> dict[str, Any]:
    if (version := contents["format_version"]) >= 2:
        return contents
    method, architecture = contents["method"], contents["architecture"]
    if "create" in architecture:
        added = _FORMAT_2_NETWORK_ARGUMENTS.get(method, {})
        architecture = architecture | {"create": added | architecture["create"]}
    settings = upgraded_settings(method, contents["settings"], version)
    return contents | {"settings": settings, "architecture": architecture, "data": None}
