import argparse
import json
from dataclasses import fields
from pathlib import Path
from typing import Any

from cdkernels._errors import InputError
from cdkernels.cli._shared import add_json_flag, forced_backend, print_scores
from cdkernels.trainers.methods import METHODS
from cdkernels.trainers.settings import Settings, flag, resolve_device


def _add_settings(parser: argparse.ArgumentParser, settings: type[Settings]) -> None:
    for entry in fields(settings):
        details: dict[str, Any] = {"help": entry.metadata["help"], "dest": entry.name}
        defaults = {r: v.get(entry.name, entry.default) for r, v in settings.recipes.items()}
        if entry.default not in ("", ()) and entry.name != "recipe":
            same = len(set(defaults.values())) == 1
            listed = ", ".join(f"{recipe}: {value}" for recipe, value in defaults.items())
            details["help"] += f" ({entry.default if same else listed})"
        if entry.type is bool:
            details["action"] = argparse.BooleanOptionalAction
        elif entry.type == tuple[str, ...]:
            details |= {"action": "extend", "nargs": "+", "choices": entry.metadata["choices"]}
        else:
            details |= {"type": entry.type, "choices": entry.metadata["choices"]}
        parser.add_argument(flag(entry.name), *entry.metadata["aliases"], **details)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    methods = parser.add_subparsers(dest="method", required=True)
    for name, (summary, settings, *_) in METHODS.items():
        method = methods.add_parser(name, help=summary, allow_abbrev=False)
        method.add_argument("--out", "--logs-dir", type=Path, required=True, help="the run folder")
        method.add_argument("--resume", action="store_true", help="continue the run in --out")
        add_json_flag(method)
        _add_settings(method, settings)


def _settings(arguments: argparse.Namespace) -> Settings:
    """The recipe, overridden by the resumed run's settings, overridden by the flags."""
    _, kind, required, *_ = METHODS[arguments.method]
    names = [entry.name for entry in fields(kind)]
    given = {name: value for name in names if (value := getattr(arguments, name)) is not None}
    file = arguments.out / "settings.json"
    if arguments.resume and file.exists():
        stored = json.loads(file.read_bytes())
        if stored.get("method") != arguments.method:
            raise InputError(f"{arguments.out} is not a run of {arguments.method}")
        given = {name: stored[name] for name in names if name in stored} | given
    if missing := [flag(name) for name in required if not given.get(name)]:
        raise InputError(f"train {arguments.method} needs {' and '.join(missing)}")
    return kind.from_recipe(**{k: tuple(v) if isinstance(v, list) else v for k, v in given.items()})


def run(arguments: argparse.Namespace) -> None:
    settings = _settings(arguments)
    with forced_backend(settings.backend, resolve_device(settings.device)):
        scores = METHODS[arguments.method].train(settings, arguments.out, arguments.resume)
    print_scores(scores, arguments.json)
