"""What became of each norm."""

import re
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from cdkernels._internals import forward_of, is_called_plainly, reads_as_stored
from cdkernels.nn.fusion import layers, links
from cdkernels.nn.fusion.install import Fused, is_any_norm, original_class, why_class_must_stay
from cdkernels.nn.fusion.passes import outcomes

NOT_CALLED_YET = "norm; a call will show what joins it"
NOT_REACHED = "no fused forward has called it in a way that the kernel takes"
memory_shares: Any = weakref.WeakKeyDictionary()  # by model, where it was fused with an example


@dataclass(frozen=True)
class FusionReport:
    """`fused` gives each fused norm's pattern by its path, and `skipped` each other's reason.

    `memory` is what the example's forward pass held for backward, as a share of the unfused model's.
    """

    fused: dict[str, str]
    skipped: dict[str, str]
    memory: float | None = None

    def __str__(self) -> str:
        rows = self.fused | {path: f"skipped: {why}" for path, why in self.skipped.items()}
        width = max(map(len, rows), default=0)
        lines = [f"  {path:{width}}  {text}" for path, text in rows.items()]
        saved = (
            "" if self.memory is None else f"; {1 - self.memory:.0%} of the activation memory saved"
        )
        return "\n".join([f"{len(self.fused)} of {len(rows)} norms fused{saved}", *lines])

    __repr__ = __str__


def norms_of(
    module: nn.Module, path: str = "", caller: Any = None
) -> Iterator[tuple[str, nn.Module, Any]]:
    """Each norm's path, itself, and the nearest module above it that has a forward."""
    if is_any_norm(module):
        yield path, module, caller
        return
    caller = caller if forward_of(module) is nn.Module.forward else module
    for name, child in module.named_children():
        yield from norms_of(child, f"{path}.{name}" if path else name, caller)


def owners_of(norm: nn.Module) -> list[Any]:
    """What a call may have noted a norm's outcome by."""
    mean = getattr(norm, "running_mean", None)
    return [*norm.modules()] if mean is None else [*norm.modules(), mean]


def outcome_of(norm: nn.Module) -> str:
    return next(filter(None, (outcomes.get(id(owner)) for owner in owners_of(norm))), "")


def _obstacle(norm: nn.Module, caller: nn.Module | None) -> str | None:
    """What keeps a norm from the kernel, as far as that can be told without a call."""
    forward = getattr(original_class(norm), "forward", None)
    kind = layers.kind_of(forward) or "dsbn" * layers.is_authors_dsbn(norm, forward)
    if kind and isinstance(outcome := layers.norm_of(norm, kind), str):
        return outcome
    if kind == "own norm" or (kind == "dsbn" and isinstance(norm, Fused)):
        return None
    if isinstance(norm, nn.BatchNorm3d):
        return "it is for volumes"
    if not kind:
        calls_a_norm = "batch_norm" in getattr(getattr(forward, "__code__", None), "co_names", ())
        if not (calls_a_norm or layers.has_domain_branches(norm)):
            return f"{type(norm).__name__} has a forward of its own"
        caller = norm
    elif not is_called_plainly(norm):
        return "it has a hook or a forward of its own for now"
    elif not reads_as_stored(norm):
        return f"{type(norm).__name__} computes its parameters or statistics"
    if caller is None:
        return "it is the whole model"
    if not isinstance(caller, Fused):
        return (
            why_class_must_stay(caller) or "`fuse` has not been called on the module that calls it"
        )
    method = links.rewritten(original_class(caller).forward)
    return method if isinstance(method, str) else None


def report_on(model: nn.Module) -> FusionReport:
    norms = list(norms_of(model))
    fused: dict[str, str] = {}
    skipped: dict[str, str] = {}
    was_called = any(outcome_of(norm) for _, norm, _ in norms)
    for path, norm, caller in norms:
        outcome = (
            _obstacle(norm, caller)
            or outcome_of(norm)
            or (NOT_REACHED if was_called else NOT_CALLED_YET)
        )
        is_pattern = re.match(r"norm($| \+|;)", outcome)
        (fused if is_pattern else skipped)[path] = outcome
    return FusionReport(fused, skipped, memory_shares.get(model))
