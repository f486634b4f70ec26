"""Flags and output that several commands have."""

import argparse
import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import torch

import cdkernels
from cdkernels._errors import InputError


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")


def print_scores(scores: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(scores))
    elif scores:
        print("  ".join(f"{k} {v:.1%}" for k, v in scores.items() if isinstance(v, float)))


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
