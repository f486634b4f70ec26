"""Turns pictures of any size into uint8 pixels of one size."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from PIL import Image

from cdkernels.data.faces.geometry import box_margins, checked_crop_box, whole_boxes
from cdkernels.data.image_set import ImageSet


@dataclass(frozen=True)
class Framing:
    """A picture's part and the size that it is resized to."""

    height: int
    width: int
    resample: str = "bilinear"
    # 0 takes a picture's bare box. 1 takes a face's box with its margins, and 2 with twice the margins.
    margins: int = 0

    def decode(self, images: ImageSet, row: int) -> tuple[np.ndarray, tuple[int, int]]:
        """The pixels, and the whole picture's width and height."""
        picture = images.picture(row) if self.margins else images.subject(row)
        size = picture.size
        if self.margins:
            box = whole_boxes(None if images.boxes is None else images.boxes[row], np.array(size))
            zoom = -box_margins(box) * (self.margins - 1)
            picture = picture.crop(checked_crop_box(images.name(row), box, size, zoom))
        resized = picture.resize((self.width, self.height), Image.Resampling[self.resample.upper()])
        return np.asarray(resized), size


class Decoder:
    """Pillow releases the GIL while it decodes and resizes, so threads serve."""

    def __init__(self, images: ImageSet, framing: Framing, threads: int) -> None:
        self.images, self.framing, self._threads = images, framing, max(threads, 1)
        self.sizes = np.zeros((len(images), 2), np.int64)  # of the pictures decoded so far

    def fill(self, rows: np.ndarray, out: np.ndarray) -> None:
        def decode(places: np.ndarray) -> None:
            for place in places:
                out[place], self.sizes[rows[place]] = self.framing.decode(self.images, rows[place])

        with ThreadPoolExecutor(self._threads) as pool:
            run = pool.map if len(rows) > 1 else map  # starting threads takes as long as a picture
            list(run(decode, np.array_split(np.arange(len(rows)), self._threads)))
