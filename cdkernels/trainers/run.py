"""The loop that all trainers share, and the run folder that it keeps."""

import json
import math
import sys
import time
import zlib
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from cdkernels._errors import InputError
from cdkernels._files import write_text
from cdkernels.trainers import storage
from cdkernels.trainers.settings import Settings, flag, resolve_device
from cdkernels.trainers.stage import Epoch, Stage

Record = dict[str, Any]
Placed = TypeVar("Placed", bound=Tensor | nn.Module)


def say(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


class Run:
    """A run folder, and the means to train stages into it.

    All randomness is reseeded from (seed, stage, epoch), so a checkpoint at the end of an epoch
    fixes the samplers and generators too.
    """

    def __init__(self, folder: Path, settings: Settings, resume: bool = False) -> None:
        self.folder, self.settings = folder, settings
        self.device = resolve_device(settings.device)
        self.history: list[Record] = []
        self._claim_folder(resume)

    def _claim_folder(self, resume: bool) -> None:
        current = json.loads(json.dumps({"method": self.settings.method, **asdict(self.settings)}))
        file = self.folder / "settings.json"
        if resume and file.exists():
            for name, before in json.loads(file.read_bytes()).items():
                if (
                    name not in self.settings.may_change
                    and name != "format_version"
                    and current[name] != before
                ):
                    raise InputError(
                        f"{self.folder} was trained with {flag(name)} {before}, not {current[name]}"
                    )
        elif self.folder.exists() and any(f.suffix != ".partial" for f in self.folder.iterdir()):
            raise InputError(
                f"{self.folder} is not empty: choose another --out, or --resume its run"
            )
        current["format_version"] = storage.FORMAT_VERSION
        write_text(file, json.dumps(current, indent=2) + "\n")

    def reseed(self, name: str, epoch: int = -1) -> np.random.Generator:
        """Seeds torch, and returns a NumPy generator, for one named part of the run."""
        rng = np.random.default_rng([self.settings.seed, zlib.crc32(name.encode()), epoch + 1])
        torch.manual_seed(rng.integers(2**63))
        return rng

    def place(self, value: Placed) -> Placed:
        """Moves a batch or a network to this run's device and memory format."""
        layout = torch.channels_last if self.settings.channels_last else torch.contiguous_format
        if isinstance(value, Tensor) and value.dim() != 4:
            layout = torch.preserve_format
        return value.to(self.device, non_blocking=True, memory_format=layout)  # type: ignore[call-overload,return-value]

    def checkpoint_path(self, stage: Stage) -> Path:
        return self.folder / (storage.CHECKPOINT if stage.is_main else f"stages/{stage.name}.pt")

    def fit(self, stage: Stage) -> list[Record]:
        """Trains the epochs that the stage's checkpoint lacks. Returns one record per epoch."""
        for group in stage.optimizer.param_groups:
            group.setdefault("initial_lr", group["lr"])
        path, earlier = self.checkpoint_path(stage), self.history
        parts: dict[str, Any] = {
            "state_dict": stage.network,
            "optimizer": stage.optimizer,
            "companions": stage.companions,
        }
        stateful = {key: part for key, part in parts.items() if part is not None}
        records: list[Record] = []
        if path.exists():
            saved = storage.load_checkpoint(path)
            for key, part in stateful.items():
                part.load_state_dict(saved[key])
            records = saved["history"]
        else:
            self.reseed(f"{stage.name}/prepare")
            stage.prepare()
        self._log(earlier + records)

        total, done = stage.epochs * stage.steps, len(records) * stage.steps
        with tqdm(desc=stage.name, total=total, initial=done, unit="step", disable=None) as bar:
            for epoch in range(len(records), stage.epochs):
                records.append(self._run_epoch(stage, epoch, bar))
                storage.save_checkpoint(
                    path,
                    {key: part.state_dict() for key, part in stateful.items()}
                    | {"method": self.settings.method, "settings": asdict(self.settings)}
                    | {"architecture": stage.architecture, "history": records},
                )
                self._log(earlier + records)
        return records

    def _run_epoch(self, stage: Stage, epoch: int, bar: tqdm) -> Record:
        start = time.perf_counter()
        plan = stage.begin_epoch(epoch, self.reseed(stage.name, epoch))
        values = plan.facts | self._optimise(stage, plan, epoch * stage.steps, bar)
        if not math.isfinite(values["loss"]):
            raise InputError(f"{stage.name}: the loss diverged in epoch {epoch + 1}; lower --lr")
        if (epoch + 1) % self.settings.eval_step == 0 or epoch + 1 == stage.epochs:
            values |= stage.evaluate()
        values["seconds"] = time.perf_counter() - start
        brief = {k: v for k, v in values.items() if "/" not in k or k.endswith("/mAP")}
        summary = "  ".join(f"{name} {value:.4g}" for name, value in brief.items())
        say(f"{stage.name} {epoch + 1}/{stage.epochs}  {summary}")
        return {"stage": stage.name, "epoch": epoch + 1, **values}

    def _optimise(self, stage: Stage, plan: Epoch, first_step: int, bar: tqdm) -> dict[str, float]:
        """One epoch of steps. Returns each logged scalar's mean; nothing waits for the device."""
        stage.network.train()
        logged = []
        for step, batch in enumerate(plan.batches, first_step):
            for group in stage.optimizer.param_groups:
                group["lr"] = group["initial_lr"] * stage.rate_factor(step)
            losses = stage.losses(stage.network, tuple(map(self.place, batch)), step)
            stage.optimizer.zero_grad()
            losses["loss"].backward()
            stage.optimizer.step()
            logged.append(torch.stack([value.detach().float() for value in losses.values()]))
            bar.update()
        return dict(zip(losses, torch.stack(logged).mean(0).tolist(), strict=True))

    def _log(self, history: list[Record]) -> None:
        self.history = history
        lines = "".join(json.dumps(record) + "\n" for record in history)
        write_text(self.folder / "metrics.jsonl", lines)
