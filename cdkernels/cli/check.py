import argparse
import contextlib
import platform
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from typing import Any

import numpy as np
import torch

import cdkernels
from cdkernels import _backends
from cdkernels.ops._samples import all_samples, check_sample

Check = Callable[[], list[str]]  # returns the mismatches


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def _describe_machine() -> Iterator[str]:
    yield f"cdkernels {cdkernels.__version__}, Python {platform.python_version()}, {platform.platform()}"
    installed = {d.name.lower(): d.version for d in metadata.distributions() if d.name}
    names = "triton", "numpy", "scipy", "scikit-learn", "faiss-cpu", "faiss-gpu"
    yield ", ".join(
        [f"torch {torch.__version__}", *(f"{n} {installed[n]}" for n in names if n in installed)]
    )
    vectors = torch.backends.cpu.get_cpu_capability()
    yield f"cpu: {platform.machine()}, {vectors}, {torch.get_num_threads()} threads"
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        yield f"cuda:{index}: {card.name}, sm_{card.major}{card.minor}, {card.total_memory >> 30} GiB"


def _why_not_run(backend: str) -> str | None:
    if reason := _backends.why_unavailable(backend):
        return reason
    runs_on_host = backend in ("reference", "cpu") or (
        backend == "triton" and _backends.INTERPRETED
    )
    return None if runs_on_host or torch.cuda.is_available() else "installed, but torch sees no GPU"


def _check_retrieval(backend: str, device: str) -> list[str]:
    ids = torch.arange(240) % 20
    noise = torch.randn(260, 48, generator=torch.Generator().manual_seed(0))
    x = torch.nn.functional.normalize(noise[240:][ids] + noise[:240])
    results = []
    for name, rows in ((backend, x.to(device)), ("reference", x)):
        with cdkernels.backend(name):
            labels = cdkernels.pseudo_labels(rows, k1=10).cpu()
            results.append(
                (labels, cdkernels.evaluate_retrieval(rows[:40], rows[40:], ids[:40], ids[40:])[1])
            )
    (labels, score), (right_labels, right_score) = results
    agree = {
        "pseudo-labels": torch.equal(labels, right_labels),
        "mAP": np.isclose(score, right_score),
    }
    return [f"{name}: not the reference's" for name, same in agree.items() if not same]


def _checks(backend: str, device: str) -> Iterator[tuple[str, Check]]:
    """Each Triton case is a compilation, so there an op gets only its first, most general sample."""
    seen = set()
    for sample in all_samples():
        op = sample.name.split("-")[0]
        if sample.model_sized or (backend == "triton" and (op in seen or sample.cpu_only)):
            continue
        if (backend == "cuda" and op not in ("dropout", "graph")) or (
            backend == "reference" and sample.oracle
        ):
            continue
        seen.add(op)
        cases = [
            (torch.float32, "contiguous"),
            (torch.bfloat16, "channels_last"),
            (torch.float16, "strided"),
        ]
        for dtype, layout in cases[: {"reference": 1, "triton": 2}.get(backend, 3)]:
            yield (
                f"{sample.name} {dtype} {layout}",
                partial(check_sample, sample, backend, device, dtype, layout),
            )
    if backend in ("cpu", "triton"):
        yield "retrieval", partial(_check_retrieval, backend, device)


def _failures(backend: str, device: str) -> tuple[list[str], list[str]]:
    """The ops that were checked, and what went wrong."""
    ops: dict[str, None] = {}
    failures = []
    for name, check in _checks(backend, device):
        ops[name.split("-")[0]] = None
        try:
            failures += [f"{name}: {problem}" for problem in check()]
        except Exception as error:  # a report should list every failure, not end at the first
            failures.append(f"{name}: {error!r}")
    return list(ops), failures


def run(arguments: argparse.Namespace) -> int:
    print("\n".join(_describe_machine()), flush=True)
    failed = False
    for backend in _backends.BACKENDS:
        if reason := _why_not_run(backend):
            print(f"{backend}: not run: {reason}")
            continue
        device = "cuda" if backend in ("triton", "cuda") and torch.cuda.is_available() else "cpu"
        for isa in _backends.supported_instruction_sets() if backend == "cpu" else [None]:
            chosen: Any = cdkernels.instruction_set(isa) if isa else contextlib.nullcontext()
            with chosen:
                ops, failures = _failures(backend, device)
            print(
                f"{backend} ({isa or device}): {'FAILED' if failures else 'ok'}: {', '.join(ops)}",
                flush=True,
            )
            for failure in failures:
                print(f"  {failure}")
            failed |= bool(failures)
    return int(failed)
