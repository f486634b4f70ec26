"""Builds IDM's network from settings, from a checkpoint of ours, or from one of the authors'."""

import re
from pathlib import Path
from typing import Any

from torch import Tensor

from cdkernels._errors import InputError
from cdkernels.models.catalogue import create
from cdkernels.models.reid import ReidNetwork
from cdkernels.trainers.storage import load_checkpoint, weights_in


def split_domains(network: ReidNetwork, mix_at: int | None) -> None:
    try:
        network.split_domains(mix_at)
    except ValueError as error:
        raise InputError(f"--{error}") from error


def rebuild(architecture: dict[str, Any]) -> ReidNetwork:
    """The untrained network that a checkpoint's `architecture` describes."""
    network = create(**architecture["create"])
    if architecture["dsbn"]:
        split_domains(network, architecture["mix_at"])
    return network


def trunk_weights(choice: str, arch: str) -> dict[str, Tensor] | None:
    """What --weights names. For a ResNet, imagenet is torchvision's first set, as in the paper."""
    arch = arch.removesuffix("_idm")
    if choice == "none":
        return None
    if arch == "small" or (choice == "imagenet" and "ibn" in arch):
        cure = "none" if arch == "small" else "a file, such as resnet50_ibn_a.pth.tar"
        raise InputError(f"--weights {choice}: there are none to fetch for {arch}; give {cure}")
    if choice == "imagenet":
        choice = arch if arch.startswith("timm/") else f"timm/{arch}.tv_in1k"
    if Path(choice).exists() or not choice.startswith("timm/"):
        return weights_in(load_checkpoint(Path(choice)))
    import timm

    try:
        return timm.create_model(choice.removeprefix("timm/"), pretrained=True).state_dict()
    except Exception as error:  # the hub's client has many kinds
        raise InputError(
            f"--weights: cannot fetch {choice}; give a file, or none ({error})"
        ) from error


def infer_architecture(weights: dict[str, Tensor]) -> dict[str, Any] | None:
    """The network that has these keys, if they are those of IDM's authors."""
    if "conv.conv1.weight" not in weights:
        return None
    blocks = sum(bool(re.fullmatch(r"layer\d\.\d+\.conv1\.weight", key)) for key in weights)
    depth = 2 + blocks * (3 if "layer1.0.conv3.weight" in weights else 2)
    stages = ["layer1.", "layer2.", "layer3.", "layer4.", "feat_bn."]
    mixed = [
        k
        for k, s in enumerate(stages)
        if any(key.startswith(s) and ".BN_mix." in key for key in weights)
    ]
    arguments = {
        "arch": f"resnet_ibn{depth}a" if "layer1.0.bn1.IN.weight" in weights else f"resnet{depth}",
        "num_classes": len(weights.get("classifier.weight", ())),
        "idm": "idm1.adaptiveFC1.weight" in weights,
        "num_features": len(weights.get("feat.weight", ())),
    }
    dsbn = any(".BN_S." in key for key in weights)
    return {"create": arguments, "dsbn": dsbn, "mix_at": min(mixed, default=None)}
