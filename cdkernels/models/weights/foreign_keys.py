"""Recognises and renames the weights of other code bases' ResNets."""

import re
from pathlib import Path
from typing import Any

from torch import Tensor

from cdkernels._errors import InputError
from cdkernels.models.weights import the_one_trunk, under

Weights = dict[str, Tensor]
_LAYERS = ("layer1", "layer2", "layer3", "layer4")


def _renamed(weights: Weights, prefixes: dict[str, str]) -> Weights:
    def renamed(key: str) -> str:
        old = next((prefix for prefix in prefixes if key.startswith(prefix)), None)
        return key if old is None else prefixes[old] + key.removeprefix(old)

    return {renamed(key): value for key, value in weights.items()}


def with_named_stages(weights: Weights) -> Weights:
    """A whole network's keys as IDM has them. One that numbers its layers from 3 lacks the first ReLU."""
    parts = [f"base.{index}." for index in (0, 1, 4, 5, 6, 7)]  # of an nn.Sequential named base
    if {found[0] for key in weights if (found := re.match(r"base\.\d\.", key))} != set(parts):
        return weights
    names = ("conv.conv1", "conv.bn1", *_LAYERS)
    return _renamed(weights, {part: f"{name}." for part, name in zip(parts, names, strict=True)})


def _prefixes_before(last_stage: str, weights: Weights) -> list[str]:
    found = (re.match(rf"(.*\.|){last_stage}\.0\.bn1\.", key) for key in weights)
    return sorted({match[1] for match in found if match})


def for_the_target(weights: Weights) -> Weights:
    """Each DSBN's target branch stands in its place."""
    return {
        key.replace(".BN_T.", "."): value
        for key, value in weights.items()
        if ".BN_S." not in key and ".BN_mix." not in key
    }


def resnet_trunk(weights: Weights, file: Path) -> Weights:
    """A ResNet's weights from under any prefix, with torchvision's keys."""
    if any(re.search(r"(^|\.)NL_", key) for key in weights):
        raise InputError(f"{file}: its ResNet has non-local blocks (NL_*), which ours lack")
    candidates = {}
    for prefix in _prefixes_before("layer4", weights):
        candidates[prefix] = _renamed(under(prefix, weights), {"conv.": ""})
    for prefix in _prefixes_before("[67]", weights):
        trunk = under(prefix, weights)  # an nn.Sequential, which numbers its parts
        numbers = sorted({key[:2] for key in trunk if re.match(r"[0-7]\.", key)})
        if len(numbers) == 6:
            names = (f"{name}." for name in ("conv1", "bn1", *_LAYERS))
            candidates[prefix] = _renamed(trunk, dict(zip(numbers, names, strict=True)))
    candidates = {
        prefix: {
            key: value for key, value in trunk.items() if re.match(r"(conv1|bn1|layer\d)\.", key)
        }
        for prefix, trunk in candidates.items()
    }
    return the_one_trunk(candidates, file) if candidates else weights


def infer_reid_architecture(weights: dict[str, Tensor]) -> dict[str, Any] | None:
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
