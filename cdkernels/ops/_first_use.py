"""Compares each op with the reference when it first meets a GPU, so a wrong kernel cannot train.

The comparison runs in a thread of its own. That leaves behind all that torch keeps per thread: grad
mode, autocast, saved-tensor hooks, dispatch modes, the current stream and the compiler's frame hook.
"""

import contextlib
import functools
import hashlib
import importlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

import torch

from cdkernels import _backends
from cdkernels._files import cache_folder
from cdkernels.ops._samples import check_sample

# From the back end, the device and the dtype to the mismatches.
Comparison = Callable[[str, torch.device, torch.dtype], list[str]]

DRIVER_VERSION = Path("/proc/driver/nvidia/version")
PACKAGE = Path(__file__).parent.parent

_passed: set[tuple[str, int, str, torch.device, torch.dtype]] = set()
_one_at_a_time = threading.Lock()
_this_thread = threading.local()


def needs_check(device: torch.device) -> bool:
    """The CPU kernels are tested on CPUs, but no GPU kernel has been tested on every card."""
    return device.type == "cuda"


def compare_samples(
    op: str, variant: int, backend: str, device: torch.device, dtype: torch.dtype
) -> list[str]:
    """Takes the variant's first sample of each function in an op's folder, and a map in both layouts."""
    listed = importlib.import_module(f"cdkernels.ops.{op}.samples").SAMPLES
    samples = [sample for sample in listed if sample.variant == variant]
    problems = []
    for sample in {sample.op: sample for sample in reversed(samples)}.values():
        for layout in sample.layouts()[:-1]:
            found = check_sample(sample, backend, str(device), dtype, layout)
            problems += [f"{sample.name}, {layout}, {problem}" for problem in found]
    return problems


@functools.cache
def _software_digest() -> str:
    """Of the versions and of our own code, which an editable install changes under one version."""
    digest = hashlib.sha256(f"{torch.__version__} {torch.version.cuda}".encode())
    for name in metadata.packages_distributions().get("triton", []):
        digest.update(metadata.version(name).encode())
    sources = [*PACKAGE.glob("ops/**/*.py"), *PACKAGE.glob("retrieval/**/*.py")]
    for file in sorted([*sources, *PACKAGE.glob("_cuda_kernels*")]):
        digest.update(file.read_bytes())
    return digest.hexdigest()


def describe_device(device: torch.device) -> str | None:
    """The card and its driver, or None where the driver's version is unknown."""
    if not DRIVER_VERSION.exists():
        return None
    card = torch.cuda.get_device_properties(device)
    return f"{card.name} {card.uuid} {DRIVER_VERSION.read_text()}"


def _record_of(
    op: str, variant: int, backend: str, device: torch.device, dtype: torch.dtype
) -> Path | None:
    """The empty file that stands for a pass."""
    if (hardware := describe_device(device)) is None:
        return None
    key = f"{op} {variant} {backend} {dtype} {hardware} {_software_digest()}"
    return cache_folder() / "checked" / hashlib.sha256(key.encode()).hexdigest()[:32]


@contextlib.contextmanager
def _default_settings(device: torch.device) -> Iterator[None]:
    """Sets aside what the caller has chosen for the whole process, and keeps the random state."""
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        if is_gpu := device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            if mode := torch.cuda.get_sync_debug_mode():
                stack.callback(torch.cuda.set_sync_debug_mode, mode)
                torch.cuda.set_sync_debug_mode(0)
        stack.enter_context(torch.random.fork_rng([device] if is_gpu else []))
        yield


def _compare_apart(
    compare: Comparison, backend: str, device: torch.device, dtype: torch.dtype
) -> list[str]:
    _this_thread.is_checking = True
    # The caller may be autograd's own thread for this device, which could not serve our backward.
    in_this_thread = torch.autograd.set_multithreading_enabled(False)
    with in_this_thread, _backends.unseen_by_other_threads(), _default_settings(device):
        return compare(backend, device, dtype)


def _must_wait(device: torch.device) -> bool:
    """A capture allows no wait for the device, and the ops would take a compilation for their own."""
    is_capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    return is_capturing or torch.compiler.is_compiling() or hasattr(_this_thread, "is_checking")


def check_on_first_use(
    op: str,
    backend: str,
    device: torch.device,
    dtype: torch.dtype,
    compare: Comparison | None = None,
    variant: int = 0,
) -> bool:
    """Raises if the op's kernels are wrong on this device. False means: ask again at the next call."""
    dtype = dtype if dtype in _backends.FUSED_DTYPES else torch.float32
    if not needs_check(device) or (key := (op, variant, backend, device, dtype)) in _passed:
        return True
    if _must_wait(device):
        return False
    with _one_at_a_time:
        record = _record_of(*key)
        if key not in _passed and not (record and record.exists()):
            compare = compare or functools.partial(compare_samples, op, variant)
            with ThreadPoolExecutor(1) as thread:
                problems = thread.submit(_compare_apart, compare, backend, device, dtype).result()
            if problems:
                raise RuntimeError(
                    f"the {backend} kernels of {op} differ from the reference on {device} in {dtype} "
                    f"({problems[0]}). `cdkernels check` lists every mismatch; please report its "
                    "output. To go on without the kernels, set CDKERNELS_BACKEND=reference."
                )
            if record:
                with contextlib.suppress(
                    OSError
                ):  # without the file, the next process checks again
                    record.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                    record.parent.mkdir(exist_ok=True)
                    record.touch()
        _passed.add(key)
    return True
