"""Registers a fused pass as one torch op that serves every back end and the compiler."""

import functools
import importlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cdkernels import _backends
from cdkernels._internals import is_observed

Launch = Callable[..., None]

_library = torch.library.Library("cdkernels", "FRAGMENT")
_PLAIN = Tensor, torch.nn.Parameter


def _launcher(package: str, name: str, backend: str) -> Launch:
    _backends.require(backend)
    if backend != "triton":
        return getattr(getattr(torch.ops, f"cdkernels_{backend}"), name).default
    kernels = getattr(importlib.import_module(f"{package}._triton"), name)

    def on_own_device(first: Tensor, *args: Any) -> None:
        # Triton launches on the current device, whichever one the tensors are on.
        if first.is_cuda and first.get_device() != torch.cuda.current_device():
            with torch.cuda.device_of(first):
                kernels(first, *args)
        else:
            kernels(first, *args)

    return on_own_device


def fused_op(prepare: Callable[..., Any]) -> Callable[..., Any]:
    """Turns `prepare(launch, *args)` into the op `cdkernels::<name>(backend, *args)`.

    `prepare` makes its inputs dense, allocates the outputs and hands both to `launch`, which is
    the C++ op or the function in the package's `_triton.py` that has the same name. With a
    `launch` that does nothing it is the fake rule, so shapes and strides are stated once.
    """
    name = prepare.__name__

    @functools.cache
    def launcher(backend: str) -> Launch:
        return _launcher(prepare.__module__, name, backend)

    def run(backend: str, *args: Any) -> Any:
        return prepare(launcher(backend), *args)

    def fake(backend: str, *args: Any) -> Any:
        return prepare(lambda *_: None, *args)

    signature = inspect.signature(prepare)
    launch, *rest = signature.parameters.values()
    run.__signature__ = signature.replace(  # type: ignore[attr-defined]
        parameters=[launch.replace(name="backend", annotation=str), *rest]
    )
    schema = torch.library.infer_schema(run, mutates_args=(), op_name=name)
    _library.define(schema, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"cdkernels::{name}", fake, lib=_library)
    registered = getattr(torch.ops.cdkernels, name).default

    def call(backend: str, first: Tensor, *args: Any) -> Any:
        # The dispatcher's way back into Python costs more than a small kernel. Only tracers need it.
        if torch.compiler.is_compiling() or type(first) not in _PLAIN or is_observed():
            return registered(backend, first, *args)
        return prepare(launcher(backend), first, *args)

    return call


def distinct(*arguments: Any) -> Sequence[Any]:
    """Under the compiler, swaps a repeated tensor for a view of it.

    Dynamo refuses an autograd function that gets one tensor twice, as it does with tied weights.
    """
    if not torch.compiler.is_compiling():
        return arguments
    return [
        x.view_as(x) if isinstance(x, Tensor) and any(x is y for y in arguments[:index]) else x
        for index, x in enumerate(arguments)
    ]


def refuse_double_backward(op: str) -> None:
    """Called first in every backward, where gradients are enabled only under `create_graph`.

    `once_differentiable` is not enough: it stays silent when the upstream gradient is a constant,
    and a gradient penalty would then lose its second-order terms.
    """
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        raise RuntimeError(
            f"the fused {op} has no double backward (create_graph=True); "
            'run its forward under cdkernels.backend("reference")'
        )
