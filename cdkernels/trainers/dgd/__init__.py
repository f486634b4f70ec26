"""Joint training on several domains with Domain Guided Dropout."""

import json
import shutil
import statistics
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from cdkernels._console import say
from cdkernels._files import atomic_file, write_text
from cdkernels.data import read_domain
from cdkernels.data.image_set import Domain
from cdkernels.trainers import processes, storage
from cdkernels.trainers.dgd.joint import JointSet
from cdkernels.trainers.dgd.pipelines import Pipelines
from cdkernels.trainers.dgd.pipelines import rebuild as rebuild
from cdkernels.trainers.dgd.plots import plot_score_correlation, plot_sorted_scores
from cdkernels.trainers.dgd.settings import PIPELINES, DgdSettings
from cdkernels.trainers.dgd.stages import retrieval_scores
from cdkernels.trainers.features import Deployed, RetrievalTest
from cdkernels.trainers.plots import plot_history
from cdkernels.trainers.run import Run

Results = dict[str, dict[str, dict[str, float]]]


def results_table(results: Results) -> str:
    domains = list(dict.fromkeys(domain for row in results.values() for domain in row))
    rows = [["mAP / single-shot rank-1, %", *domains]]
    for pipeline, row in results.items():
        rows.append(
            [
                pipeline,
                *(
                    f"{100 * row[d]['mAP']:.1f} / {100 * row[d]['single_shot_rank1']:.1f}"
                    for d in domains
                ),
            ]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)


def _write_summaries(
    run: Run, pipelines: Pipelines, main: str | None, results: Results, scores: np.ndarray | None
) -> None:
    out, names = run.folder, [member.name for member in pipelines.data.members]
    if main is not None:
        best = run.checkpoint_path(pipelines.last_stage[main])
        with best.open("rb") as saved, atomic_file(out / storage.CHECKPOINT) as file:
            shutil.copyfileobj(saved, file)
    if scores is not None:
        plot_sorted_scores(out / "impact_scores.png", scores, names)
        plot_score_correlation(out / "score_correlation.png", scores, names)
    if joint := [record for record in run.history if record["stage"] in ("jstl", main)]:
        plot_history(
            out / "history.png", joint, {"Loss": ["loss"], "mAP": [f"{n}/mAP" for n in names]}
        )
    write_text(out / "results.json", json.dumps(results, indent=2) + "\n")


def train(settings: DgdSettings, out: Path, resume: bool) -> dict[str, Any]:
    data = JointSet([read_domain(path) for path in settings.domain], settings)
    for member in data.members:
        if member.test is None:
            say(
                f"{member.name} has no labelled query and gallery, so it trains but cannot be scored"
            )
    run = Run(out, settings, resume)
    pipelines = Pipelines(data, run, settings)
    for pipeline in PIPELINES:
        if {pipeline, "all"} & set(settings.pipeline):
            pipelines.train(pipeline)

    # The run's own checkpoint is the best model for all domains. The others stay in stages/.
    trained = pipelines.last_stage
    main = next(
        (p for p in ("jstl+dgd", "jstl+dropout", "jstl", "individually") if p in trained), None
    )
    results = {p: pipelines.results[p] for p in PIPELINES if p in pipelines.results}
    scores = pipelines.scores("jstl").cpu().numpy() if "jstl+dgd" in trained else None
    processes.on_first(_write_summaries, run, pipelines, main, results, scores)
    if main not in results:
        return {}
    test = next(m.test for m in trained[main].members if m.test is not None)
    processes.on_first(
        test.plot, out / "neighbours.png", *test.features(trained[main].network.eval(), run.place)
    )
    means = {
        key: statistics.fmean(row[key] for row in results[main].values())
        for key in ("mAP", "rank1")
    }
    return means | {"pipelines": results, "report": results_table(results)}


def deploy(network: nn.Module, architecture: dict[str, Any], domain: str) -> nn.Module:
    """Retrieval features are taken before the dropout, so one network serves every domain."""
    return network


def evaluate(model: Deployed, domain: Domain, rerank: bool, plot: Path | None) -> dict[str, float]:
    test = RetrievalTest(domain, model.settings)
    features = test.features(model.network, model.place)
    if plot:
        test.plot(plot, *features)
    return retrieval_scores(test, *features, rerank)
