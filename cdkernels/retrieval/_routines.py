"""Chooses between the compiled array routines and their reference, and shows progress."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from cdkernels import _backends

Report = Callable[[float], object]


def routines() -> Any:
    """`cdkernels._arrays`, set to torch's thread count, or `reference` with the same functions.

    These run on the host whichever device holds the features.
    """
    if _backends.host_backend() == "reference":
        return importlib.import_module("cdkernels.retrieval.reference")
    compiled = importlib.import_module("cdkernels._arrays")
    isa = _backends.INSTRUCTION_SETS.index(_backends.active_instruction_set())
    compiled.configure(torch.get_num_threads(), isa)
    return compiled


@contextlib.contextmanager
def progress_bar(title: str, shown: bool) -> Iterator[Report]:
    """Yields a function that takes the fraction done."""
    if not shown:
        yield lambda fraction: None
        return
    from tqdm import tqdm

    layout = "{l_bar}{bar}| {elapsed}<{remaining}"
    with tqdm(desc=title, total=1000, bar_format=layout, leave=False, delay=0.5) as bar:
        yield lambda fraction: bar.update(int(1000 * fraction) - bar.n)
