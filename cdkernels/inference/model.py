"""Opens a checkpoint, ours or the authors', or a model of timm, ready to use."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cdkernels._console import say
from cdkernels._errors import InputError
from cdkernels._internals import state_stamp
from cdkernels.data.faces.geometry import check_landmarks
from cdkernels.data.image_set import ImageSet
from cdkernels.data.loading.face_preparation import FacePreparation
from cdkernels.data.loading.loader import ImageLoader, LoaderOptions
from cdkernels.data.loading.recipes import preparation_of
from cdkernels.inference.checkpoints import load_checkpoint
from cdkernels.inference.devices import resolve_device, warn_of_slow_precision
from cdkernels.inference.extraction import extract
from cdkernels.inference.networks import (
    NETWORKS,
    as_our_checkpoint,
    for_domain,
    pretrained_checkpoint,
)
from cdkernels.models.weights import load_weights
from cdkernels.models.weights.files import weights_in
from cdkernels.nn.fusion import frozen_copy, install_all
from cdkernels.retrieval._inputs import check_counts

DOMAINS, PRECISIONS = ("target", "source"), ("float32", "bfloat16", "float16")


def _first_values(x: Tensor) -> Tensor:
    """A view of the start of its memory, whatever its strides."""
    stored = x.untyped_storage().nbytes() // x.itemsize - int(x.storage_offset())
    return x.as_strided([min(16, stored)], [1])


class _FrozenCopy:
    """Knows whether it still stands for its network.

    Writes through `.data`, by a fused optimiser or by a norm's kernel do not show in a tensor's version.
    So it also watches the first values of each tensor.
    """

    def __init__(self, network: nn.Module) -> None:
        self.copy, self._stamp = frozen_copy(network), state_stamp(network)
        tensors = (
            x.detach() for x in (*network.parameters(), *network.buffers()) if x.is_floating_point()
        )
        self._watched = list(map(_first_values, tensors))
        self._as_copied = torch.cat(self._watched)

    def stands_for(self, network: nn.Module) -> bool:
        has_same_tensors = state_stamp(network) == self._stamp
        return has_same_tensors and torch.cat(self._watched).equal(self._as_copied)


@dataclass
class LoadedModel:
    """A trained network for one domain, in eval mode, and the way to prepare its input."""

    path: Path  # that it was opened from
    network: nn.Module
    loading: LoaderOptions
    digest: str  # of the stored weights and the domain: equal digests give comparable features
    dtype: torch.dtype  # of the convolutions
    settings: dict[str, Any]
    classes: list[str] | None = None  # a classifier's, for the columns of its logits

    def __post_init__(self) -> None:
        self._frozen: _FrozenCopy | None = None
        self._keys = list(state := self.network.state_dict())
        self._as_opened = _digest(state)

    @property
    def has_changed(self) -> bool:
        """Whether the user has given the network other weights than `digest` stands for."""
        state = self.network.state_dict()
        return _digest({key: state.get(key) for key in self._keys}) != self._as_opened

    @property
    def takes_landmarks(self) -> bool:
        return isinstance(self.loading.preparation, FacePreparation)

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("features",) if self.classes is None else ("features", "logits")

    def frozen(self) -> nn.Module:
        """A copy for inference. It is made anew when layers, hooks or weights have changed."""
        if self._frozen is None or not self._frozen.stands_for(self.network):
            self._frozen = _FrozenCopy(self.network)
        return self._frozen.copy

    def remark_on(self, origin: object, parts: Sequence[ImageSet]) -> None:
        if self.takes_landmarks:
            check_landmarks(origin, parts)

    def apply(self, images: ImageSet, output: str = "features") -> Tensor:
        """One of the network's outputs for every image, on the host. The images are streamed."""

        def chosen(network: nn.Module, *inputs: Tensor) -> Tensor:
            results = network(*inputs)
            results = results if isinstance(results, tuple) else (results,)
            return results[self.outputs.index(output)].cpu()

        loader = ImageLoader(images, self.loading, augment=False)
        return extract(loader, self.frozen(), chosen, dtype=self.dtype)


def _digest(weights: dict[str, Any], domain: str = "") -> str:
    """A thousand values of each tensor tell two models apart, and cost no time."""
    digest = hashlib.sha256(domain.encode())
    for tensor in filter(torch.is_tensor, weights.values()):
        digest.update(tensor.flatten()[:1000].cpu().double().numpy().tobytes())
    return digest.hexdigest()[:32]


def _other_size(settings: dict[str, Any], **sides: int | None) -> dict[str, int]:
    """The sides that were given, and differ from the model's own."""
    given = {name: side for name, side in sides.items() if side is not None}
    check_counts(least=1, **given)
    if any(side < 16 for side in given.values()):
        raise InputError(f"`height` and `width`: expected at least 16, got {min(given.values())}")
    return {name: side for name, side in given.items() if side != settings.get(name)}


@torch.inference_mode(False)  # or its weights would keep no count of their changes
def open_model(
    path: Path,
    device: str | torch.device = "auto",
    domain: str = "target",
    precision: str | torch.dtype = "float32",
    height: int | None = None,
    width: int | None = None,
) -> LoadedModel:
    if domain not in DOMAINS:
        raise InputError(f"`domain`: expected {' or '.join(DOMAINS)}, got {domain!r}")
    if (precision := str(precision).removeprefix("torch.").lower()) not in PRECISIONS:
        raise InputError(f"`precision`: expected one of {', '.join(PRECISIONS)}, got {precision!r}")
    place, is_foreign = resolve_device(device), True
    if path.as_posix().startswith("timm/") and not path.exists():
        checkpoint = pretrained_checkpoint(
            path.as_posix(), _other_size({}, height=height, width=width)
        )
    elif is_foreign := "format_version" not in (checkpoint := load_checkpoint(path)):
        checkpoint = as_our_checkpoint(path, checkpoint)
    settings, architecture = checkpoint["settings"], checkpoint["architecture"]
    other_size = _other_size(settings, height=height, width=width)
    if other_size and not is_foreign:
        raise InputError(
            f"`height` and `width`: {path} was trained at {settings['height']} x "
            f"{settings['width']}, and keeps that size"
        )
    settings = settings | other_size
    if is_foreign:
        say(
            f"{path}: using an input of {settings['height']} x {settings['width']} (`height`, `width`)"
        )
    try:
        preparation = preparation_of(settings)
        with torch.random.fork_rng(devices=[]):
            network = NETWORKS[checkpoint["method"]](architecture)
    except (KeyError, TypeError) as error:
        raise InputError(
            f"{path}: describes no method or network that we know ({error!r})"
        ) from error
    warn_of_slow_precision(place, precision)
    load_weights(network, weights := weights_in(checkpoint), path)
    return LoadedModel(
        path.absolute(),
        install_all(for_domain(network, architecture, domain).eval().to(place)),
        LoaderOptions(preparation, place, batch_size=settings.get("test_batch_size", 256)),
        _digest(weights, f"{domain}{other_size or checkpoint.get('size', '')}"),
        getattr(torch, precision),
        settings,
        architecture.get("classes"),
    )
