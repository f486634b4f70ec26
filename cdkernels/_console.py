"""Messages and progress, on standard error. Under torchrun, only rank 0 prints them."""

import contextlib
import contextvars
import io
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from torch import distributed
from tqdm import tqdm

# The longest that a pipe or a log file goes without a line, in seconds.
LONGEST_SILENCE = 20.0

# Rewrites the settings that a message names. The command line sets it, to show flags.
spelling: contextvars.ContextVar[Callable[[str], str]] = contextvars.ContextVar(
    "spelling", default=str
)
_last_line = time.monotonic()
_open_bars: list[tqdm] = []


def is_first() -> bool:
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank() == 0
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    global _last_line
    _last_line = time.monotonic()
    if is_first():
        tqdm.write(spelling.get()(message), file=sys.stderr)
        sys.stderr.flush()


def warn(message: str) -> None:
    say(f"cdkernels: warning: {message}")


class _Discard(io.TextIOBase):
    def write(self, text: str) -> int:
        return len(text)


@contextlib.contextmanager
def progress(name: str, total: int, shown: bool | None = None, **options: Any) -> Iterator[tqdm]:
    """A bar with the time left, by default on a terminal alone. `heartbeat` reports a hidden one."""
    shown = is_first() and sys.stderr.isatty() if shown is None else shown
    with tqdm(desc=name, total=total, file=sys.stderr if shown else _Discard(), **options) as bar:
        _open_bars.append(bar)
        try:
            yield bar
        finally:
            _open_bars[:] = [other for other in _open_bars if other is not bar]


@contextlib.contextmanager
def heartbeat() -> Iterator[None]:
    """Breaks any long silence on a pipe with a line that says how far the work has come."""
    global _last_line
    finished, start = threading.Event(), time.monotonic()

    def beat() -> None:
        while not finished.wait(LONGEST_SILENCE / 8):
            if time.monotonic() - _last_line >= LONGEST_SILENCE:
                counts = ", ".join(
                    f"{bar.desc} {bar.n}/{bar.total}" + (f", {bar.postfix}" if bar.postfix else "")
                    for bar in list(_open_bars)
                )
                say(
                    f"{counts or 'working'}  ({tqdm.format_interval(time.monotonic() - start)} so far)"
                )

    if sys.stderr.isatty():
        yield
        return
    _last_line, thread = start, threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
