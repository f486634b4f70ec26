import torch
from torch.nn.functional import normalize

from cdkernels.ops._samples import Arguments, Sample
from cdkernels.ops.centres import moved_centres


def _sample(
    name: str, rows: int, width: int, present: int, hard: bool = False, model_sized: bool = False
) -> Sample:
    def build() -> Arguments:
        return {
            "inputs": torch.randn(rows, width) * 3,
            "targets": torch.randint(present, (rows,)) * 2,
            "centres": normalize(torch.randn(2 * present, width)),
            "momentum": 0.2,
            "hard": hard,
        }

    return Sample(f"centres-{name}", moved_centres, build, ("inputs",), model_sized=model_sized)


SAMPLES = [
    _sample("odd", 13, 37, 4),
    _sample("hard", 13, 37, 4, hard=True),
    _sample("one-cluster", 5, 3, 1),
    _sample("empty", 0, 8, 2),
    _sample("paper", 256, 2048, 16, model_sized=True),
    _sample("paper-hard", 256, 2048, 16, hard=True, model_sized=True),
]
