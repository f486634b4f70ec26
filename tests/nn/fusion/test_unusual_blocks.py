"""Blocks and uses that are rare, and that a fused model must get right all the same."""

import copy

import pytest
import torch
from support import assert_identical, assert_near
from support.fusing import assert_same_function, results, twins
from support.live_memory import activation_bytes
from torch import nn
from torch.nn import functional
from torchvision.models import resnet18
from torchvision.ops import FrozenBatchNorm2d

import cdkernels

X = torch.randn(4, 8, 6, 5, generator=torch.Generator().manual_seed(0))


class Layers(nn.Module):
    def __init__(self, norm=nn.BatchNorm2d):
        super().__init__()
        self.first, self.second, self.bn = nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1), norm(8)


class AddsInPlace(Layers):
    def forward(self, x):
        added = x.mean((2, 3), keepdim=True)
        out = self.bn(self.first(x))
        out += added
        return self.second(out)


def test_saving_memory_sees_an_add_that_the_kernel_cannot_take():
    saving, plain = twins(AddsInPlace(), save_memory=True)
    assert_identical(
        results(copy.deepcopy(saving), X), results(cdkernels.fuse(copy.deepcopy(plain)), X)
    )
    assert_same_function(saving, plain, X)


class PerCamera(Layers):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.rand(3, 8) + 0.5)

    def forward(self, x, camera, shares_statistics):
        mean = self.bn.running_mean if shares_statistics else self.rows[camera]
        weight = self.rows[camera]
        return functional.batch_norm(self.first(x), mean, self.bn.running_var, weight)


@pytest.mark.parametrize("shares_statistics", [False, True])
def test_a_frozen_convolution_may_meet_another_norm_in_each_call(shares_statistics):
    pair = twins(PerCamera(), frozen=True)
    for camera in [0, 1, 2] * 5:
        assert_near(*(model(X, camera, shares_statistics) for model in pair))


class OverwritesTheNormsInput(Layers):
    def forward(self, x):
        x = self.first(x)
        x += self.second(self.act(self.bn(x)))
        return x


@pytest.mark.parametrize("activation", [nn.Identity, nn.ReLU, nn.SiLU])
def test_a_frozen_norm_keeps_no_input(activation):
    model = OverwritesTheNormsInput(FrozenBatchNorm2d)
    model.act = activation()
    model.bn.weight.uniform_(-2, 2)
    assert_same_function(*twins(model), X)


def test_frozen_norms_hold_no_more_than_torchs():
    pair = twins(resnet18(norm_layer=FrozenBatchNorm2d))
    ours, torchs = (activation_bytes(model, torch.randn(4, 3, 64, 64))[0] for model in pair)
    assert ours < 1.1 * torchs  # ours has a channels-last copy of the images


def test_a_stride_and_a_padding_may_be_set_to_numbers():
    model = AddsInPlace()
    model.first.stride, model.first.padding = 2, 0
    assert_same_function(*twins(model), X)


class HookedResidual(Layers):
    def forward(self, x):
        x = self.first(x)
        if x.requires_grad:
            x.register_hook(lambda grad: grad.view(4, -1).view_as(grad))
        return functional.relu(self.bn(self.second(x)) + x)


def test_a_residuals_gradient_has_its_layout():
    assert_same_function(*twins(HookedResidual()), X)


def test_batched_gradients_pass_a_convolution_and_are_refused_by_a_norm():
    def jacobian(model):
        return torch.autograd.functional.jacobian(
            lambda x: model(x).mean((0, 2, 3)), X, vectorize=True
        )

    assert_near(*map(jacobian, twins(nn.Sequential(nn.Conv2d(8, 4, 3), nn.Tanh()))))
    with pytest.raises(RuntimeError, match="no batched gradients"):
        jacobian(twins(AddsInPlace())[0])


class WideSkip(Layers):
    def forward(self, x):
        return self.act(x + self.bn(self.second(self.first(x))))


@torch.no_grad()
def test_autocast_narrows_a_prelu_after_a_wide_skip():
    model = WideSkip().eval()
    model.act = nn.PReLU()
    with torch.autocast("cpu"):
        assert [twin(X).dtype for twin in twins(model)] == [torch.bfloat16] * 2
