"""Builds IDM's network from a checkpoint of ours, or from one of the authors'."""

import re
from typing import Any

from torch import Tensor

from cdkernels.models.catalogue import create
from cdkernels.models.reid import ReidNetwork


def rebuild(architecture: dict[str, Any]) -> ReidNetwork:
    """The untrained network that a checkpoint's `architecture` describes."""
    network = create(**architecture["create"])
    if architecture["dsbn"]:
        network.split_domains(architecture["mix_at"])
    return network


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
