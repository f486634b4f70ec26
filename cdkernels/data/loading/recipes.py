"""Chooses the preprocessing that a run's settings name."""

from collections.abc import Mapping
from typing import Any

from cdkernels.data.loading.face_preparation import FaceWarp, FaceZoom
from cdkernels.data.loading.levels import Levels
from cdkernels.data.loading.preparation import PadCrop, Photograph, Preparation, Warp, Window


def landmark_map_side(arch: str, height: int) -> int:
    """The side of the feature map that landmarks are cropped from."""
    return -(-height // (2 if arch == "small" else 4))


def preparation_of(settings: Mapping[str, Any]) -> Preparation:
    """How a run with these settings, or a checkpoint that stores them, prepares its images."""
    name, size = settings["preprocessing"], (settings["height"], settings["width"])
    levels = Levels.of(settings["normalization"], tuple(settings["mean"]), tuple(settings["std"]))
    if "swap_sides" not in settings:  # only networks that take landmarks have it
        kinds: dict[str, Any] = {
            "warp": Warp,
            "pad-crop": PadCrop,
            "photograph": Photograph,
            "window": Window,
        }
        return kinds[name](*size, levels)
    side = landmark_map_side(settings["arch"], settings["height"])
    return {"warp": FaceWarp, "zoom": FaceZoom}[name](*size, levels, side, settings["swap_sides"])
