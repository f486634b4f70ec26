"""oneDNN gets these layers' gradients wrong in channels-last, which is our choice and not the user's."""

import copy

import pytest
import timm
import torch
from support import assert_all_near, assert_near, gradients
from support.fusing import nodes_behind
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


def convolutions_behind(out):
    """The nodes of torch's own convolutions in the graph, last first."""
    return [node for node in nodes_behind(out) if node.name() == "ConvolutionBackward0"]


@pytest.mark.parametrize("size", [(1, 1), (2, 2), (4, 2), (2, 4)])
@pytest.mark.parametrize("groups", [1, 64])
@pytest.mark.parametrize("autocast", [True, False])
def test_a_map_within_the_stride_has_its_gradients_in_bfloat16(size, groups, autocast):
    torch.manual_seed(0)
    layer = nn.Conv2d(64, 64, 3, 2, 1, groups=groups, bias=False)
    model = nn.Sequential(layer, nn.BatchNorm2d(64)).bfloat16()
    x = torch.randn(16, 64, *size).bfloat16()
    exact = copy.deepcopy(model).double()
    cdkernels.fuse(model.float() if autocast else model)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        out = model(x)
    assert out.dtype is torch.bfloat16
    # Only some processors have the fault, but on any the layer must stay clear of it.
    assert [node._saved_input.dtype for node in convolutions_behind(out)] == [torch.float32]
    upstream = torch.randn_like(out)
    (got,) = torch.autograd.grad(out, layer.weight, upstream)
    (want,) = torch.autograd.grad(exact(x.double()), exact[0].weight, upstream.double())
    assert (got - want).norm() < 0.02 * want.norm()


def test_a_forwards_own_call_on_such_a_map_gets_eagers_layout():
    model = nn.Sequential(nn.Conv2d(32, 32, 1), nn.BatchNorm2d(32), OwnForward(32, 32, 2, stride=2))
    with torch.autocast("cpu", torch.bfloat16):
        out = cdkernels.fuse(model)(torch.randn(4, 32, 2, 2))
    assert convolutions_behind(out)[0]._saved_input.is_contiguous()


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
