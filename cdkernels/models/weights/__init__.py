from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from cdkernels._errors import InputError


def load_weights(network: nn.Module, weights: Mapping[str, Tensor], origin: object) -> None:
    """Loads every key, or names the first that does not fit."""
    wanted = network.state_dict()
    # Files from before PyTorch 0.4.1, torchvision's ImageNet weights among them, lack the counters.
    weights = {k: v for k, v in wanted.items() if k.endswith("num_batches_tracked")} | dict(weights)
    problems = [f"{key} is missing" for key in wanted if key not in weights]
    for key, value in weights.items():
        if key not in wanted:
            problems.append(f"{key} is not part of it")
        elif isinstance(wanted[key], Tensor) and np.shape(value) != wanted[key].shape:
            problems.append(f"{key} is {list(np.shape(value))}, not {list(wanted[key].shape)}")
    if problems:
        more = f", and {len(problems) - 1} more mismatches" if len(problems) > 1 else ""
        raise InputError(f"{origin}: does not fit the network: {problems[0]}{more}")
    network.load_state_dict(weights)


def the_one_trunk(candidates: dict[str, dict[str, Tensor]], origin: object) -> dict[str, Tensor]:
    """Chooses among a file's trunks, by their prefixes. Of MoCo's two, the query encoder is the one."""
    for prefix, trunk in candidates.items():
        if {"encoder_q", "base_encoder"} & set(prefix.split(".")):
            return trunk
    (first, trunk), *others = candidates.items()
    for prefix, other in others:
        if not all(torch.equal(trunk[key], other[key]) for key in trunk.keys() & other.keys()):
            raise InputError(
                f"{origin}: holds two trunks, under {first!r} and {prefix!r}; save the one that is meant "
                "in a file of its own"
            )
    return trunk


def under(prefix: str, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)
    }


def prefixes_of(key: str, weights: Mapping[str, Tensor]) -> list[str]:
    return [name.removesuffix(key) for name in weights if f".{name}".endswith(f".{key}")]
