"""One setting: a dataclass field that knows its help, its limits and the authors' names for it."""

import math
import numbers
import os
import typing
from collections.abc import Mapping, Sequence
from dataclasses import Field, dataclass, field
from typing import Any

import numpy as np
import torch

from cdkernels._errors import InputError, suggestion


@dataclass(frozen=True, kw_only=True)
class Option:
    meaning: str
    least: float | None = None
    below: float = math.inf
    choices: Sequence[str] = ()  # all the values allowed, in any letter case
    known: Sequence[str] = ()  # some of the values allowed, or the words that a number may be
    is_data: bool = False  # it names one or more data sets, and must be given
    is_rate: bool = False  # a learning rate, which may be lowered after a run has diverged
    # It has an effect only while each of these other settings has one of the given values.
    only_with: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    # The authors' command lines. `aliases` are their names for the flag, which for a boolean take a
    # yes or no. `spellings` are their names for values. `switches` are their yes-or-no flags that
    # each stand for a choice; a no leaves the first choice.
    aliases: Sequence[str] = ()
    spellings: Mapping[str, str] = field(default_factory=dict)
    switches: Mapping[str, str] = field(default_factory=dict)


def option(default: Any, meaning: str, **details: Any) -> Any:
    return field(default=default, metadata={"option": Option(meaning=meaning, **details)})


def option_of(entry: Field) -> Option:
    return entry.metadata["option"]


def item_type(entry: Field) -> Any:
    """The type of the setting, or of each of its values if it takes several."""
    return (typing.get_args(entry.type) or (entry.type,))[0]


def takes_several(entry: Field) -> bool:
    return typing.get_origin(entry.type) is tuple


def spelled(entry: Field, text: str) -> str:
    details = option_of(entry)
    if text in details.spellings:
        return details.spellings[text]
    return text.lower() if text.lower() in (*details.choices, *details.known) else text


def _as_text(entry: Field, value: Any) -> str:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif isinstance(value, torch.device | torch.dtype):
        value = str(value).removeprefix("torch.")
    if not isinstance(value, str):
        raise InputError(f"`{entry.name}`: expected text or a path, got {value!r}")
    text, choices = spelled(entry, str(value)), option_of(entry).choices
    if choices and text not in choices:
        raise InputError(
            f"`{entry.name}`: expected one of {', '.join(choices)}, got {text!r}"
            + suggestion(text, choices)
        )
    return text


def _as_number(entry: Field, value: Any) -> float | str:
    whole, details = item_type(entry) is int, option_of(entry)
    if isinstance(value, str) and value.lower() in details.known:
        return value.lower()
    if isinstance(value, bool) or not isinstance(
        value, numbers.Integral if whole else numbers.Real
    ):
        raise InputError(f"`{entry.name}`: expected a {'whole ' * whole}number, got {value!r}")
    number = item_type(entry)(value)
    if details.least is not None and not details.least <= number:
        raise InputError(f"`{entry.name}`: expected at least {details.least}, got {value}")
    if not -math.inf < number < details.below:
        raise InputError(
            f"`{entry.name}`: expected a finite value below {details.below}, got {value}"
        )
    return number


def _as_truth(entry: Field, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"`{entry.name}`: expected True or False, got {value!r}")
    return bool(value)


def checked(entry: Field, value: Any) -> Any:
    """The value as the field holds it: a path as text, a list as a tuple, and so on."""
    convert = {str: _as_text, bool: _as_truth}.get(item_type(entry), _as_number)
    if not takes_several(entry):
        return convert(entry, value)
    items = value if isinstance(value, list | tuple) else [value]
    return tuple(convert(entry, item) for item in items)
