"""Runs a fused and an unfused copy of a model on an example, and compares all that they compute."""

import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cdkernels._backends import backend


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)


@torch.no_grad()
def _randomise_norms(model: nn.Module) -> None:
    """A zero weight, which timm gives each block's last norm, would hide its whole branch."""
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d):
            for parameter in norm.parameters(recurse=False):
                parameter.uniform_(0.25, 1)


def _results(model: nn.Module, example: tuple[Any, ...]) -> dict[str, dict[str, Tensor]]:
    """By group of like magnitude, then by name. The caller's random generators are put back."""
    python_state, numpy_state, results = random.getstate(), np.random.get_state(), {}
    gpus = {tensor.device for tensor in model.parameters() if tensor.is_cuda}
    # The reference rounds as torch does, so no ReLU opens in one copy and shuts in the other.
    with torch.random.fork_rng(gpus), backend("reference"), torch.enable_grad():
        _randomise_norms(model)
        for mode in ("training", "eval"):
            model.train(mode == "training").zero_grad()
            inputs = [x.detach().clone() if isinstance(x, Tensor) else x for x in example]
            outputs = list(_tensors(model(*inputs)))
            if tracked := [output for output in outputs if output.requires_grad]:
                torch.autograd.backward(tracked, [torch.randn_like(output) for output in tracked])
            gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
            results[f"in {mode} mode, output"] = {str(k): x.detach() for k, x in enumerate(outputs)}
            results[f"in {mode} mode, the gradient of"] = gradients
            results[f"in {mode} mode, the buffer"] = {
                k: b.clone() for k, b in model.named_buffers()
            }
    random.setstate(python_state)
    np.random.set_state(numpy_state)
    return results


def first_mismatch(fused: nn.Module, unfused: nn.Module, example: Any) -> str | None:
    """Both models are changed, so they should be copies."""
    example = example if isinstance(example, tuple) else (example,)
    wanted, got = _results(unfused, example), _results(fused, example)
    for group, tensors in wanted.items():
        if different := tensors.keys() ^ got[group].keys():
            return f"{group} {min(different)} exists in only one of them"
        norms = {name: float(x.double().nan_to_num(0, 0, 0).norm()) for name, x in tensors.items()}
        # A gradient that should be zero, such as a bias's before a norm, is all rounding.
        noise = 1e-3 * max(norms.values(), default=0)
        for name, want in tensors.items():
            actual = got[group][name]
            if (actual.shape, actual.dtype) != (want.shape, want.dtype):
                return f"{group} {name} has another shape or dtype"
            precision = torch.finfo(want.dtype).eps if want.is_floating_point() else 0
            agrees = (actual == want) | (actual.isnan() & want.isnan())
            error = float((actual.double() - want.double()).masked_fill(agrees, 0).norm())
            if not error <= min(0.25, 30 * precision**0.5) * max(norms[name], noise):
                return f"{group} {name} differs by {error:.3g}, at a size of {norms[name]:.3g}"
    return None
