"""Messages and progress bars, on standard error. Of several processes only the first speaks."""

import os
import sys
from typing import Any

from tqdm import tqdm


def _is_first() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    if _is_first():
        tqdm.write(message, file=sys.stderr)


def progress(*args: Any, **options: Any) -> tqdm:
    """A bar with the time left, where standard error is a terminal."""
    return tqdm(*args, disable=None if _is_first() else True, **options)
