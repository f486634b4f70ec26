"""The raw results of the benchmarks, as JSON, and their table."""

import json
import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

import torch

import cdkernels
from cdkernels import _backends


def machine():
    """All that two results must share to stand in one file."""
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


def save(file, rows):
    """Keeps the file's other rows if they are from the same machine and versions."""
    earlier = json.loads(file.read_text(encoding="utf-8")) if file.exists() else {}
    kept = earlier["rows"] if earlier.get("machine") == machine() else {}
    contents = {"machine": machine(), "rows": kept | rows}
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(contents, indent=1) + "\n", encoding="utf-8")


def duration(seconds):
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{seconds * scale:.{0 if seconds * scale >= 99.5 else 1}f} {unit}"


def times(ratio):
    return f"{ratio:.{2 if ratio < 1.995 else 1 if ratio < 19.95 else 0}f}x"


def _cells(name, row):
    seconds, peaks = dict(row["seconds"]), row["peak_bytes"]
    ours, floor = seconds.pop("ours"), seconds.pop("floor", None)
    ratios = {rival: times(time / ours) for rival, time in seconds.items()}
    mebibytes = {who: f"{size / 2**20:.0f}" for who, size in peaks.items()}
    return {
        "Benchmark": re.sub(r"\[cpu-?", "[", name).removesuffix("[]"),
        "Time": duration(ours),
        "vs eager": ratios.pop("eager", ""),
        "vs compiled": ratios.pop("compiled", ""),
        "Over floor": f"{ours / floor:.2f}" if floor else "",
        "MiB": mebibytes.get("ours", ""),
        "Eager's MiB": mebibytes.get("eager", ""),
        "Also": "; ".join(
            filter(None, [*(f"{r} vs {rival}" for rival, r in ratios.items()), row["note"]])
        ),
    }


def markdown(lines):
    """Each line maps columns to cells. A column that is empty throughout is left out."""
    columns = [column for column in lines[0] if any(line[column] for line in lines)]
    rows = [columns, ["---"] * len(columns), *([line[c] for c in columns] for line in lines)]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def table(rows):
    return markdown([_cells(name, row) for name, row in rows.items()])
