"""Starts a run: merges its settings, reads its data, and sets the process's global state for it."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from cdkernels import _distributed
from cdkernels._backends import active_backend, backend
from cdkernels._console import heartbeat, warn
from cdkernels._errors import InputError
from cdkernels.data import read_domain
from cdkernels.data.image_set import Domain
from cdkernels.data.summary import announce
from cdkernels.inference.cudnn import repeatable_convolutions
from cdkernels.inference.devices import resolve_device
from cdkernels.inference.evaluation import Scores
from cdkernels.trainers import leaks
from cdkernels.trainers.first_weights import check_position_grid
from cdkernels.trainers.loop import Run
from cdkernels.trainers.registry import Method
from cdkernels.trainers.runs.folder import (
    SETTINGS,
    Description,
    check_is_free,
    read_description,
)
from cdkernels.trainers.runs.log import Record
from cdkernels.trainers.runs.reports import compare_with_start
from cdkernels.trainers.runs.upgrade import upgraded_layout
from cdkernels.trainers.settings import Data, Settings


@contextlib.contextmanager
def _global_state_for(settings: Settings) -> Iterator[None]:
    """Sets the back end, device, generators and cuDNN's mode, and then puts the caller's back."""
    device = resolve_device(settings.device)
    with contextlib.ExitStack() as stack:
        try:
            if settings.backend != "auto":
                stack.enter_context(backend(settings.backend))
            active_backend(torch.empty(0, device=device))
        except RuntimeError as error:
            raise InputError(str(error)) from error
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(repeatable_convolutions())
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        yield


def _resumed(method: Method, given: dict[str, Any], stored: Description, out: Path) -> Settings:
    if stored.method != method.settings.method:
        raise InputError(f"{out} is not a run of {method.settings.method}")
    try:
        earlier = method.settings.checked(stored.settings)
    except InputError as error:
        raise InputError(f"{out / SETTINGS}: {error}") from error
    return method.settings.resumed(earlier, given)


def _read_data(places: dict[str, list[Path]], stored: Description | None) -> Data:
    """A set keeps the layout and the name that it had when the run began. Stages go by the name."""

    def read(path: Path, record: dict[str, Any]) -> Domain:
        layout = upgraded_layout(record.get("layout"))
        try:
            domain = read_domain(path)
        except InputError:
            domain = read_domain(path, layout)
        if layout not in (None, domain.layout):
            domain = read_domain(path, layout)
        has_boxes = any(part.boxes is not None for part in domain.splits.values())
        if has_boxes and stored and stored.version < 3 and stored.method != "agra":
            warn(f"this run began on the whole images of {path}, and goes on with their boxes")
        return announce(replace(domain, given_name=record.get("name", "")))

    def records(name: str) -> Iterator[dict[str, Any]]:
        earlier = (stored.data or {}).get(name, []) if stored else []
        return itertools.chain(earlier, itertools.repeat({}))

    def without_leaks(domain: Domain, record: dict[str, Any]) -> Domain:
        # Format 1 has no digests, and its runs trained on every image.
        began_with = record.get("splits", {}).get("train", "") if stored else None
        return leaks.without_tested(domain, tested, began_with)

    data = {name: list(map(read, paths, records(name))) for name, paths in places.items()}
    tested = leaks.tested_digests([domain for sets in data.values() for domain in sets])
    return {name: list(map(without_leaks, sets, records(name))) for name, sets in data.items()}


def train_on(
    method: Method, settings: Settings, data: Data, out: Path, resume: bool = False
) -> tuple[Scores, list[Record]]:
    """Trains on data that has been read. Returns the last scores, and one record per epoch."""
    with _global_state_for(settings):
        settings.check_shares(_distributed.world_size())
        _distributed.on_rank_zero(check_is_free, out, resume)
        with contextlib.closing(Run(out, settings, data, resume)) as run:
            scores = method.train(settings, data, run)
            final = [record for record in run.history if record["stage"] in run.final_stages]
            compare_with_start(run.start_scores, final or run.history)
            return scores, run.history


def train(
    method: Method, out: Path, resume: bool, given: dict[str, Any]
) -> tuple[Scores, list[Record]]:
    given = method.settings.checked(given)
    with _distributed.process_group(), heartbeat():
        stored = _distributed.on_rank_zero(read_description, out) if resume else None
        if stored is None:
            data = _read_data(method.settings.data_paths(given), None)
            settings = method.settings.for_data(data, given)
            settings.warn_of_unused(given)
            check_position_grid(settings.weights, settings.arch, (settings.height, settings.width))
        else:
            settings = _resumed(method, given, stored, out)
            data = _read_data(settings.data_paths(vars(settings)), stored)
        return train_on(method, settings, data, out, resume)
