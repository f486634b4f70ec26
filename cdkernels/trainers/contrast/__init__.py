"""Re-identification without any labels, by Cluster Contrast (Dai et al., ACCV 2022)."""

from collections.abc import Callable
from pathlib import Path

from torch import Tensor, nn

import cdkernels
from cdkernels.models.backbones import RESNETS, Weights
from cdkernels.models.catalogue import create
from cdkernels.models.reid import ReidNetwork
from cdkernels.models.weights import load_weights
from cdkernels.trainers.clustering import check_cameras
from cdkernels.trainers.contrast.settings import ContrastSettings
from cdkernels.trainers.contrast.stage import Contrast
from cdkernels.trainers.features import Feed
from cdkernels.trainers.idm.network import infer_architecture
from cdkernels.trainers.method import Architecture, Data, Foreign, Scores
from cdkernels.trainers.pretrained import trunk_weights
from cdkernels.trainers.reid import RetrievalMethod, final_scores, retrieval_weights, test_of
from cdkernels.trainers.run import Run, seed_part


def _network(architecture: Architecture, weights: Weights = None) -> ReidNetwork:
    network = create(**architecture["create"], num_classes=None, idm=False, weights=weights)
    if architecture["pooling"] == "gem" and architecture["create"]["arch"] in RESNETS:
        network.gap = cdkernels.GeneralizedMeanPooling()
    network.feat_bn.bias.requires_grad_(False)
    return network


def _first_network(architecture: Architecture, settings: ContrastSettings) -> ReidNetwork:
    if not Path(settings.weights).is_dir():
        return _network(architecture, trunk_weights(settings.weights, settings.arch))
    network, earlier = (
        _network(architecture),
        cdkernels.load(settings.weights, device="cpu").network,
    )
    state = {
        k: v for k, v in earlier.state_dict().items() if not k.startswith(("idm", "classifier."))
    }
    exponent = {k: v for k, v in network.state_dict().items() if k == "gap.p"}
    load_weights(network, exponent | state, "`weights`")
    return network


class ClusterContrast(RetrievalMethod[ContrastSettings]):
    settings = ContrastSettings

    def train(self, settings: ContrastSettings, data: Data, open_run: Callable[[], Run]) -> Scores:
        (target,) = data["target"]
        check_cameras(target, settings)
        sizes = {
            "height": settings.height,
            "width": settings.width,
            "group_size": settings.group_rows,
        }
        architecture = {"create": {"arch": settings.arch, **sizes}, "pooling": settings.pooling}
        seed_part(settings, "network")
        network = _first_network(architecture, settings)
        feed, test = Feed(target.split("train"), settings), test_of(target, settings)
        run = open_run()
        stage = Contrast(run, settings, run.place(network), architecture, feed, test)
        return final_scores(run.fit(stage))

    def rebuild(self, architecture: Architecture) -> nn.Module:
        return _network(architecture)

    def recognise(self, weights: dict[str, Tensor]) -> Foreign | None:
        """With average pooling, the authors' network is IDM's baseline."""
        if "gap.p" not in weights or (found := infer_architecture(weights)) is None:
            return None
        arch = found["create"]["arch"]
        architecture = {"create": {"arch": arch}, "pooling": "gem"}
        return Foreign({"recipe": "paper", "arch": arch}, architecture, weights)

    def export_weights(self, network: nn.Module) -> dict[str, Tensor]:
        return retrieval_weights(network)
