"""cuDNN's global flags, set so that one seed gives one result and float32 means float32."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch

_lock = threading.Lock()
_callers_flags = contextlib.ExitStack()
_open_blocks = 0


@contextlib.contextmanager
def _without_tf32(cudnn: Any) -> Iterator[None]:
    """torch has one switch for all of cuDNN and one for each kind of op.

    Both are set, because reading the first raises while they disagree, and Inductor reads it.
    """
    kinds = cudnn.conv, cudnn.rnn

    def set_precisions(*precisions: str) -> None:
        for kind, precision in zip(kinds, precisions, strict=True):
            if kind.fp32_precision != precision:  # otherwise an inherited value stays inherited
                kind.fp32_precision = precision

    before = [kind.fp32_precision for kind in kinds]
    set_precisions("ieee", "ieee")
    try:
        was_allowed = cudnn.allow_tf32
    except RuntimeError:  # it disagrees with "ieee"
        was_allowed = True
    cudnn.allow_tf32 = False
    set_precisions("ieee", "ieee")
    try:
        yield
    finally:
        cudnn.allow_tf32 = was_allowed
        set_precisions(*before)


@contextlib.contextmanager
def repeatable_convolutions() -> Iterator[None]:
    """Turns TF32 and `benchmark` off and `deterministic` on, and then puts the caller's flags back.

    `benchmark` picks algorithms by their timings, so two runs may round differently even when each
    algorithm is deterministic. Blocks in several threads may overlap; the last to end restores.
    """
    global _open_blocks
    cudnn = torch.backends.cudnn
    with _lock:
        if not _open_blocks:
            for name, value in (("benchmark", False), ("deterministic", True)):
                _callers_flags.callback(setattr, cudnn, name, getattr(cudnn, name))
                setattr(cudnn, name, value)
            _callers_flags.enter_context(_without_tf32(cudnn))
        _open_blocks += 1
    try:
        yield
    finally:
        with _lock:
            _open_blocks -= 1
            if not _open_blocks:
                _callers_flags.close()
