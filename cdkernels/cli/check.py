import argparse
import platform
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata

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

    def results(name: str, rows: torch.Tensor) -> tuple[torch.Tensor, float]:
        with cdkernels.backend(name):
            _, score = cdkernels.evaluate_retrieval(rows[:40], rows[40:], ids[:40], ids[40:])
            return cdkernels.pseudo_labels(rows, k1=10), score

    labels, score = results(backend, x.to(device))
    right_labels, right_score = results("reference", x)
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


def _run_checks(backend: str, device: str, variant: str) -> bool:
    """Prints the ops that were checked and what went wrong. Returns whether all passed."""
    ops: dict[str, None] = {}
    failures = []
    for name, check in _checks(backend, device):
        ops[name.split("-")[0]] = None
        try:
            failures += [f"  {name}: {problem}" for problem in check()]
        except Exception as error:  # a report should list every failure, not end at the first
            failures.append(f"  {name}: {error!r}")
    verdict = f"{backend} ({variant}): {'FAILED' if failures else 'ok'}: {', '.join(ops)}"
    print(verdict, *failures, sep="\n", flush=True)
    return not failures


def run(arguments: argparse.Namespace) -> int:
    print("\n".join(_describe_machine()), flush=True)
    passed = True
    for backend in _backends.BACKENDS:
        if reason := _why_not_run(backend):
            print(f"{backend}: not run: {reason}")
        elif backend == "cpu":
            for isa in _backends.supported_instruction_sets():
                with cdkernels.instruction_set(isa):
                    passed &= _run_checks(backend, "cpu", isa)
        else:
            device = "cuda" if backend != "reference" and torch.cuda.is_available() else "cpu"
            passed &= _run_checks(backend, device, device)
    return 0 if passed else 1
