"""Chooses the preprocessing that a run's settings name."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cdkernels.data.loading.face_preparation import FaceWarp, FaceZoom
from cdkernels.data.loading.levels import IMAGENET_MEAN, IMAGENET_STD, Levels
from cdkernels.data.loading.preparation import Preparation


def landmark_map_side(arch: str, height: int) -> int:
    """The side of the feature map that landmarks are cropped from."""
    return -(-height // (2 if arch == "small" else 4))


def preparation_of(settings: Mapping[str, Any]) -> Preparation:
    """How a run with these settings, or a checkpoint that stores them, prepares its images."""
    name, height, width = settings["preprocessing"], settings["height"], settings["width"]
    mean, std = tuple(settings["mean"]) or IMAGENET_MEAN, tuple(settings["std"]) or IMAGENET_STD
    common = height, width, Levels(settings["normalization"], mean, std)
    if "swap_sides" in settings:  # only networks that take landmarks have it
        side = landmark_map_side(settings["arch"], height)
        return {"warp": FaceWarp, "zoom": FaceZoom}[name](*common, side, settings["swap_sides"])
    # IDM's. As in the authors' code, erasing fills the normalised image with the raw means.
    pad_crop = Preparation(*common, resample="bicubic", pad=10, flip=0.5, erase=0.5)
    return {
        "pad-crop": pad_crop,
        # The paper's shift of 10 pixels is for a height of 256. This one keeps that proportion.
        "photograph": replace(pad_crop, pad=round(height * 10 / 256)),
        # Domain Guided Dropout's: a window of a slightly larger picture, mirrored at random.
        "window": Preparation(*common, slack=(16, 8), flip=0.5),
        # For small images, which are never mirrored.
        "warp": Preparation(*common, warps=True),
    }[name]
