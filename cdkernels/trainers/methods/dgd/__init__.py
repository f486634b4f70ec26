"""Joint training on several domains with Domain Guided Dropout."""

import json
import shutil
import statistics

from cdkernels import _distributed
from cdkernels._console import say
from cdkernels._files import atomic_file, write_text
from cdkernels.inference.evaluation import Scores
from cdkernels.models.weights.files import CHECKPOINT
from cdkernels.trainers.loop import Run
from cdkernels.trainers.methods.dgd.joint import JointSet
from cdkernels.trainers.methods.dgd.pipelines import Pipelines, new_network
from cdkernels.trainers.methods.dgd.settings import PIPELINES, DgdSettings
from cdkernels.trainers.registry import Method
from cdkernels.trainers.settings import Data

Results = dict[str, dict[str, dict[str, float]]]  # [pipeline][domain][measure]


def _write_summaries(run: Run, pipelines: Pipelines, results: Results) -> None:
    """The run's own checkpoint is a copy of the main pipeline's. The others stay in stages/."""
    if stage := pipelines.last_stage.get(pipelines.main):
        with (
            run.checkpoint_path(stage).open("rb") as saved,
            atomic_file(run.folder / CHECKPOINT) as file,
        ):
            shutil.copyfileobj(saved, file)
    write_text(run.folder / "results.json", json.dumps(results, indent=2) + "\n")


def train(settings: DgdSettings, data: Data, run: Run) -> Scores:
    # Wrong weights should fail before the images are read.
    new_network(settings, 1, run.first_weights())
    pipelines = Pipelines(JointSet(data["domain"], settings), run)
    run.open(pipelines.planned_steps())
    # The first stage gives the starting scores, which should be those of the run's own model.
    comes_last = "" if pipelines.main == "individually" else "individually"
    for pipeline in sorted(pipelines.chosen, key=lambda name: name == comes_last):
        pipelines.train(pipeline)
    if pipelines.main == "individually":
        stage = pipelines.last_stage["individually"].name
        say(f"{CHECKPOINT} holds {stage}; stages/ has each domain's model")
    results = {name: pipelines.results[name] for name in PIPELINES if name in pipelines.results}
    _distributed.on_rank_zero(_write_summaries, run, pipelines, results)
    if pipelines.main not in results:
        return {}
    domains = results[pipelines.main].values()
    means = {key: statistics.fmean(row[key] for row in domains) for key in ("mAP", "rank1")}
    return {**means, "pipelines": results}


METHOD = Method(DgdSettings, train)
