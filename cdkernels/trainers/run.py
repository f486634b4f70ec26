"""The loop that all trainers share."""

import math
import time
import warnings
import zlib
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

import cdkernels
from cdkernels._console import progress, say
from cdkernels._errors import InputError
from cdkernels.trainers import processes, storage
from cdkernels.trainers.folder import Log, Record, claim
from cdkernels.trainers.settings import Settings, resolve_device
from cdkernels.trainers.stage import Batch, Epoch, Stage

Placed = TypeVar("Placed", bound=Tensor | nn.Module)


def seed_part(seed: int, name: str, epoch: int = -1) -> np.random.Generator:
    """Seeds torch, and returns a NumPy generator, for one named part of a run."""
    rng = np.random.default_rng([seed, zlib.crc32(name.encode()), epoch + 1])
    torch.manual_seed(rng.integers(2**63))
    return rng


class _Losses(nn.Module):
    """All that a stage trains as one module, whose gradients DistributedDataParallel can average."""

    def __init__(self, stage: Stage, compiled: bool) -> None:
        super().__init__()
        self.stage, self.companions = stage, stage.companions
        self.network: Any = torch.compile(stage.network) if compiled else stage.network

    def forward(self, batch: Batch, step: int) -> dict[str, Tensor]:
        losses = self.stage.losses(self.network, batch, step)
        return {name: value if name == "loss" else value.detach() for name, value in losses.items()}


class _Queues:
    """The buffers that a network's state dict leaves out, such as the queues of its banks."""

    def __init__(self, network: nn.Module) -> None:
        self._network = network

    def state_dict(self) -> dict[str, Tensor]:
        saved = self._network.state_dict()
        return {name: value for name, value in self._network.named_buffers() if name not in saved}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, buffer in self.state_dict().items():
            buffer.copy_(state[name])


class Run:
    """A run folder, and the means to train stages into it.

    All randomness is reseeded from (seed, stage, epoch), so a checkpoint at the end of an epoch
    fixes the samplers and generators too.
    """

    def __init__(self, folder: Path, settings: Settings, resume: bool = False) -> None:
        self.folder, self.settings = folder, settings
        self.device = resolve_device(settings.device)
        self.history: list[Record] = []
        self._log = Log(folder, settings.tensorboard)
        settings.check_shares(processes.count())
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            torch.backends.cudnn.deterministic = True
        processes.on_first(claim, folder, settings, resume)

    def reseed(self, name: str, epoch: int = -1) -> np.random.Generator:
        return seed_part(self.settings.seed, name, epoch)

    def place(self, value: Placed) -> Placed:
        """Moves a batch or a network to this run's device and memory format."""
        layout = torch.channels_last if self.settings.channels_last else torch.contiguous_format
        if isinstance(value, Tensor) and value.dim() != 4:
            layout = torch.preserve_format
        # Only a copy to a GPU is ordered with what reads it.
        return value.to(self.device, non_blocking=self.device.type == "cuda", memory_format=layout)  # type: ignore[call-overload,return-value]

    def checkpoint_path(self, stage: Stage) -> Path:
        return self.folder / (storage.CHECKPOINT if stage.is_main else f"stages/{stage.name}.pt")

    def fit(self, stage: Stage) -> list[Record]:
        """Trains the epochs that the stage's checkpoint lacks. Returns one record per epoch."""
        for group in stage.optimizer.param_groups:
            group.setdefault("initial_lr", group["lr"])
        path, earlier = self.checkpoint_path(stage), self.history
        scaler = torch.GradScaler(self.device.type, enabled=self.settings.precision == "float16")
        parts: dict[str, Any] = {
            "state_dict": stage.network,
            "queues": _Queues(stage.network),
            "companions": stage.companions or nn.Module(),
            "optimizer": stage.optimizer,
            "scaler": scaler,
        }
        records: list[Record] = []
        if saved := processes.on_first(lambda: path.exists() and storage.load_checkpoint(path)):
            if saved["architecture"] != stage.architecture:
                raise InputError(f"{path} holds another network; has the data changed since?")
            for key, part in parts.items():
                part.load_state_dict(saved[key])
            records = saved["history"]
        else:
            self.reseed(f"{stage.name}/prepare")
            stage.prepare()

        def save() -> None:
            storage.save_checkpoint(
                path,
                {key: part.state_dict() for key, part in parts.items()}
                | {"method": self.settings.method, "settings": asdict(self.settings)}
                | {"architecture": stage.architecture, "history": records},
            )

        losses = self._wrap(stage)
        total, done = stage.epochs * stage.steps, len(records) * stage.steps
        with progress(desc=stage.name, total=total, initial=done, unit="step") as bar:
            for epoch in range(len(records), stage.epochs):
                records.append(self._run_epoch(stage, losses, scaler, epoch, bar))
                processes.on_first(save)
                processes.on_first(self._log.write, earlier + records)
        self.history = earlier + records
        processes.on_first(self._log.write, self.history)
        return records

    def _wrap(self, stage: Stage) -> nn.Module:
        losses = _Losses(stage, self.settings.compile)
        if not processes.are_joined():
            return losses
        for module in stage.network.modules():
            if isinstance(module, cdkernels.GatherRows):
                module.enabled = True
        # torch 2.14 deprecates broadcast_buffers for an argument that 2.11 lacks.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`broadcast_buffers`", FutureWarning)
            return DistributedDataParallel(
                losses, broadcast_buffers=False, find_unused_parameters=True
            )

    def _run_epoch(
        self, stage: Stage, losses: nn.Module, scaler: Any, epoch: int, bar: tqdm
    ) -> Record:
        start = time.perf_counter()
        plan = stage.begin_epoch(epoch, self.reseed(stage.name, epoch))
        values = plan.facts | self._optimise(
            stage, losses.train(), scaler, plan, epoch * stage.steps, bar
        )
        if not math.isfinite(values["loss"]):
            raise InputError(f"{stage.name}: the loss diverged in epoch {epoch + 1}; lower --lr")
        processes.average_batch_norm(stage.network)
        if (epoch + 1) % self.settings.eval_step == 0 or epoch + 1 == stage.epochs:
            values |= stage.evaluate()
        values["seconds"] = seconds = time.perf_counter() - start
        brief = {k: v for k, v in values.items() if "/" not in k or k.endswith("/mAP")}
        summary = "  ".join(f"{name} {value:.4g}" for name, value in brief.items())
        left = tqdm.format_interval(seconds * (stage.epochs - epoch - 1))
        say(f"{stage.name} {epoch + 1}/{stage.epochs}  {summary}  ({left} left)")
        return {"stage": stage.name, "epoch": epoch + 1, **values}

    def _optimise(
        self, stage: Stage, losses: nn.Module, scaler: Any, plan: Epoch, first_step: int, bar: tqdm
    ) -> dict[str, float]:
        """One epoch of steps. Returns each logged scalar's mean."""
        dtype, logged = getattr(torch, self.settings.precision), []
        for step, batch in enumerate(plan.batches, first_step):
            for group in stage.optimizer.param_groups:
                group["lr"] = group["initial_lr"] * stage.rate_factor(step, group)
            with torch.autocast(self.device.type, dtype, enabled=dtype != torch.float32):
                terms = losses(tuple(map(self.place, batch)), step)
            stage.optimizer.zero_grad()
            scaler.scale(terms["loss"]).backward()
            scaler.step(stage.optimizer)
            scaler.update()
            logged.append(torch.stack([value.detach().float() for value in terms.values()]))
            bar.update()
        table = torch.stack(logged)
        if scaler.is_enabled():  # the steps that overflowed were skipped
            table = table[table.isfinite().all(1)]
        return dict(zip(terms, table.mean(0).tolist(), strict=True))
