import torch
from torch import Tensor

from cdkernels.ops._samples import Arguments, Sample
from cdkernels.ops._tensors import memory_format, widened
from cdkernels.ops.conv import DIRECT, GROUPED, WINOGRAD, Window, convolve


def _convolved(x: Tensor, weight: Tensor, bias: Tensor, window: tuple[int, ...]) -> Tensor:
    """Only Winograd's algorithm takes 16 bits as they are."""
    out, _ = convolve(x if window[0] == WINOGRAD else widened(x), weight, bias, Window(*window))
    return out.to(x.dtype).contiguous(memory_format=memory_format(x))


def _sample(
    name: str, window: tuple[int, ...], outputs: int, *shape: int, groups: int = 1
) -> Sample:
    def build() -> Arguments:
        weight = torch.randn(outputs, shape[1] // groups, window[1], window[1])
        return {
            "x": torch.randn(shape),
            "weight": weight,
            "bias": torch.randn(outputs),
            "window": window,
        }

    tensors = "x", "weight", "bias"
    return Sample(f"conv-{name}", _convolved, build, tensors, tensors, cpu_only=True)


SAMPLES = [
    _sample("strided", (DIRECT, 3, 2, 1), 21, 2, 5, 7, 6),
    _sample("pointwise", (DIRECT, 1, 1, 0), 72, 3, 24, 5, 3),
    _sample("depthwise", (GROUPED, 5, 2, 2), 19, 2, 19, 7, 6, groups=19),
    _sample("grouped", (GROUPED, 3, 1, 1), 20, 2, 20, 7, 6, groups=5),
    _sample("ragged-tiles", (WINOGRAD, 3, 1, 1), 48, 3, 32, 7, 5),
    _sample("ragged-channels", (WINOGRAD, 3, 1, 1), 21, 2, 18, 5, 6),
]
