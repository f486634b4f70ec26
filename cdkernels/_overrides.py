"""A process-wide setting that `with` blocks override, from any number of threads."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

Value = TypeVar("Value")


class Overrides(Generic[Value]):
    """The open blocks of one setting, which may close in any order.

    `latest` is the newest open block's value, or `default`. Threads with no block of their own,
    such as DataParallel's, follow it. `announce` hears of each change.
    """

    def __init__(self, default: Value, announce: Callable[[Value], None] | None = None) -> None:
        self.default = self.latest = default
        self.is_contested = False  # whether several threads have open blocks
        self._blocks: dict[object, tuple[int, Value]] = {}
        self._lock, self._announce = threading.Lock(), announce

    def own(self) -> Value:
        """The value of this thread's innermost block, or else `latest`."""
        with self._lock:
            thread = threading.get_ident()
            values = [value for owner, value in self._blocks.values() if owner == thread]
            return values[-1] if values else self.latest

    @contextlib.contextmanager
    def block(self, value: Value) -> Iterator[None]:
        key = object()
        with self._lock:
            self._blocks[key] = threading.get_ident(), value
            self._settle()
        try:
            yield
        finally:
            with self._lock:
                del self._blocks[key]
                self._settle()

    def _settle(self) -> None:
        blocks = list(self._blocks.values())
        self.latest = blocks[-1][1] if blocks else self.default
        self.is_contested = len({owner for owner, _ in blocks}) > 1
        if self._announce:
            self._announce(self.latest)
