"""Gives each contender a row of pytest-benchmark's table, and ends the run with the speed-ups.

A contender whose name starts with "cdkernels" is ours, and every other one is a baseline. The one
named "floor" is no implementation of the op, so it is kept beside the rows and not among them.
"""

import copy
import functools
import os
import statistics

# Our kernels ask for huge pages by themselves, so the baselines must get them too. torch reads this
# at its first allocation.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

import pytest
import results
import torch
from harness import DEVICE, OURS, busy_seconds, flush_gpu_cache, peak_bytes

from cdkernels._timing import timed_rounds

ROWS = []  # in the form of --benchmark-json's


def pytest_addoption(parser):
    parser.addoption("--sweeps", action="store_true", help="also run the long sweeps")


def pytest_collection_modifyitems(config, items):
    """The plain command runs the tests that are marked `headline`, in the order of their marks."""

    def place(item):
        mark = item.get_closest_marker("headline")
        return mark.args[0] if mark else float("inf")

    items.sort(key=place)
    if not config.getoption("--sweeps"):
        long = [
            item
            for item in items
            if "compare" in item.fixturenames or "record" in item.fixturenames
        ]
        long = [item for item in long if not item.get_closest_marker("headline")]
        config.hook.pytest_deselected(items=long)
        items[:] = [item for item in items if item not in long]


@pytest.fixture
def device():
    torch.manual_seed(0)
    return DEVICE


@pytest.fixture
def record(benchmark, request):
    """Adds rows from each contender's seconds, one value for each round."""

    def add(samples, peaks=None, note="", busy=None):
        busy = busy or {}
        floor = statistics.median(samples.pop("floor")) if "floor" in samples else None
        floor = busy.get("floor", floor)
        op, _, shape = request.node.name.removeprefix("test_").removesuffix("]").partition("[")
        for contender, seconds in samples.items():
            # pytest-benchmark times one function in a test. To interleave several, we time them
            # ourselves and give each a copy of the fixture, for which it has no public way.
            row = copy.copy(benchmark)
            row.name = f"test_{op}[{shape}{'-' * bool(shape)}{contender}]"
            row.fullname = f"{request.node.parent.nodeid}::{row.name}"
            row.group = f"{op} {shape}".strip()
            row.extra_info = {"op": op, "shape": shape, "contender": contender, "note": note}
            row.extra_info |= {"floor_seconds": floor, "peak_bytes": (peaks or {}).get(contender)}
            row.extra_info |= {"busy_seconds": busy[contender]} if busy else {}
            stats = row._make_stats(1)
            for value in seconds:
                stats.update(value)
            ROWS.append({"extra_info": row.extra_info, "stats": {"median": stats.stats.median}})
        terminal = request.config.pluginmanager.get_plugin("terminalreporter")
        line = results.lines(ROWS[-len(samples) :])[0]
        terminal.write_line(f"{op} {shape}: {line['Time']}  {line['Speed-up']}")

    benchmark._mode = "rows"  # the fixture itself stays unused, and would warn of that
    return add


@pytest.fixture
def compare(benchmark, record):
    """Times {OURS: ..., "floor": ..., baselines} in turns. The caller has checked their results.

    With `lead_in`, an untimed call starts each turn. A step that takes gigabytes then finds the pages
    that it freed itself, as in a training loop, and not those that the contender before it left.
    """

    def run(
        contenders, device="cpu", rounds=9, warm_up=2, note="", lead_in=False, measures_memory=True
    ):
        def before(contender):
            if lead_in:
                contender()
            if device == "cuda":
                flush_gpu_cache()

        if benchmark.disabled:
            return
        if device == "cuda" and warm_up:  # such calls are short there, and the host's time varies
            rounds *= 3
        samples = timed_rounds(
            contenders, rounds, warm_up, before if lead_in or device == "cuda" else None
        )
        baselines = [name for name in samples if results.is_baseline(name)]
        best = sorted(baselines, key=lambda name: statistics.median(samples[name]))[:1]
        measured = (OURS, *best) if measures_memory else ()
        peaks = {name: peak_bytes(contenders[name], device) for name in measured}
        is_short_on_gpu = device == "cuda" and min(samples[OURS]) < 0.25
        busy = {name: busy_seconds(call) for name, call in contenders.items() if is_short_on_gpu}
        record(samples, peaks, note, busy)

    return run


@pytest.fixture
def measure_once(record):
    """Times one long call of each function, with its peak memory. `check` gets their results.

    It raises if they are wrong, so that nothing is recorded, and may return a note.
    """

    def run(contenders, device, check):
        outcomes, peaks = {}, {}

        def measured(name):
            peaks[name] = peak_bytes(lambda: outcomes.update({name: contenders[name]()}), device)

        calls = {name: functools.partial(measured, name) for name in contenders}
        samples = timed_rounds(calls, rounds=1, warm_up=0)
        record(samples, peaks, check(outcomes) or "")

    return run


def pytest_benchmark_update_machine_info(machine_info):
    machine_info.clear()
    machine_info.update(results.machine())


def pytest_benchmark_update_json(output_json):
    for row in output_json["benchmarks"]:
        row["stats"].pop("data", None)


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter):
    if ROWS:
        terminalreporter.section(
            "speed-ups over the fastest baseline (above 1, cdkernels is faster)"
        )
        terminalreporter.write(f"{results.describe(results.machine())}\n\n")
        terminalreporter.write(results.markdown(results.lines(ROWS), padded=True))
