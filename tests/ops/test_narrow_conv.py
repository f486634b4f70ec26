"""oneDNN gets these layers' gradients wrong in channels-last, which is our choice and not the user's."""

import copy

import pytest
import timm
import torch
from support import assert_all_near, assert_near, gradients
from torch import nn

import cdkernels
from cdkernels.models.trunks.timm_models import probed_trunk

X = torch.randn(16, 3, 64, 32, generator=torch.Generator().manual_seed(0))


class OwnForward(nn.Conv2d):
    def forward(self, x):
        return nn.functional.conv2d(x, self.weight, self.bias, self.stride)


def gradients_of(model, x, **options):
    out = model(x)
    upstream = torch.linspace(-1, 2, out.numel()).view(out.shape).to(out)
    return torch.autograd.grad(out, list(model.parameters()), upstream, **options)


@pytest.mark.filterwarnings("ignore:cdkernels.fuse fused nothing")
@pytest.mark.parametrize(
    ("kind", "options", "create_graph"),
    [
        (nn.Conv2d, {"stride": (1, 2)}, False),
        (nn.Conv2d, {"stride": 2, "padding": "valid"}, False),
        (nn.Conv2d, {"stride": 2}, True),
        (OwnForward, {"stride": 2}, False),
    ],
)
def test_a_fused_model_has_the_gradients_of_float64(kind, options, create_graph):
    model = nn.Sequential(nn.Conv2d(3, 3, 3, padding=1), kind(3, 48, 1, **options))
    want = gradients_of(copy.deepcopy(model).double(), X.double())
    got = gradients_of(cdkernels.fuse(model), X, create_graph=create_graph)
    for own, exact in zip(got, want, strict=True):
        assert_near(own.double(), exact)


def test_a_trunk_of_timm_has_its_gradients_in_channels_last():
    stem, plain = (
        probed_trunk("repvgg_a0", (32, 32), None)[0].stem,
        timm.create_model("repvgg_a0").stem,
    )
    ours, theirs = stem.conv_1x1.conv, plain.conv_1x1.conv.double()
    theirs.load_state_dict(ours.state_dict())
    ours(X.to(memory_format=torch.channels_last)).square().sum().backward()
    theirs(X.double()).square().sum().backward()
    assert_all_near(gradients(ours.double()), gradients(theirs))
