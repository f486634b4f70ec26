import argparse
from dataclasses import Field, fields
from pathlib import Path
from typing import Any

from cdkernels._errors import InputError
from cdkernels.cli._shared import add_json_flag, forced_backend, print_scores
from cdkernels.trainers import processes
from cdkernels.trainers.folder import stored_settings
from cdkernels.trainers.methods import METHODS
from cdkernels.trainers.settings import Settings, flag, resolve_device


def yes_or_no(text: str) -> bool:
    return ["no", "false", "f", "n", "0", "yes", "true", "t", "y", "1"].index(text.lower()) >= 5


def _add_setting(
    parser: argparse.ArgumentParser, entry: Field, recipes: dict[str, dict[str, Any]]
) -> None:
    choices, spellings, aliases = (
        entry.metadata[key] for key in ("choices", "spellings", "aliases")
    )
    name, meaning = flag(entry.name), entry.metadata["help"]
    defaults = {recipe: values.get(entry.name, entry.default) for recipe, values in recipes.items()}
    if entry.default not in ("", ()) and entry.name != "recipe":
        listed = ", ".join(f"{recipe}: {value}" for recipe, value in defaults.items())
        meaning += f" ({defaults['small'] if len(set(defaults.values())) == 1 else listed})"

    def text(given: str) -> str:
        return spellings.get(given, given.lower() if choices else given)

    details: dict[str, Any] = {
        "type": text if entry.type is str else entry.type,
        "choices": choices,
    }
    switches = {
        switch: f"{entry.name}={value}" for switch, value in entry.metadata["switches"].items()
    }
    if entry.type is bool:
        details, switches, aliases = (
            {"action": argparse.BooleanOptionalAction},
            dict.fromkeys(aliases, entry.name),
            (),
        )
    elif entry.type == tuple[str, ...]:
        details |= {"type": str, "action": "extend", "nargs": "+"}
    parser.add_argument(name, *aliases, dest=entry.name, help=meaning, **details)
    for switch, dest in switches.items():
        parser.add_argument(switch, dest=dest, type=yes_or_no, help=argparse.SUPPRESS)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    methods = parser.add_subparsers(dest="method", required=True)
    for name, (summary, settings, *_) in METHODS.items():
        method = methods.add_parser(name, help=summary, allow_abbrev=False)
        method.add_argument(
            "--out", "--logs-dir", "--OutputPath", type=Path, required=True, help="the run folder"
        )
        method.add_argument("--resume", action="store_true", help="continue the run in --out")
        add_json_flag(method)
        for entry in fields(settings):
            _add_setting(method, entry, settings.recipes)


def _given(arguments: argparse.Namespace, entry: Field) -> Any:
    """A setting's value from its flag, or else from the authors' switches for its choices."""
    switches = entry.metadata["switches"]
    answers = {value: getattr(arguments, f"{entry.name}={value}") for value in switches.values()}
    chosen = [value for value, answer in answers.items() if answer]
    if len(chosen) > 1:
        raise InputError(f"{' and '.join(switches)} exclude each other")
    if answers.get(entry.default) is False:
        chosen.append(entry.metadata["choices"][0])
    return next((v for v in (getattr(arguments, entry.name), *chosen) if v is not None), None)


def _settings(arguments: argparse.Namespace) -> Settings:
    """The recipe, overridden by the resumed run's settings, overridden by the flags."""
    _, kind, required, _ = METHODS[arguments.method]
    given = {
        entry.name: value
        for entry in fields(kind)
        if (value := _given(arguments, entry)) is not None
    }
    if arguments.resume and (stored := processes.on_first(stored_settings, arguments.out)):
        if stored.get("method") != arguments.method:
            raise InputError(f"{arguments.out} is not a run of {arguments.method}")
        given = {
            entry.name: stored[entry.name] for entry in fields(kind) if entry.name in stored
        } | given
    if missing := [flag(name) for name in required if not given.get(name)]:
        raise InputError(f"train {arguments.method} needs {' and '.join(missing)}")
    return kind.from_recipe(**{k: tuple(v) if isinstance(v, list) else v for k, v in given.items()})


def run(arguments: argparse.Namespace) -> None:
    with processes.joined():
        settings = _settings(arguments)
        with forced_backend(settings.backend, resolve_device(settings.device)):
            scores = METHODS[arguments.method].code.train(settings, arguments.out, arguments.resume)
        processes.on_first(print_scores, scores, arguments.json)
