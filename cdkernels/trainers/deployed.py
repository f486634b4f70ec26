"""Opens a checkpoint, ours or the authors', as a model that is ready to use."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from cdkernels._errors import InputError
from cdkernels.data.image_set import ImageSet
from cdkernels.models.weights import load_weights
from cdkernels.nn.fusion import install_all
from cdkernels.trainers.devices import resolve_device, warn_of_slow_precision
from cdkernels.trainers.features import Feed
from cdkernels.trainers.foreign_keys import with_named_stages
from cdkernels.trainers.method import Foreign, Method, Signature
from cdkernels.trainers.methods import METHODS, method_named
from cdkernels.trainers.settings import Settings
from cdkernels.trainers.storage import load_checkpoint, weights_in

DOMAINS = ("target", "source")


@dataclass(frozen=True)
class Deployed:
    """A trained network for one domain, in eval mode."""

    network: nn.Module
    method: Method
    settings: Settings
    signature: Signature
    digest: str  # of the weights and the domain: equal digests give comparable features
    dtype: torch.dtype  # of the convolutions

    @property
    def device(self) -> torch.device:
        return torch.device(self.settings.device)

    def apply(self, images: ImageSet, output: str = "features") -> Tensor:
        """One of the network's outputs for every image, on the host. The images are streamed."""

        def chosen(network: nn.Module, *inputs: Tensor) -> Tensor:
            results = network(*inputs)
            results = results if isinstance(results, tuple) else (results,)
            return results[self.signature.outputs.index(output)].cpu()

        return Feed(images, self.settings, "once").extract(self.network, chosen, dtype=self.dtype)


def _recognised(path: Path, weights: dict[str, Tensor]) -> tuple[Method, Foreign]:
    for method in map(method_named, METHODS):
        if foreign := method.recognise(with_named_stages(weights)):
            return method, foreign
    raise InputError(
        f"{path}: not a checkpoint of cdkernels, or of the authors of its methods. "
        "Another code base's ResNet can be the start of a run: train takes it as its weights"
    )


def _digest(weights: dict[str, Tensor], domain: str) -> str:
    """A thousand values of each tensor tell two models apart, and cost no time."""
    digest = hashlib.sha256(domain.encode())
    for tensor in filter(torch.is_tensor, weights.values()):
        digest.update(tensor.flatten()[:1000].double().numpy().tobytes())
    return digest.hexdigest()[:32]


def open_model(
    path: Path,
    device: str | torch.device = "auto",
    domain: str = "target",
    precision: str | torch.dtype = "float32",
) -> Deployed:
    if domain not in DOMAINS:
        raise InputError(f"`domain`: expected {' or '.join(DOMAINS)}, got {domain!r}")
    place, checkpoint = resolve_device(device), load_checkpoint(path)
    weights = weights_in(checkpoint)
    if "format_version" in checkpoint:
        method = method_named(checkpoint["method"])
        values, architecture = checkpoint["settings"], checkpoint["architecture"]
    else:
        method, (values, architecture, weights) = _recognised(path, weights)
    settings = method.settings.from_recipe(**values | {"device": place, "precision": precision})
    warn_of_slow_precision(place, settings.precision)
    with torch.random.fork_rng(devices=[]):
        network = method.rebuild(architecture)
    load_weights(network, weights, path)
    network = install_all(method.deploy(network, architecture, domain).eval().to(place))
    signature = method.signature(settings, architecture)
    dtype = getattr(torch, settings.precision)
    return Deployed(network, method, settings, signature, _digest(weights, domain), dtype)
