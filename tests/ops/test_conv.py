"""The CPU's 3 x 3 convolution, and where a fused model uses it."""

import copy

import pytest
import torch
import torchvision
from support import TARGETS, assert_identical, assert_near, threads
from support.fusing import assert_same_function, results, twins
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.models.resnet import BasicBlock

import cdkernels
from cdkernels import _backends
from cdkernels.models.folded import folded_copy
from cdkernels.ops import conv as convolution
from cdkernels.ops._samples import evaluate

pytestmark = pytest.mark.skipif(
    _backends.active_instruction_set() == "portable", reason="torch's convolution serves there"
)
BUILDS = [target for target in TARGETS if target.isa in ("avx2", "avx512")]
LEAVES = "x", "weight", "bias"
# rows, inputs, outputs, height, width
SHAPES = {
    "one pixel": (1, 16, 16, 1, 1),
    "ragged tiles": (3, 32, 48, 7, 5),
    "one group and several jobs": (5, 64, 80, 30, 21),
    "several groups and jobs": (9, 144, 96, 19, 18),
    "deep": (2, 512, 64, 8, 3),
}


def maps(*shape):
    return torch.randn(shape).to(memory_format=torch.channels_last)


def direct(x, weight, bias):
    return torch.conv2d(x, weight, bias, padding=1)


def block():
    return BasicBlock(256, 256).to(memory_format=torch.channels_last)


@pytest.fixture
def calls(monkeypatch):
    """The arguments of each launch of the convolution."""
    seen, convolve = [], convolution.winograd_convolve
    monkeypatch.setattr(
        convolution, "winograd_convolve", lambda *args: seen.append(args) or convolve(*args)
    )
    return seen


@pytest.mark.parametrize("build", BUILDS, ids=str)
@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_values_and_gradients_match_float64(build, shape, poisoned_outputs):
    rows, inputs, outputs, height, width = shape
    arguments = {
        "x": maps(rows, inputs, height, width).relu(),
        "weight": torch.randn(outputs, inputs, 3, 3),
        "bias": torch.randn(outputs),
    }
    want = evaluate(direct, {name: value.double() for name, value in arguments.items()}, LEAVES)
    for count, layout in [(1, "strided"), (3, "channels_last")]:
        with build.active(), threads(count):
            got = evaluate(convolution.convolve, arguments, LEAVES, layout)
        for name in want:
            assert_near(got[name], want[name], 1e-5, name)
            assert (got[name] - want[name]).norm() < 2e-6 * want[name].norm(), name


@pytest.mark.parametrize("build", BUILDS, ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_maps_give_the_float32_result_rounded_once(build, dtype, poisoned_outputs):
    x, upstream = maps(3, 80, 7, 5).to(dtype), maps(3, 96, 7, 5).to(dtype)
    weight, bias = maps(96, 80, 3, 3), torch.randn(96)

    def passes(x, weight, bias):
        leaves = [leaf.detach().requires_grad_() for leaf in (x, weight, bias)]
        with build.active():
            out = convolution.convolve(*leaves)
            return out, *torch.autograd.grad(out, leaves, upstream.to(out.dtype))

    out, of_x, of_weight, of_bias = passes(x, weight, bias)
    wide = passes(*(tensor.to(dtype).float() for tensor in (x, weight, bias)))
    assert_identical(out, wide[0].to(dtype))
    assert_identical(of_x, wide[1].to(dtype))
    assert_identical(of_weight, wide[2])
    assert_near(of_bias, wide[3], torch.finfo(dtype).eps)


def test_an_images_result_depends_on_neither_its_batch_nor_the_threads():
    x, weight = maps(40, 128, 9, 8), maps(64, 128, 3, 3)
    x[1, 5, 4, 4] = torch.nan
    together = convolution.convolve(x, weight)
    with threads(5):
        assert_identical(convolution.convolve(x[37:38], weight), together[37:38])
    assert together.isnan().flatten(1).any(1).nonzero().tolist() == [[1]]
    assert together[1, :, 3:6, 3:6].isnan().all()


def sequence(**options):
    conv = nn.Conv2d(
        **{"in_channels": 256, "out_channels": 256, "kernel_size": 3, "padding": 1} | options
    )
    return nn.Sequential(conv, nn.BatchNorm2d(conv.out_channels), nn.ReLU())


@pytest.mark.parametrize(("build", "convolutions"), [(block, 2), (sequence, 1)])
def test_a_fused_model_uses_it_and_computes_the_same(build, convolutions, calls):
    fused, plain = twins(build())
    assert_same_function(fused, plain, maps(1, 256, 5, 4))
    assert len(calls) == 4 * convolutions  # two modes, forward and backward
    assert {type(m) for m in fused.modules() if isinstance(m, nn.Conv2d)} == {nn.Conv2d}


@pytest.mark.parametrize("amx", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_16_bit_model_uses_it_unless_the_processor_has_amx(autocast, amx, calls, monkeypatch):
    monkeypatch.setattr(convolution, "has_amx", lambda: amx)
    fused, plain = twins(block().eval() if autocast else block().eval().bfloat16())
    x = maps(1, 256, 5, 4).bfloat16()
    with torch.autocast("cpu", enabled=autocast):
        got, want = fused(x), plain(x)
    assert got.dtype == want.dtype
    assert_near(got, want, 2 * torch.finfo(torch.bfloat16).eps)
    assert len(calls) == (0 if amx else 2)


def test_saving_memory_changes_no_bit(calls):
    model, x = nn.Sequential(block(), block()), maps(1, 256, 5, 4)
    saving = cdkernels.fuse(copy.deepcopy(model), save_memory=True)
    assert_identical(results(saving, x), results(cdkernels.fuse(model), x))
    assert len(calls) == 16


@pytest.mark.parametrize(
    "options",
    [
        {"stride": 2},
        {"padding": 0},
        {"padding": "same"},
        {"dilation": 2},
        {"groups": 2},
        {"padding_mode": "reflect"},
        {"kernel_size": (3, 1)},
        {"out_channels": 264},
        {"out_channels": 128},
    ],
    ids=str,
)
def test_other_convolutions_stay_torchs(options, calls):
    assert_same_function(*twins(sequence(**options)), maps(1, 256, 5, 4))
    assert calls == []


class Dispatched(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **kwargs or {})


class Overridden(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


CONTEXTS = {
    "the reference": lambda: cdkernels.backend("reference"),
    "the portable build": lambda: cdkernels.instruction_set("portable"),
    "a dispatch mode": Dispatched,
    "a function mode": Overridden,
}


@pytest.mark.parametrize("context", CONTEXTS.values(), ids=CONTEXTS)
def test_where_torchs_convolution_runs(context, calls):
    with context():
        cdkernels.fuse(block())(maps(1, 256, 5, 4))
    assert calls == []


def test_torchs_convolution_makes_autocasts_first_cast(calls):
    with torch.autocast("cpu"):
        out = cdkernels.fuse(sequence())(maps(1, 256, 5, 4))
    assert out.dtype == torch.bfloat16
    assert calls == []


def test_a_hook_or_a_later_change_is_respected(calls):
    fused, plain = twins(block())
    for model in (fused, plain):
        model.conv1.register_forward_hook(lambda _, __, out: out + 1)
        model.conv2.padding_mode = "replicate"
    assert_same_function(fused, plain, maps(1, 256, 5, 4))
    assert calls == []


def test_wrong_input_gets_torchs_message():
    with pytest.raises(RuntimeError, match="to have 256 channels, but got 512"):
        cdkernels.fuse(block())(maps(1, 512, 5, 4))
    with pytest.raises(RuntimeError, match=r"should be the same|expected scalar type"):
        cdkernels.fuse(block())(maps(1, 256, 5, 4).bfloat16())


def test_compiling_and_exporting_see_torchs_convolution(calls):
    (fused, plain), x = twins(block().eval()), maps(1, 256, 5, 4)
    torch.compiler.reset()
    assert_near(torch.compile(fused, fullgraph=True, backend="eager")(x), plain(x))
    assert_near(torch.export.export(fused, (x,)).module()(x), plain(x))
    assert calls == []


def test_a_folded_block_takes_its_residual_and_relu_in(calls):
    model = BasicBlock(256, 256, norm_layer=cdkernels.FusedBatchNorm2d)
    (fused, plain), x = twins(model.eval()), maps(2, 256, 7, 6)
    folded = folded_copy(fused, lambda model: model(x), torch.float32)
    with torch.no_grad():
        assert_near(folded(x), plain(x))
    assert [(residual is not None, relu) for *_, residual, relu in calls] == [
        (False, True),
        (True, True),
    ]


def test_a_whole_network_is_as_close_to_float64_as_torchs(calls):
    fused, plain = twins(torchvision.models.resnet18().to(memory_format=torch.channels_last))
    x = maps(4, 3, 128, 64)
    with torch.no_grad():
        want = copy.deepcopy(plain).double()(x.double())
        ours, torchs = ((model(x) - want).norm() for model in (fused, plain))
    assert len(calls) == 13
    assert ours < 2 * torchs
