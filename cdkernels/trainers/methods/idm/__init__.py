"""Unsupervised domain adaptation with IDM."""

from cdkernels.inference.evaluation import Scores
from cdkernels.trainers.loop import Run
from cdkernels.trainers.methods.idm.settings import IdmSettings
from cdkernels.trainers.methods.idm.stages import Adaptation, Task, WarmUp
from cdkernels.trainers.registry import Method
from cdkernels.trainers.settings import Data
from cdkernels.trainers.shared.reid import final_scores


def train(settings: IdmSettings, data: Data, run: Run) -> Scores:
    task = Task(settings, data, run)
    run.open(2 * (settings.warmup_iters + settings.epochs * settings.iters))
    if settings.warmup_iters:
        run.fit(WarmUp(task))
    return final_scores(run, run.fit(Adaptation(task)))


METHOD = Method(IdmSettings, train)
