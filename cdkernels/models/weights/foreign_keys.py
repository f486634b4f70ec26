"""Recognises and renames the weights of other code bases' ResNets."""

import re
from pathlib import Path
from typing import Any

from torch import Tensor

from cdkernels._errors import InputError

Weights = dict[str, Tensor]
_LAYERS = ("layer1", "layer2", "layer3", "layer4")
# What follows the trunk in torchvision, torchreid, fast-reid, IDM and their relatives.
_HEADS = re.compile(
    r"(fc|classifier\w*|feat|feat_bn|bottleneck|heads|gap|idm\d)\.|pixel_(mean|std)$"
)


def _numbered_parts(weights: Weights) -> list[str]:
    """The children of a trunk that is an `nn.Sequential` named base."""
    return sorted({found[0] for key in weights if (found := re.match(r"base\.\d\.", key))})


def _renamed(weights: Weights, prefixes: dict[str, str]) -> Weights:
    def renamed(key: str) -> str:
        old = next((prefix for prefix in prefixes if key.startswith(prefix)), None)
        return key if old is None else prefixes[old] + key.removeprefix(old)

    return {renamed(key): value for key, value in weights.items()}


def with_named_stages(weights: Weights) -> Weights:
    """A whole network's keys as IDM has them. One that numbers its layers from 3 lacks the first ReLU."""
    parts = _numbered_parts(weights)
    if parts != [f"base.{index}." for index in (0, 1, 4, 5, 6, 7)]:
        return weights
    names = ("conv.conv1", "conv.bn1", *_LAYERS)
    return _renamed(weights, {part: f"{name}." for part, name in zip(parts, names, strict=True)})


def resnet_trunk(weights: Weights, file: Path) -> Weights:
    """A ResNet's own weights under torchvision's keys. Of a DSBN it keeps the target's."""
    if len(parts := _numbered_parts(weights)) == 6:
        names = ("conv1", "bn1", *_LAYERS)
        weights = _renamed(weights, {p: f"{name}." for p, name in zip(parts, names, strict=True)})
    weights = _renamed(weights, dict.fromkeys(("backbone.", "base.", "model.", "conv."), ""))
    if any(key.startswith("NL_") for key in weights):
        raise InputError(f"{file}: its ResNet has non-local blocks (NL_*), which ours lack")
    return {
        key.replace(".BN_T.", "."): value
        for key, value in weights.items()
        if not (_HEADS.match(key) or ".BN_S." in key or ".BN_mix." in key)
    }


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
