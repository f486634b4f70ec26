"""The copy that extracts features: the same function, with its norms folded where that is safe."""

import copy

import pytest
import torch
from support import GPU, assert_identical, assert_near, sweep
from torch import nn

import cdkernels
from cdkernels.models.agra import AgraNetwork
from cdkernels.models.catalogue import create
from cdkernels.models.dgd import DgdNetwork
from cdkernels.models.folded import FoldedConvolution, folded_copy

DEVICE = "cuda" if GPU else "cpu"


def trained(network):
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            for values in (
                module.weight.data,
                module.bias.data,
                module.running_mean,
                module.running_var,
            ):
                values.uniform_(0.5, 1.5)
    return network.to(DEVICE)


def count_folded(network):
    return sum("_normalize" in vars(m) for m in network.modules())


def split_resnet(arch):
    network = create(arch, 5)
    network.split_domains(1)
    return network


@pytest.mark.parametrize(
    ("build", "folded"),
    [
        (lambda: split_resnet("resnet18"), 20),
        sweep(lambda: split_resnet("resnet_ibn50a"), 40),
        (lambda: create("timm/test_efficientnet", 5, idm=False), 13),
        (lambda: DgdNetwork("inception", 5, 32, 24, False), 39),
        sweep(lambda: AgraNetwork("ir18"), 42),
    ],
)
@torch.no_grad()
def test_features_stay_and_the_network_is_untouched(build, folded):
    network = cdkernels.fuse(trained(build()))
    inputs = [torch.randn(3, 3, 32, 24 if isinstance(network, DgdNetwork) else 32, device=DEVICE)]
    if isinstance(network, AgraNetwork):
        inputs.append(torch.randint(8, (3, 5, 2), device=DEVICE))
    before = copy.deepcopy(network)
    quick = folded_copy(network, lambda trial: trial(*(x[:1] for x in inputs)), torch.float32)
    got = quick(*inputs)
    assert (count_folded(quick), count_folded(network), network.training) == (folded, 0, True)
    assert_identical(network.state_dict(), before.state_dict())
    assert_near(got[0], before.eval()(*inputs)[0], 1e-4)


class Tricky(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        self.conv = nn.Conv2d(3, 3, 1)
        self.norm = cdkernels.FusedBatchNorm2d(3, relu=True)

    def forward(self, x):
        y = self.conv(x := x.clone())
        if self.kind == "input changed":
            x.zero_()
        out = self.norm(y, y if self.kind == "own residual" else None)
        second = {
            "read twice": lambda: out + y,
            "returned": lambda: y,
            "norm reused": lambda: self.norm(out),
        }
        return second.get(self.kind, lambda: out)()


@pytest.mark.parametrize(
    "kind", ["plain", "input changed", "own residual", "read twice", "returned", "norm reused"]
)
@torch.no_grad()
def test_a_convolution_that_others_read_stays_as_it_is(kind):
    network, x = trained(Tricky(kind)).eval(), torch.randn(2, 3, 4, 4, device=DEVICE)
    quick = folded_copy(network, lambda trial: trial(x), torch.float32)
    assert count_folded(quick) == (kind == "plain")
    assert_near(quick(x), network(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("one_dnn", [True, False])
@torch.no_grad()
def test_every_form_of_the_folded_convolution(dtype, one_dnn, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", one_dnn)
    conv, norm = trained(nn.Sequential(nn.Conv2d(4, 6, 3, 2, 1), nn.BatchNorm2d(6))).eval()
    x, residual = torch.randn(2, 4, 8, 8, device=DEVICE), torch.randn(2, 6, 4, 4, device=DEVICE) - 1
    folded = FoldedConvolution(conv, norm, dtype)
    tolerance = 1e-5 if dtype == torch.float32 else 2e-2
    for added in (None, residual):
        want = norm(conv(x)) + (0 if added is None else added)
        assert_near(folded(x, added, False), want, tolerance)
        assert_near(folded(x, added, True), want.relu(), tolerance)
