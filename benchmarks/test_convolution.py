"""The 3 x 3 convolutions of ResNet-50 at 256 x 128, channels-last. A GPU keeps cuDNN's."""

import pytest
import torch
from harness import assert_same_results, rivals, skip_unless_native

from cdkernels.ops.conv import convolve

SHAPES = [(64, 64, 32), (128, 32, 16), (256, 16, 8), (512, 8, 4)]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: "x".join(map(str, shape)))
def test_convolution(compare, shape, dtype):
    channels, dtype = shape[0], getattr(torch, dtype)
    skip_unless_native(dtype, "cpu")
    x, upstream, weight = (
        torch.randn(size).to(dtype, memory_format=torch.channels_last)
        for size in [(32, *shape), (32, *shape), (channels, channels, 3, 3)]
    )
    contenders = rivals(
        lambda: convolve(x, weight),
        [x.requires_grad_(), weight.requires_grad_()],
        upstream,
        baseline=lambda: torch.conv2d(x, weight, padding=1),
    )
    assert_same_results(contenders, 5e-6 if dtype is torch.float32 else torch.finfo(dtype).eps)
    compare(contenders)
