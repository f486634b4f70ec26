"""Recognises the checkpoints of AGRA's authors, and loads face-recognition trunks."""

from typing import Any

import torch
from torch import Tensor, nn

from cdkernels._console import say
from cdkernels.data.image_set import EXPRESSIONS
from cdkernels.models.agra import AgraNetwork
from cdkernels.models.agra.trunks import TRUNKS
from cdkernels.models.weights import load_weights


def _keys(stages: dict[str, Any]) -> set[str]:
    return set(nn.ModuleDict(stages).state_dict())


def infer_agra_architecture(weights: dict[str, Tensor]) -> dict[str, Any] | None:
    """The network nearest to these keys, if they are those of AGRA's authors.

    Keys do not show whether a graph stage was switched off, so both are taken to be on.
    """
    if "output_layer.0.weight" not in weights or "fc.weight" not in weights:
        return None
    with torch.device("meta"):
        arch = min(TRUNKS, key=lambda name: len(_keys(TRUNKS[name]().stages) ^ set(weights)))
    count, centres = len(weights["fc.weight"]), weights.get("SourceMean.running_mean")
    plain = "gaussian" if "SourceMean.running_cov" in weights else "mean"
    bank = "cluster" if centres is not None and centres.dim() == 2 else plain
    # Their first stage updates the source's bank alone, and classifies every image as a source one.
    adapted = bool(weights.get("TargetMean.num_batches_tracked", 0))
    return {
        "create": {"arch": arch, "num_classes": count, "local": centres is not None, "bank": bank},
        "classes": list(EXPRESSIONS) if count == len(EXPRESSIONS) else list(map(str, range(count))),
        "adapted": adapted,
    }


def load_face_trunk(network: AgraNetwork, weights: dict[str, Tensor], file: str) -> None:
    stages = {name: getattr(network, name) for name in network.stage_names}
    units = [
        f"{name}.{k}"
        for name, stage in stages.items()
        if name != "input_layer"
        for k in range(len(stage))
    ]
    places = {f"body.{number}": unit for number, unit in enumerate(units)}
    trunk = {}
    for key, value in weights.items():
        unit = ".".join(key.split(".")[:2])
        if not key.startswith(("output_layer.", "classifier")):
            trunk[places.get(unit, unit) + key.removeprefix(unit)] = value
    load_weights(nn.ModuleDict(stages), trunk, file)
    say(f"{file}: loaded as a face-recognition trunk")
