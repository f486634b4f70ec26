"""Blocks and uses that are rare, and that a fused model must get right all the same."""

import copy
import ctypes
import dataclasses
import sys
import weakref
from typing import TYPE_CHECKING

import pytest
import torch
from support import assert_identical, assert_near
from support.fusing import assert_same_function, count_fused_calls, results, twins
from support.live_memory import activation_bytes
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torchvision.models import resnet18
from torchvision.ops import FrozenBatchNorm2d

import cdkernels
from cdkernels._internals import written_arguments
from cdkernels.nn.fusion.workspace import Workspace

if TYPE_CHECKING:
    from torch import Tensor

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


class Comprehends(Layers):
    def forward(self, x):
        out = self.bn(self.first(x))
        parts = [self.bn(conv(out)).relu() for conv in (self.first, self.second) if conv(x).dim()]
        sums = {step: (last := self.bn(x) + parts[step]) for step, x in enumerate(parts)}
        nested = [[self.bn(row + x) for row in parts] for _ in range(1 + 1)]
        return sums[0] + last + nested[1][0] + out


@pytest.mark.parametrize("save_memory", [False, True])
def test_the_calls_within_a_comprehension_are_fused(save_memory):
    fused, plain = twins(Comprehends(), save_memory=save_memory)
    assert_same_function(fused, plain, X)
    assert count_fused_calls(fused, X) == 6  # of nine calls, three do not reach the result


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


class Distances(Layers):
    def __init__(self):
        super().__init__()
        self.register_buffer("centres", torch.randn(3, 1, 8, 6, 5))

    def forward(self, x):
        first, second = self.first(x), self.second(x)
        joined = torch.cat([first, second]).sin().sum()
        return first, (second - self.centres).square().sum() + joined


def test_saving_memory_reads_nothing_that_the_caller_may_change():
    pair = twins(Distances(), save_memory=True)
    for model in pair:
        first, loss = model(X)
        model.centres.data.mul_(0.5)
        first /= 0.05
        (first.sum() + loss).backward()
    for layer in ("first", "second"):
        assert_near(*(getattr(model, layer).weight.grad for model in pair))


class Correlates(Layers):
    def forward(self, x):
        first, second = (torch.fft.rfft2(layer(x)) for layer in (self.first, self.second))
        return torch.fft.irfft2(first * (second * 2).conj())


def test_saving_memory_keeps_a_conjugate():
    assert_same_function(*twins(Correlates(), save_memory=True), X)


def test_a_frozen_norm_widens_under_autocast_as_torchs_does():
    pair = twins(nn.Sequential(nn.Conv2d(8, 8, 1), FrozenBatchNorm2d(8), nn.ReLU()))
    with torch.autocast("cpu"):
        assert [model(X).dtype for model in pair] == [torch.float32] * 2


def test_inference_keeps_few_spare_buffers():
    workspace = Workspace(None)
    first = weakref.ref(workspace.new_map(X.shape, X).untyped_storage())
    assert first() is not None
    workspace.new_map(X[:3].shape, X)
    assert first() is None


class Checkpointed(Layers):
    def forward(self, x):
        def inner(y):
            with torch.no_grad():
                gate = self.first(y).sigmoid()
            return self.second(y) * gate

        return checkpoint(inner, x, use_reentrant=False)


def test_a_checkpoint_may_rerun_a_convolution_without_gradients():
    assert_same_function(*twins(Checkpointed()), X.to(memory_format=torch.channels_last))


class NamesItsClassLate(AddsInPlace):
    def forward(self, x):
        return super(self.__class__, self).forward(x)


def test_a_class_that_a_subclass_would_break_stays():
    fused, plain = twins(NamesItsClassLate())
    assert_same_function(fused, plain, X)
    assert "calls super()" in cdkernels.fusion_report(fused).skipped["bn"]


@dataclasses.dataclass
class Output:
    features: torch.Tensor


class TakesABatchApart(Layers):
    def forward(self, batch):
        self.last = self.bn(self.first(batch.pop("images").sub_(1)))
        return Output(self.last)


def test_an_example_may_be_a_container_that_the_model_changes(monkeypatch):
    model, batch = TakesABatchApart(), {"images": X.clone()}
    model({"images": X.clone()})
    cdkernels.fuse(model, example=batch)
    assert_identical(batch, {"images": X})
    monkeypatch.setattr("cdkernels.ops.conv.convolve_into", lambda out, *_: out.zero_())
    with pytest.raises(RuntimeError, match="in inference, output 0 differs"):
        cdkernels.fuse(model, example=batch)


class DoublesUnseen(torch.autograd.Function):
    """Writes as an extension's kernel does."""

    @staticmethod
    def forward(ctx, x):
        doubled = x * 2
        ctypes.memmove(x.data_ptr(), doubled.data_ptr(), x.nbytes)
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


class CallsAnExtension(Layers):
    def forward(self, x):
        return self.second(DoublesUnseen.apply(self.bn(self.first(x))))


class ScalesByAnExpandedVector(Layers):
    def forward(self, x):
        y = self.first(x.repeat(8, 1, 1, 1)).contiguous(memory_format=torch.channels_last)
        return self.second(self.bn.running_var.view(8, 1, 1).expand(y.shape[1:]) * y)


class SwapsItsWeight(Layers):
    def forward(self, x):
        real = self.second.weight.data
        self.second.weight.data = real.sign()
        out = self.second(self.bn(self.first(x)))
        self.second.weight.data = real
        return out


class AsksForAClass(Layers):
    def __init__(self):
        super().__init__()
        self.inner = AddsInPlace()

    def forward(self, x):
        is_named = [type(self.inner) is AddsInPlace, self.inner.__class__ is AddsInPlace]
        return self.inner(x) * (1 + sum(is_named))


class AddsToTokens(Layers):
    def __init__(self):
        super().__init__(nn.BatchNorm1d)

    def forward(self, x):
        tokens = x.flatten(2).transpose(1, 2).contiguous().transpose(1, 2)
        return (tokens + self.bn(self.first(x).flatten(2))).transpose(1, 2).view(-1, 8)


class BroadcastsBeforeSlopes(Layers):
    def __init__(self):
        super().__init__()
        self.first, self.slopes = nn.Conv2d(8, 1, 1), nn.PReLU(8)

    def forward(self, x):
        return self.slopes(x + self.first(x))


class CountsNoBatches(AddsInPlace):
    def __init__(self):
        super().__init__()
        self.bn.num_batches_tracked = None


class AddsAnInferenceTensor(Layers):
    def forward(self, x):
        with torch.inference_mode():
            added = x * 2
        return self.second(self.bn(self.first(x)) + added)


@pytest.mark.parametrize("save_memory", [False, True])
@pytest.mark.parametrize(
    "kind",
    [
        *(CallsAnExtension, ScalesByAnExpandedVector, SwapsItsWeight, AsksForAClass),
        *(AddsToTokens, BroadcastsBeforeSlopes, CountsNoBatches, AddsAnInferenceTensor),
    ],
)
def test_a_rare_block_gives_eagers_results(kind, save_memory):
    assert_same_function(*twins(kind(), save_memory=save_memory), X)


def energy(x):
    return x.sin().square().sum()


def force_at(x):
    return torch.func.grad(energy)(x)


class Descends(nn.Module):
    def forward(self, x):
        return torch.func.vjp(torch.sin, x)[1](x)[0]


class AddsAPart(Layers):
    def __init__(self, part):
        super().__init__()
        self.part = part

    def forward(self, x):
        y = self.bn(self.first(x))
        return self.second(y + self.part(y)).sigmoid()


@pytest.mark.parametrize(
    "gradient",
    [torch.func.grad(energy), torch.vmap(torch.func.grad(energy)), force_at, Descends()],
    ids=["grad", "vmap", "helper", "layer"],
)
def test_a_forward_may_use_torch_func(gradient):
    assert_same_function(*twins(AddsAPart(gradient)), X)


class DoublesItsData(nn.Module):
    """It names `grad`, as a layer that uses `torch.func.grad` does."""

    grad = True

    def forward(self, x):
        x.data.mul_(2)
        return x if self.grad else x.detach()


class ComputesItsWeight:
    @property
    def weight(self):
        if "weight" not in self._parameters:
            raise AttributeError("weight")
        return 2 * self._parameters["weight"]


PARTS = {
    "writes unseen": DoublesItsData,
    "convolution with a property": lambda: type("C", (ComputesItsWeight, nn.Conv2d), {})(8, 8, 1),
    "norm with a property": lambda: type("N", (ComputesItsWeight, nn.BatchNorm2d), {})(8),
    "scripted": lambda: torch.jit.script(nn.GELU()),
    "scripted norm": lambda: torch.jit.script(nn.BatchNorm2d(8)),
    "scripted block": lambda: torch.jit.script(
        nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8))
    ),
    "traced": lambda: torch.jit.trace(nn.Conv2d(8, 8, 1), X),
}


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("save_memory", [False, True])
@pytest.mark.parametrize("part", PARTS)
def test_a_part_that_does_its_own_work_is_called_as_it_is(part, save_memory, layout):
    fused, plain = (AddsAPart(PARTS[part]()) for _ in range(2))  # a scripted copy would not train
    for parameter in plain.parameters():
        parameter.data.uniform_(-1, 1)
    fused.load_state_dict(plain.state_dict())
    cdkernels.fuse(fused, save_memory=save_memory, example=X)
    assert_same_function(fused, plain, X.to(memory_format=layout))
    assert list(cdkernels.fusion_report(fused).fused) == ["bn"]


class WritesUnseenWhatARecipeReads(Layers):
    def forward(self, x):
        y = self.first(x)
        return (
            self.second(functional.interpolate(y, scale_factor=2)) + DoublesUnseen.apply(y).mean()
        )


def test_an_unseen_write_to_a_recipes_input_raises():
    model = twins(WritesUnseenWhatARecipeReads(), save_memory=True)[0]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        results(model, X.to(memory_format=torch.channels_last))


def test_a_collective_counts_as_a_write():
    written = written_arguments(torch.ops.c10d.allreduce_.default)
    assert (0, "tensors") in written


class TrainsWithOptions(AddsInPlace):
    def train(self, mode=True, freeze_norm=False):
        super().train(mode).bn.train(mode and not freeze_norm)
        return self


def test_a_models_own_arguments_reach_its_train_method():
    model = cdkernels.fuse(TrainsWithOptions()).train(True, freeze_norm=True)
    assert (model.training, model.bn.training) == (True, False)


@pytest.mark.skipif(
    sys.version_info < (3, 14), reason="annotations are deferred from Python 3.14 on"
)
def test_an_annotation_may_name_what_only_a_type_checker_imports():
    class Annotated(Layers):
        def forward(self, x: Tensor) -> Tensor:
            return self.bn(self.first(x)).relu()

    fused, plain = twins(Annotated())
    assert_same_function(fused, plain, X)
    assert cdkernels.fusion_report(fused).fused == {"bn": "norm + ReLU"}
