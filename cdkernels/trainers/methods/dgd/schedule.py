"""How long each stage runs, at what rate, under which optimiser."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from cdkernels.trainers.methods.dgd.settings import STARTS_FROM, DgdSettings
from cdkernels.trainers.shared.schedules import rise_and_fall

# The authors' steps per domain, by its number of training identities: (individually, steps between
# drops of its rate, head refit, FT-JSTL, FT-JSTL+DGD). Another domain takes the nearest row.
_PAPER_DOMAINS = {
    1367: (50000, None, 2000, 10000, 5000),  # CUHK03
    485: (5500, 200, 500, 2000, 2000),  # CUHK01
    316: (2700, 100, 200, 500, 1000),  # VIPeR
    285: (11000, 400, 300, 3000, 1000),  # PRID
    93: (2700, 100, 200, 500, 500),  # 3DPeS
    59: (2700, 100, 200, 200, 200),  # i-LIDS
    24: (2700, 100, 2000, 200, 200),  # Shinpuhkan, which the authors only refit
}
_SMALL_STEPS = {
    "individually": 600,
    "jstl": 3000,
    "head": 100,
    "jstl+dropout": 800,
    "jstl+dgd": 800,
    "ft-jstl": 200,
    "ft-jstl+dgd": 200,
}


class CaffeSGD(torch.optim.SGD):
    """v = 0.9 v + lr g. PyTorch applies lr outside v, which a changing momentum makes up for."""

    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            if group["lr"] > 0:
                group["momentum"] = 0.9 * group.get("previous_lr", group["lr"]) / group["lr"]
                group["previous_lr"] = group["lr"]
        return super().step(closure)


def make_optimizer(network: nn.Module, settings: DgdSettings) -> torch.optim.Optimizer:
    lr, decay = settings.lr, settings.weight_decay
    if settings.optimizer == "adamw":
        return torch.optim.AdamW(network.parameters(), lr, weight_decay=decay, fused=True)
    layers = [m for m in network.modules() if isinstance(m, nn.Conv2d | nn.Linear)]
    weights, biases = [m.weight for m in layers], [m.bias for m in layers if m.bias is not None]
    norms = [p for p in network.parameters() if p not in {*weights, *biases}]
    groups: list[dict[str, Any]] = [
        {"params": weights, "weight_decay": decay},
        {"params": biases, "lr": 2 * lr},
        {"params": norms},
    ]
    return CaffeSGD(groups, lr, momentum=0.9)


@dataclass(frozen=True)
class Schedule:
    steps: int
    factor: Callable[[float], float]  # of `lr`, by progress from 0 to 1


def _paper(kind: str, identities: int) -> tuple[int, Callable[[float], float]]:
    nearest = min(_PAPER_DOMAINS, key=lambda known: abs(math.log(known / identities)))
    alone, drop, head, tuned, tuned_dgd = _PAPER_DOMAINS[nearest]
    if kind not in ("individually", "jstl"):
        steps = {"head": head, "ft-jstl": tuned, "ft-jstl+dgd": tuned_dgd}.get(kind, 20000)
        return steps, lambda progress: 0.1 * math.sqrt(1 - progress)
    steps, every = (55000, 2000) if kind == "jstl" else (alone, drop)
    if every is None:
        return steps, lambda progress: 0.1 ** (round(progress * steps) // 20000)
    return steps, lambda progress: max(1 - 0.04 * (round(progress * steps) // every), 0.005)


def schedule(kind: str, identities: int, settings: DgdSettings) -> Schedule:
    """`kind` is a pipeline, or "head". `epochs` and `iters` set JSTL's length, and scale the others."""
    jstl = settings.epochs * settings.iters
    if settings.schedule == "steps":
        steps, factor = _paper(kind, identities)
        return Schedule(-(-steps * jstl // 55000), factor)
    peak = 0.25 if kind in STARTS_FROM else 1
    steps = -(-_SMALL_STEPS[kind] * jstl // _SMALL_STEPS["jstl"])
    return Schedule(steps, lambda progress: peak * rise_and_fall(progress))
