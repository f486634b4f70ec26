"""Without gradients, a convolution applies its norm, add and activation, from live or frozen weights."""

import copy
import itertools
import pickle
import random
import resource
import weakref

import pytest
import torch
import torchvision
from support import GPU, assert_identical, assert_near, needs_convolution_kernels, sweep
from support import pasted_blocks as blocks
from support.fusing import randomised, twins
from torch import nn

import cdkernels
from cdkernels.models.agra import AgraNetwork
from cdkernels.models.catalogue import create
from cdkernels.models.dgd import DgdNetwork
from cdkernels.nn.fusion import frozen_copy
from cdkernels.nn.fusion import workspace as workspace_module
from cdkernels.nn.fusion.workspace import Workspace
from cdkernels.ops import conv as convolution

DEVICE = "cuda" if GPU else "cpu"
X = torch.randn(2, blocks.WIDTH, 5, 4, generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def test_a_mean_teachers_writes_through_data_are_seen():
    pair = twins(blocks.Block().eval())
    for _ in range(2):
        assert_near(*(model(X) for model in pair))
        for model in pair:
            for tensor in filter(torch.is_floating_point, model.state_dict().values()):
                tensor.data.mul_(1.5)


@needs_convolution_kernels
def test_frozen_weights_are_packed_once_and_no_norm_kernel_runs(monkeypatch):
    model, plain = twins(blocks.Block(), frozen=True, example=X)
    want = plain.eval()(X)
    monkeypatch.setattr("cdkernels.nn.fusion.pending.normalize_domains", None)
    assert_near(model(X), want)
    monkeypatch.setattr(convolution, "packed", None)
    assert_near(model(X), want)
    assert cdkernels.fusion_report(model).fused["bn2"] == "norm + add + ReLU"


def test_a_frozen_model_refuses_to_train_until_it_is_fused_again():
    model = pickle.loads(pickle.dumps(cdkernels.fuse(blocks.Block(), frozen=True)))
    assert not (model.training or model(X).requires_grad)
    for attempt in (model.train, lambda: model(X.clone().requires_grad_())):
        with pytest.raises(RuntimeError, match="frozen=True is for inference"):
            attempt()
    assert cdkernels.fuse(model).train()(X).requires_grad


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_frozen_model_follows_each_state_that_it_is_given(mode):
    with mode():
        model = cdkernels.fuse(blocks.Block(), frozen=True)
        others = [randomised(blocks.Block()).eval() for _ in range(4)]
        for other in others:
            model.load_state_dict(other.state_dict())
            assert_near(model(X), other(X))
        for other in others * 3:  # each copy may get the addresses of the one before
            out = torch.func.functional_call(model, copy.deepcopy(other.state_dict()), X)
            assert_near(out, other(X))


CHANGES = {
    "a stride": lambda conv, norm: setattr(conv, "stride", (2, 2)),
    "a padding": lambda conv, norm: setattr(conv, "padding", (0, 0)),
    "a padding mode": lambda conv, norm: setattr(conv, "padding_mode", "reflect"),
    "a dilation": lambda conv, norm: setattr(conv, "dilation", (2, 2)),
    "a stride in place": lambda conv, norm: conv.stride.__setitem__(0, 2),
    "another weight": lambda conv, norm: setattr(
        conv, "weight", torch.nn.Parameter(conv.weight * 2)
    ),
    "a turned weight": lambda conv, norm: setattr(
        conv, "weight", torch.nn.Parameter(conv.weight.mT.clone())
    ),
    "no bias": lambda conv, norm: setattr(conv, "bias", None),
    "another mean": lambda conv, norm: setattr(norm, "running_mean", norm.running_mean + 1),
    "a variance in place": lambda conv, norm: norm.running_var.data.mul_(3),
    "eps": lambda conv, norm: setattr(norm, "eps", 0.5),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("frozen", [False, True])
@torch.no_grad()
def test_a_layer_repeats_its_last_call_only_if_nothing_changed(change, frozen):
    layers = torch.nn.Conv2d(blocks.WIDTH, 8, 3, padding=1), torch.nn.BatchNorm2d(8)
    layers[0].stride = [1, 1]
    pair = twins(torch.nn.Sequential(*layers).eval(), frozen=frozen)
    for x in (X, X, X[:1], X[..., 1:], X):
        assert_near(*(model(x) for model in pair))
    for model in pair:
        change(*model)
    assert_near(*(model(X) for model in pair))
    with torch.autocast("cpu"):
        assert [model(X).dtype for model in pair] == [torch.bfloat16] * 2


@pytest.mark.parametrize("change", ["another mean", "a variance in place", "eps"])
@pytest.mark.parametrize(
    "activation", [nn.Identity(), nn.LeakyReLU(0.3), nn.PReLU(blocks.WIDTH)], ids=str
)
@torch.no_grad()
def test_a_norm_alone_repeats_its_last_call_only_if_nothing_changed(
    change, activation, monkeypatch
):
    pair = twins(nn.Sequential(nn.BatchNorm2d(blocks.WIDTH), copy.deepcopy(activation)).eval())
    turned = X.to(memory_format=torch.channels_last)
    for x in (X, turned, X[:1], turned[:1], X[..., 1:], turned[..., :1], X.mT, X):
        for _ in range(2):
            torch.testing.assert_close(*(model(x) for model in pair), check_stride=True)
    # The plan rests on whether the activation keeps its input's strides, but not on its function.
    keeps_strides = isinstance(activation, nn.Identity | nn.PReLU)
    for model in pair:
        CHANGES[change](None, model[0])
        model[1] = nn.ReLU(inplace=keeps_strides) if change == "eps" else model[1]
    monkeypatch.setattr("cdkernels.nn.fusion.pending.normalize_domains", None)
    assert_near(*(model(X) for model in pair))


@torch.no_grad()
def test_a_frozen_16_bit_model_sees_its_norm_change():
    layers = torch.nn.Conv2d(64, 64, 3, padding=1), torch.nn.BatchNorm2d(64)
    pair = twins(torch.nn.Sequential(*layers).eval().bfloat16(), frozen=True)
    x = torch.randn(2, 64, 8, 8).bfloat16()
    for _ in range(2):
        assert_near(*(model(x) for model in pair), 2 * torch.finfo(torch.bfloat16).eps)
        for model in pair:
            model[1].running_mean.data.sub_(2)


@needs_convolution_kernels
@torch.no_grad()
def test_a_frozen_layer_follows_the_instruction_set():
    frozen, plain = twins(
        torch.nn.Sequential(torch.nn.Conv2d(256, 80, 1), torch.nn.BatchNorm2d(80)).eval(),
        frozen=True,
    )
    x = torch.randn(1, 256, 4, 4).sub(0.3).relu()
    first = frozen(x)
    with cdkernels.instruction_set("portable"):
        assert_near(frozen(x), plain(x))
    assert_identical(frozen(x), first)


@pytest.mark.parametrize("keep", [lambda x: x, lambda x: x[1], torch.Tensor.numpy])
def test_a_later_call_overwrites_nothing_that_the_user_holds(keep):
    model, held = (
        cdkernels.fuse(torch.nn.Sequential(blocks.Block(), blocks.Block()), frozen=True),
        [],
    )
    model[0].register_forward_hook(lambda _, __, out: held.append((keep(out), keep(out.clone()))))
    for scale in (1, 2, 3):
        out = model((X * scale).to(memory_format=torch.channels_last))
        held.append((keep(out), keep(out.clone())))
    assert all((kept == copied).all() for kept, copied in held)


def test_a_buffer_is_used_again_unless_it_was_shared_or_would_pass_the_limit(monkeypatch):
    workspace = Workspace(None)
    first = workspace.new_map(X.shape, X).untyped_storage()
    assert workspace.new_map(X.shape, X).untyped_storage() is first
    first.share_memory_()
    second = weakref.ref(workspace.new_map(X.shape, X).untyped_storage())
    assert second() not in (first, None)
    monkeypatch.setattr("cdkernels.nn.fusion.workspace.MOST_KEPT", X.nbytes)
    workspace.new_map(X[:1].shape, X)
    assert second() is None


@torch.no_grad()
def test_parts_that_are_called_one_by_one_share_their_buffers():
    model = cdkernels.fuse(torch.nn.Sequential(blocks.Block(), blocks.Block()), frozen=True)
    for part in model:
        part(X)
    assert list(workspace_module._kept) == [model[1]]


def split_resnet(arch):
    network = create(arch, 5)
    network.split_domains(1)
    return network


@pytest.mark.parametrize(
    "build",
    [
        lambda: split_resnet("resnet18"),
        sweep(lambda: split_resnet("resnet_ibn50a")),
        lambda: create("timm/test_efficientnet", 5, idm=False),
        lambda: DgdNetwork("inception", 5, 32, 24, False),
        sweep(lambda: AgraNetwork("ir18")),
    ],
)
@torch.inference_mode()
def test_a_frozen_copy_gives_the_features_and_leaves_the_network(build):
    network = randomised(build()).to(DEVICE)
    inputs = [torch.randn(3, 3, 32, 24 if isinstance(network, DgdNetwork) else 32, device=DEVICE)]
    if isinstance(network, AgraNetwork):
        inputs.append(torch.randint(8, (3, 5, 2), device=DEVICE))
    before = copy.deepcopy(network)
    got = frozen_copy(network)(*inputs)
    assert network.training
    assert_identical(network.state_dict(), before.state_dict())
    assert_near(got[0], before.eval()(*inputs)[0], 1e-4)


@torch.no_grad()
def test_no_depth_of_the_callers_stack_makes_each_layer_map_memory():
    blocks_in_a_row = torch.nn.Sequential(*(blocks.Block() for _ in range(20)))
    model = cdkernels.fuse(blocks_in_a_row, frozen=True)

    def page_faults(depth):
        if depth:
            return page_faults(depth - 1)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        model(X)
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    depths = range(0, 200, 4)  # more than one block of Python's stack
    assert max(min(page_faults(depth) for _ in range(3)) for depth in depths) < 20


class Sums(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = blocks.conv(), blocks.conv()

    def forward(self, x, other, form):
        x = self.first(x) if form % 2 else x
        if form // 2 == 0:
            return self.second(x) + other
        if form // 2 == 1:
            return other + self.second(x)
        if form // 2 == 2:
            return x + self.second(x)
        return self.second(x)


@pytest.mark.parametrize("frozen", [False, True])
@torch.no_grad()
def test_a_layer_that_is_called_in_every_way_in_turn_gives_eagers_values_and_strides(frozen):
    fused, plain = twins(Sums().eval(), frozen=frozen)
    maps = X, X.to(memory_format=torch.channels_last)
    calls = list(itertools.product(maps, (*maps, X + 1, X[:1, :, :1, :1]), range(8)))
    for call in [*calls, *random.Random(0).choices(calls, k=400)]:
        want = plain(*call)
        for _ in range(2):
            assert_near(got := fused(*call), want)
            assert got.stride() == want.stride()


@needs_convolution_kernels
def test_a_second_call_decides_nothing_again(monkeypatch):
    model = cdkernels.fuse(blocks.Block(), frozen=True)
    want = model(X)
    monkeypatch.setattr("cdkernels.nn.fusion.pending.operands_of", None)
    assert_identical(model(X), want)


@torch.no_grad()
def test_a_frozen_layer_tells_two_views_of_one_weight_apart():
    fused, plain = twins(
        nn.Sequential(nn.Conv2d(32, 32, 3, padding=1, bias=False)).eval(), frozen=True
    )
    fused(x := torch.randn(1, 32, 8, 8))
    for weight in (fused[0].weight.transpose(2, 3), fused[0].weight[:16]):
        got, want = (torch.func.functional_call(m, {"0.weight": weight}, x) for m in (fused, plain))
        assert_near(got, want, 1e-5)


@torch.no_grad()
def test_a_frozen_norm_widens_a_narrower_map():
    model = nn.Sequential(nn.Conv2d(3, 8, 1).bfloat16(), torchvision.ops.FrozenBatchNorm2d(8))
    fused, plain = twins(model.eval())
    torch.testing.assert_close(
        fused(x := torch.randn(2, 3, 4, 4).bfloat16()), plain(x), rtol=0.01, atol=0
    )


class GatedSum(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8)

    def forward(self, x):
        return torch.ones(8, 1, 1).expand_as(x) + self.norm(self.conv(x))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@torch.no_grad()
def test_an_expanded_first_addend_leaves_the_layout_to_the_second(layout):
    fused, plain = twins(GatedSum().eval())
    x = torch.randn(2, 8, 4, 4).to(memory_format=layout)
    torch.testing.assert_close(fused(x), plain(x), check_stride=True)
