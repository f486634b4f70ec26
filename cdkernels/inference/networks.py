"""Rebuilds each method's network from a checkpoint, ours or its authors'."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cdkernels._errors import InputError
from cdkernels.models.agra import AgraNetwork, OneDomain
from cdkernels.models.agra.foreign_keys import infer_agra_architecture
from cdkernels.models.catalogue import contrast_network, idm_network, supervised_network
from cdkernels.models.dgd import dgd_network
from cdkernels.models.weights.files import weights_in
from cdkernels.models.weights.foreign_keys import infer_reid_architecture, with_named_stages
from cdkernels.models.weights.pretrained import timm_configuration, trunk_weights
from cdkernels.nn.dsbn.convert import convert_bn_idm

Architecture = dict[str, Any]  # plain values from which a network is rebuilt
# An exported state dict may have the authors' keys. This attribute marks it, and holds its settings.
EXPORTED = "cdkernels_settings"

# By the method that a checkpoint names: its untrained network.
NETWORKS: dict[str, Callable[[Architecture], nn.Module]] = {
    "idm": idm_network,
    "cluster-contrast": contrast_network,
    "supervised": supervised_network,
    "dgd": dgd_network,
    "agra": lambda architecture: AgraNetwork(**architecture["create"]),
}
_IMAGENET_LEVELS = {"normalization": "standard", "mean": (), "std": ()}
_AUTHORS_PERSONS = _IMAGENET_LEVELS | {"preprocessing": "pad-crop", "height": 256, "width": 128}
_AUTHORS_FACES = _IMAGENET_LEVELS | {"preprocessing": "zoom", "height": 112, "width": 112}


def as_our_checkpoint(path: Path, contents: dict[str, Any]) -> dict[str, Any]:
    """Describes a checkpoint of a method's authors as one of ours would."""
    if hasattr(contents, EXPORTED):
        raise InputError(
            f"{path}: an export does not say how its images are prepared; give its run"
        )
    weights = with_named_stages(weights_in(contents))
    if architecture := infer_agra_architecture(weights):
        own = {"arch": architecture["create"]["arch"], "swap_sides": False, "test_batch_size": 32}
        method, settings = "agra", _AUTHORS_FACES | own
    elif (architecture := infer_reid_architecture(weights)) is None:
        raise InputError(
            f"{path}: not a checkpoint of cdkernels, or of the authors of its methods. "
            "Another code base's ResNet can be the start of a run: train takes it as its weights"
        )
    elif "gap.p" in weights:  # with average pooling, Cluster Contrast's network is IDM's baseline
        method, settings = "cluster-contrast", _AUTHORS_PERSONS
        architecture = {"create": {"arch": architecture["create"]["arch"]}, "pooling": "gem"}
    else:
        method, settings = "idm", _AUTHORS_PERSONS
        # A model that was saved without its classifier is as good for retrieval.
        necks = [len(w) for key, w in weights.items() if re.fullmatch(r"feat_bn\..*weight", key)]
        weights = {"classifier.weight": torch.empty(0, max(necks, default=0))} | weights
    return {
        "method": method,
        "settings": settings,
        "architecture": architecture,
        "state_dict": weights,
    }


def pretrained_checkpoint(arch: str, size: dict[str, int]) -> dict[str, Any]:
    """Describes timm/NAME as a checkpoint of ours would. Its features are its pooled output."""
    own = timm_configuration(arch)
    size = dict(zip(("height", "width"), own.input_size[1:], strict=True)) | size
    settings = size | {"normalization": "standard", "mean": own.mean, "std": own.std}
    settings["preprocessing"] = "warp" if own.interpolation == "bilinear" else "pad-crop"
    architecture = {"create": {"arch": arch, **size}, "pooling": "average"}
    with torch.random.fork_rng(devices=[]):
        network = contrast_network(architecture, trunk_weights("imagenet", arch))
    return {
        "method": "cluster-contrast",
        "settings": settings,
        "architecture": architecture,
        "state_dict": network.state_dict(),
        "size": size,
    }


def for_domain(network: nn.Module, architecture: Architecture, domain: str) -> nn.Module:
    """The form that serves "source" or "target". An AGRA network that never adapted has one form."""
    if isinstance(network, AgraNetwork):
        return OneDomain(network, domain if architecture["adapted"] else "source")
    convert_bn_idm(network, use_target=domain == "target")
    return network


def inference_weights(network: nn.Module) -> dict[str, Tensor]:
    """The state dict without what only training used. A ResNet's keys become torchvision's."""
    state = (network.network if isinstance(network, OneDomain) else network).state_dict()
    for_training: tuple[str, ...] = "idm", "fc8.", "dropout."
    if not getattr(network, "gives_logits", False):
        for_training += ("classifier.",)
    if "trunk.conv.conv1.weight" in state:
        state = {key.removeprefix("trunk."): value for key, value in state.items()}
    stem = "conv." if "conv.conv1.weight" in state else ""
    return {
        key.removeprefix(stem): value
        for key, value in state.items()
        if not key.startswith(for_training)
    }
