"""What `weights` starts a run from: a pretrained trunk, or the network of an earlier run."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor, nn

from cdkernels._errors import InputError
from cdkernels.inference.checkpoints import load_checkpoint
from cdkernels.inference.model import open_model
from cdkernels.inference.networks import EXPORTED
from cdkernels.models.backbones import Weights, is_backbone
from cdkernels.models.weights import load_weights
from cdkernels.models.weights.files import weights_in
from cdkernels.models.weights.pretrained import levels_of_weights, timm_configuration, trunk_weights

Network = TypeVar("Network", bound=nn.Module)
# These depend on a run's identities or domains, so a new run keeps its own.
_OWN_PARTS = re.compile(r"(idm\d|classifier|fc8|dropout)\.")


def _is_run(weights: str, contents: dict[str, Any]) -> bool:
    """Whether it is a run's folder, or one of its checkpoints."""
    is_folder = weights not in ("none", "imagenet") and Path(weights).is_dir()
    return is_folder or "format_version" in contents


def _contents(weights: str) -> dict[str, Any]:
    is_on_disk = weights not in ("none", "imagenet") and Path(weights).exists()
    return load_checkpoint(Path(weights)) if is_on_disk else {}


def _settings_in(contents: dict[str, Any]) -> dict[str, Any]:
    """Those of the run that wrote a checkpoint or an export."""
    return contents["settings"] if "format_version" in contents else getattr(contents, EXPORTED, {})


def check_position_grid(weights: str, arch: str, size: tuple[int, int]) -> None:
    """A run's position embeddings may be as many as those of another size, and would load unnoticed.

    From timm's own size they are resampled, if their number differs.
    """
    if not (arch.startswith("timm/") and (stored := _settings_in(contents := _contents(weights)))):
        return
    own, earlier = timm_configuration(arch), (stored["height"], stored["width"])
    has_grid = own.fixed_input_size and any(k.endswith(".pos_embed") for k in weights_in(contents))
    is_resampled = earlier == own.input_size[1:] and math.prod(earlier) != math.prod(size)
    if has_grid and earlier != size and not is_resampled:
        raise InputError(
            f"`weights`: {weights} has a position grid for images of {earlier[0]} x {earlier[1]}; set "
            "`height` and `width` to that size"
        )


def first_levels(weights: str, arch: str) -> dict[str, Any]:
    """The settings that give the first weights the input that they were trained on."""
    if not (stored := _settings_in(contents := _contents(weights))):
        return levels_of_weights(weights, arch, contents)
    return {name: stored[name] for name in ("normalization", "mean", "std") if name in stored}


def first_shape(weights: str, arch: str | None) -> dict[str, Any]:
    """The network and the input size of the run that gives the first weights, if one does."""
    stored = _settings_in(_contents(str(Path(weights).expanduser())))
    # Only IDM's authors add this suffix. Without it, every method knows the network.
    plain_arch = stored.get("arch", "").removesuffix("_idm")
    if not plain_arch or arch not in (None, stored["arch"], plain_arch):
        return {}
    shape = {"arch": plain_arch, "height": stored["height"], "width": stored["width"]}
    return shape | {"last_stride": stored.get("last_stride", 1)}


def _fits(key: str, earlier: Tensor, own: Tensor) -> bool:
    """A neck of another width is left behind. Any other mismatch is for `load_weights` to name."""
    return earlier.shape == own.shape or not key.startswith("feat")


def first_network(build: Callable[[Weights], Network], weights: str, arch: str) -> Network:
    """`build` takes a trunk's weights. An earlier run gives the parts that both have, or its trunk."""
    if not _is_run(weights, _contents(weights)):
        return build(trunk_weights(weights, arch))
    network, earlier = build(None), open_model(Path(weights), "cpu").network.state_dict()
    own = network.state_dict()
    optional = {key: value for key, value in own.items() if _OWN_PARTS.match(key) or key == "gap.p"}
    taken = {
        key: value
        for key, value in earlier.items()
        if key in own and not _OWN_PARTS.match(key) and _fits(key, value, own[key])
    }
    is_another_methods = bool(own.keys() - optional.keys() - taken.keys())
    if is_backbone(arch.removesuffix("_idm")) and is_another_methods:
        return build(trunk_weights(weights, arch))
    load_weights(network, optional | taken, "`weights`")
    return network
