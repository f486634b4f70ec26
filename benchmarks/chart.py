"""Draws the README's chart from the first table of docs/benchmarks.md."""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"

table = re.search(
    r"(^\|.*\n)+", (DOCS / "benchmarks.md").read_text(encoding="utf-8"), re.MULTILINE
)[0]
rows = [[cell.strip() for cell in line.split("|")[1:4]] for line in table.splitlines()[2:]]
figure = Figure(figsize=(8, 3.8), layout="constrained")
axes = figure.subplots()
bars = axes.barh(
    [name for name, _, _ in rows], [float(ratio[:-1]) for _, ratio, _ in rows], log=True, left=0
)
axes.bar_label(bars, [f"{ratio} {rival}" for _, ratio, rival in rows], padding=4, fontsize="small")
axes.set(xlim=(1, 1000), xlabel="speed-up on two CPU cores")
axes.set_xticks([1, 2, 5, 10, 20, 50, 100], [1, 2, 5, 10, 20, 50, 100])
axes.minorticks_off()
axes.invert_yaxis()
axes.spines[["top", "right"]].set_visible(False)
with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
    figure.savefig(DOCS / "speedups.svg", metadata={"Date": None, "Creator": None})
