"""Convolutions of common networks at 16 x 256 x 128, channels-last. A GPU keeps cuDNN's."""

import pytest
import torch
from harness import OURS, assert_same_results, forward_backward

from cdkernels.ops.conv import convolve, window_for

# inputs, outputs, the filters' side, stride, groups, height
LAYERS = {
    "3x3-64": (64, 64, 3, 1, 1, 64),
    "3x3-512": (512, 512, 3, 1, 1, 8),
    "3x3-36": (36, 36, 3, 1, 1, 32),
    "3x3-16": (16, 16, 3, 1, 1, 128),
    "3x3-grouped-512": (512, 512, 3, 1, 32, 16),
    "3x3-groups-of-4": (128, 128, 3, 1, 32, 64),
    "3x3-groups-of-8": (256, 256, 3, 1, 32, 32),
    "3x3-strided-256": (256, 256, 3, 2, 1, 32),
    "7x7-stem": (3, 64, 7, 2, 1, 256),
    "1x1-64-256": (64, 256, 1, 1, 1, 64),
    "1x1-1024-256": (1024, 256, 1, 1, 1, 16),
    "1x1-1024-256-relu": (1024, 256, 1, 1, 1, 16),  # half of its input is zero
    "1x1-16-96": (16, 96, 1, 1, 1, 128),
    "depthwise-3x3-144": (144, 144, 3, 1, 144, 64),
    "depthwise-5x5-672": (672, 672, 5, 1, 672, 16),
    "depthwise-9x9-120": (120, 120, 9, 1, 120, 16),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_convolution(compare, layer):
    """With the norm's statistics, where our kernel gathers them. The baseline is spared that work."""
    inputs, outputs, side, stride, groups, height = LAYERS[layer]
    x, weight = (
        torch.randn(size).to(memory_format=torch.channels_last).requires_grad_()
        for size in [(16, inputs, height, height // 2), (outputs, inputs // groups, side, side)]
    )
    if layer.endswith("relu"):
        x = x.detach().relu()
    leaves = [weight] if inputs == 3 else [x, weight]
    x.requires_grad_(inputs != 3)
    if (window := window_for(x, weight, None, [stride], [side // 2], groups)) is None:
        pytest.skip("torch's convolution serves on this processor")
    forms = {
        OURS: lambda: convolve(x, weight, None, window, gathers=True)[0],
        "eager": lambda: torch.conv2d(x, weight, None, stride, side // 2, 1, groups),
    }
    upstream = torch.randn_like(forms["eager"]())
    contenders = {name: forward_backward(form, leaves, upstream) for name, form in forms.items()}
    assert_same_results(contenders, 1e-5)
    compare(contenders)
