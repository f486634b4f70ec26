"""The methods' layers under pruning, adapters, checkpoints, 16 bits and reloading."""

import copy

import pytest
import timm
import torch
from support import assert_near
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import cdkernels

WITH_LINEAR_LAYERS = {
    "IDM": (lambda: cdkernels.IDM(8), "adaptiveFC1", (4, 8, 3, 2)),
    "IDM on tokens": (lambda: cdkernels.IDM(8, channel_dim=-1), "adaptiveFC3", (4, 5, 8)),
    "GraphStack": (lambda: cdkernels.GraphStack(8, 6, 4, dropout=0), "IntraGCN_2.FC", (2, 12, 8)),
}


class Doubled(nn.Linear):
    def forward(self, x):
        return super().forward(2 * x)


def output_and_gradients(module, x):
    out = module(x := x.clone().requires_grad_())
    out = out[0] if isinstance(out, tuple) else out
    return [out, *torch.autograd.grad(out.square().sum(), [x, *module.parameters()])]


@pytest.mark.parametrize("name", WITH_LINEAR_LAYERS)
def test_a_hook_on_a_linear_layer_runs_and_changes_no_result(name):
    build, path, shape = WITH_LINEAR_LAYERS[name]
    hooked, x, calls = copy.deepcopy(plain := build()), torch.randn(shape), []
    hooked.get_submodule(path).register_forward_hook(lambda *_: calls.append(path))
    for got, want in zip(*(output_and_gradients(m, x) for m in (hooked, plain)), strict=True):
        assert_near(got, want, 1e-5)
    assert calls
    assert hooked(x.bfloat16())[0].dtype is torch.bfloat16


@pytest.mark.parametrize("name", WITH_LINEAR_LAYERS)
def test_a_linear_layers_own_forward_counts(name):
    build, path, shape = WITH_LINEAR_LAYERS[name]
    adapted, x = copy.deepcopy(plain := build()), torch.randn(shape)
    adapted.get_submodule(path).__class__ = Doubled
    plain.get_submodule(path).weight.data *= 2
    assert_near(output_and_gradients(adapted, x)[0], output_and_gradients(plain, x)[0], 1e-5)


@pytest.mark.parametrize("name", WITH_LINEAR_LAYERS)
def test_a_pruned_layer_goes_on_training(name):
    build, path, shape = WITH_LINEAR_LAYERS[name]
    layer = prune.l1_unstructured((module := build()).get_submodule(path), "weight", 0.5)
    for _ in range(2):
        module.zero_grad()
        module(torch.randn(shape))[0].square().sum().backward()
    assert not layer.weight_orig.grad[layer.weight_mask == 0].any()


def test_a_fused_graph_stack_keeps_its_kernel():
    saving = cdkernels.fuse(copy.deepcopy(plain := cdkernels.GraphStack()), save_memory=True)
    x, results = torch.randn(2, 12, 64), []
    for module in (saving, plain):
        torch.manual_seed(0)  # layer by layer, dropout would draw another mask
        results.append(module(x))
    assert torch.equal(*results)


def filled_memory():
    memory = cdkernels.ClusterMemory(8, 4)
    memory.features = nn.functional.normalize(torch.randn(4, 8))
    return memory


def enqueued(memory, x):
    memory.enqueue_dequeue(x, IDS)
    return x.square()


IDS = torch.arange(12) % 4
STATEFUL = {
    "ClusterMemory": (filled_memory, lambda memory, x: memory(x, IDS)),
    "DomainDiscriminator": (
        lambda: cdkernels.DomainDiscriminator(8, 8, dropout=0),
        nn.Module.__call__,
    ),
    "MeanBank": (lambda: cdkernels.MeanBank(8), lambda bank, x: bank(x) * bank.sample(x)),
    "XBM": (lambda: cdkernels.XBM(100, 8), enqueued),
}


@pytest.mark.parametrize(
    ("name", "calls"), [*((name, 1) for name in STATEFUL), ("ClusterMemory", 2)]
)
def test_a_checkpoint_steps_a_layers_state_once(name, calls):
    build, call = STATEFUL[name]
    first, results = build(), []
    batches = torch.randn(calls, 12, 8, requires_grad=True)
    for run in (call, lambda *given: checkpoint(call, *given, use_reentrant=False)):
        module = copy.deepcopy(first)
        (gradient,) = torch.autograd.grad(sum(run(module, x).sum() for x in batches), batches)
        results.append([gradient, module.state_dict(), getattr(module, "iter_num", 0)])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("source", ["inference mode", "a graph", "bfloat16"])
def test_a_memory_trains_on_centres_from(source):
    memory, rows = (
        cdkernels.ClusterMemory(8, 4),
        torch.randn(4, 8, requires_grad=source == "a graph"),
    )
    with torch.inference_mode(source == "inference mode"):
        rows = nn.functional.normalize(rows)
        memory.features = rows.bfloat16() if source == "bfloat16" else rows
    rows = rows.detach().clone()
    for _ in range(2):
        memory(torch.randn(12, 8, requires_grad=True), IDS).backward()
    assert memory.features.dtype is torch.float32
    assert not torch.allclose(memory.features, rows, atol=0.1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_bank_in_16_bits_keeps_its_statistics(dtype):
    (bank := cdkernels.GaussianBank(384)).init(torch.zeros(384), torch.eye(384))
    drawn = bank.to(dtype).sample(torch.zeros(500, 384, dtype=dtype))
    assert (drawn.dtype, drawn.float().var().item()) == (dtype, pytest.approx(1, abs=0.02))


def test_a_loaded_bank_forgets_its_queue():
    used, state = cdkernels.ClusterBank(8, 1), cdkernels.ClusterBank(8, 1).state_dict()
    used(torch.full((30, 8), 1e3))
    with torch.device("meta"):
        empty = cdkernels.ClusterBank(8, 1)
    with torch.inference_mode():
        used.load_state_dict(state)
    empty.load_state_dict(state, assign=True)
    for bank in (used, empty):
        bank(torch.ones(40, 8))
        torch.testing.assert_close(bank.running_mean, torch.full((1, 8), 0.1))


def test_cdan_runs_wholly_in_16_bits():
    layers = cdkernels.DomainDiscriminator(16, 8).eval(), cdkernels.RandomProjection([8, 8], 16)
    x, losses = torch.randn(4, 8), []
    for dtype in (torch.float32, torch.bfloat16):
        (discriminator, projection), x = (layer.to(dtype) for layer in layers), x.to(dtype)
        losses.append(cdkernels.cdan_loss(x, x.softmax(1), discriminator, projection=projection))
    torch.testing.assert_close(*losses, rtol=0.02, atol=0)


def test_frozen_branches_take_groups():
    timm.utils.freeze(model := nn.Sequential(cdkernels.DSBN2d(3, group_size=2)))
    assert_near(model(x := torch.randn(8, 3, 2, 2)), x, 1e-4)


def test_a_lazy_norm_is_not_skipped():
    with pytest.raises(TypeError, match="call the model once"):
        cdkernels.convert_dsbn(nn.Sequential(nn.LazyBatchNorm2d()))


def test_unsigned_ids_serve():
    x, unsigned = torch.randn(12, 8), IDS.to(torch.uint16)
    dropout = cdkernels.DomainGuidedDropout(torch.randn(4, 8))
    for layer in (cdkernels.CrossEntropyLabelSmooth(8), filled_memory(), dropout):
        assert torch.equal(layer(x, unsigned), layer(x, IDS))
