"""Finds the compiled libraries, and keeps the reason when one is absent."""

import functools
import importlib.util
import json
from pathlib import Path

import torch

if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 11):
    raise ImportError(f"cdkernels needs torch 2.11 or newer, and found {torch.__version__}")


def _why_not_built(name: str) -> str:
    record = Path(__file__).with_name("_skipped_builds.json")
    skipped = json.loads(record.read_text()) if record.exists() else {}
    return skipped.get(name, f"{name} was not built")


@functools.cache
def load_ops(name: str) -> str | None:
    """Registers a library's torch ops. Returns None, or the reason it could not be done."""
    spec = importlib.util.find_spec(f"cdkernels.{name}")
    if spec is None or spec.origin is None:
        return _why_not_built(name)
    try:
        torch.ops.load_library(spec.origin)
    except OSError as error:
        return f"{name} failed to load: {error.__cause__ or error}"
    return None
