"""Flags and output that several commands have."""

import argparse
import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

import cdkernels
from cdkernels._errors import InputError


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run", type=Path, help="a run folder, or a checkpoint of ours or the authors'"
    )
    parser.add_argument(
        "--domain",
        choices=("target", "source"),
        default="target",
        help="whose batch norm to use (target)",
    )


def add_image_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("images", type=Path, help="an image, a folder of them or any data set")
    parser.add_argument("--split", help="only this split of a data set")
    parser.add_argument("--device", default="auto")


def keep_inputs(out: Path, *inputs: Path) -> None:
    """Refuses an output that would take the place of an input, or of a run's own files."""
    for path in inputs:
        own = [path / name for name in ("checkpoint.pt", "settings.json", "metrics.jsonl")]
        if out.resolve() in {file.resolve() for file in (path, *own, *path.glob("stages/*"))}:
            raise InputError(f"--out {out} would overwrite an input")


def print_scores(scores: Mapping[str, Any], as_json: bool) -> None:
    """A "report" among the scores is their form for people."""
    if as_json:
        print(json.dumps({name: value for name, value in scores.items() if name != "report"}))
    elif scores:
        plain = "  ".join(f"{k} {v:.1%}" for k, v in scores.items() if isinstance(v, float))
        print(scores.get("report", plain))


@contextlib.contextmanager
def forced_backend(name: str, device: torch.device) -> Iterator[None]:
    """Forces a back end unless it is "auto", and fails at once if it cannot serve the device."""
    with contextlib.ExitStack() as stack:
        try:
            if name != "auto":
                stack.enter_context(cdkernels.backend(name))
            cdkernels.active_backend(torch.empty(0, device=device))
        except RuntimeError as error:
            raise InputError(str(error)) from error
        yield
