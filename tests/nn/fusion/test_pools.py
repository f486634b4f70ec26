"""Without gradients, a max pool runs in our kernel, and gives torch's bits and strides."""

import itertools

import pytest
import torch
from support import TARGETS, assert_identical, assert_near, needs_convolution_kernels, threads
from support.fusing import twins
from torch import nn

from cdkernels.nn.fusion import links, pools
from cdkernels.ops._fused import cpu_kernel

pytestmark = needs_convolution_kernels


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def taken(monkeypatch):
    """For each call of a max pool, whether the kernel took it."""
    answers = []

    def max_pooled(layer, x):
        answers.append((out := pools.max_pooled(layer, x)) is not None)
        return out

    monkeypatch.setattr(links, "max_pooled", max_pooled)
    return answers


def odd_map(*shape):
    values = torch.tensor([0.0, -0.0, -0.0, -1, -2, -torch.inf, -torch.inf, torch.inf, torch.nan])
    x = values[torch.randint(len(values), shape)]
    return x.where(torch.rand(shape) < 0.3, -torch.rand(shape)).to(
        memory_format=torch.channels_last
    )


@pytest.mark.parametrize("build", [target for target in TARGETS if target.isa], ids=str)
@pytest.mark.parametrize("shape", [(2, 3, 5, 4), (3, 37, 2, 9), (2, 64, 31, 18)], ids=str)
def test_every_square_window_has_the_bits_of_torch(build, shape, poisoned_outputs):
    x = odd_map(*shape)
    for side, stride, padding, rounds_up in itertools.product(
        (1, 2, 3, 5), (1, 2, 3, 7), (0, 1, 2), (False, True)
    ):
        layer = nn.MaxPool2d(side, stride, padding, ceil_mode=rounds_up)
        with build.active(), threads(3):
            got = pools.max_pooled(layer, x)
        try:
            want = layer(x)
        except RuntimeError:
            assert got is None
        else:
            assert got.stride() == want.stride()
            assert_identical((got, got.signbit()), (want, want.signbit()))


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": (2, 3)},
        {"kernel_size": torch.tensor(2)},
        {"kernel_size": 2, "stride": (1, 2)},
        {"kernel_size": 2, "stride": ()},
        {"kernel_size": 3, "padding": (1, 0)},
        {"kernel_size": 2, "dilation": 2},
        {"kernel_size": 2, "return_indices": True},
    ],
    ids=str,
)
def test_other_pools_stay_with_torch(options, taken):
    pair = twins(nn.Sequential(nn.Conv2d(3, 8, 1), nn.MaxPool2d(**options)))
    x = torch.randn(2, 3, 9, 8)
    torch.testing.assert_close(*(model(x) for model in pair))
    assert taken == [False]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("side", [2, (3, 3), 8])
def test_a_fused_model_uses_it_unseen(layout, side, taken):
    layers = nn.Conv2d(3, 20, 1), nn.BatchNorm2d(20), nn.ReLU(), nn.MaxPool2d(side)
    pair = twins(nn.Sequential(*layers).eval())
    x = torch.randn(2, 3, 9, 8).to(memory_format=layout)
    got, want = (model(x) for model in pair)
    assert_near(got, want)
    assert got.stride() == want.stride()
    with torch.enable_grad():
        assert pair[0](x).requires_grad
    assert taken == [True, False]


def test_the_raw_op_refuses_what_it_would_read_or_write_beyond():
    x, out = odd_map(2, 8, 6, 6), odd_map(2, 8, 3, 3)
    wrong = [
        (x, *window, out) for window in [(0, 2, 0), (2, 0, 0), (2, 2, -1), (2, 2, 2), (2, 3, 0)]
    ]
    wrong += [(x, 2**40, 2, 0, out), (x, 2, 2, 0, odd_map(2, 8, 3, 4))]
    for change in (torch.Tensor.contiguous, torch.Tensor.double, lambda t: t[:1], lambda t: t[0]):
        wrong += [(change(x), 2, 2, 0, out), (x, 2, 2, 0, change(out))]
    for arguments in wrong:
        with pytest.raises(RuntimeError, match="expected"):
            cpu_kernel("max_pool")(*arguments)
