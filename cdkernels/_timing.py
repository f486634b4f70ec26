"""Times rival implementations fairly on a noisy machine."""

import math
import statistics
import time
from collections.abc import Callable, Mapping

import torch


def _seconds_per_call(function: Callable[[], object], calls: int) -> float:
    synchronize = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        function()
    synchronize()
    return (time.perf_counter() - start) / calls


def median_seconds(
    contenders: Mapping[str, Callable[[], object]],
    rounds: int = 9,
    warm_up: int = 2,
    lead_in: bool = False,
) -> dict[str, float]:
    """Each contender's median time per call. They take turns, so drift reaches all alike.

    With `lead_in`, an untimed call starts each turn. A step that takes gigabytes then finds the pages that
    it freed itself, as in a training loop, and not those that the contender before it left.
    """
    calls = {}
    for name, function in contenders.items():
        fastest = min((_seconds_per_call(function, 1) for _ in range(warm_up)), default=math.inf)
        calls[name] = max(1, int(0.05 / fastest))
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, function in contenders.items():
            if lead_in:
                function()
            samples[name].append(_seconds_per_call(function, calls[name]))
    return {name: statistics.median(times) for name, times in samples.items()}
