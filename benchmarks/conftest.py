"""The `compare` fixture, and the Markdown table that ends a run."""

from pathlib import Path

import pytest
import results
import torch
from harness import DEVICES, peak_bytes

from cdkernels._timing import median_seconds

ROWS = {}


def add_row(request, seconds, peaks, note):
    name = request.node.name.removeprefix("test_")
    rounded = {contender: float(f"{time:.4g}") for contender, time in seconds.items()}
    ROWS[name] = {"seconds": rounded, "peak_bytes": peaks, "note": note}
    if path := request.config.getoption("--results"):
        results.save(path, ROWS)


def pytest_addoption(parser):
    parser.addoption("--table", type=Path, help="also write the table of ratios to this file")
    parser.addoption("--results", type=Path, help="add each raw result to this JSON file")
    parser.addoption("--warm-up-only", action="store_true", help="compile and check; time nothing")


@pytest.fixture(params=DEVICES)
def device(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def compare(benchmark, request):
    """Times {"ours": ..., "floor": ..., other rivals} in turns and adds a row to the table."""

    def run(contenders, device="cpu", rounds=9, warm_up=2, note="", lead_in=False):
        if request.config.getoption("--warm-up-only"):
            benchmark.pedantic(lambda: [contender() for contender in contenders.values()])
            return
        peaks = {}

        def measure_memory(name):
            peaks[name] = peak_bytes(contenders[name], device)

        seconds = median_seconds(contenders, rounds, warm_up, lead_in)
        benchmark.pedantic(measure_memory, ("ours",))
        if "eager" in contenders:
            measure_memory("eager")
        benchmark.extra_info.update(seconds=seconds, peak_bytes=peaks, note=note)
        add_row(request, seconds, peaks, note)

    return run


@pytest.fixture
def report(benchmark, request):
    """Adds a row for seconds that a benchmark has measured by itself."""

    def add(seconds, note="", peaks=None):
        benchmark.pedantic(benchmark.extra_info.update, kwargs={"seconds": seconds, "note": note})
        add_row(request, seconds, peaks or {}, note)

    return add


@pytest.fixture
def measure_once(benchmark, request):
    """Time and peak memory of one long call that has no rival. Returns its result."""

    def run(function, device, note=str):
        returned = []
        peak = benchmark.pedantic(peak_bytes, (lambda: returned.append(function()), device))
        seconds = {"ours": benchmark.stats.stats.min}
        add_row(request, seconds, {"ours": peak}, note())
        return returned[0]

    return run


def pytest_terminal_summary(terminalreporter, config):
    if not ROWS:
        return
    text = f"{results.describe(results.machine())}\n\n{results.table(ROWS)}"
    terminalreporter.section("speed-ups (above 1, cdkernels is faster)")
    terminalreporter.write(text)
    if path := config.getoption("--table"):
        path.write_text(text, encoding="utf-8")
        results.save(path.with_suffix(".json"), ROWS)
