"""The loop that all trainers share."""

import contextlib
import math
import time
import warnings
import zlib
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

from cdkernels import _distributed
from cdkernels._console import progress, say, warn
from cdkernels._errors import InputError, NotFiniteError
from cdkernels.inference.checkpoints import load_checkpoint, save_checkpoint
from cdkernels.inference.devices import resolve_device, warn_of_slow_precision
from cdkernels.models.backbones import Weights
from cdkernels.models.weights.files import CHECKPOINT
from cdkernels.nn.banks import unsaved_buffers
from cdkernels.nn.fusion import install_all
from cdkernels.nn.gather import GatherRows
from cdkernels.plots.figures import try_drawing
from cdkernels.trainers import graphs
from cdkernels.trainers.first_weights import Network, first_network
from cdkernels.trainers.runs.folder import (
    START_ANEW,
    checkpoints_in,
    claim,
    data_record,
    locked,
    rates_of,
)
from cdkernels.trainers.runs.log import Log, Record
from cdkernels.trainers.runs.reports import Clock, summary
from cdkernels.trainers.settings import Data, Settings
from cdkernels.trainers.stage import Batch, CannotGoOn, Epoch, Stage

FIRST_ESTIMATE_AFTER = 4  # batches
BAR = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}, {rate_fmt}{postfix}]"
Placed = TypeVar("Placed", bound=Tensor | nn.Module)


def _is_finite(network: nn.Module) -> bool:
    return all(tensor.isfinite().all() for tensor in (*network.parameters(), *network.buffers()))


class _Losses(nn.Module):
    """All that a stage trains as one module, whose gradients DistributedDataParallel can average."""

    def __init__(self, stage: Stage, compiled: bool) -> None:
        super().__init__()
        self.stage, self.auxiliary = stage, stage.auxiliary
        self.network: Any = torch.compile(stage.network) if compiled else stage.network

    def forward(self, batch: Batch, step: int) -> dict[str, Tensor]:
        losses = self.stage.losses(self.network, batch, step)
        return {name: value if name == "loss" else value.detach() for name, value in losses.items()}


class _Queues:
    """The buffers that a network's state dict leaves out, such as the queues of its banks."""

    def __init__(self, network: nn.Module) -> None:
        self._network = network

    def state_dict(self) -> dict[str, Tensor]:
        return unsaved_buffers(self._network)

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, buffer in self.state_dict().items():
            buffer.copy_(state[name])


class Run:
    """Trains stages, and saves them in a run folder.

    All randomness is reseeded from (seed, stage, epoch), so a checkpoint at the end of an epoch
    fixes the samplers and generators too.
    """

    def __init__(self, folder: Path, settings: Settings, data: Data, resume: bool) -> None:
        self.folder, self.settings, self._data, self._resume = folder, settings, data, resume
        self.device = resolve_device(settings.device)
        graphs.check_device(settings, self.device)
        warn_of_slow_precision(self.device, settings.precision)
        self.history: list[Record] = []
        self._graphed: graphs.Forwards = {}
        self._log = Log(folder, settings.tensorboard)
        self._held = contextlib.ExitStack()
        self.final_stages: set[str] = set()  # those of the run's own model, if others follow them

    def open(self, batches: int = 0) -> None:
        """Locks the folder and writes its settings. Nothing is written before this.

        `batches` are those of all stages together, for the estimate of the time left.
        """
        self._clock = Clock(batches)
        data = _distributed.on_rank_zero(data_record, self._data)
        _distributed.on_rank_zero(self._held.enter_context, locked(self.folder))
        self._description = _distributed.on_rank_zero(
            claim, self.folder, self.settings, data, self._resume
        )
        self._held.callback(self._log.close)

    def close(self) -> None:
        self._held.close()

    @property
    def start_scores(self) -> dict[str, float]:
        return self._description.start_scores

    def stored_architecture(self) -> dict[str, Any]:
        """That of the first checkpoint in the folder, or nothing in a new run."""

        def read() -> dict[str, Any]:
            files = checkpoints_in(self.folder)
            return load_checkpoint(files[0]).get("architecture", {}) if files else {}

        return _distributed.on_rank_zero(read)

    def first_weights(self) -> str:
        """A run that has a checkpoint takes every weight from there, and no longer needs these."""
        return "none" if self.stored_architecture() else self.settings.weights

    def new_network(self, build: Callable[[Weights], Network]) -> Network:
        """The seeded network to start from, on this run's device. `build` takes a trunk's weights."""
        self.reseed("network")
        return self.place(first_network(build, self.first_weights(), self.settings.arch))

    def has_checkpoint(self, stage_name: str) -> bool:
        return _distributed.on_rank_zero((self.folder / f"stages/{stage_name}.pt").exists)

    def reseed(self, name: str, epoch: int = -1) -> np.random.Generator:
        """Seeds torch on the host and on the run's device, and returns a NumPy generator."""
        rng = np.random.default_rng([self.settings.seed, zlib.crc32(name.encode()), epoch + 1])
        seed = int(rng.integers(2**63))
        if self.device.type == "cuda":  # torch.manual_seed would reach the caller's other GPUs
            torch.cuda.default_generators[self.device.index].manual_seed(seed)
        elif self.device.type != "cpu":
            torch.manual_seed(seed)
        torch.default_generator.manual_seed(seed)
        return rng

    def draw(self, name: str, plot: Callable[..., None], *arguments: Any) -> None:
        """Calls plot(file, *arguments) in the first process. A failed picture costs no result."""
        if _distributed.rank() == 0:
            try_drawing(self.folder / name, plot, *arguments)

    def place(self, value: Placed) -> Placed:
        """Moves a tensor or a network to this run's device and memory format."""
        if isinstance(value, nn.Module):
            value.to(self.device)  # given the format too, it would refuse a weight of 5 dimensions
            for tensor in (*value.parameters(), *value.buffers()):
                tensor.data = self.place(tensor.data)
            return value
        layout = self.settings.layout if value.dim() == 4 else torch.preserve_format
        # Only a copy to a GPU is ordered with what reads it.
        return value.to(self.device, non_blocking=self.device.type == "cuda", memory_format=layout)  # type: ignore[return-value]

    def checkpoint_path(self, stage: Stage) -> Path:
        return self.folder / (CHECKPOINT if stage.is_main else f"stages/{stage.name}.pt")

    def fit(self, stage: Stage) -> list[Record]:
        """Trains the epochs that the stage's checkpoint lacks. Returns one record per epoch."""
        install_all(stage.network, self.settings.save_memory)
        scaler = torch.GradScaler(self.device.type, enabled=self.settings.precision == "float16")
        parts: dict[str, Any] = {
            "state_dict": stage.network,
            "queues": _Queues(stage.network),
            "companions": stage.auxiliary or nn.Module(),
            "optimizer": stage.optimizer,
            "scaler": scaler,
        }
        earlier, records = self.history, self._restore(stage, parts)
        if len(records) > stage.epochs:
            warn(f"{stage.name} has had {len(records)} epochs already, and keeps that model")
        if not records:
            self.reseed(f"{stage.name}/prepare")
            stage.prepare()
        if not (records or earlier) and (scores := stage.evaluate(draw=False)):
            say(f"before training  {summary(scores)}")
            self._description.start_scores = self._description.start_scores or scores
            _distributed.on_rank_zero(self._description.write, self.folder)

        # The capture comes before DistributedDataParallel's hooks and the loader's thread.
        is_graphed = self.settings.cuda_graphs and len(records) < stage.epochs
        self._graphed = graphs.capture(stage, self.settings, self.device) if is_graphed else {}
        losses = self._wrap(stage)
        total, done = stage.epochs * stage.steps, len(records) * stage.steps
        self._clock.start_stage(done * stage.batches, (total - done) * stage.batches)
        with progress(stage.name, total, initial=done, unit="step", bar_format=BAR) as bar:
            for epoch in range(len(records), stage.epochs):
                try:
                    records.append(self._run_epoch(stage, losses, scaler, epoch, bar))
                except NotFiniteError as error:
                    raise self._divergence(stage, epoch, error) from error
                except CannotGoOn as reason:
                    kept = (
                        f"the model of epoch {epoch}" if epoch else "the weights that it began with"
                    )
                    warn(f"{stage.name} stopped, and keeps {kept}: {reason}")
                    if records:
                        records[-1] |= stage.evaluate(draw=True)
                    _distributed.on_rank_zero(self._save, stage, parts, records)
                    break
                stage.remark_on(records)
                stage.draw_history(earlier + records)
                _distributed.on_rank_zero(self._save, stage, parts, records)
                _distributed.on_rank_zero(self._log.write, earlier + records)
        self.history, self._graphed = earlier + records, {}
        _distributed.on_rank_zero(self._log.write, self.history)
        return records

    def _restore(self, stage: Stage, parts: dict[str, Any]) -> list[Record]:
        """Loads the stage's checkpoint, if there is one. The rates stay those of the settings."""
        path, rates = self.checkpoint_path(stage), [g["lr"] for g in stage.optimizer.param_groups]
        saved = _distributed.on_rank_zero(lambda: load_checkpoint(path) if path.exists() else None)
        if saved:
            if lacking := [key for key in (*parts, "history") if key not in saved]:
                raise InputError(f"{path}: not a whole checkpoint; it lacks {', '.join(lacking)}")
            if saved["history"] and (other := saved["history"][-1]["stage"]) != stage.name:
                raise InputError(f"{path}: holds the stage {other}, not {stage.name}")
            if saved["architecture"] != stage.architecture:
                raise InputError(
                    f"{path} holds another network: the data has changed, or is read differently now. "
                    f"{START_ANEW}"
                )
            for key, part in parts.items():
                part.load_state_dict(saved[key])
        for group, rate in zip(stage.optimizer.param_groups, rates, strict=True):
            group["initial_lr"] = rate
        return saved["history"] if saved else []

    def _save(self, stage: Stage, parts: dict[str, Any], records: list[Record]) -> None:
        contents = {key: part.state_dict() for key, part in parts.items()}
        contents |= {"method": self.settings.method, "settings": asdict(self.settings)}
        contents |= {"data": self._description.data, "architecture": stage.architecture}
        save_checkpoint(self.checkpoint_path(stage), contents | {"history": records})

    def _divergence(self, stage: Stage, epoch: int, cause: NotFiniteError) -> InputError:
        """Notes the rates in the folder, which lets a resumed run change them."""
        self._description.diverged_at.append(rates_of(type(self.settings), asdict(self.settings)))
        _distributed.on_rank_zero(self._description.write, self.folder)
        return InputError(
            f"{stage.name} diverged in epoch {epoch + 1}: {cause}. Nothing of that epoch was saved; "
            f"`resume` with a lower `{stage.rate_setting}`"
        )

    def _wrap(self, stage: Stage) -> nn.Module:
        losses = _Losses(stage, self.settings.compile)
        if not _distributed.has_process_group():
            return losses
        for module in stage.network.modules():
            if isinstance(module, GatherRows):
                module.enabled = True
        # The wrapper waits for the gradients of what is not frozen when it is built. A stage cannot
        # know what a model of timm leaves unused, so there the wrapper finds out in the first step.
        is_foreign = self.settings.arch.startswith("timm/")
        with contextlib.ExitStack() as afterwards, warnings.catch_warnings():
            for parameter in stage.unused_parameters():
                afterwards.callback(parameter.requires_grad_, parameter.requires_grad)
                parameter.requires_grad_(False)
            # torch 2.14 deprecates broadcast_buffers for an argument that 2.11 lacks.
            warnings.filterwarnings("ignore", "`broadcast_buffers`", FutureWarning)
            return DistributedDataParallel(losses, broadcast_buffers=False, static_graph=is_foreign)

    def _run_epoch(
        self, stage: Stage, losses: nn.Module, scaler: Any, epoch: int, bar: tqdm
    ) -> Record:
        start = time.perf_counter()
        plan = stage.begin_epoch(epoch, self.reseed(stage.name, epoch))
        with graphs.installed(self._graphed):
            means = self._optimise(stage, losses.train(), scaler, plan, epoch * stage.steps, bar)
        _distributed.average_batch_norm(stage.network)
        if not math.isfinite(means["loss"]):
            raise NotFiniteError("the loss is not finite")
        # The float16 scaler skips a step that overflows, but its statistics have been tracked.
        if not _is_finite(stage.network):
            raise NotFiniteError("the weights or running statistics are not finite")
        values = plan.facts | means
        if (epoch + 1) % self.settings.eval_step == 0 or epoch + 1 == stage.epochs:
            values |= stage.evaluate(draw=True)
        values["seconds"] = time.perf_counter() - start
        say(f"{stage.name} {epoch + 1}/{stage.epochs}  {summary(values)}  ({self._clock})")
        return {"stage": stage.name, "epoch": epoch + 1, **values}

    def _optimise(
        self, stage: Stage, losses: nn.Module, scaler: Any, plan: Epoch, first_step: int, bar: tqdm
    ) -> dict[str, float]:
        """One epoch of steps. Returns each logged scalar's mean."""
        dtype, logged = getattr(torch, self.settings.precision), []
        labels = [self.place(torch.from_numpy(table)) for table in plan.labels]
        self._clock.start_steps(stage.steps * stage.batches)
        for step, inputs in enumerate(plan.inputs, first_step):
            batch = (*inputs, *(table[step - first_step] for table in labels))
            for group in stage.optimizer.param_groups:
                group["lr"] = group["initial_lr"] * stage.rate_factor(step, group)
            with torch.autocast(self.device.type, dtype, enabled=dtype != torch.float32):
                terms = losses(batch, step)
            stage.optimizer.zero_grad()
            scaler.scale(terms["loss"]).backward()
            scaler.step(stage.optimizer)
            scaler.update()
            stage.after_step()
            logged.append(torch.stack([value.detach().float() for value in terms.values()]))
            self._clock.count_step(stage.batches)
            bar.set_postfix_str(str(self._clock), refresh=False)
            bar.update()
            if 0 <= self._clock.batches_timed - FIRST_ESTIMATE_AFTER < stage.batches:
                say(f"the whole run has {self._clock}")
        table = torch.stack(logged)
        if scaler.is_enabled():  # the steps that overflowed were skipped
            table = table[table.isfinite().all(1)]
        return dict(zip(terms, table.mean(0).tolist(), strict=True))
