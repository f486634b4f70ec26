from typing import Any

import torch
from torch import Tensor

from cdkernels.ops._samples import Arguments, Sample
from cdkernels.ops.augment import augment_windows


def _augmented_like(like: Tensor, **arguments: Any) -> Tensor:
    """The op has no floating-point input, so `like` carries the dtype and layout under test."""
    layout = torch.channels_last if like.stride(1) == 1 else torch.contiguous_format
    return augment_windows(**arguments, dtype=like.dtype, memory_format=layout)


def _sample(
    name: str,
    outputs: int,
    *source: int,
    seeded: bool = True,
    model_sized: bool = False,
    **options: Any,
) -> Sample:
    def build() -> Arguments:
        return {
            "like": torch.zeros(2, 3, 2, 2),
            "images": torch.randint(256, (5, *source, 3), dtype=torch.uint8),
            "rows": torch.randint(5, (outputs,)),
            "seeds": torch.randint(-(2**63), 2**63 - 1, (outputs,)) if seeded else None,
            "mean": (0.485, 0.456, 0.406),
            "std": (0.229, 0.224, 0.225),
            "pad": 3,
            "flip": 0.5,
            "erase": 0.7,
        } | options

    return Sample(f"augment-{name}", _augmented_like, build, ("like",), model_sized=model_sized)


SAMPLES = [
    _sample("odd", 9, 13, 37),
    _sample("plain", 3, 6, 16, seeded=False),
    _sample("several-runs", 2, 70, 48, erase=1.0),
    _sample("all-padding", 12, 4, 3, pad=9),
    _sample("one-pixel", 4, 1, 1, pad=0, erase=1.0),
    _sample("one-line", 6, 1, 40, pad=0, erase=1.0),
    _sample("window", 8, 20, 27, pad=0, erase=0.0, size=(12, 19), bgr=True),
    _sample("central-window", 2, 20, 27, seeded=False, size=(12, 19)),
    _sample("empty", 0, 4, 4),
    _sample("people", 130, 256, 128, pad=10, model_sized=True),
]
