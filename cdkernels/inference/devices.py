import os
import warnings

import torch

from cdkernels._errors import InputError
from cdkernels._internals import has_onednn_for


def resolve_device(name: str | torch.device) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda" and "LOCAL_RANK" in os.environ:
        name = f"cuda:{os.environ['LOCAL_RANK']}"
    try:
        if torch.device(name).type == "mps":
            raise InputError(
                f"`device` {name}: Apple's GPUs are not supported, because cdkernels needs float64 "
                "and copies images from a second thread; use cpu"
            )
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise InputError(f"`device` {name}: {str(error).splitlines()[0]}") from error


def convolves_natively(dtype: torch.dtype, device_type: str) -> bool:
    """Without oneDNN, torch's 16-bit convolutions on a CPU take ten times float32's time or more."""
    return device_type != "cpu" or dtype == torch.float32 or has_onednn_for(dtype)


def warn_of_slow_precision(device: torch.device, precision: str) -> None:
    if not convolves_natively(getattr(torch, precision), device.type):
        warnings.warn(
            f"torch has no fast {precision} convolutions on this processor: "
            "`precision` float32 is several times faster here",
            stacklevel=2,
        )
