from collections.abc import Mapping

import numpy as np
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
