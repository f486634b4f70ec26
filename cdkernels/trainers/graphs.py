"""Captures a stage's trunk as CUDA graphs, which replay its kernels without the host's work.

Mixing, losses, memories, the optimiser and the reduction between processes stay eager, so no class
count, cursor or rate is ever baked into a graph.
"""

import contextlib
import gc
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cdkernels import _distributed
from cdkernels._console import warn
from cdkernels._errors import InputError
from cdkernels.trainers.settings import Settings
from cdkernels.trainers.stage import CapturedTrunk, Stage

Forwards = dict[nn.Module, Callable[[Tensor], Tensor]]

# A replay runs eager's own kernels, so only cuDNN's order of additions may differ.
TOLERANCE = 0.05


def check_device(settings: Settings, device: torch.device) -> None:
    if settings.cuda_graphs and device.type != "cuda":
        raise InputError(f"`cuda_graphs` needs an NVIDIA GPU, and this run is on {device}")


@contextlib.contextmanager
def installed(forwards: Forwards) -> Iterator[None]:
    """Outside this block the network is plain, so a copy of it never runs the original's graph."""
    for module, forward in forwards.items():
        module.forward = forward
    try:
        yield
    finally:
        for module in forwards:
            del module.forward


@contextlib.contextmanager
def _leaving_no_trace(network: nn.Module, device: torch.device) -> Iterator[None]:
    """Buffers are put back in place, since a graph holds their addresses."""
    before = [(buffer, buffer.clone()) for buffer in network.buffers()]
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        yield
    with torch.no_grad():
        for buffer, value in before:
            buffer.copy_(value)


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """An earlier stage's graphs lie in reference cycles, and freeing one ruins a capture.

    They are collected first, which also gives their memory to the new graphs.
    """
    was_enabled = gc.isenabled()
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _upstream(out: Tensor) -> Tensor:
    """A gradient that suits float16 without a loss scaler, for a map of any size.

    Its elements shrink as numel^-1/4, so they stay far above underflow. Its signs are random, so a
    weight's sum over them grows no faster than numel^1/4, and stays far below overflow.
    """
    return torch.randn_like(out) * out.numel() ** -0.25


def _segment_inputs(trunk: CapturedTrunk, images: Tensor) -> list[Tensor]:
    """With the dtype, layout and `requires_grad` that they have in a step."""
    inputs = []

    def record(_: nn.Module, arguments: tuple[Tensor]) -> None:
        (x,) = arguments
        inputs.append(x.detach().clone().requires_grad_(x.requires_grad))

    with contextlib.ExitStack() as stack:
        for segment in trunk.segments:
            stack.enter_context(segment.register_forward_pre_hook(record))
        trunk.run(images)
    return inputs


def _results(
    segments: Sequence[nn.Module], inputs: Sequence[Tensor], autocast: Any
) -> list[Tensor]:
    """Outputs, gradients and buffers. The passes come in a step's order, as the graphs' memory needs."""
    # The inputs are flipped, so that they differ from those of the capture.
    inputs = [x.detach().flip(0).requires_grad_(x.requires_grad) for x in inputs]
    with autocast():
        outputs = [segment(x) for segment, x in zip(segments, inputs, strict=True)]
    results = [out.detach().clone() for out in outputs]
    for segment, x, out in reversed(list(zip(segments, inputs, outputs, strict=True))):
        leaves = [leaf for leaf in (x, *segment.parameters()) if leaf.requires_grad]
        gradients = torch.autograd.grad(out, leaves, _upstream(out))
        # Some are all rounding, such as a bias's before a norm, so the parameters' count as one.
        results.append(torch.cat([grad.flatten() for grad in gradients[x.requires_grad :]]))
        results += [grad.clone() for grad in gradients[: x.requires_grad]]
        results += [buffer.clone() for buffer in segment.buffers()]
    return results


def _agree(got: Tensor, want: Tensor) -> bool:
    error = (got.float() - want.float()).norm()
    return bool(error.isfinite() and error <= TOLERANCE * want.float().norm())


def capture(stage: Stage, settings: Settings, device: torch.device) -> Forwards:
    """Each segment's graphed forward, or none if a replay on other input differs from eager."""
    if (trunk := stage.trunk()) is None:
        return {}
    network, dtype = stage.network.train(), getattr(torch, settings.precision)
    shape = trunk.images // _distributed.world_size(), 3, settings.height, settings.width

    def autocast() -> torch.autocast:  # a cached cast of a weight would go stale in a graph
        return torch.autocast(device.type, dtype, dtype != torch.float32, cache_enabled=False)

    with _leaving_no_trace(network, device), autocast():
        images = torch.randn(shape, device=device).contiguous(memory_format=settings.layout)
        inputs = _segment_inputs(trunk, images)
    with _leaving_no_trace(network, device):
        wanted = _results(trunk.segments, inputs, autocast)
    with _leaving_no_trace(network, device), autocast(), _without_collections():
        torch.cuda.make_graphed_callables(tuple(trunk.segments), tuple((x,) for x in inputs))
    forwards = {segment: vars(segment).pop("forward") for segment in trunk.segments}
    with _leaving_no_trace(network, device), installed(forwards):
        got = _results(trunk.segments, inputs, autocast)
    if all(map(_agree, got, wanted)):
        return forwards
    warn(f"the CUDA graphs of {stage.name} differ from eager, so it trains without them")
    return {}
