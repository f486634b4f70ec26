"""Guesses which camera took each image, from the colours of its background."""

import numpy as np

from cdkernels.data.image_set import ImageSet, spread_rows
from cdkernels.data.loading.decoding import Decoder, Framing
from cdkernels.data.survey import Survey

GUESSED_CAMERAS = 6
UPRIGHT = 1.5  # the height over the width from which a crop has background at both sides
FITTED_IMAGES = 4096
HEIGHT, WIDTH, BANDS = 64, 32, 4
LEVELS = 4  # of the brightness, and of each of the two tints
DARK = 8  # is added before the logarithm, so that the noise of a dark pixel has no tint


def has_cameras(cameras: np.ndarray | None) -> bool:
    return cameras is not None and len(np.unique(cameras)) > 1


def cameras_to_guess(images: ImageSet) -> int:
    """Guessing helps with upright figures, and is not needed where the cameras are known."""
    if has_cameras(images.cameras) or len(images) < 30 * GUESSED_CAMERAS:
        return 0
    survey = Survey.of([images])
    return GUESSED_CAMERAS if survey.aspect >= UPRIGHT and not survey.is_small else 0


def _background_colours(decoder: Decoder, rows: np.ndarray) -> np.ndarray:
    """The pixels in each image's left and right eighths, as [3, images, BANDS, pixels].

    The three are a brightness and two tints. A tint is a ratio, so a shadow leaves it alone.
    """
    decoder.fill(rows, pixels := np.empty((len(rows), HEIGHT, WIDTH, 3), np.uint8))
    edges = np.concatenate([pixels[:, :, : WIDTH // 8], pixels[:, :, -WIDTH // 8 :]], 2)
    logarithms = np.log(edges.reshape(len(rows), BANDS, -1, 3) + np.float32(DARK))
    red, green, blue = np.moveaxis(logarithms, -1, 0)
    return np.stack([red + green + blue, red - green, blue - green])


def _histograms(colours: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """One for each band. Their square roots are taken, so that distances are Hellinger's."""
    levels = [np.digitize(values, own) for values, own in zip(colours, limits, strict=True)]
    shape = colours.shape[1], BANDS, LEVELS, LEVELS, LEVELS
    images, bands = np.arange(shape[0])[:, None, None], np.arange(BANDS)[:, None]
    bins = np.ravel_multi_index((images, bands, *levels), shape)
    return np.sqrt(np.bincount(bins.ravel(), minlength=np.prod(shape))).reshape(shape[0], -1)


def guessed_cameras(images: ImageSet, count: int, threads: int = 4) -> np.ndarray:
    """Groups the images by k-means of their backgrounds' histograms.

    Cameras may differ by only a faint tint, so the bins end at this set's own quantiles.
    """
    from sklearn.cluster import KMeans

    decoder = Decoder(images, Framing(HEIGHT, WIDTH), threads)
    sample = _background_colours(decoder, spread_rows(len(images), FITTED_IMAGES))
    limits = np.quantile(sample.reshape(3, -1), np.arange(1, LEVELS) / LEVELS, axis=1).T
    histograms = _histograms(sample, limits)
    count = min(count, len(np.unique(histograms, axis=0)))
    groups = KMeans(count, n_init=4, random_state=0).fit(histograms)
    blocks = np.array_split(np.arange(len(images)), len(images) // FITTED_IMAGES + 1)
    colours = (_background_colours(decoder, rows) for rows in blocks)
    return np.concatenate([groups.predict(_histograms(own, limits)) for own in colours])
