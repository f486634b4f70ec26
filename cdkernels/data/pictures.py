"""Makes any picture upright, 8-bit RGB."""

import contextlib
import re
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from cdkernels._errors import InputError

FOURTEEN_BITS = 2**14
_HEIC_CURE = "it is in the HEIC format; convert it to JPEG, as heif-convert does"
# A camera's raw files. Pillow would open most as TIFF, and give their thumbnail.
RAW_SUFFIX = re.compile(r"(?i)\.(dng|cr[23]|nef|nrw|arw|orf|rw2|raf|pef|srw)$")
_DEEP = re.compile(r"(RGBA?|LA);16|'RGB', 65535")  # among a decoder's arguments
# What each value of the EXIF orientation asks for.
_TURNS = dict(zip((2, 4, 8, 3, 6, 5, 7), Image.Transpose, strict=True))


def _refuse_dark(name: str, levels: np.ndarray) -> None:
    """For 16-bit levels. A few stuck pixels do not count."""
    is_white = levels >= 255 << 8
    brightest = levels[~is_white].max() if is_white.mean() < 0.001 else 65535
    if 0 < brightest < FOURTEEN_BITS:
        raise InputError(
            f"{name}: a 16-bit image whose levels reach only {brightest}, so it would be dark; if white "
            "is below 65535 in these files, scale them to 8 or to all 16 bits"
        )


def _turn_of(image: Image.Image) -> Image.Transpose | None:
    try:
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, struct.error):  # a viewer shows a picture with broken tags as it is stored
        return None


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
    if getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0:
        levels = 65535 - levels  # a TIFF whose 0 is white, which Pillow inverts only at 8 bits
    _refuse_dark(name, levels)
    return np.where(levels == image.info.get("transparency"), 255, levels >> 8).astype(np.uint8)


def upright_rgb(image: Image.Image, name: str) -> Image.Image:
    """Transparent pixels become white, as a viewer shows them."""
    if 0 in image.size:
        raise InputError(f"{name}: has no pixels, with a size of {image.size}")
    is_16_bits = image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")
    is_deep_colour = image.mode[:3] == "RGB" and _DEEP.search(str(getattr(image, "tile", "")))
    image.load()  # a TIFF turns itself here, and drops its tag
    if is_deep_colour:  # of which Pillow keeps the upper 8 bits
        _refuse_dark(name, np.asarray(image, np.uint16)[..., :3] << 8)
    turn = _turn_of(image)
    if image.mode[0] in "IF":
        image = Image.fromarray(_as_8_bits(image, name, is_16_bits))
    if turn is not None:
        image = image.transpose(turn)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


@contextlib.contextmanager
def naming_errors(name: str, cause: str = "") -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        limit = 2 * int(Image.MAX_IMAGE_PIXELS or 0)
        raise InputError(
            f"{name}: has over {limit:,} pixels, which is the limit; scale it down"
        ) from error
    except Exception as error:  # Pillow's decoders raise many kinds
        cause = cause or str(error) or "its file is closed"  # which is a bare assertion
        raise InputError(f"{name}: cannot read the image ({cause})") from error


def open_picture(file: str) -> Image.Image:
    if RAW_SUFFIX.search(file):
        raise InputError(f"{file}: is a camera's raw file; export it as a JPEG of the same name")
    with naming_errors(file), Path(file).open("rb") as contents:
        is_heic = re.match(rb"(?s)....ftyp(hei|hev|mif1|msf1)", contents.peek(12))
        with naming_errors(file, _HEIC_CURE if is_heic else ""):
            return upright_rgb(Image.open(contents), file)
