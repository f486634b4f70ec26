"""What a run tells its user: each epoch's values, the time left, and what training gained."""

import time
from dataclasses import dataclass

from tqdm import tqdm

from cdkernels._console import say, warn
from cdkernels.trainers.runs.log import Record

HEADLINE_SCORES = ("mAP", "rank1", "accuracy")


def summary(values: dict[str, float]) -> str:
    brief = {name: v for name, v in values.items() if "/" not in name or name.endswith("/mAP")}
    brief.pop("recall", None)  # it counts absent classes as 0; balanced_accuracy does not
    return "  ".join(
        f"{name} {value:{'d' if isinstance(value, int) else '.4g'}}"
        for name, value in brief.items()
    )


def mention_best_epoch(records: list[Record], score: str) -> None:
    """The best epoch is never a run's result, because test labels pick it."""
    if scored := [record for record in records if score in record]:
        best = max(scored, key=lambda record: record[score])
        result = f"{best['epoch']}, {score} {best[score]:.1%}"
        say(f"best epoch, picked with the target's test labels: {result}")


def compare_with_start(start: dict[str, float], history: list[Record]) -> None:
    latest = {name: value for record in history for name, value in record.items()}
    names = [n for n in start if n.rpartition("/")[2] in HEADLINE_SCORES and n in latest]
    if not names:
        return
    pairs = (f"{name} {start[name]:.1%} -> {latest[name]:.1%}" for name in names)
    say(f"starting weights -> trained: {', '.join(pairs)}")
    if lowered := [n for n in names if not n.endswith("rank1") and latest[n] < start[n]]:
        warn(f"training lowered {', '.join(lowered)}, so the starting weights are the better model")


@dataclass
class Clock:
    """Estimates the time that the whole run has left, from the batches of all its stages."""

    batches_left: int = 0
    batches_timed: int = 0
    step_seconds: float = 0.0
    # The time outside the steps, such as clustering, and the batches of the epochs that it served.
    other_seconds: float = 0.0
    batches_served: int = 0
    _last: float = 0.0

    def _lap(self) -> float:
        before, self._last = self._last, time.perf_counter()
        return self._last - before

    def start_stage(self, batches_done: int, batches_to_do: int) -> None:
        self.batches_left = max(self.batches_left - batches_done, batches_to_do)
        self._lap()

    def start_steps(self, batches: int) -> None:
        self.other_seconds += self._lap()
        self.batches_served += batches

    def count_step(self, batches: int) -> None:
        self.step_seconds += self._lap()
        self.batches_timed += batches
        self.batches_left -= batches

    def __str__(self) -> str:
        each = self.step_seconds / max(self.batches_timed, 1)
        each += self.other_seconds / max(self.batches_served, 1)
        return f"about {tqdm.format_interval(each * self.batches_left)} left"
