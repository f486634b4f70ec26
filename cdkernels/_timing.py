"""Times rival implementations fairly on a noisy machine."""

import math
import statistics
import time
from collections.abc import Callable, Mapping

import torch

Call = Callable[[], object]


def _seconds_per_call(function: Call, calls: int) -> float:
    synchronize = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        function()
    synchronize()
    return (time.perf_counter() - start) / calls


def timed_rounds(
    contenders: Mapping[str, Call],
    rounds: int,
    warm_up: int = 2,
    before: Callable[[Call], object] | None = None,
) -> dict[str, list[float]]:
    """Each contender's seconds per call, in each round. They take turns, so drift reaches all alike.

    A turn repeats a short call for 50 ms. With `before`, it is one call, after `before(contender)`.
    """
    calls = {}
    for name, function in contenders.items():
        fastest = min((_seconds_per_call(function, 1) for _ in range(warm_up)), default=math.inf)
        calls[name] = 1 if before else max(1, int(0.05 / fastest))
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, function in contenders.items():
            if before:
                before(function)
            samples[name].append(_seconds_per_call(function, calls[name]))
    return samples


def median_seconds(contenders: Mapping[str, Call], rounds: int) -> dict[str, float]:
    return {name: statistics.median(t) for name, t in timed_rounds(contenders, rounds).items()}
