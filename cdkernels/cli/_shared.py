"""Flags and output that several commands have."""

import argparse
import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cdkernels._files import user_path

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


def number_or_auto(text: str) -> float | str:
    return "auto" if text.lower() == "auto" else float(text)


def output_file(text: str) -> Path:
    if (path := user_path(text)).is_dir():
        raise argparse.ArgumentTypeError(f"expected the name of a file, and {path} is a folder")
    return path


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run",
        type=user_path,
        help="a run folder, a checkpoint of ours or the authors', or timm/NAME",
    )
    parser.add_argument(
        "--domain",
        choices=("target", "source"),
        default="target",
        help="whose batch norm to use (target)",
    )
    for side in ("height", "width"):
        parser.add_argument(
            f"--{side}", type=int, help="of the input, where the model does not store it"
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
    parser.add_argument("images", type=user_path, help="an image, a folder of them or any data set")
    parser.add_argument("--split", help="only this split of a data set")


def opened_model(arguments: argparse.Namespace) -> "LoadedModel":
    from cdkernels.inference.model import open_model

    return open_model(
        arguments.run,
        arguments.device,
        arguments.domain,
        arguments.precision,
        arguments.height,
        arguments.width,
    )


def _table_cell(scores: dict[str, float]) -> str:
    """A domain without queries has no single-shot score."""
    shown = (scores[name] for name in ("mAP", "single_shot_rank1") if name in scores)
    return " / ".join(f"{100 * value:.1f}" for value in shown)


def results_table(results: dict[str, Any]) -> str:
    domains = list(dict.fromkeys(domain for row in results.values() for domain in row))
    rows = [["mAP / single-shot rank-1, %", *domains]]
    for pipeline, row in results.items():
        rows.append([pipeline, *(_table_cell(row.get(name, {})) for name in domains)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)


def _report(scores: dict[str, Any]) -> str:
    if "pipelines" in scores:
        return results_table(scores["pipelines"])
    if "class_recall" not in scores:
        return "  ".join(f"{name} {v:.1%}" for name, v in scores.items() if isinstance(v, float))
    recalls = "  ".join(f"{name} {recall:.1%}" for name, recall in scores["class_recall"].items())
    return (
        f"accuracy {scores['accuracy']:.1%}\n"
        f"mean recall of the classes present {scores['balanced_accuracy']:.1%}\n"
        f"recall by class: {recalls}"
    )


def print_scores(scores: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(scores))
    elif scores:
        print(_report(scores))
