"""Runs a fused and an unfused copy of a model on an example, and compares all that they compute."""

import contextlib
import copy
import random
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cdkernels._internals import DispatchMode
from cdkernels.nn.fusion.layouts import tensors_in


@torch.no_grad()
def _randomise_norms(model: nn.Module) -> None:
    """A zero weight, which timm gives each block's last norm, would hide its whole branch."""
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d):
            for parameter in norm.parameters(recurse=False):
                parameter.uniform_(0.25, 1)


@contextlib.contextmanager
def _same_draws(model: nn.Module) -> Iterator[None]:
    """Puts the caller's random generators back."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng({tensor.device for tensor in model.parameters() if tensor.is_cuda}):
        yield
    random.setstate(python_state)
    np.random.set_state(numpy_state)


def copy_of(model: Any, shared: dict[int, Any] | None = None) -> Any:
    """A deep copy. `deepcopy` alone refuses the results of autograd that a model has kept."""
    attributes = [vars(module) for module in model.modules()]
    computed = {id(x): x.detach().clone() for x in tensors_in(attributes) if not x.is_leaf}
    return copy.deepcopy(model, computed | (shared or {}))


def _inputs(example: Any) -> tuple[Any, ...]:
    """A model may change or take apart what it is given."""
    given = example if isinstance(example, tuple) else (example,)
    return copy.deepcopy(given, {id(x): x.detach().clone() for x in tensors_in(given)})


def _results(model: nn.Module, example: Any, trains: bool) -> dict[str, dict[str, Tensor]]:
    """By group of like magnitude, then by name. Training comes last, so the report shows it."""
    results = {}
    with _same_draws(model):
        with torch.no_grad():
            outputs = tensors_in(model.eval()(*_inputs(example)))
        results["in inference, output"] = {str(k): x for k, x in enumerate(outputs)}
        for mode in ("eval", "training") * trains:
            model.train(mode == "training").zero_grad()
            with torch.enable_grad():
                tracked = tensors_in(model(*_inputs(example)))
            results[f"in {mode} mode, output"] = {str(k): x.detach() for k, x in enumerate(tracked)}
            if tracked := [output for output in tracked if output.requires_grad]:
                torch.autograd.backward(tracked, [torch.randn(x.shape).to(x) for x in tracked])
            gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
            results[f"in {mode} mode, the gradient of"] = gradients
            results[f"in {mode} mode, the buffer"] = {
                k: b.clone() for k, b in model.named_buffers()
            }
    return results


@torch.no_grad()
def _rounded_otherwise(model: nn.Module) -> nn.Module:
    """A copy whose weights differ by a little more than any kernel rounds."""
    twin, generator = copy_of(model), torch.Generator().manual_seed(0)
    for weight in filter(Tensor.is_floating_point, twin.parameters()):
        noise = torch.randn(weight.shape, generator=generator, device="cpu").to(weight)
        weight.add_(weight * noise, alpha=max(torch.finfo(weight.dtype).eps, 4e-6))
    return twin


def _distance(first: Tensor, second: Tensor) -> float:
    agrees = (first == second) | (first.isnan() & second.isnan())
    return float((first.double() - second.double()).masked_fill(agrees, 0).norm())


def first_mismatch(fused: nn.Module, unfused: nn.Module, example: Any, trains: bool) -> str | None:
    """Both models are changed, so they should be copies.

    In a deep network, rounding opens a ReLU here and there, and that moves gradients by percents. A third
    run shows how far it moves each result.
    """
    for model in (fused, unfused):
        with _same_draws(model):
            _randomise_norms(model)
    try:
        shaken = _results(_rounded_otherwise(unfused), example, trains)
    except Exception as failure:
        modes = "eval and in training mode" if trains else "eval mode"
        failure.add_note(f"cdkernels.fuse ran an unfused copy on `example`, in {modes}.")
        raise
    wanted, got = _results(unfused, example, trains), _results(fused, example, trains)
    if not any(tensors for group, tensors in wanted.items() if group.endswith("output")):
        raise ValueError("example: expected the model to return tensors, or containers of them")
    for group, tensors in wanted.items():
        if different := tensors.keys() ^ got[group].keys():
            return f"{group} {min(different)} exists in only one of them"
        norms = {name: float(x.double().nan_to_num(0, 0, 0).norm()) for name, x in tensors.items()}
        # A gradient that should be zero, such as a bias's before a norm, is all rounding.
        noise = 1e-3 * max(norms.values(), default=0)
        for name, want in tensors.items():
            actual, other = got[group][name], shaken[group].get(name, want)
            if other.shape != want.shape:  # rounding decides it, as a detector's number of boxes
                continue
            if (actual.shape, actual.dtype) != (want.shape, want.dtype):
                return f"{group} {name} has another shape or dtype"
            precision = torch.finfo(want.dtype).eps if want.is_floating_point() else 0
            allowed = min(0.25, 60 * precision**0.5) * max(norms[name], noise)
            allowed += 5 * _distance(other, want)
            if (error := _distance(actual, want)) and not error <= allowed:
                return f"{group} {name} differs by {error:.3g}, at a size of {norms[name]:.3g}"
    return None


class _NewStorages(DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.alive: Any = weakref.WeakSet()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = op(*args, **kwargs or {})
        new, old = (
            {x.untyped_storage() for x in tensors_in(side) if x.layout is torch.strided}
            for side in (results, args)
        )
        self.alive |= new - old
        return results


def held_bytes(model: nn.Module, example: Any) -> int:
    """What a forward pass leaves in memory for backward."""
    inputs = _inputs(example)
    with _same_draws(model), torch.enable_grad(), _NewStorages() as storages:
        outputs = model(*inputs)
        held = sum(storage.nbytes() for storage in storages.alive)
    del outputs
    return held
