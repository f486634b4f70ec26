"""A layer that calls `conv2d` itself runs in our kernels too, and its code notices nothing."""

import pytest
import torch
from support import assert_all_near, needs_convolution_kernels
from support.fusing import results, twins
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import cdkernels
from cdkernels.nn.fusion import layouts, links

X = torch.randn(4, 32, 8, 6, generator=torch.Generator().manual_seed(0))

pytestmark = [
    pytest.mark.filterwarnings("ignore:cdkernels.fuse fused nothing"),
    needs_convolution_kernels,
]


class Standardised(nn.Conv2d):
    def forward(self, x):
        rows = self.weight.view(self.out_channels, -1)
        weight = functional.layer_norm(rows, rows.shape[1:]).view_as(self.weight) / 16
        return self._conv_forward(x, weight, self.bias)


class PadsItsInput(nn.Conv2d):
    def forward(self, x):
        padded = functional.pad(x, (0, 1, 0, 1))
        return torch.conv2d(padded, weight=self.weight, stride=2, groups=self.groups)


class ViewsItsOutput(nn.Conv2d):
    def forward(self, x):
        out = super().forward(x)
        return functional.dropout(out.view(len(out), -1)).view_as(out)


class OwnsItsNorm(nn.Conv2d):
    def __init__(self, calls_super):
        super().__init__(32, 32, 3)
        self.norm, self.calls_super = nn.BatchNorm2d(32), calls_super

    def forward(self, x):
        if self.calls_super:
            return self.norm(super().forward(x))
        return self.norm(functional.conv2d(x, self.weight, self.bias))


class Blurs(nn.Module):
    def forward(self, x):
        return functional.conv2d(x, x.new_full((1, 1, 3, 3), 1 / 9).expand(32, 1, 3, 3), groups=32)


class Scaled(nn.Conv2d):
    def forward(self, x):
        return functional.conv2d(x, self.weight / self.weight.norm(), self.bias, padding=1)


class Hidden(nn.Module):
    """No link sees this call, so only a marked input brings it to our kernel."""

    def forward(self, x):
        return torch.conv2d(input=x, weight=x.new_full((32, 1, 3, 3), 1 / 9), groups=32)


def hooked(layer):
    layer.register_forward_hook(lambda _, __, out: out.view(len(out), -1).view_as(out))
    return layer


LAYERS = {  # with the calls that our kernels should take
    "standardised": (lambda: [Standardised(32, 32, 3, padding=1)], 1),
    "padded": (lambda: [PadsItsInput(32, 32, 3, groups=32, bias=False)], 1),
    "viewed": (lambda: [ViewsItsOutput(32, 32, 1)], 1),
    "with a norm": (lambda: [OwnsItsNorm(False), OwnsItsNorm(True)], 2),
    "with a norm, through super": (lambda: [OwnsItsNorm(True)], 1),
    "spectral norm": (lambda: [nn.utils.spectral_norm(nn.Conv2d(32, 32, 1))], 1),
    "parametrized": (lambda: [nn.utils.parametrizations.weight_norm(nn.Conv2d(32, 32, 3))], 1),
    "one pixel": (lambda: [nn.AdaptiveAvgPool2d(1), Standardised(32, 32, 1)], 1),
    "a function": (lambda: [nn.Conv2d(32, 32, 1), Blurs()], 1),
    "a function on an unmarked map": (lambda: [nn.Softmax(1), Blurs()], 1),
    "a hidden function": (lambda: [nn.Conv2d(32, 32, 1), Hidden()], 1),
    "a hidden function on an unmarked map": (
        lambda: [nn.Conv2d(32, 32, 1), nn.Softmax(1), Hidden()],
        0,
    ),
    "scaled": (lambda: [Scaled(32, 32, 3)], 1),
    "scaled, with a hook": (lambda: [hooked(Scaled(32, 32, 3))], 1),
    "dilated": (lambda: [Standardised(32, 32, 3, dilation=2)], 0),
    "padded by name": (lambda: [Standardised(32, 32, 3, padding="same")], 1),
}


def network(name):
    return nn.Sequential(*LAYERS[name][0](), nn.GELU())


@pytest.fixture
def calls(monkeypatch):
    """Of our kernels, from a user's own `conv2d`."""
    seen, convolved = [], layouts.convolved

    def noting(*args, **kwargs):
        if (out := convolved(*args, **kwargs)) is not None:
            seen.append(out.shape)
        return out

    for module in (layouts, links):
        monkeypatch.setattr(module, "convolved", noting)
    return seen


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("training", [True, False])
def test_results_and_strides_are_eagers(calls, name, training):
    got, want = (results(model.train(training), X) for model in twins(network(name)))
    assert_all_near(got, want, 1e-4)
    assert got["out"].stride() == want["out"].stride()
    assert len(calls) == LAYERS[name][1]


@pytest.mark.parametrize(
    ("name", "layout"),
    [*((name, torch.contiguous_format) for name in LAYERS), ("with a norm", torch.channels_last)],
)
@torch.no_grad()
def test_small_maps_in_inference_are_eagers(name, layout, monkeypatch):
    monkeypatch.setattr(layouts, "SMALL_MAP", X.numel())
    gives_up_marks = nn.Conv2d(32, 32, 1), nn.Sigmoid()
    pair, outputs = twins(nn.Sequential(*gives_up_marks, network(name)).eval()), []
    for model in pair:
        model[2].to(memory_format=layout)
        torch.manual_seed(0)
        outputs.append(model(X))
    torch.testing.assert_close(*outputs, rtol=1e-4, atol=1e-4, check_stride=True)


@pytest.mark.parametrize("name", LAYERS)
def test_saving_memory_changes_no_bit(name):
    fused, saving = twins(network(name))
    got, want = results(cdkernels.fuse(saving, save_memory=True), X), results(fused, X)
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_inference_reads_the_live_weight(calls, context):
    fused, plain = (model.eval() for model in twins(network("standardised")))
    for _ in range(2):
        with context():
            torch.testing.assert_close(fused(X), plain(X), rtol=1e-4, atol=1e-4)
        for model in (fused, plain):
            model[0].weight.data.neg_()
    assert len(calls) == 2


@pytest.mark.parametrize("name", ["scaled", "a function"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_forwards_own_call_counts_on_channels_last_input_too(calls, name, layout):
    pair = twins(network(name).to(memory_format=layout))
    got, want = (results(model, X.to(memory_format=torch.channels_last)) for model in pair)
    assert_all_near(got, want, 1e-4)
    assert got["out"].stride() == want["out"].stride()
    assert len(calls) == 1


def test_a_channels_last_weight_gives_a_channels_last_map():
    model = network("parametrized").to(memory_format=torch.channels_last)
    fused, plain = twins(model)
    assert fused(X).stride() == plain(X).stride()


class Checkpointed(nn.Module):
    def __init__(self, use_reentrant):
        super().__init__()
        self.first, self.second = Standardised(32, 32, 1), ViewsItsOutput(32, 32, 3)
        self.use_reentrant = use_reentrant

    def forward(self, x):
        return checkpoint(self.second, self.first(x), use_reentrant=self.use_reentrant)


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_a_checkpoint_runs_it_again(use_reentrant):
    assert_all_near(*(results(model, X) for model in twins(Checkpointed(use_reentrant))), 1e-4)


def test_input_that_torch_refuses_raises_torchs_error():
    fused, _ = twins(network("standardised"))
    with pytest.raises(RuntimeError, match="to have 32 channels, but got 5"):
        fused(X[:, :5])
    assert not torch.overrides._get_current_function_mode_stack()
