"""Chooses between the compiled array routines and their reference."""

import importlib
from collections.abc import Callable
from typing import Any

import torch

from cdkernels import _backends

Report = Callable[[float], object]  # takes the fraction of the work that is done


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
