import itertools

import pytest
import torch
from harness import LAYOUTS, assert_same_results, copy_of, headline, rivals, split_and_concatenate

from cdkernels import DSBN1d_idm, DSBN2d_idm

# ResNet-50's maps for 64 + 64 + 64 images of 256 x 128: (shape, residual, group size).
CASES = {
    "512x16x8": ((192, 512, 16, 8), False, None),
    "512x16x8-groups": ((192, 512, 16, 8), False, 16),
    "64x64x32": ((192, 64, 64, 32), False, None),
    "128x32x16": ((192, 128, 32, 16), False, None),
    "256x16x8": ((192, 256, 16, 8), False, None),
    "256x64x32-residual": ((192, 256, 64, 32), True, None),
    "512x32x16-residual": ((192, 512, 32, 16), True, None),
    "1024x16x8-residual": ((192, 1024, 16, 8), True, None),
    "2048x16x8-residual": ((192, 2048, 16, 8), True, None),
    "neck": ((192, 2048), False, None),
}


@pytest.mark.parametrize(
    ("case", "layout"),
    [
        headline(5, *pair) if pair == ("512x16x8", "nhwc") else pair
        for pair in itertools.product(CASES, LAYOUTS)
        if pair != ("neck", "nhwc")
    ],
)
def test_dsbn(compare, device, case, layout):
    shape, with_residual, group_size = CASES[case]
    kind = DSBN2d_idm if len(shape) == 4 else DSBN1d_idm
    layer = kind(shape[1], relu=True, group_size=group_size).to(device)
    x, residual, upstream = (
        torch.empty(shape, device=device, memory_format=LAYOUTS[layout]).normal_() for _ in range(3)
    )
    maps = [x.requires_grad_(), *[residual.requires_grad_()] * with_residual]
    residual = residual if with_residual else None
    contenders = rivals(
        lambda: layer(x, residual),
        [*maps, *layer.parameters()],
        upstream,
        baseline=lambda: split_and_concatenate(layer, x, residual),
    )
    # Among millions of values a few lie within rounding of the ReLU's kink.
    assert_same_results(contenders, 5e-3)
    # A CPU can keep the second read of each direction in cache; a GPU cannot.
    passes = {"cpu": (5, 8), "cuda": (8, 12)}[device][with_residual]
    compare(contenders | {"floor": copy_of(passes * x.nbytes, device)}, device, rounds=7)
