"""Which implementation runs an op: the forced one, or else the best for the tensor."""

import contextlib
import importlib.util
import os
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

from cdkernels import _native

BACKENDS = ("reference", "cpu", "triton", "cuda")
INSTRUCTION_SETS = ("portable", "avx2", "avx512")  # in the order of Isa in csrc/common/runtime.h
FUSED_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

_CURES = {
    "cpu": "Install a C++20 compiler, then reinstall cdkernels",
    "triton": "Install the Triton release that matches your torch",
    "cuda": "Install an nvcc of the same major version as torch's CUDA, then reinstall cdkernels",
}
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

# Process-wide, like torch's own back-end flags, so that DataParallel's threads see it.
_forced: str | None = os.environ.get("CDKERNELS_BACKEND") or None
_warned: set[str] = set()


def why_unavailable(name: str) -> str | None:
    """The reason that a back end cannot run in this process, or None."""
    if name not in BACKENDS:
        raise ValueError(f"expected a back end among {', '.join(BACKENDS)}, got {name!r}")
    if name == "reference":
        return None
    if name == "cpu":
        return _native.load_ops("_cpu_kernels")
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    return _native.load_ops("_cuda_kernels") if name == "cuda" else None


def _require(name: str) -> None:
    if reason := why_unavailable(name):
        raise RuntimeError(f"the {name} back end is unavailable: {reason}. {_CURES[name]}.")


@contextlib.contextmanager
def backend(name: str | None) -> Iterator[None]:
    """Forces `"reference"`, `"cpu"`, `"triton"` or `"cuda"` for the ops called inside.

    A forced back end raises where it cannot run. None restores the automatic choice. Backward
    always uses the back end that forward used.
    """
    global _forced
    if name is not None:
        _require(name)
    previous, _forced = _forced, name
    try:
        yield
    finally:
        _forced = previous


_resolved: dict[tuple[str | None, str, torch.dtype], str] = {}


def _resolve(forced: str | None, device: str, dtype: torch.dtype) -> str:
    key = forced, device, dtype
    if key not in _resolved:
        _resolved[key] = _check_forced(forced, device, dtype) if forced else _best(device, dtype)
    return _resolved[key]


# What torch.compiler.assume_constant_result sets. Calling that would import the whole compiler.
_resolve._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _check_forced(name: str, device: str, dtype: torch.dtype) -> str:
    _require(name)
    if name == "reference":
        return name
    devices = {"cpu": ["cpu"], "cuda": ["cuda"], "triton": ["cuda"] + ["cpu"] * INTERPRETED}[name]
    if device not in devices:
        hint = " (TRITON_INTERPRET=1 runs it on CPU tensors)" if name == "triton" else ""
        raise RuntimeError(f"the {name} back end expects {devices[0]} tensors, got {device}{hint}")
    if dtype not in FUSED_DTYPES:
        raise TypeError(f"the {name} back end expects float32, bfloat16 or float16, got {dtype}")
    return name


def _best(device: str, dtype: torch.dtype) -> str:
    name = {"cpu": "cpu", "cuda": "triton"}.get(device)
    if name is None or dtype not in FUSED_DTYPES:
        return "reference"
    reason = why_unavailable(name)
    if reason is None:
        return name
    if name not in _warned:
        _warned.add(name)
        warnings.warn(
            f"cdkernels is using its slower reference back end: {reason}. {_CURES[name]}.",
            RuntimeWarning,
            stacklevel=2,
        )
    return "reference"


def active_backend(x: Tensor) -> str:
    """The name of the back end that an op would use for `x` now."""
    return _resolve(_forced, x.device.type, x.dtype)


def select(x: Tensor, *, has_cuda: bool = False) -> str:
    """The back end for one op. An op without CUDA C++ uses Triton when `cuda` is forced."""
    # Making `x.device` and its `type` takes a few microseconds, which the smallest ops notice.
    name = _resolve(_forced, "cpu" if x.is_cpu else x.device.type, x.dtype)
    return "triton" if name == "cuda" and not has_cuda else name


def host_backend() -> str:
    """The back end for work that stays on the host whichever GPU back end is forced."""
    return _resolve(_forced if _forced in ("reference", "cpu") else None, "cpu", torch.float32)


def supported_instruction_sets() -> tuple[str, ...]:
    _require("cpu")
    return INSTRUCTION_SETS[: torch.ops.cdkernels_cpu.best_instruction_set() + 1]


def active_instruction_set() -> str:
    _require("cpu")
    return INSTRUCTION_SETS[torch.ops.cdkernels_cpu.get_instruction_set()]


def _set_instruction_set(name: str) -> None:
    supported = supported_instruction_sets()
    if name not in supported:
        raise ValueError(
            f"expected an instruction set that this processor runs ({', '.join(supported)}), "
            f"got {name!r}"
        )
    torch.ops.cdkernels_cpu.set_instruction_set(supported.index(name))


@contextlib.contextmanager
def instruction_set(name: str) -> Iterator[None]:
    """Makes the `cpu` back end use its `"portable"`, `"avx2"` or `"avx512"` build inside."""
    previous = active_instruction_set()
    _set_instruction_set(name)
    try:
        yield
    finally:
        _set_instruction_set(previous)


if os.environ.get("CDKERNELS_ISA"):
    _set_instruction_set(os.environ["CDKERNELS_ISA"])
