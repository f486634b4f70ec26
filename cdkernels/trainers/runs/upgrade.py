"""Brings the training settings that an earlier release stored up to the current format.

The tables are frozen. They say what each recipe meant when it was stored, whatever it means today.
"""

from typing import Any

from cdkernels.inference.checkpoints import with_input_settings

# Format 1 had a switch on the recipe's name where format 2 has these settings.
_IDM = {"warmup_lr": 4e-3, "channel_dim": 1}
_FORMAT_2_SETTINGS: dict[tuple[str, str], dict[str, Any]] = {
    ("idm", "small"): _IDM,
    ("idm", "paper"): _IDM,
    ("dgd", "small"): {
        "weights": "none",
        "optimizer": "adamw",
        "schedule": "one-cycle",
        "label_smoothing": 0.1,
        "quarter_batches": False,
    },
    ("dgd", "paper"): {
        "weights": "none",
        "optimizer": "caffe-sgd",
        "schedule": "steps",
        "label_smoothing": 0.0,
        "quarter_batches": True,
    },
    ("agra", "small"): {"optimizer": "adam", "source_schedule": "one-cycle", "head_lr_factor": 1.0},
    ("agra", "paper"): {"optimizer": "sgd", "source_schedule": "steps", "head_lr_factor": 10.0},
}
# Before format 3, ResNets had a last stride of 1, and features were clustered as they came.
_PLAIN_CLUSTERING = {"centre": False, "guess_cameras": 0}
_FORMAT_3_SETTINGS = {"idm": _PLAIN_CLUSTERING, "cluster-contrast": _PLAIN_CLUSTERING}


def upgraded_settings(method: Any, settings: dict[str, Any], version: int) -> dict[str, Any]:
    if version < 2:
        added = _FORMAT_2_SETTINGS.get((str(method), str(settings.get("recipe"))), {})
        settings = added | with_input_settings(str(method), settings)
    if version < 3:
        settings = {"last_stride": 1} | _FORMAT_3_SETTINGS.get(str(method), {}) | settings
    # A checkpoint's architecture has `fit_size` too, and a resumed run takes it from there.
    return {name: value for name, value in settings.items() if name != "fit_size"}


def upgraded_layout(layout: str | None) -> str | None:
    """A format-1 run that version 0.2 resumed has a layout such as npz-0.1."""
    return layout and layout.removesuffix("-0.1")
