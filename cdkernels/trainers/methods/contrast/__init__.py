"""Re-identification without any labels, by Cluster Contrast (Dai et al., ACCV 2022)."""

from functools import partial

from cdkernels.data.loading.loader import ImageLoader
from cdkernels.inference.evaluation import Scores
from cdkernels.models.catalogue import contrast_network
from cdkernels.trainers.first_weights import first_network
from cdkernels.trainers.loop import Run
from cdkernels.trainers.methods.contrast.settings import ContrastSettings
from cdkernels.trainers.methods.contrast.stage import Contrast
from cdkernels.trainers.registry import Method
from cdkernels.trainers.settings import Data
from cdkernels.trainers.shared.clustering import cameras_of
from cdkernels.trainers.shared.reid import final_scores, retrieval_test_of


def train(settings: ContrastSettings, data: Data, run: Run) -> Scores:
    (target,) = data["target"]
    cameras = cameras_of(target, settings)
    architecture = {"create": settings.network_options, "pooling": settings.pooling}
    run.reseed("network")
    network = first_network(
        partial(contrast_network, architecture), run.first_weights(), settings.arch
    )
    loader = ImageLoader(target.split("train"), settings.loading)
    test = retrieval_test_of(target, settings)
    run.open()
    stage = Contrast(run, settings, run.place(network), architecture, loader, cameras, test)
    return final_scores(run.fit(stage))


METHOD = Method(ContrastSettings, train)
