"""A contiguous model runs channels-last within, and its code sees the strides that it always saw."""

import copy
import itertools
from functools import partial

import pytest
import torch
from support import assert_all_near, assert_identical, assert_near, needs_convolution_kernels
from support.fusing import results, twins
from torch import nn
from torch.nn import functional
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

import cdkernels
from cdkernels._internals import innermost_pack_hook
from cdkernels.nn.fusion import layouts

X = torch.randn(4, 3, 6, 5, generator=torch.Generator().manual_seed(0))


def stage(inputs):
    return nn.Sequential(nn.Conv2d(inputs, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())


class Between(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.first, self.second, self.step = stage(3), stage(8), step

    def forward(self, x):
        self.kept = [self.first(x)]
        if isinstance(self.step, str):
            compile_ = (
                torch.jit.script
                if self.step == "script"
                else partial(torch.compile, backend="eager")
            )
            return compile_(flattened)(self.kept[0])
        return self.step(self, self.kept[0])


def doubled_through_a_view(_, y):
    y = y * 1
    y.view(4, -1)[:, :40] *= 2
    return y


def flattened(y):
    return y.view(4, -1) * 2


class ViewsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y):
        ctx.save_for_backward(y)
        return y * y

    @staticmethod
    def backward(ctx, grad):
        return (flattened(ctx.saved_tensors[0]) * grad.view(4, -1)).view_as(grad)


class ViewsItsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y):
        return y.clone()

    @staticmethod
    def backward(ctx, grad):
        return flattened(grad).view_as(grad)


def masked(model, y):
    return model.second(nn.functional.dropout(model.second(y)))


def checkpointed(model, y, **options):
    """`fuse` rewrites no call in here."""
    return checkpoint(masked, model, y, **options)


STEPS = {
    "a mask in a checkpoint": partial(checkpointed, use_reentrant=False),
    "a mask in a reentrant checkpoint": partial(checkpointed, use_reentrant=True),
    "a permuted map": lambda m, y: m.second(y.reshape(4, 5, 6, 8).permute(0, 3, 2, 1)),
    "vmap": lambda m, y: torch.vmap(lambda rows: rows @ rows.T)(y.flatten(2)),
    "an autograd function": lambda m, y: m.second(ViewsInBackward.apply(y)),
    "TorchScript": "script",
    "torch.compile": "compile",
    "view": lambda m, y: m.second(y.view(4, 2, 4, -1).transpose(1, 2).reshape(y.shape)).view(4, -1),
    "a write through a view": doubled_through_a_view,
    "a random mask": lambda m, y: m.second(nn.functional.dropout(y)),
    "a gate": lambda m, y: m.second(y * y.mean((2, 3), keepdim=True).sigmoid()),
    "a pooled map": lambda m, y: m.second(nn.functional.interpolate(y.amax((2, 3), True), 3)),
    "a reduction": lambda m, y: y.sum(3).view(4, -1),
    "the user's channels-last": lambda m, y: m.second(
        y.contiguous(memory_format=torch.channels_last) + y
    ),
    "a checkpoint": lambda m, y: checkpoint(lambda z: m.second(z * 2), y, use_reentrant=False),
    "a reentrant checkpoint": lambda m, y: checkpoint(m.second, y, use_reentrant=True),
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("save_memory", [False, True])
def test_results_and_strides_are_eagers(step, save_memory):
    pair = twins(Between(STEPS[step]), save_memory=save_memory)
    got, want = (results(model, X) for model in pair)
    assert_all_near(got, want, 1e-4)
    assert got["out"].stride() == want["out"].stride()
    assert pair[0].kept[0].stride() == pair[1].kept[0].stride()


@pytest.mark.parametrize("step", [name for name in STEPS if "checkpoint" not in name])
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.usefixtures("_any_maps_are_small")
@torch.no_grad()
def test_results_and_strides_are_eagers_in_inference(step, frozen):
    pair, outputs = twins(Between(STEPS[step]).eval(), frozen=frozen), []
    for model in (*pair, pair[0]):  # the second call repeats the plans of the first
        torch.manual_seed(0)
        outputs.append(model(X))
    got, want, again = outputs
    assert_near(got, want, 1e-4)
    assert torch.equal(got, again)
    assert got.stride() == again.stride() == want.stride()
    assert pair[0].kept[0].stride() == pair[1].kept[0].stride()


def test_hooks_and_gradients_see_contiguous_maps():
    model, seen = twins(nn.Sequential(stage(3), stage(8), stage(8)))[0], []
    model[0].register_forward_hook(lambda _, __, out: seen.append(out))
    model[1].register_full_backward_hook(lambda *_: None)
    model[2].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].view(-1)))
    x = X.clone().requires_grad_()
    seen += torch.autograd.grad(model(x).sum(), [x, model[1][0].weight])
    assert [tensor.is_contiguous() for tensor in seen] == [True] * 4


def test_nothing_is_converted_between_links(restored):
    model = twins(nn.Sequential(stage(3), nn.MaxPool2d(2), stage(8)))[0]
    out = model(X)
    assert restored == [out.shape]


GATES = {
    "squeeze and excitation": lambda y: y * y.mean((2, 3)).view(4, 8, 1, 1).expand_as(y),
    "an expanded gate first": lambda y: y.mean((2, 3)).view(4, 8, 1, 1).expand_as(y) * y,
    "the largest channel": lambda y: y * torch.max(y, dim=1, keepdim=True).values.sigmoid(),
    "a slice of a constant": lambda y: y + torch.linspace(0, 1, 7).expand(9, 6, 7)[1:, :, 2:],
    "a threshold": lambda y: torch.maximum(y, torch.tensor(0.1).type_as(y)),
    "a response norm": lambda y: y * (y.square().mean((2, 3), True) + 1).rsqrt(),
}


@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize("save_memory", [False, True])
def test_a_gate_leaves_the_map_as_it_is(gate, save_memory, restored):
    class Gate(nn.Module):
        def forward(self, y):
            return GATES[gate](y)

    fused, plain = twins(nn.Sequential(stage(3), Gate(), stage(8)), save_memory=save_memory)
    assert_all_near(results(fused, X), results(plain, X), 1e-4)
    assert restored.count((4, 8, 6, 5)) == 1  # the output


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1), (0, 1, 3, 2), (1, 0, 2, 3)], ids=str)
@pytest.mark.parametrize("expanded", [(), (0,), (1,), (2, 3), (0, 2, 3), (1, 3)], ids=str)
def test_a_sum_with_a_tensor_of_any_strides_has_eagers_strides(order, expanded):
    shape = [1 if dim in expanded else size for dim, size in enumerate((4, 8, 6, 5))]
    other = torch.empty_permuted([size + 1 for size in shape], order).normal_()
    other = other[1:, 1:, 1:, 1:].expand(4, 8, 6, 5)
    for step in (
        lambda _, y: other + y,
        lambda _, y: y * other,
        lambda _, y: torch.cat([other, y]),
    ):
        got, want = (model(X) for model in twins(Between(step)))
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4, check_stride=True)


class AfterTokens(nn.Module):
    """One image's tokens, viewed as a map, are dense channels-last with an unusual first stride."""

    def __init__(self, form):
        super().__init__()
        self.first, self.last, self.form = nn.Conv2d(3, 8, 1), nn.Conv2d(8, 8, 1), form
        self.conv, self.norm = nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.BatchNorm2d(8)

    def forward(self, x):
        x = self.first(x)
        x = x.flatten(2).transpose(1, 2).contiguous().transpose(1, 2).view(x.shape)
        if self.form == "a leading shortcut":
            y = x + self.conv(x)
        elif self.form == "a shortcut":
            y = self.norm(self.conv(x)) + x
        else:
            y = self.norm(x).relu()
        return y, self.last(y)


@pytest.mark.parametrize("form", ["a leading shortcut", "a shortcut", "a norm"])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.usefixtures("_any_maps_are_small")
def test_a_map_of_one_images_tokens_gives_eagers_strides(form, training):
    with torch.set_grad_enabled(training):
        got, want = (model(X[:1]) for model in twins(AfterTokens(form).train(training)))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4, check_stride=True)


class WithPositions(nn.Module):
    def __init__(self, layout):
        super().__init__()
        self.embed = nn.Sequential(nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8))
        self.mix = nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8))
        self.positions = torch.randn(1, 8, 6, 5).to(memory_format=layout)

    def forward(self, x):
        context = self.embed(x.mean((2, 3), keepdim=True))
        return self.positions + self.embed(x), self.mix(context) + self.positions


FORMATS = torch.contiguous_format, torch.channels_last


@pytest.mark.parametrize(("own", "given"), list(itertools.product(FORMATS, FORMATS)))
@pytest.mark.parametrize("training", [True, False])
def test_a_sum_that_broadcasts_has_eagers_strides(own, given, training):
    with torch.set_grad_enabled(training):
        pair = twins(WithPositions(own).train(training))
        got, want = (model(X.to(memory_format=given)) for model in pair)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4, check_stride=True)


class OnThinMaps(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.norm, self.conv = nn.BatchNorm2d(channels), nn.Conv2d(channels, channels, 1)
        self.last = nn.Conv2d(channels, 8, 3, padding=2)
        self.activations = [nn.ReLU(), nn.SiLU(inplace=True), nn.ReLU6(), torch.relu, torch.relu_]

    def forward(self, x):
        maps = [x + self.norm(x), x + self.conv(x)]
        for layer in self.norm, self.conv:
            maps += [layer(x), layer(x).relu(), layer(x).relu_()]
            maps.append(functional.relu(layer(x), True))
            maps.append(functional.leaky_relu(layer(x), 0.1, inplace=True))
            for activation in self.activations:
                maps.append(activation(layer(x)))
        return [self.last(y) for y in maps]


@pytest.mark.parametrize("shape", [(3, 1, 4, 5), (3, 8, 1, 1)], ids=["one channel", "one pixel"])
@pytest.mark.parametrize("cut_channels", [0, 2])
@pytest.mark.parametrize("training", [True, False])
def test_a_map_that_is_dense_in_both_layouts_leads_to_eagers_layout(shape, cut_channels, training):
    rows, channels, *sides = shape
    whole = torch.randn(rows, channels + cut_channels, *sides).to(memory_format=torch.channels_last)
    pair = twins(OnThinMaps(channels).train(training))
    for _ in range(2):  # inference repeats the first call's plan
        with torch.set_grad_enabled(training):
            got, want = (model(whole[:, :channels]) for model in pair)
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4, check_stride=True)


MEANS = {
    "a method": lambda y: y.mean((2, 3), keepdim=True),
    "a function": lambda y: torch.mean(input=y, dim=[-1, -2])[..., None, None],
    "over the channels": lambda y: y.mean(1, True),
    "over everything": lambda y: y.mean(),
    "a pool": nn.AdaptiveAvgPool2d(1),
    "a pool of stripes": lambda y: nn.functional.adaptive_avg_pool2d(y, (None, 1)),
    "in float64": lambda y: y.mean((2, 3), keepdim=True, dtype=torch.float64).float(),
}


@pytest.mark.parametrize("mean", MEANS)
def test_the_mean_of_a_marked_map_keeps_torchs_bits(mean, monkeypatch):
    fused, plain = twins(Between(lambda m, y: m.second(y * MEANS[mean](y).sigmoid())))
    got = results(fused, X)
    assert_all_near(got, results(plain, X), 1e-4)
    monkeypatch.setattr(layouts, "BETTER_WHEN_MARKED", {})
    want = results(fused, X)
    assert_identical([got["out"], got["gradients"]], [want["out"], want["gradients"]])


def test_the_gradient_of_a_mean_is_not_written_out():
    def pooled(_, y):
        y = y.relu()
        means = nn.functional.adaptive_avg_pool2d(y, 1)
        y.grad_fn.register_prehook(seen.extend)
        return means

    seen = []
    results(twins(Between(pooled))[0], X)
    assert seen[0].stride()[2:] == (0, 0)


scripted_mish = torch.jit.CompilationUnit(
    "def mish(x):\n  return x * x.exp().log1p().tanh()\n"
).mish


class Mish(nn.Module):
    def forward(self, x):
        return scripted_mish(x)


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class ChecksPoints(Between):
    def forward(self, x):
        return checkpoint(masked, self, self.first(x), use_reentrant=True)


class RewrapsItsMap(Between):
    def forward(self, x):
        x = nn.Parameter(self.first(x))
        return nn.functional.dropout(x)


class DifferentiatesWithin(Between):
    def forward(self, x):
        probe = x.detach().requires_grad_()
        loss = checkpoint(self.first, probe, use_reentrant=True).flatten(1).square().mean()
        torch.autograd.backward(loss)
        return flattened(self.second(self.first(x + probe.grad)))


@torch.compiler.disable
def viewed_in_eager(y, layer):
    return flattened(layer(y))


compiled_gate = torch.compile(lambda y: y * y.sigmoid(), backend="aot_eager")


class CallsAChildOutsideTheCompiler(Between):
    def forward(self, x):
        return viewed_in_eager(self.first(x), self.second)


MODELS = {
    "an alias that outlives its map": lambda: RewrapsItsMap(None),
    "a backward pass within forward": lambda: DifferentiatesWithin(None),
    "a child within a compiler's block": lambda: CallsAChildOutsideTheCompiler(None),
    "compiled code that no link calls": lambda: Between(
        lambda model, y: model.second(compiled_gate(y))
    ),
    "a compiled child": lambda: nn.Sequential(
        stage(3), torch.compile(stage(8), backend="aot_eager"), stage(8)
    ),
    "a layer that calls TorchScript": lambda: nn.Sequential(stage(3), Mish(), Calls(flattened)),
    "a gradient from torch's convolution": lambda: nn.Sequential(
        stage(3), Calls(ViewsItsGradient.apply), nn.Conv2d(8, 8, 1, groups=2), nn.BatchNorm2d(8)
    ),
}


@pytest.mark.filterwarnings("ignore:cdkernels.fuse. save_memory saves nothing")
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("save_memory", [False, True])
def test_code_that_no_mode_follows_gets_contiguous_maps(name, save_memory):
    pair = twins(MODELS[name](), save_memory=save_memory)
    assert_all_near(*(results(model, X) for model in pair), 1e-4)


def test_a_checkpoint_under_other_hooks_runs_again_on_the_same_layout():
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda kept: kept):
        assert_all_near(*(results(model, X) for model in twins(ChecksPoints(None))), 1e-4)


def is_watched(x):
    """Whether a function mode or a saved-tensor hook would slow the next op."""
    return torch.overrides.has_torch_function([x]) or innermost_pack_hook() is not None


@pytest.mark.parametrize("has_gradients", [False, True])
def test_ops_are_watched_only_while_a_map_is_marked(has_gradients):
    seen = []

    def look():
        return Calls(lambda x: seen.append(is_watched(x)) or x)

    def as_tokens():
        return Calls(lambda x: x.view(4, 8, -1).softmax(2).view(x.shape))

    layers = [look(), nn.Conv2d(3, 8, 1), look(), as_tokens(), look(), stage(8), look()]
    fused, plain = twins(nn.Sequential(*layers, Calls(flattened)))
    with torch.set_grad_enabled(has_gradients):
        out = fused(X)
        assert seen == [False, True, False, True]
        assert not is_watched(X)
        torch.testing.assert_close(out, plain(X))


@needs_convolution_kernels
@pytest.mark.parametrize(
    ("has_gradients", "small", "most", "stays_on"),
    [
        (False, 960, 3840, False),
        (False, 959, 3840, True),
        (False, 960, 3839, True),
        (True, 960, 3840, True),
    ],
)
def test_inference_gives_up_its_marks_at_an_op_on_small_maps(
    has_gradients, small, most, stays_on, monkeypatch
):
    monkeypatch.setattr(layouts, "SMALL_MAP", small)
    monkeypatch.setattr(layouts, "MOST_GIVEN_UP", most)
    seen = []
    look = Calls(lambda x: seen.append(is_watched(x)) or x)
    fused, plain = twins(nn.Sequential(stage(3), look, nn.Sigmoid(), stage(8), look).eval())
    with torch.set_grad_enabled(has_gradients):
        out = fused(X)
        assert seen == [True, stays_on]
        torch.testing.assert_close(out, plain(X))


class WithinAMode(Between):
    def forward(self, x):
        with torch.device("cpu"):
            y = self.first(x)
        z = self.second(y)
        with torch.device("cpu"):
            return flattened(self.second(z)) + flattened(y)


def test_the_users_own_mode_may_begin_before_or_after_ours():
    assert_all_near(*(results(model, X) for model in twins(WithinAMode(None))), 1e-4)
    assert not is_watched(X)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@torch.no_grad()
def test_flex_attention_may_follow_a_patch_embedding():
    attends = Calls(lambda tokens: flex_attention(tokens, tokens, tokens))
    fused, plain = twins(nn.Sequential(nn.Conv2d(3, 8, 1), Calls(torch.clone), attends))
    torch.testing.assert_close(fused(X), plain(X))


def attends_beside_a_skip(model, y):
    tokens = model.second(y).view(4, 2, 4, -1).transpose(2, 3)
    return flattened(y + flex_attention(tokens, tokens, tokens).transpose(2, 3).reshape(y.shape))


def attends_to_the_map_itself(_, y):
    return flattened(flex_attention(y, y, y))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("step", [attends_beside_a_skip, attends_to_the_map_itself])
@torch.no_grad()
def test_flex_attention_may_run_while_a_map_is_marked(step):
    fused, plain = twins(Between(step))
    torch.testing.assert_close(fused(X), plain(X))


def test_a_layout_is_judged_as_torchs_convolution_does():
    for shape in itertools.product((1, 2), (1, 3), (1, 4), (1, 5)):
        for order, gap in itertools.product(itertools.permutations(range(4)), (1, 2)):
            stored = torch.zeros(*(shape[dim] for dim in order), gap)[..., 0]
            x = stored.permute(*map(order.index, range(4)))
            out = torch.conv2d(x, torch.zeros(2, shape[1], 3, 3), padding=2)
            assert layouts.is_channels_last(x) != out.is_contiguous(), (shape, x.stride())


def test_an_argument_may_refer_to_itself():
    class TakesNotes(nn.Sequential):
        def forward(self, x, notes):
            return self[0](x) * len(notes)

    notes = {"x": X.to(memory_format=torch.channels_last)}
    notes["all"] = [notes]
    pair = twins(TakesNotes(nn.Conv2d(X.shape[1], 8, 1)))
    assert_near(*(model(notes["x"], notes) for model in pair))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("convolutions", [0, 1])
def test_a_norm_makes_a_pooled_channels_last_map_contiguous(training, convolutions):
    """Its strides show once it is enlarged, as in a pyramid pooling."""
    layers = [stage(3), nn.AdaptiveAvgPool2d(1), *[nn.Conv2d(8, 8, 1)] * convolutions]
    model = nn.Sequential(*layers, nn.BatchNorm2d(8), nn.ReLU(), nn.Upsample(4)).train(training)
    with torch.set_grad_enabled(training):
        got, want = (twin(X.to(memory_format=torch.channels_last)) for twin in twins(model))
    assert_near(got, want, 1e-4)
    assert got.stride() == want.stride()


def test_the_gradient_of_a_map_that_the_user_kept_is_contiguous():
    model = twins(Between(lambda self, y: self.second(y)))[0]
    assert torch.autograd.grad(model(X).sum(), model.kept)[0].is_contiguous()


class AddsOwnFunction(Between):
    def forward(self, x):
        y, (convolution, norm, activation) = self.first(x), self.second
        return self.second(activation(norm(convolution(y)) + ViewsItsGradient.apply(y)))


class GatedByOwnFunction(Between):
    def forward(self, x):
        gate = ViewsItsGradient.apply(y := self.first(x))
        return self.second(self.second(y) * gate)


@pytest.mark.parametrize("kind", [AddsOwnFunction, GatedByOwnFunction])
def test_a_users_backward_gets_a_contiguous_gradient(kind):
    assert_all_near(*(results(model, X) for model in twins(kind(None))), 1e-4)


def test_norms_that_share_their_statistics_move_them_in_order():
    class Shared(nn.Module):
        def __init__(self):
            super().__init__()
            self.p, self.q = nn.BatchNorm2d(3), nn.BatchNorm2d(3)
            self.q.running_mean = self.p.running_mean

        def forward(self, x, y):
            first = self.p(x)
            second = self.q(y)
            return torch.relu(first + second)

    for model in (pair := twins(Shared())):
        model(X, X + 9)
    assert_near(*(model.p.running_mean for model in pair))


def test_a_pooled_maps_gradient_has_memory_of_its_own_for_each_pixel():
    def pooled(self, y):
        self.kept.append(self.second(y))
        return self.kept[1].mean((2, 3))

    model = twins(Between(pooled))[0]
    assert torch.autograd.grad(model(X).sum(), model.kept)[1].is_contiguous()


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.noise, self.after = nn.Sequential(stage(3), nn.Conv2d(8, 3, 1)), stage(3)

    def forward(self, x):
        return self.after(self.noise(x) + x)


def test_an_inputs_gradient_is_contiguous_and_its_hooks_do_not_pile_up():
    model, x = twins(Denoiser())[0], X.clone().requires_grad_()
    for _ in range(2):
        assert torch.autograd.grad(model(x).square().sum(), x)[0].is_contiguous()
    assert len(x._backward_hooks) == 1


@torch.no_grad()
def test_a_slice_of_learned_images_may_be_written_and_run_without_gradients():
    outputs = [
        model(X.clone().requires_grad_()[:2].clamp_(0, 1)) for model in twins(stage(3).eval())
    ]
    assert_near(*outputs)


class NormsChannelsLast(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, 8, 1), nn.LayerNorm(8)

    def forward(self, x):
        return self.norm(self.stem(x).permute(0, 2, 3, 1))


def test_a_map_that_only_autograd_holds_keeps_its_gradients_layout():
    """Or the sum for a bias would be in another order with `save_memory` than without."""
    model = NormsChannelsLast()
    pair = [twins(copy.deepcopy(model), save_memory=saves)[0] for saves in (False, True)]
    assert_identical(*(results(twin, X) for twin in pair))


@torch.no_grad()
def test_a_cached_view_of_a_parameter_may_outlive_an_update():
    class Shifted(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16)
            self.places = nn.Parameter(torch.randn(2, 16, 8, 8))
            self.first = self.places[:1]

        def forward(self, x):
            return self.norm(self.conv(x)) + self.first

    model, x = cdkernels.fuse(Shifted().eval()), torch.randn(2, 16, 8, 8)
    before = model(x)
    model.places.add_(1)
    torch.testing.assert_close(model(x), before + 1)
