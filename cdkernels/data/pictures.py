"""Makes any picture upright, 8-bit RGB."""

import functools
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from cdkernels._console import warn
from cdkernels._errors import InputError

# The brightest level of a 16-bit picture. Below the first it is nearly black, and below the second dim.
TWELVE_BITS, FOURTEEN_BITS = 2**12, 2**14
_CURE = "if white is below 65535 in these files, scale them to 8 or to all 16 bits"


@functools.cache
def _warn_of_dim_pictures(folder: Path) -> None:
    warn(f"{folder}: some 16-bit images use only 14 bits or fewer, and so look dim; {_CURE}")


def _as_8_bits(image: Image.Image, name: str, is_16_bits: bool) -> np.ndarray:
    """Pillow would clip these levels at 255. A file of 32-bit numbers does not say where white is."""
    levels = np.asarray(image)
    darkest, brightest = levels.min(), levels.max()
    if not is_16_bits and darkest >= 0 and brightest <= 255:
        is_fraction = image.mode == "F" and brightest <= 1
        return (levels * 255).round().astype(np.uint8) if is_fraction else levels.astype(np.uint8)
    if image.mode == "F" or darkest < 0 or brightest > 65535:
        raise InputError(
            f"{name}: its grey levels run from {darkest:g} to {brightest:g}, which shows no range from "
            "black to white; save it with 8 or 16 bits"
        )
    if 0 < brightest < TWELVE_BITS:
        raise InputError(
            f"{name}: a 16-bit image whose levels reach only {brightest}, so it would be black; {_CURE}"
        )
    if 0 < brightest < FOURTEEN_BITS:
        _warn_of_dim_pictures(Path(name).parent)
    return (levels >> 8).astype(np.uint8)


def upright_rgb(image: Image.Image, name: str) -> Image.Image:
    upright = ImageOps.exif_transpose(image)
    if upright.mode == "RGB":
        return upright
    if upright.mode[0] in "IF":
        is_16_bits = upright.mode.startswith("I;16") or (upright.mode, image.format) == ("I", "PPM")
        upright = Image.fromarray(_as_8_bits(upright, name, is_16_bits))
    return upright.convert("RGB")
