"""Joint training on several domains with Domain Guided Dropout."""

import json
import shutil
import statistics
from collections.abc import Callable

from torch import Tensor, nn

from cdkernels._errors import InputError
from cdkernels._files import atomic_file, write_text
from cdkernels.models.dgd import DgdNetwork
from cdkernels.trainers import processes, storage
from cdkernels.trainers.dgd.joint import JointSet
from cdkernels.trainers.dgd.pipelines import Pipelines, network_arguments, rebuild
from cdkernels.trainers.dgd.settings import PIPELINES, DgdSettings
from cdkernels.trainers.dgd.stages import retrieval_scores
from cdkernels.trainers.method import Architecture, Data, Scores
from cdkernels.trainers.pretrained import trunk_weights
from cdkernels.trainers.reid import RetrievalMethod, RetrievalTest
from cdkernels.trainers.run import Run

Results = dict[str, dict[str, dict[str, float]]]  # [pipeline][domain][measure]


def results_table(results: Results) -> str:
    domains = list(dict.fromkeys(domain for row in results.values() for domain in row))
    rows = [["mAP / single-shot rank-1, %", *domains]]
    for pipeline, row in results.items():
        pairs = [(100 * row[name]["mAP"], 100 * row[name]["single_shot_rank1"]) for name in domains]
        rows.append([pipeline, *(f"{mean_ap:.1f} / {rank1:.1f}" for mean_ap, rank1 in pairs)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)


def _write_summaries(run: Run, pipelines: Pipelines, results: Results) -> None:
    """The run's own checkpoint is a copy of the main pipeline's. The others stay in stages/."""
    if stage := pipelines.last_stage.get(pipelines.main):
        with (
            run.checkpoint_path(stage).open("rb") as saved,
            atomic_file(run.folder / storage.CHECKPOINT) as file,
        ):
            shutil.copyfileobj(saved, file)
    write_text(run.folder / "results.json", json.dumps(results, indent=2) + "\n")


class Dgd(RetrievalMethod[DgdSettings]):
    """Retrieval features are taken before the dropout, so one network serves every domain."""

    settings = DgdSettings

    def train(self, settings: DgdSettings, data: Data, open_run: Callable[[], Run]) -> Scores:
        weights = trunk_weights(settings.weights, settings.arch)
        DgdNetwork(**network_arguments(settings, 1), weights=weights)  # a wrong one fails here
        joint = JointSet(data["domain"], settings)

        run = open_run()
        pipelines = Pipelines(joint, run, settings, weights)
        for pipeline in pipelines.chosen:
            pipelines.train(pipeline)
        results = {name: pipelines.results[name] for name in PIPELINES if name in pipelines.results}
        processes.on_first(_write_summaries, run, pipelines, results)
        if pipelines.main not in results:
            return {}
        domains = results[pipelines.main].values()
        means = {key: statistics.fmean(row[key] for row in domains) for key in ("mAP", "rank1")}
        return {**means, "pipelines": results}

    def rebuild(self, architecture: Architecture) -> nn.Module:
        if not architecture:
            raise InputError(
                "this checkpoint holds a classifier for impact scores, not a whole network"
            )
        return rebuild(architecture)

    def score(
        self, test: RetrievalTest, query: Tensor, gallery: Tensor, rerank: bool | str
    ) -> Scores:
        return retrieval_scores(test, query, gallery, rerank)

    def export_weights(self, network: nn.Module) -> dict[str, Tensor]:
        state = network.state_dict()
        return {
            key: value for key, value in state.items() if not key.startswith(("fc8.", "dropout."))
        }

    def report(self, scores: Scores) -> str:
        return (
            results_table(scores["pipelines"]) if "pipelines" in scores else super().report(scores)
        )
