"""Turns the rows of `--benchmark-json` into a table of speed-ups."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

import torch

import cdkernels
from cdkernels import _backends


def machine():
    text = Path("/proc/cpuinfo").read_text()
    model, family, number = (
        (re.search(rf"^{field}\s*: (.*)", text, re.MULTILINE) or ["", "?"])[1]
        for field in ("model name", "cpu family", "model")
    )
    return {
        "processor": f"{model} (family {family}, model {number})",
        "threads": torch.get_num_threads(),
        "instruction set": _backends.active_instruction_set(),
        "GPU": torch.cuda.get_device_name() if torch.cuda.is_available() else "none",
        "huge pages": "on" if os.environ.get("THP_MEM_ALLOC_ENABLE") == "1" else "off",
        "Python": platform.python_version(),
        "cdkernels": cdkernels.__version__,
        **{name: version(name) for name in ("torch", "torchvision", "timm")},
    }


def describe(facts):
    return "; ".join(f"{name}: {value}" for name, value in facts.items())


def duration(seconds):
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{seconds * scale:.{0 if seconds * scale >= 99.5 else 1}f} {unit}"


def times(ratio):
    return f"{ratio:.{2 if ratio < 1.995 else 1 if ratio < 19.95 else 0}f}x"


def is_baseline(contender):
    return not contender.startswith("cdkernels") and contender != "floor"


def cases(rows):
    """By (op, shape), and then by contender: its `extra_info` and its median `seconds`."""
    grouped = {}
    for row in rows:
        info = row["extra_info"] | {"seconds": row["stats"]["median"]}
        grouped.setdefault((info["op"], info["shape"]), {})[info["contender"]] = info
    return grouped


def fastest_baseline(case):
    baselines = [info for name, info in case.items() if is_baseline(name)]
    return min(baselines, key=lambda info: info["seconds"], default=None)


def _line(op, shape, case):
    ours, best = case["cdkernels"], fastest_baseline(case)
    others = [info for info in case.values() if info is not ours and info is not best]
    peaks = [info["peak_bytes"] for info in (ours, best) if info and info["peak_bytes"] is not None]
    ratios = [f"{info['contender']} {times(info['seconds'] / ours['seconds'])}" for info in others]
    # On a GPU, the floor and this column count the kernels alone, without the waits for the host.
    rivals = [info.get("busy_seconds") for name, info in case.items() if is_baseline(name)]
    busy = [ours["busy_seconds"], *sorted(rivals)[:1]] if "busy_seconds" in ours else []
    share = (ours["floor_seconds"] or 0) / ours.get("busy_seconds", ours["seconds"])
    return {
        "Op": op,
        "Shape": shape,
        "Time": duration(ours["seconds"]),
        "Speed-up": times(best["seconds"] / ours["seconds"]) if best else "",
        "Over": best["contender"] if best else "",
        "GPU busy": " vs ".join(map(duration, busy)),
        "Share of floor": f"{share:.0%}" if share else "",
        "MiB": " vs ".join(f"{peak / 2**20:.0f}" for peak in peaks),
        "Others' times, over ours": "; ".join(filter(None, [*ratios, ours["note"]])),
    }


def lines(rows):
    return [_line(*key, case) for key, case in cases(rows).items()]


def markdown(lines, padded=False):
    """Each line maps columns to cells. Empty columns are left out, and on a terminal the last one."""
    columns = [column for column in lines[0] if any(line[column] for line in lines)]
    columns = [column for column in columns if not (padded and column.startswith("Others"))]
    rows = [columns, ["---"] * len(columns), *([line[c] for c in columns] for line in lines)]
    widths = [max(map(len, cells)) * padded for cells in zip(*rows, strict=True)]
    return "".join(f"| {' | '.join(map(str.ljust, row, widths))} |\n" for row in rows)
