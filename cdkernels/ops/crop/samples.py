import torch

from cdkernels.ops._samples import Arguments, Sample
from cdkernels.ops.crop import crop_landmarks


def _sample(name: str, *shape: int, size: int = 7, model_sized: bool = False) -> Sample:
    def build() -> Arguments:
        locations = torch.randint(-3, max(shape[2:]) + 3, (shape[0], 5, 2))
        locations[:1, 0] = torch.tensor([2**63 - 1, -(2**63)])
        return {"feature_map": torch.randn(shape), "locations": locations, "size": size}

    maps = ("feature_map",)
    return Sample(f"crop-{name}", crop_landmarks, build, maps, maps, model_sized=model_sized)


SAMPLES = [
    _sample("odd", 2, 23, 9, 11),
    _sample("even-size", 3, 3, 6, 4, size=4),
    _sample("one-cell", 3, 5, 1, 1),
    _sample("one-cell-patches", 3, 5, 3, 4, size=1),
    _sample("empty", 0, 4, 8, 8),
    _sample("agra", 16, 128, 28, 28, model_sized=True),
]
