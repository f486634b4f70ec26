"""Writes the tables of the README and of docs/benchmarks.md, and the chart, from benchmarks/results/.

Each file there is an output of `--benchmark-json`. A table stands between `<!-- NAME -->` and
`<!-- end -->`. NAME is `machine`, `summary`, or a pattern for the names of its ops.
"""

import json
import re
import statistics
from pathlib import Path

import matplotlib
import results
from matplotlib.figure import Figure

ROOT = Path(__file__).parent.parent
PAGES = ROOT / "README.md", ROOT / "docs" / "benchmarks.md"
CHART = ROOT / "docs" / "speedups.svg"

BETTER = "the best of eager and compiled"
# title: (a pattern for the op and its shape, what the fastest baseline is)
SUMMARY = {
    "IDM's pool and mix": ("idm ", BETTER),
    "Guided dropout": ("guided_dropout ", BETTER),
    "AGRA's graph stack": ("graph_stack ", BETTER),
    "Triplet mining against a memory": ("mining ", BETTER),
    "Domain-specific batch norm": ("dsbn ", BETTER),
    "Pseudo-labels, 12,936 x 2048": ("pseudo_labels ", "the dense steps"),
    "A training step of a fused model": ("fused_step ", "eager in its faster memory format"),
    "Inference of a frozen CNN": ("frozen_inference ", "ONNX Runtime"),
}


def runs():
    files = sorted((ROOT / "benchmarks" / "results").glob("*.json"))
    return [json.loads(file.read_text(encoding="utf-8")) for file in files]


def rows_like(pattern=""):
    rows = (row for run in runs() for row in run["benchmarks"])
    return [row for row in rows if re.match(pattern, "{op} {shape}".format(**row["extra_info"]))]


def speed_ups(title):
    cases = results.cases(rows_like(SUMMARY[title][0])).values()
    return sorted(results.fastest_baseline(c)["seconds"] / c["cdkernels"]["seconds"] for c in cases)


def summary():
    lines = []
    for title, (_, baseline) in SUMMARY.items():
        ratios = speed_ups(title)
        spread = f"{results.times(ratios[0])} to {results.times(ratios[-1])}, {len(ratios)} cases"
        line = {"Work": title, "Median": results.times(statistics.median(ratios))}
        lines.append(line | {"Range": spread if len(ratios) > 1 else "", "Against": baseline})
    return results.markdown(lines)


def _block(found):
    if found[1] == "machine":
        text = "".join(
            dict.fromkeys(results.describe(run["machine_info"]) + ".\n" for run in runs())
        )
    else:
        text = (
            summary()
            if found[1] == "summary"
            else results.markdown(results.lines(rows_like(found[1])))
        )
    return f"<!-- {found[1]} -->\n{text}<!-- end -->"


def published(page):
    text = page.read_text(encoding="utf-8")
    return re.sub(r"<!-- ([^\n]+) -->\n.*?<!-- end -->", _block, text, flags=re.DOTALL)


def chart_labels():
    return {
        title: f"{results.times(statistics.median(speed_ups(title)))} vs {baseline}"
        for title, (_, baseline) in SUMMARY.items()
    }


def draw_chart():
    figure = Figure(figsize=(8.5, 3.2), layout="constrained")
    axes, ticks = figure.subplots(), [0.5, 1, 2, 5, 10, 20, 50]
    for place, (title, label) in enumerate(chart_labels().items()):
        ratios = speed_ups(title)
        axes.plot([ratios[0], ratios[-1]], [place] * 2, color="C0", linewidth=5, alpha=0.35)
        axes.plot(statistics.median(ratios), place, "o", color="C0")
        axes.text(1.15 * ratios[-1], place, label, va="center", fontsize="small")
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set(xscale="log", xlim=(0.5, 400), xlabel="speed-up on two CPU cores: median and range")
    axes.set_xticks(ticks, ticks)
    axes.set_yticks(range(len(SUMMARY)), SUMMARY)
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure.savefig(CHART, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(published(page), encoding="utf-8")
    draw_chart()
