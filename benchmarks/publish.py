"""Writes the tables of the README and of docs/benchmarks.md, and the chart, from benchmarks/results/.

A table stands between `<!-- NAME -->` and `<!-- end -->`. NAME is `machine`, `summary`, `headlines`,
or a results file and a pattern for the names of its rows.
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

BETTER = "the better of eager and compiled", ("eager", "compiled")
EAGER = "eager", ("eager",)
# title: (the rows' pattern, the baseline's name, the rivals of which the fastest counts)
SUMMARY = {
    "A step of a fused model": (r"fuse_", *EAGER),
    "Pseudo-labels, 12,936 x 2048": (r"pseudo_labels_12936", "the dense steps", ("dense steps",)),
    "A whole epoch of IDM": (r"resnet18_epoch", "a plain PyTorch epoch", ("eager",)),
    "Augmentation": (r"augment_images", "torchvision's loader", ("torchvision",)),
    "Feature extraction": (r"resnet50_extraction", "torchvision", ("torchvision",)),
    "3 x 3 convolution, float32": (r"convolution.*float32", *BETTER),
    "IDM mixing": (r"idm\[", *BETTER),
    "Domain-specific batch norm": (r"dsbn\[", *BETTER),
    "Triplet mining": (r"mining\[", *BETTER),
    "Guided dropout": (r"stochastic_dropout", *BETTER),
    "Graph stack": (r"graph_stack", *BETTER),
}


def load(name):
    return json.loads(
        (ROOT / "benchmarks" / "results" / f"{name}.json").read_text(encoding="utf-8")
    )


def rows_like(pattern, file="cpu"):
    return {name: row for name, row in load(file)["rows"].items() if re.match(pattern, name)}


def speed_ups(title):
    pattern, _, rivals = SUMMARY[title]
    timings = [row["seconds"] for row in rows_like(pattern).values()]
    return sorted(min(seconds[rival] for rival in rivals) / seconds["ours"] for seconds in timings)


def summary():
    lines = []
    for title, (_, baseline, _) in SUMMARY.items():
        ratios = speed_ups(title)
        spread = f"{results.times(ratios[0])} to {results.times(ratios[-1])}, {len(ratios)} cases"
        line = {"Work": title, "Median": results.times(statistics.median(ratios))}
        lines.append(line | {"Range": spread if len(ratios) > 1 else "", "Against": baseline})
    return results.markdown(lines)


def headlines():
    """What the README's first screen promises."""
    (fused,) = rows_like(r"fuse_resnet50\[cpu-float32").values()
    held = float(re.search(r"save_memory holds ([\d.]+)", fused["note"])[1])
    (large,) = rows_like(r"pseudo_labels_at_scale\[cpu-32621").values()
    step, labels, epoch = (speed_ups(title) for title in list(SUMMARY)[:3])
    return (
        f"- **`fuse`** takes {1 - held:.0%} off ResNet-50's saved activations with `save_memory`. Without "
        f"it, a step is\n  {results.times(step[0])} to {results.times(step[-1])} eager's speed.\n"
        f"- **Pseudo-labels** are {results.times(labels[0])} as fast as the dense steps, and need "
        f"{large['peak_bytes']['ours'] / 2**20:.0f} MiB at MSMT17's size.\n"
        f"- **A whole epoch** is {results.times(epoch[0])} as fast as plain PyTorch, "
        "from JPEG files to scores.\n"
    )


def _block(found):
    name = found[1]
    if name == "machine":
        text = results.describe(load("cpu")["machine"]) + ".\n"
    elif name in ("summary", "headlines"):
        text = summary() if name == "summary" else headlines()
    else:
        file, pattern = name.split(" ", 1)
        text = results.table(rows_like(pattern, file))
    return f"<!-- {name} -->\n{text}<!-- end -->"


def published(page):
    text = page.read_text(encoding="utf-8")
    return re.sub(r"<!-- ([^\n]+) -->\n.*?<!-- end -->", _block, text, flags=re.DOTALL)


def chart_labels():
    return {
        title: f"{results.times(statistics.median(speed_ups(title)))} vs {baseline}"
        for title, (_, baseline, _) in SUMMARY.items()
    }


def draw_chart():
    figure = Figure(figsize=(8.5, 4), layout="constrained")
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
