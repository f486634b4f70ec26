"""Builds the contenders of a benchmark and measures their memory."""

import ctypes
import functools
import re
import statistics
from pathlib import Path

import pytest
import torch

import cdkernels
from cdkernels import _backends
from cdkernels.inference.devices import convolves_natively

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
OURS = "cdkernels"
LAYOUTS = {"nchw": torch.contiguous_format, "nhwc": torch.channels_last}


def skip_unless_native(dtype, device):
    if not convolves_natively(dtype, device):
        pytest.skip(f"torch has no fast {dtype} convolution here, so nobody would run this rival")


def forward_backward(function, leaves, upstream=None):
    """A call that returns the outputs of function(), then the gradients of the leaves."""

    def step():
        outputs = function()
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        return (*outputs, *torch.autograd.grad(outputs, leaves, upstream))

    return step


def on_reference(step):
    return cdkernels.backend("reference")(step)


def on_cuda_cpp(step, device):
    """The CUDA C++ kernels as one more rival of the default, Triton, where they can run."""
    usable = device == "cuda" and _backends.why_unavailable("cuda") is None
    return {"cdkernels, CUDA C++": cdkernels.backend("cuda")(step)} if usable else {}


def rivals(function, leaves, upstream=None, baseline=None, **other_forms):
    """Ours, and each form of the baseline eager and compiled. The default is our reference back end."""
    torch.compiler.reset()
    contenders = {OURS: forward_backward(function, leaves, upstream)}
    for name, form in ({"": baseline or function} | other_forms).items():
        for mode, call in (("eager", form), ("compiled", torch.compile(form, dynamic=False))):
            label = f"{mode}, {name.replace('_', ' ')}" if name else mode
            step = forward_backward(call, leaves, upstream)
            # Entering the block takes 20 microseconds, which plain torch code must not be charged.
            contenders[label] = on_reference(step) if form is function else step
    return contenders


def headline(place, *values, **options):
    """A case that the plain command runs."""
    return pytest.param(*values, marks=pytest.mark.headline(place), **options)


def split_and_concatenate(layer, x, residual):
    """The authors' steps, on the layer's own BatchNorm children."""
    branches = list(layer.children())
    parts = x.split(layer.group_size or len(x) // 3)
    out = torch.cat([branches[3 * i // len(parts)](rows) for i, rows in enumerate(parts)])
    return torch.nn.functional.relu(out if residual is None else out + residual, inplace=True)


def copy_of(nbytes, device):
    """The floor of a streaming kernel: a clone that reads and writes `nbytes` in all."""
    source = torch.rand(max(nbytes // 8, 1), device=device)
    return source.clone


def assert_same_results(contenders, tolerance=1e-4, against="eager"):
    wanted = contenders[against]()
    for name, contender in contenders.items():
        for got, want in zip(contender(), wanted, strict=True):
            error = (got.float() - want.float()).norm() / want.float().norm().clamp(min=1e-20)
            assert error <= tolerance, name


@functools.cache
def _larger_than_a_gpus_cache():
    return torch.empty(256 << 20, dtype=torch.uint8, device="cuda")


def flush_gpu_cache():
    _larger_than_a_gpus_cache().zero_()
    torch.cuda.synchronize()


def busy_seconds(function, calls=3):
    """The time in which the GPU runs a call's kernels and copies. For the rest, it waits for the host."""

    def one_call():
        flush_gpu_cache()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            function()
            torch.cuda.synchronize()
        # These are the raw events. `profile.events()` would first build a tree of them.
        events = profile.profiler.kineto_results.events()
        on_device = (e for e in events if e.device_type() == torch.autograd.DeviceType.CUDA)
        return sum(e.duration_ns() for e in on_device if not e.is_user_annotation()) / 1e9

    return statistics.median(one_call() for _ in range(calls))


def _status_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def peak_bytes(function, device="cpu"):
    """The most memory that one call adds. On the CPU that is resident memory, C++ scratch too."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - before
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _status_bytes("VmRSS")
    function()
    return _status_bytes("VmHWM") - before
