import torch

from cdkernels.ops._samples import Arguments, Sample
from cdkernels.ops.conv import convolve


def _sample(name: str, outputs: int, *shape: int) -> Sample:
    def build() -> Arguments:
        weight = torch.randn(outputs, shape[1], 3, 3)
        return {"x": torch.randn(shape), "weight": weight, "bias": torch.randn(outputs)}

    tensors = "x", "weight", "bias"
    return Sample(f"conv-{name}", convolve, build, tensors, tensors, cpu_only=True)


SAMPLES = [_sample("ragged-tiles", 48, 3, 32, 7, 5), _sample("one-pixel", 16, 2, 16, 1, 1)]
