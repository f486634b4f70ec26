"""Opens a checkpoint, ours or the authors', as a model that is ready to use."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cdkernels._errors import InputError
from cdkernels.models.weights import load_weights
from cdkernels.trainers import agra, idm
from cdkernels.trainers.features import Deployed
from cdkernels.trainers.methods import METHODS
from cdkernels.trainers.settings import resolve_device
from cdkernels.trainers.storage import load_checkpoint, weights_in


def _describe_foreign(path: Path, weights: dict[str, Tensor]) -> dict[str, Any]:
    """The entries that a checkpoint of ours would have. Inputs are those of the paper."""
    if architecture := idm.infer_architecture(weights):
        # A model that was saved without its classifier is as good for retrieval.
        neck = [
            len(v) for k, v in weights.items() if k.startswith("feat_bn.") and k.endswith("weight")
        ]
        weights.setdefault("classifier.weight", torch.empty(0, max(neck, default=0)))
        method = "idm"
    elif architecture := agra.infer_architecture(weights):
        method = "agra"
    else:
        raise InputError(f"{path}: not a checkpoint of cdkernels, or of IDM's or AGRA's authors")
    settings = {"recipe": "paper", "arch": architecture["create"]["arch"]}
    return {"method": method, "settings": settings, "architecture": architecture}


def open_model(path: Path, device: str = "auto", domain: str = "target") -> Deployed:
    checkpoint = load_checkpoint(path)
    weights = weights_in(checkpoint)
    if "format_version" not in checkpoint:
        checkpoint = _describe_foreign(path, weights)
    method, architecture = METHODS[checkpoint["method"]], checkpoint["architecture"]
    if not architecture:
        raise InputError(f"{path}: holds a classifier for impact scores, not a whole network")
    network = method.code.rebuild(architecture)
    load_weights(network, weights, path)
    place = resolve_device(device)
    return Deployed(
        method.code.deploy(network, architecture, domain).eval().to(place),
        method.settings.from_recipe(**checkpoint["settings"]),
        place,
        architecture.get("classes"),
    )
