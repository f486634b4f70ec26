"""Learning-rate factors as functions of progress through a stage, from 0 to 1."""

import math


def rise_and_fall(progress: float, peak_at: float = 0.3) -> float:
    """One cycle: a cosine from 1/25 up to 1, and another down to 0."""
    if progress < peak_at:
        return 1 - 0.96 * math.cos(math.pi / 2 * progress / peak_at) ** 2
    return math.cos(math.pi / 2 * (progress - peak_at) / (1 - peak_at)) ** 2


def rise_hold_and_fall(progress: float) -> float:
    """Straight up over the first 6%, and straight down to 0 over the last third."""
    return min(0.1 + 15 * progress, 1, 3 * (1 - progress))
