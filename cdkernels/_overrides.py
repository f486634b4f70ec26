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
        self.is_contested = False  # whether `latest` may not be every thread's value
        self._blocks: dict[object, tuple[int, Value]] = {}
        self._unseen: set[int] = set()  # the threads whose blocks no other follows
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

    @contextlib.contextmanager
    def unseen(self) -> Iterator[None]:
        """The blocks that this thread opens within this one hold for it alone."""
        self._unseen.add(threading.get_ident())
        try:
            yield
        finally:
            self._unseen.discard(threading.get_ident())

    def _settle(self) -> None:
        blocks = list(self._blocks.values())
        followed = [value for owner, value in blocks if owner not in self._unseen]
        self.latest = followed[-1] if followed else self.default
        self.is_contested = len({owner for owner, _ in blocks}) > 1 or len(followed) < len(blocks)
        if self._announce:
            self._announce(self.latest)
