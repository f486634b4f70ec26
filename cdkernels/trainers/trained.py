"""A checkpoint as a model that is ready to use."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cdkernels._errors import InputError
from cdkernels.data.image_set import Domain
from cdkernels.trainers.methods import METHODS
from cdkernels.trainers.settings import resolve_device
from cdkernels.trainers.storage import load_checkpoint


class TrainedModel:
    def __init__(self, path: Path, device: str = "auto") -> None:
        checkpoint = load_checkpoint(path)
        if "format_version" not in checkpoint:
            raise InputError(f"{path}: not a cdkernels checkpoint")
        self.method = METHODS[checkpoint["method"]]
        self.settings = self.method.settings(**checkpoint["settings"])
        self.device = resolve_device(device)
        self.network = self.method.rebuild(checkpoint["architecture"]).eval().to(self.device)
        self.network.load_state_dict(checkpoint["state_dict"])

    def place(self, images: Tensor) -> Tensor:
        return images.to(self.device, memory_format=torch.channels_last)

    def evaluate(self, domain: Domain, rerank: bool) -> dict[str, Any]:
        return self.method.evaluate(self.network, self.place, self.settings, domain, rerank)
