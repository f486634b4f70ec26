"""Flags and output that several commands have."""

import argparse
import re
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

from cdkernels._errors import InputError

if TYPE_CHECKING:
    from cdkernels.inference.model import LoadedModel


def flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def as_flags(message: str, settings: Collection[str] | None = None) -> str:
    """Spells the settings that a message names in backticks. Others' backticks are users' text."""

    def respelled(found: re.Match[str]) -> str:
        if settings is not None and found[1] not in settings:
            return found[0]
        return flag(f"no_{found[1]}" if found[2] else found[1])

    return re.sub(r"`(\w+)(=False)?`", respelled, message)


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


def add_inference_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--device", default="auto")
    parser.add_argument(
        "--precision",
        choices=("float32", "bfloat16", "float16"),
        default="float32",
        help="of the network's arithmetic; features are float32 in any case (float32)",
    )


def add_image_arguments(parser: argparse.ArgumentParser) -> None:
    add_inference_arguments(parser)
    parser.add_argument("images", type=Path, help="an image, a folder of them or any data set")
    parser.add_argument("--split", help="only this split of a data set")


def opened_model(arguments: argparse.Namespace) -> "LoadedModel":
    from cdkernels.inference.model import open_model

    return open_model(arguments.run, arguments.device, arguments.domain, arguments.precision)


def refuse_overwriting(out: Path, *inputs: Path) -> None:
    """Refuses an output that would take the place of an input, or of a run's own files."""
    for given in inputs:
        path = (
            given if given.exists() else Path(str(given).partition(":")[2] or given)
        )  # LAYOUT:PATH
        own = [path / name for name in ("checkpoint.pt", "settings.json", "metrics.jsonl")]
        if out.resolve() in {file.resolve() for file in (path, *own, *path.glob("stages/*"))}:
            raise InputError(f"{out} would overwrite an input")
