"""The `compare` fixture, and the Markdown table that ends a run."""

import os
from pathlib import Path

import pytest
import torch
from harness import DEVICES, peak_bytes

from cdkernels import _backends
from cdkernels._timing import median_seconds

ROWS = []


def pytest_addoption(parser):
    parser.addoption("--table", type=Path, help="also write the table of ratios to this file")
    parser.addoption("--warm-up-only", action="store_true", help="compile and check; time nothing")


@pytest.fixture(params=DEVICES)
def device(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def compare(benchmark, request):
    """Times {"ours": ..., "floor": ..., other rivals} in turns and adds a row to the table."""

    def run(contenders, device="cpu", rounds=9, warm_up=2, note=""):
        if request.config.getoption("--warm-up-only"):
            benchmark.pedantic(lambda: [contender() for contender in contenders.values()])
            return
        peaks = {}

        def measure_memory(name):
            peaks[name] = peak_bytes(contenders[name], device)

        seconds = median_seconds(contenders, rounds, warm_up)
        benchmark.pedantic(measure_memory, ("ours",))
        if "eager" in contenders:
            measure_memory("eager")
        benchmark.extra_info.update(seconds=seconds, peak_bytes=peaks, note=note)
        ROWS.append((request.node.name.removeprefix("test_"), seconds, peaks, note))

    return run


@pytest.fixture
def report(benchmark, request):
    """Adds a row for seconds that a benchmark has measured by itself."""

    def add(seconds, note="", peaks=None):
        benchmark.pedantic(benchmark.extra_info.update, kwargs={"seconds": seconds, "note": note})
        ROWS.append((request.node.name.removeprefix("test_"), seconds, peaks or {}, note))

    return add


@pytest.fixture
def measure_once(benchmark, request):
    """Time and peak memory of one long call that has no rival. Returns its result."""

    def run(function, device, note=str):
        results = []
        peak = benchmark.pedantic(peak_bytes, (lambda: results.append(function()), device))
        seconds = {"ours": benchmark.stats.stats.min}
        ROWS.append((request.node.name.removeprefix("test_"), seconds, {"ours": peak}, note()))
        return results[0]

    return run


def duration(seconds):
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{seconds * scale:.3g} {unit}"


def table():
    hardware = f"{torch.get_num_threads()} threads, {_backends.active_instruction_set()}"
    if "cuda" in DEVICES:
        hardware += f", {torch.cuda.get_device_name()}"
    pages = "on" if os.environ.get("THP_MEM_ALLOC_ENABLE") == "1" else "off"
    yield f"torch {torch.__version__}, {hardware}, THP_MEM_ALLOC_ENABLE {pages}"
    yield ""
    yield "| Benchmark | Ours | vs eager | vs compiled | Time over floor | Peak MiB (eager) | Also |"
    yield "|---|--:|--:|--:|--:|--:|---|"
    for name, seconds, peaks, note in ROWS:
        ours = seconds["ours"]
        ratios = {
            rival: f"{time / ours:.2f}x" for rival, time in seconds.items() if rival != "ours"
        }
        floor = f"{ours / seconds['floor']:.2f}" if ratios.pop("floor", None) else ""
        eager, compiled = ratios.pop("eager", ""), ratios.pop("compiled", "")
        memory = f"{peaks['ours'] / 2**20:.0f}" if peaks else ""
        memory += f" ({peaks['eager'] / 2**20:.0f})" if "eager" in peaks else ""
        also = "; ".join(filter(None, [*(f"{r} vs {rival}" for rival, r in ratios.items()), note]))
        yield f"| {name} | {duration(ours)} | {eager} | {compiled} | {floor} | {memory} | {also} |"


def pytest_terminal_summary(terminalreporter, config):
    if ROWS:
        text = "\n".join(table()) + "\n"
        terminalreporter.section("speed-ups (above 1, cdkernels is faster)")
        terminalreporter.write(text)
        if path := config.getoption("--table"):
            path.write_text(text, encoding="utf-8")
