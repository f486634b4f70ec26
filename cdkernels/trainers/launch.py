"""Starts a run: merges its settings, reads its data, and borrows the process's global state."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import cdkernels
from cdkernels._console import heartbeat
from cdkernels._errors import InputError
from cdkernels.data import read_domain
from cdkernels.data.image_set import Domain
from cdkernels.data.summary import announce
from cdkernels.trainers import processes
from cdkernels.trainers.cudnn import repeatable_convolutions
from cdkernels.trainers.devices import resolve_device
from cdkernels.trainers.folder import (
    SETTINGS,
    DataRecord,
    Description,
    check_is_free,
    read_description,
)
from cdkernels.trainers.log import Record
from cdkernels.trainers.method import Data, Method, Scores
from cdkernels.trainers.run import Run
from cdkernels.trainers.settings import Settings


@contextlib.contextmanager
def _borrowed_state(settings: Settings) -> Iterator[None]:
    """Sets the back end, device, generators and cuDNN's mode, and then puts the caller's back."""
    device = resolve_device(settings.device)
    with contextlib.ExitStack() as stack:
        try:
            if settings.backend != "auto":
                stack.enter_context(cdkernels.backend(settings.backend))
            cdkernels.active_backend(torch.empty(0, device=device))
        except RuntimeError as error:
            raise InputError(str(error)) from error
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(repeatable_convolutions())
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        yield


def _merged(
    method: Method, given: dict[str, Any], stored: Description | None, out: Path
) -> Settings:
    """The recipe, overridden by a resumed run's settings, overridden by what is given."""
    if stored is None:
        return method.settings.from_recipe(**given)
    if stored.method != method.settings.method:
        raise InputError(f"{out} is not a run of {method.settings.method}")
    try:
        earlier = method.settings.checked(stored.settings)
    except InputError as error:
        raise InputError(f"{out / SETTINGS}: {error}") from error
    return method.settings.from_recipe(**earlier | given)


def _read_data(settings: Settings, stored: Description | None) -> Data:
    """A set keeps the layout and the name that it had when the run began. Stages go by the name."""

    def read(path: Path, record: dict[str, Any]) -> Domain:
        layout = record.get("layout", "").removesuffix("-0.1") or None
        return announce(replace(read_domain(path, layout), given_name=record.get("name", "")))

    data = {}
    for name, paths in settings.data_paths().items():
        earlier = (stored.data or {}).get(name, []) if stored else []
        data[name] = list(map(read, paths, itertools.chain(earlier, itertools.repeat({}))))
    return data


def _record_of(data: Data) -> DataRecord:
    def record(domain: Domain) -> dict[str, Any]:
        digests = {split: part.digest() for split, part in domain.splits.items()}
        return {"name": domain.name, "layout": domain.layout, "splits": digests}

    return {name: list(map(record, sets)) for name, sets in data.items()}


def train_on(
    method: Method, settings: Settings, data: Data, out: Path, resume: bool = False
) -> tuple[Scores, list[Record]]:
    """Trains on data that has been read. Returns the last scores, and one record per epoch."""
    with _borrowed_state(settings), contextlib.ExitStack() as stack:
        settings.check_shares(processes.count())
        processes.on_first(check_is_free, out, resume)
        runs: list[Run] = []

        def open_run() -> Run:
            record = processes.on_first(_record_of, data)
            runs.append(stack.enter_context(Run(out, settings, record, resume)))
            return runs[-1]

        return method.train(settings, data, open_run), runs[-1].history


def train(
    method: Method, out: Path, resume: bool, given: dict[str, Any]
) -> tuple[Scores, list[Record]]:
    given = method.settings.checked(given)
    with processes.joined(), heartbeat():
        stored = processes.on_first(read_description, out) if resume else None
        settings = _merged(method, given, stored, out)
        return train_on(method, settings, _read_data(settings, stored), out, resume)
