import argparse
from dataclasses import Field, fields
from pathlib import Path
from typing import Any

import cdkernels
from cdkernels._console import is_first
from cdkernels._errors import InputError
from cdkernels.cli._shared import add_json_flag, as_flags, flag, number_or_auto, print_scores
from cdkernels.trainers.options import item_type, option_of, spelled, takes_several
from cdkernels.trainers.registry import METHODS, method_named
from cdkernels.trainers.settings import Settings

YES, NO = ("yes", "true", "t", "y", "1"), ("no", "false", "f", "n", "0")


def yes_or_no(text: str) -> bool:
    if text.lower() not in YES + NO:
        raise argparse.ArgumentTypeError(f"expected yes or no, got {text!r}")
    return text.lower() in YES


def _help(entry: Field, settings: type[Settings]) -> str:
    """The setting's meaning, and its value in each recipe."""
    meaning = as_flags(option_of(entry).meaning)
    if entry.default in ("", ()) or entry.name == "recipe":
        return meaning
    defaults = {name: own.get(entry.name, entry.default) for name, own in settings.recipes.items()}
    if entry.name in settings.from_data:
        defaults["auto"] = "from the data"
    if len(distinct := set(defaults.values())) == 1:
        return f"{meaning} ({distinct.pop()})"
    return f"{meaning} ({', '.join(f'{recipe}: {value}' for recipe, value in defaults.items())})"


def _add_setting(parser: argparse.ArgumentParser, entry: Field, meaning: str) -> None:
    details, name = option_of(entry), flag(entry.name)
    hidden: dict[str, Any] = {"type": yes_or_no, "help": argparse.SUPPRESS}
    if entry.type is bool:
        parser.add_argument(name, action=argparse.BooleanOptionalAction, help=meaning)
        for alias in details.aliases:
            parser.add_argument(alias, dest=entry.name, **hidden)
        return
    parsing: dict[str, Any] = {"type": item_type(entry)}
    if item_type(entry) is str:
        parsing = {"type": lambda text: spelled(entry, text), "choices": details.choices or None}
    elif details.known:
        parsing = {"type": number_or_auto}
    if takes_several(entry):
        parsing |= {"action": "extend", "nargs": "+"}
    parser.add_argument(name, *details.aliases, dest=entry.name, help=meaning, **parsing)
    for switch, value in details.switches.items():
        parser.add_argument(switch, dest=f"{entry.name}={value}", **hidden)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    methods = parser.add_subparsers(dest="method", required=True)
    for name, (_, summary) in METHODS.items():
        method = methods.add_parser(name, help=summary, allow_abbrev=False)
        method.add_argument(
            "--out", "--logs-dir", "--OutputPath", type=Path, required=True, help="the run folder"
        )
        method.add_argument("--resume", action="store_true", help="continue the run in --out")
        add_json_flag(method)
        settings = method_named(name).settings
        for entry in fields(settings):
            _add_setting(method, entry, _help(entry, settings))


def _given(arguments: argparse.Namespace, entry: Field) -> Any:
    """A setting's value from its flag, or else from the authors' switches for its choices."""
    details = option_of(entry)
    answers = {
        value: getattr(arguments, f"{entry.name}={value}") for value in details.switches.values()
    }
    switched_on = [value for value, answer in answers.items() if answer]
    if len(switched_on) > 1:
        raise InputError(f"{' and '.join(details.switches)} exclude each other")
    if (value := getattr(arguments, entry.name)) is not None:
        return value
    if switched_on:
        return switched_on[0]
    default_is_switched_off = answers.get(str(entry.default)) is False
    return details.choices[0] if default_is_switched_off else None


def run(arguments: argparse.Namespace) -> None:
    method = method_named(arguments.method)
    values = {entry.name: _given(arguments, entry) for entry in fields(method.settings)}
    given = {name: value for name, value in values.items() if value is not None}
    result = cdkernels.train(arguments.method, out=arguments.out, resume=arguments.resume, **given)
    if is_first():
        print_scores(result.scores, arguments.json)
