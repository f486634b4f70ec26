"""Which images make up each step. A plan depends on its generator alone, so a resumed run repeats it."""

from collections.abc import Callable

import numpy as np


def _fill(one_pass: Callable[[], np.ndarray], steps: int, batch_size: int) -> np.ndarray:
    """[steps, batch_size] rows from repeated passes, each without its last partial batch."""
    batches: list[np.ndarray] = []
    while len(batches) < steps:
        rows = one_pass()
        while len(rows) < batch_size:
            rows = np.concatenate([rows, one_pass()])
        batches.extend(rows[: len(rows) // batch_size * batch_size].reshape(-1, batch_size))
    return np.array(batches[:steps]).reshape(steps, batch_size)


def shuffled_batches(
    rows: np.ndarray, steps: int, batch_size: int, rng: np.random.Generator
) -> np.ndarray:
    return _fill(lambda: rng.permutation(rows), steps, batch_size)


def identity_batches(
    ids: np.ndarray,
    cameras: np.ndarray | None,
    steps: int,
    batch_size: int,
    instances: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Batches of `instances` images per identity. Negative ids sit out; 0 instances is shuffling.

    A pass visits each identity once. It draws one image, then the rest from the identity's other
    cameras or, failing that, its other images.
    """
    known = np.flatnonzero(ids >= 0)
    if instances == 0:
        return shuffled_batches(known, steps, batch_size, rng)
    known = known[ids[known].argsort(kind="stable")]
    identities = np.split(known, 1 + np.flatnonzero(np.diff(ids[known])))

    def draw(rows: np.ndarray) -> list[int]:
        first = rows[rng.integers(len(rows))]
        pool = rows[:0] if cameras is None else rows[cameras[rows] != cameras[first]]
        if not len(pool):
            pool = rows[rows != first] if len(rows) > 1 else rows
        if len(pool) >= instances:
            return [first, *rng.permutation(pool)[: instances - 1]]
        return [first, *pool[rng.integers(len(pool), size=instances - 1)]]

    def one_pass() -> np.ndarray:
        return np.array([draw(identities[i]) for i in rng.permutation(len(identities))]).ravel()

    return _fill(one_pass, steps, batch_size)
