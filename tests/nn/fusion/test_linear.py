"""Linear layers run in the pointwise convolution's kernel, and their callers notice nothing."""

import copy
import functools

import pytest
import torch
from support import (
    TARGETS,
    assert_all_near,
    assert_identical,
    assert_near,
    needs_convolution_kernels,
)
from support.fusing import assert_same_function, results, twins
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from torchvision.models.swin_transformer import SwinTransformerBlock

import cdkernels
from cdkernels.ops import conv as convolution
from cdkernels.ops.conv import linear

X = torch.randn(3, 7, 32, generator=torch.Generator().manual_seed(0))
MAP = torch.randn(2, 32, 6, 32, generator=torch.Generator().manual_seed(0))

pytestmark = [
    pytest.mark.filterwarnings("ignore:cdkernels.fuse fused nothing"),
    needs_convolution_kernels,
]


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """The shapes that the kernel takes, on any processor and at any size."""
    taken, product = [], linear.product
    monkeypatch.setattr(linear, "suits_processor", lambda: True)
    monkeypatch.setattr(linear, "FEWEST_ROWS", 1)
    monkeypatch.setattr(linear, "LEAST_WORK", 0)
    monkeypatch.setattr(
        linear, "product", lambda x, *rest: taken.append(x.shape) or product(x, *rest)
    )
    return taken


def project(x, layer):
    return functional.linear(x.transpose(0, 1), weight=layer.weight).transpose(0, 1)


class Calls(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.layer, self.how = nn.Linear(32, 32), how
        self.block = nn.Sequential(self.layer, nn.GELU(), self.layer)

    def forward(self, x):
        if self.how == "function":
            return functional.linear(x, functional.normalize(self.layer.weight), self.layer.bias)
        if self.how == "helper":
            return project(x, self.layer)
        if self.how == "transposed weight":
            return functional.linear(x, self.layer.weight.T)
        if self.how == "checkpoint":
            return checkpoint(self.block, x, use_reentrant=False)
        return self.twice(x)

    def twice(self, x):
        return self.layer(self.layer(x).relu_()).add_(x)


def hooked(layer):
    layer.register_forward_hook(lambda _, __, out: out * 2)
    return layer


def encoder():
    return nn.TransformerEncoderLayer(32, 2, 48, batch_first=True)


MODELS = {  # with their input, and the products that the kernel should take
    "layers": (lambda: [nn.Linear(32, 50), nn.ReLU(True), nn.Linear(50, 17, False)], X, 2),
    "two dimensions": (lambda: [nn.Linear(32, 32), nn.BatchNorm1d(32), nn.ReLU()], X[0], 1),
    "tied": (lambda: [Calls("twice")], X, 2),
    "function": (lambda: [Calls("function")], X, 1),
    "helper": (lambda: [Calls("helper")], X, 1),
    "checkpoint": (lambda: [Calls("checkpoint")], X, 4),
    "a marked map": (lambda: [nn.Conv2d(32, 32, 1), nn.ReLU(), nn.Linear(32, 16)], MAP, 1),
    "torch's transformer": (lambda: [encoder()], X, 4),
    "behind a convolution": (lambda: [nn.Conv2d(32, 5, 1), nn.ReLU(), nn.Flatten(1, 2), encoder()], MAP, 4),
    "Swin": (lambda: [SwinTransformerBlock(32, 2, [4, 4], [2, 2])], MAP, 4),
    "transposed weight": (lambda: [Calls("transposed weight")], X, 0),
    "few outputs": (lambda: [nn.Linear(32, 3)], X, 0),
    "hook": (lambda: [hooked(nn.Linear(32, 32))], X, 0),
    "spectral norm": (lambda: [nn.utils.parametrizations.spectral_norm(nn.Linear(32, 32))], X, 0),
}  # fmt: skip


@pytest.mark.filterwarnings("ignore:.*saves nothing inside a checkpoint")
@pytest.mark.parametrize("name", MODELS)
def test_a_model_gives_eagers_results_and_the_same_bits_while_saving_memory(name, calls):
    layers, x, count = MODELS[name]
    fused, plain = twins(nn.Sequential(*layers()))
    saving = cdkernels.fuse(copy.deepcopy(plain), save_memory=True)
    got = results(fused, x)
    assert len(calls) == count
    assert_all_near(got, results(plain, x), 1e-4)
    assert_identical(got, results(saving, x))
    assert_same_function(fused, plain, x)
    with torch.no_grad():
        frozen = cdkernels.fuse(copy.deepcopy(plain), frozen=True)
        assert_near(frozen(x), plain.eval()(x), 1e-4)


@pytest.mark.parametrize("build", [t for t in TARGETS if t.isa in ("avx2", "avx512")], ids=str)
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 16, 16), (131, 700, 83), (600, 37, 300)]
)
def test_errors_are_within_twice_torchs(build, rows, inputs, outputs):
    tensors = [torch.randn(shape) for shape in ((rows, inputs), (outputs, inputs), (outputs,))]
    upstream = torch.randn(rows, outputs)

    def evaluated(function, dtype):
        leaves = [tensor.to(dtype).requires_grad_() for tensor in tensors]
        out = function(*leaves)
        return out, *torch.autograd.grad(out, leaves, upstream.to(dtype))

    with build.active():
        ours = evaluated(linear.linear, torch.float32)
    torchs, exact = (evaluated(functional.linear, t) for t in (torch.float32, torch.float64))
    for got, usual, want in zip(ours, torchs, exact, strict=True):
        assert (got - want).norm() <= 2 * (usual - want).norm()


def test_a_gradient_can_be_differentiated_again_and_batched(calls):
    found = []
    for model in twins(nn.Sequential(nn.Linear(32, 16), nn.Tanh(), nn.Linear(16, 16))):
        out = model(x := X.clone().requires_grad_())
        (several,) = torch.autograd.grad(
            out, x, torch.stack([out, -out]).detach(), retain_graph=True, is_grads_batched=True
        )
        (slope,) = torch.autograd.grad(out.sum(), x, create_graph=True)
        (penalty,) = torch.autograd.grad(slope.square().sum(), model[0].weight)
        found.append({"several": several, "penalty": penalty})
    assert len(calls) == 2
    assert_all_near(*found)


def test_a_weight_that_learns_nothing_keeps_no_input(calls):
    model, saved = twins(nn.Sequential(nn.Linear(32, 16), nn.Linear(16, 24)))[0], []
    model[1].requires_grad_(False)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape), lambda _: None):
        model(X)
    assert (saved, len(calls)) == ([X.shape, (24, 16)], 2)


def test_few_rows_go_to_the_kernel_only_without_gradients(calls, monkeypatch):
    monkeypatch.setattr(linear, "FEWEST_ROWS", 128)
    fused, plain = twins(nn.Sequential(nn.Linear(32, 48)))
    fused(X)
    assert not calls
    with torch.no_grad():
        for x in (X, X[0, 0], X.transpose(0, 1), X[:0]):
            torch.testing.assert_close(fused(x), plain(x), check_stride=True)
    assert len(calls) == 3


def test_a_frozen_weight_is_packed_once_and_follows_a_loaded_state(calls, monkeypatch):
    model, other = twins(Calls("twice"), frozen=True)[0], Calls("twice")
    model(X)
    model.load_state_dict(other.state_dict())
    assert_near(model(X), other(X))
    monkeypatch.setattr(convolution, "packed", None)
    assert_near(model(X), other(X))
    assert len(calls) == 6


@pytest.mark.parametrize(
    "context",
    [
        functools.partial(torch.autocast, "cpu"),
        functools.partial(cdkernels.backend, "reference"),
        functools.partial(FlopCounterMode, display=False),
    ],
)
def test_torch_keeps_the_product_in_these_contexts(context, calls):
    fused, plain = twins(Calls("twice"))
    with context():
        assert_identical(fused(X), plain(X))
    assert not calls


def test_wrong_input_gets_torchs_error_and_a_nan_is_kept():
    model = twins(Calls("twice"))[0]
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model(X[..., 1:])
    with pytest.raises(RuntimeError, match="dtype"):
        model(X.double())
    assert model(X.index_fill(2, torch.tensor([3]), torch.nan)).isnan().all()


def test_on_another_processor_a_transformer_keeps_its_classes(monkeypatch):
    monkeypatch.setattr(linear, "suits_processor", lambda: False)
    assert type(cdkernels.fuse(encoder())) is nn.TransformerEncoderLayer
