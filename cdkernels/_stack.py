"""Keeps code that makes many small calls away from the end of a block of Python's stack.

Python maps a block of 16 KiB when a call needs it, and unmaps it on return. At an unlucky depth that
happens a thousand times in one forward pass, which then takes twice as long
(github.com/python/cpython/issues/142183).
"""

import inspect
from collections.abc import Callable
from typing import Any

SHALLOW = 20  # so many frames leave a model most of the first block


def _call_in_new_block(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


# A frame of 32 KiB gets a block of 64 KiB, which leaves room for about 200 usual ones.
_call_in_new_block.__code__ = _call_in_new_block.__code__.replace(co_stacksize=4096)


def call_with_room(function: Callable[..., Any], *args: Any) -> Any:
    """A new block takes some tens of microseconds, so a shallow caller does without."""
    frame = inspect.currentframe()
    for _ in range(SHALLOW):
        if frame is None:
            return function(*args)
        frame = frame.f_back
    return _call_in_new_block(function, *args)
