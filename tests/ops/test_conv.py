"""The CPU's convolutions, and where a fused model uses them."""

import copy
import functools
import itertools

import pytest
import torch
import torchvision
from support import (
    TARGETS,
    assert_identical,
    assert_near,
    needs_convolution_kernels,
    sweep,
    threads,
)
from support.fusing import assert_same_function, results, twins
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.models.resnet import BasicBlock

import cdkernels
from cdkernels.ops import _relayout
from cdkernels.ops import conv as convolution
from cdkernels.ops._activations import ACTIVATIONS, activated
from cdkernels.ops._samples import LAYOUTS, evaluate, with_layout
from cdkernels.ops.conv import DIRECT, GROUPED, SPARSE, WINOGRAD, Window, reference

pytestmark = needs_convolution_kernels
BUILDS = [target for target in TARGETS if target.isa in ("avx2", "avx512")]
LEAVES = "x", "weight", "bias"
THREE_BY_THREE = Window(WINOGRAD, 3, 1, 1)
# window, rows, inputs, outputs, height, width, and perhaps groups
SHAPES = {
    "one pixel": (THREE_BY_THREE, 1, 16, 16, 1, 1),
    "ragged tiles": (THREE_BY_THREE, 3, 32, 48, 7, 5),
    "one band and several jobs": (THREE_BY_THREE, 5, 64, 80, 30, 21),
    "several bands and jobs": (THREE_BY_THREE, 9, 144, 96, 19, 18),
    "deep": (THREE_BY_THREE, 2, 512, 64, 8, 3),
    "odd channels": (THREE_BY_THREE, 3, 18, 37, 9, 6),
    "odd channels in several bands": (THREE_BY_THREE, 2, 131, 70, 6, 9),
    "one channel": (THREE_BY_THREE, 2, 1, 1, 5, 6),
    "groups": (THREE_BY_THREE, 7, 48, 96, 13, 14, 3),
    "odd groups of several bands": (THREE_BY_THREE, 2, 150, 138, 7, 6, 2),
    "pointwise, one value": (Window(DIRECT, 1, 1, 0), 1, 1, 1, 1, 1),
    "pointwise, narrow": (Window(DIRECT, 1, 1, 0), 5, 16, 23, 17, 9),
    "pointwise, wide": (Window(DIRECT, 1, 1, 0), 2, 600, 272, 5, 3),
    "pointwise, strided": (Window(DIRECT, 1, 2, 0), 3, 128, 70, 9, 8),
    "stem": (Window(DIRECT, 7, 2, 3), 3, 3, 64, 37, 20),
    "strided": (Window(DIRECT, 3, 2, 1), 4, 40, 24, 10, 7),
    "strided, deep": (Window(DIRECT, 3, 2, 1), 5, 128, 7, 10, 7),
    "patches": (Window(DIRECT, 4, 4, 0), 2, 3, 40, 18, 13),
    "sparse, few rows": (Window(SPARSE, 1, 1, 0), 1, 70, 64, 17, 1),
    "sparse, shallow": (Window(SPARSE, 1, 1, 0), 3, 9, 112, 13, 11),
    "sparse, ragged": (Window(SPARSE, 1, 1, 0), 3, 333, 277, 15, 11),
    "sparse, deep": (Window(SPARSE, 1, 1, 0), 1, 1152, 384, 5, 7),
    "sparse, wide": (Window(SPARSE, 1, 1, 0), 2, 300, 1100, 9, 5),
    "sparse, single rows": (Window(SPARSE, 1, 1, 0), 3, 128, 250, 9, 5),
    "sparse, strided": (Window(SPARSE, 3, 2, 1), 3, 24, 83, 17, 13),
    "depthwise": (Window(GROUPED, 3, 1, 1), 6, 40, 40, 19, 9, 40),
    "depthwise, strided": (Window(GROUPED, 5, 2, 2), 3, 256, 256, 12, 7, 256),
    "depthwise, unpadded": (Window(GROUPED, 3, 2, 0), 2, 7, 7, 8, 10, 7),
    "depthwise, tiny map": (Window(GROUPED, 7, 1, 3), 2, 19, 19, 2, 1, 19),
    "depthwise, pointwise": (Window(GROUPED, 1, 1, 0), 3, 37, 37, 9, 7, 37),
    "depthwise, pointwise and strided": (Window(GROUPED, 1, 2, 0), 3, 24, 24, 8, 11, 24),
    "depthwise, wide": (Window(GROUPED, 9, 1, 4), 2, 21, 21, 7, 18, 21),
    "depthwise, widest and strided": (Window(GROUPED, 11, 2, 5), 3, 36, 36, 14, 29, 36),
    "depthwise, widest and unpadded": (Window(GROUPED, 11, 2, 0), 2, 5, 5, 12, 24, 5),
    "pairs": (Window(GROUPED, 3, 1, 1), 3, 22, 22, 7, 9, 11),
    "fours, strided": (Window(GROUPED, 3, 2, 1), 5, 132, 132, 12, 7, 33),
    "fours, widely padded": (Window(GROUPED, 3, 1, 2), 2, 12, 12, 1, 3, 3),
    "eights": (Window(GROUPED, 3, 1, 1), 4, 152, 152, 35, 14, 19),
    "eights, unpadded": (Window(GROUPED, 3, 2, 0), 2, 24, 24, 8, 10, 3),
}

# One tile, then tiles that go in fours, twos and ones, two and four that take one pass, and a dozen
# that threads divide.
PACKED_SHAPES = [
    SHAPES["one pixel"],
    (THREE_BY_THREE, 1, 80, 48, 25, 3),
    (THREE_BY_THREE, 5, 144, 96, 7, 9),
    (THREE_BY_THREE, 1, 70, 40, 8, 4),
    (THREE_BY_THREE, 1, 70, 40, 7, 7),
    (THREE_BY_THREE, 1, 70, 40, 11, 13),
    *(SHAPES[name] for name in ("odd channels", "odd channels in several bands")),
    *(SHAPES[name] for name in ("stem", "pointwise, narrow", "strided", "sparse, ragged")),
    *(SHAPES[name] for name in ("depthwise", "depthwise, tiny map", "fours, strided", "eights")),
]


def layer_of(window, rows, inputs, outputs, height, width, groups=1):
    weight = torch.randn(outputs, inputs // groups, window.side, window.side)
    return {
        "x": maps(rows, inputs, height, width).relu(),
        "weight": weight,
        "bias": torch.randn(outputs),
    }


def convolved(x, weight, bias=None, window=THREE_BY_THREE):
    return convolution.convolve(x, weight, bias, window)[0]


def maps(*shape):
    return torch.randn(shape).to(memory_format=torch.channels_last)


def block():
    return BasicBlock(256, 256).to(memory_format=torch.channels_last)


@pytest.fixture
def calls(monkeypatch):
    """The arguments of each forward launch."""
    seen = []

    def noting(launch):
        return lambda *args: seen.append(args) or launch(*args)

    for name in ("conv_forward", "convolve_into"):
        monkeypatch.setattr(convolution, name, noting(getattr(convolution, name)))
    return seen


@pytest.mark.parametrize("build", BUILDS, ids=str)
@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_values_and_gradients_match_float64(build, shape, poisoned_outputs):
    arguments, window = layer_of(*shape), shape[0]
    exact = functools.partial(reference.convolve, stride=window.stride, padding=window.padding)
    want = evaluate(exact, {name: value.double() for name, value in arguments.items()}, LEAVES)
    for count, layout in [(1, "strided"), (3, "channels_last"), (2, "contiguous")]:
        arguments["weight"] = with_layout(arguments["weight"], layout)
        with build.active(), threads(count):
            got = evaluate(functools.partial(convolved, window=window), arguments, LEAVES, layout)
        for name in want:
            assert_near(got[name], want[name], 1e-5, name)
            assert (got[name] - want[name]).norm() <= 2e-6 * want[name].norm(), name


@pytest.mark.parametrize("build", BUILDS, ids=str)
@pytest.mark.parametrize(
    "name", ["pointwise, narrow", "pointwise, wide", "stem", "sparse, ragged", "depthwise"]
)
def test_the_gathered_statistics_survive_a_large_mean(build, name):
    x, weight, bias = layer_of(*SHAPES[name]).values()
    with build.active(), threads(3):
        out, moments = convolution.convolve(x, weight, bias + 1e4, SHAPES[name][0], gathers=True)
    variance, mean = torch.var_mean(out.double(), (0, 2, 3), correction=0)
    torch.testing.assert_close(moments.double(), torch.stack([mean, variance]), rtol=1e-5, atol=0)


@pytest.mark.parametrize("build", BUILDS, ids=str)
@pytest.mark.parametrize(
    "name",
    [
        "ragged tiles",
        "odd channels",
        "groups",
        "pointwise, wide",
        "sparse, ragged",
        "depthwise",
        "pairs",
    ],
)
def test_the_epilogue_with_each_activation_keeps_a_nan(build, name):
    (x, weight, bias), window = layer_of(*SHAPES[name]).values(), SHAPES[name][0]
    sums = reference.convolve(x.double(), weight, bias, *window[2:])
    (mean, gain, shift, slopes), residual = torch.randn(4, len(weight)) / 5, maps(*sums.shape)
    norm = mean, torch.rand(len(weight)) + 0.5, gain, shift
    residual[0, 1, 2, 2] = torch.nan
    before = (
        nn.functional.batch_norm(sums, *(vector.double() for vector in norm), eps=0.5) + residual
    )
    for activation in range(len(ACTIVATIONS)):
        got, epilogue = maps(*sums.shape), (bias, norm, 0.5, residual, activation, slopes)
        with build.active():
            convolution.convolve_into(got, x, window, weight, *epilogue)
        torch.testing.assert_close(
            got.double(),
            activated(before, activation, slopes),
            atol=1e-4,
            rtol=1e-5,
            equal_nan=True,
        )


@pytest.mark.parametrize("build", BUILDS, ids=str)
@pytest.mark.parametrize("name", ["groups", "stem", "sparse, ragged", "eights"])
def test_forward_gives_the_same_bits_with_each_map_in_either_format(build, name):
    (x, weight, bias), window = layer_of(*SHAPES[name]).values(), SHAPES[name][0]
    residual = maps(*convolution.output_shape(x, window, len(weight)))
    outputs = []
    for layouts in itertools.product((torch.channels_last, torch.contiguous_format), repeat=3):
        given, added, out = (
            t.clone(memory_format=layout)
            for t, layout in zip((x, residual, residual * torch.nan), layouts, strict=True)
        )
        with build.active(), threads(3):
            convolution.convolve_into(out, given, window, weight, bias, (), 0.0, added, 0, None)
        outputs.append(out)
    assert all(torch.equal(out, outputs[0]) for out in outputs)


@pytest.mark.parametrize("build", BUILDS, ids=str)
@pytest.mark.parametrize("name", ["pairs", "fours, strided", "eights"])
def test_a_nan_stays_within_its_group(build, name):
    (x, weight, _), window = layer_of(*SHAPES[name]).values(), SHAPES[name][0]
    x[1, 9, 2, 3] = torch.nan
    with build.active():
        got = convolved(x, weight, window=window)
    assert torch.equal(
        got.isnan(), reference.convolve(x.double(), weight, None, *window[2:]).isnan()
    )


@pytest.mark.parametrize("build", BUILDS, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", PACKED_SHAPES, ids=str)
@pytest.mark.parametrize("count", [3, 4])
def test_packed_filters_match_float64(build, layout, shape, count):
    (x, weight, bias), window = layer_of(*shape).values(), shape[0]
    want = reference.convolve(x.double(), weight, bias, *window[2:])
    got = torch.full_like(maps(*want.shape), torch.nan)
    assert convolution.gains_by_packing(x, weight, window)
    with build.active(), threads(count):
        filters = convolution.packed(with_layout(weight, layout), window)
        convolution.convolve_into(got, x, window, filters, bias, (), 0.0, None, 0, None)
    assert (got - want).norm() <= 2e-6 * want.norm()


@pytest.mark.parametrize("build", BUILDS, ids=str)
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize(
    "name", [name for name in SHAPES if SHAPES[name][0].algorithm in (DIRECT, SPARSE)]
)
def test_filters_give_the_same_bits_whenever_they_are_packed(build, layout, name):
    """With few pixels, the kernel packs each panel just before it uses it."""
    (x, weight, bias), window = layer_of(*SHAPES[name]).values(), SHAPES[name][0]
    weight = with_layout(weight, layout)
    for count in (1, 2, 5):
        got, want = (maps(*convolution.output_shape(x, window, len(weight))) for _ in range(2))
        with build.active(), threads(count):
            for out, filters in (got, weight), (want, convolution.packed(weight, window)):
                convolution.convolve_into(out, x, window, filters, bias, (), 0.0, None, 0, None)
        assert torch.equal(got, want)


@pytest.mark.parametrize("build", [target for target in TARGETS if target.isa], ids=str)
@pytest.mark.parametrize("shape", [(2, 3, 37, 29), (3, 77, 9, 15), (5, 130, 3, 3)], ids=str)
def test_a_map_and_its_slices_change_their_format_exactly(build, shape, poisoned_outputs):
    formats = torch.contiguous_format, torch.channels_last
    for before, after in itertools.permutations(formats):
        whole = torch.randn(2 * shape[0], shape[1] + 5, *shape[2:]).to(memory_format=before)
        for x in (whole, whole[::2, 2:-3], whole[:1].expand_as(whole)):
            with build.active(), threads(3):
                assert cdkernels.active_backend(x) == "cpu"
                assert _relayout._suits_kernel(x, after is torch.channels_last)
                got = _relayout.in_layout(x, after)
            assert got.stride() == x.contiguous(memory_format=after).stride()
            assert torch.equal(got, x)
        assert torch.equal(_relayout.in_layout(whole[..., 1:], after), whole[..., 1:])


def test_a_gradient_can_be_differentiated_again():
    penalties = []
    for model in twins(
        nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.Tanh(), nn.Conv2d(8, 8, 3, groups=8))
    ):
        x = torch.linspace(-1, 1, 486).view(2, 3, 9, 9).requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        penalties.append(torch.autograd.grad(slope.view(2, -1).square().sum(), model[0].weight)[0])
    assert_near(*penalties, 1e-5)


@pytest.mark.parametrize("build", BUILDS, ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("inputs", "outputs", "groups"), [(80, 96, 1), (70, 38, 2)])
def test_16_bit_maps_give_the_float32_result_rounded_once(
    build, dtype, inputs, outputs, groups, poisoned_outputs
):
    x, upstream = maps(3, inputs, 7, 5).to(dtype), maps(3, outputs, 7, 5).to(dtype)
    weight, bias = maps(outputs, inputs // groups, 3, 3), torch.randn(outputs)

    def passes(x, weight, bias):
        leaves = [leaf.detach().requires_grad_() for leaf in (x, weight, bias)]
        with build.active():
            out = convolved(*leaves)
            return out, *torch.autograd.grad(out, leaves, upstream.to(out.dtype))

    out, of_x, of_weight, of_bias = passes(x, weight, bias)
    wide = passes(*(tensor.to(dtype).float() for tensor in (x, weight, bias)))
    assert_identical(out, wide[0].to(dtype))
    assert_identical(of_x, wide[1].to(dtype))
    assert_identical(of_weight, wide[2])
    assert_near(of_bias, wide[3], torch.finfo(dtype).eps)


def test_an_images_result_by_winograd_depends_on_neither_its_batch_nor_the_threads():
    x, weight = maps(40, 128, 9, 8), maps(64, 128, 3, 3)
    x[1, 5, 4, 4] = torch.nan
    together = convolved(x, weight)
    with threads(5):
        assert_identical(convolved(x[37:38], weight), together[37:38])
    assert together.isnan().flatten(1).any(1).nonzero().tolist() == [[1]]
    assert together[1, :, 3:6, 3:6].isnan().all()


@pytest.mark.parametrize("build", BUILDS, ids=str)
@pytest.mark.parametrize("window", [Window(SPARSE, 1, 1, 0), Window(SPARSE, 3, 2, 1)], ids=str)
@pytest.mark.parametrize("size", [(8, 8), (9, 9), (21, 13)], ids=str)
@pytest.mark.parametrize("outputs", [185, 200])  # AVX2 takes pairs of rows, and single ones
def test_an_image_whose_zeros_are_skipped_has_the_same_bits_in_any_batch(
    build, window, size, outputs
):
    densities = torch.tensor([0.4, 1, 0.5, 0.3, 0.6, 0.7, 0.75, 0.8, 1, 1, 0.4]).view(-1, 1, 1, 1)
    x, weight = maps(11, 100, *size), torch.randn(outputs, 100, window.side, window.side)
    x *= torch.rand_like(x) < densities
    order = torch.randint(len(x), (30,))
    with build.active():
        alone = torch.cat([convolved(image, weight, window=window) for image in x.split(1)])
        for count in (1, 2, 7):
            with threads(count):
                assert_identical(convolved(x[order], weight, window=window), alone[order])


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("copies", [2, 3, 6, 8, 14])
@torch.no_grad()
def test_equal_images_give_equal_features(frozen, copies):
    """Clustering knows the frames of a stuck camera by their bits."""
    trunk = nn.Sequential(*list(torchvision.models.resnet50().children())[:-1]).eval()
    with threads(2):
        features = cdkernels.fuse(trunk, frozen=frozen)(
            torch.randn(3, 128, 64).repeat(copies, 1, 1, 1)
        )
    assert len(features.unique(dim=0)) == 1


@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v2", sweep("resnet50")])
@pytest.mark.parametrize("training", [True, False])
def test_a_whole_model_errs_at_most_twice_as_much_as_eager_and_keeps_a_nan(name, training):
    plain, x = torchvision.models.get_model(name).train(training), torch.randn(4, 3, 128, 64)
    for layer in plain.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0
    fused = cdkernels.fuse(copy.deepcopy(plain), frozen=not training)
    exact = copy.deepcopy(plain).double()(x.double())
    assert (fused(x) - exact).norm() <= 2 * (plain(x) - exact).norm()
    x[1, 2, 77, 30] = torch.nan
    assert fused(x).square().mean().isnan()


@pytest.mark.parametrize("build", BUILDS, ids=str)
@pytest.mark.parametrize("side", [1, 3, 5, 7, 9, 11])
def test_a_nan_that_no_window_reads_reaches_no_depthwise_gradient(build, side):
    x, weight, upstream = maps(2, 8, side + 2, side + 3), maps(8, 1, side, side), maps(2, 8, 2, 2)
    x[..., -1] = torch.nan
    want = passes_of(
        functools.partial(torch.conv2d, stride=2, groups=8), x[..., :-1], weight, upstream
    )
    with build.active():
        got = passes_of(
            functools.partial(convolved, window=Window(GROUPED, side, 2, 0)), x, weight, upstream
        )
    assert_near(got[2], want[2])


def test_a_nan_stays_in_its_group():
    x, weight = maps(2, 57, 6, 5), maps(57, 19, 3, 3)
    x[0, 19] = weight[38] = torch.nan
    spoilt = convolved(x, weight).isnan().any((2, 3))
    assert spoilt[0].nonzero().flatten().tolist() == [*range(19, 39)]
    assert spoilt[1].nonzero().flatten().tolist() == [38]


def passes_of(convolve, x, weight, upstream):
    leaves = [leaf.detach().requires_grad_() for leaf in (x, weight)]
    out = convolve(*leaves)
    return out.detach(), *torch.autograd.grad(out, leaves, upstream)


@pytest.mark.parametrize("build", BUILDS, ids=str)
@pytest.mark.parametrize("outputs", [64, 80, 96, 100, 128, 130])
@pytest.mark.parametrize("density", [0, 0.03, 0.45, 1])
def test_zeros_are_skipped_where_there_are_many(build, outputs, density, poisoned_outputs):
    """The sparse product sums in another order, so its last bits show that it ran.

    Single rows keep the order, but end a sum after 64 terms. So do the dense filters' gradient, and a
    dense product that has no more terms, so there the bits are equal.
    """
    x, upstream = (maps(3, channels, 9, 7) for channels in (200, outputs))
    x, upstream = (tensor * (torch.rand_like(tensor) < density) for tensor in (x, upstream))
    weight = torch.randn(outputs, 200, 1, 1)
    want = passes_of(torch.conv2d, x.double(), weight.double(), upstream.double())
    with build.active():
        sparse, dense = (
            passes_of(
                functools.partial(convolved, window=Window(kind, 1, 1, 0)), x, weight, upstream
            )
            for kind in (SPARSE, DIRECT)
        )
    differences = (True,) * 3 if build.isa == "avx512" else (True, outputs > 64, outputs == 96)
    for got, usual, exact, differs in zip(sparse, dense, want, differences, strict=True):
        assert (got - exact).norm() <= 5e-7 * exact.norm()
        assert density == 0.03 or torch.equal(got, usual) == (density != 0.45 or not differs)


@pytest.mark.parametrize("build", BUILDS, ids=str)
@pytest.mark.parametrize("spoilt", ["x", "weight", "upstream"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("outputs", [128, 140])  # AVX2 takes single rows, and pairs
def test_a_skipped_zero_still_makes_a_nan_of_an_infinity(build, spoilt, value, outputs):
    x, upstream = maps(3, 150, 9, 7).relu(), maps(3, outputs, 9, 7).relu()
    x[:, 70] = upstream[:, 70] = 0  # as a dead channel is
    tensors = {"x": x, "weight": torch.randn(outputs, 150, 1, 1), "upstream": upstream}
    tensors[spoilt][1, 70, -1, -1] = tensors["weight"][70, 3] = value
    want = passes_of(torch.conv2d, *(tensor.double() for tensor in tensors.values()))
    with build.active():
        got = passes_of(functools.partial(convolved, window=Window(SPARSE, 1, 1, 0)), **tensors)
    for ours, exact in zip(got, want, strict=True):
        torch.testing.assert_close(ours.double(), exact, atol=1e-4, rtol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("facts", "algorithm"),
    [
        ({"cpu_name": "AMD EPYC", "avx512_f": True, "l1d_cache_size": 48 << 10}, SPARSE),
        ({"cpu_name": "AMD EPYC", "avx512_f": False, "l1d_cache_size": 32 << 10}, SPARSE),
        ({"cpu_name": "AMD EPYC", "avx512_f": True, "l1d_cache_size": 32 << 10}, DIRECT),
        ({"cpu_name": "Intel Xeon", "avx512_f": True, "l1d_cache_size": 48 << 10}, DIRECT),
    ],
)
def test_the_processor_decides_whether_zeros_may_be_skipped(facts, algorithm, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: facts)
    assert convolution.product_algorithm() == algorithm


def sequence(**options):
    conv = nn.Conv2d(
        **{"in_channels": 256, "out_channels": 256, "kernel_size": 3, "padding": 1} | options
    )
    return nn.Sequential(conv, nn.BatchNorm2d(conv.out_channels), nn.ReLU())


@pytest.mark.parametrize(
    ("build", "convolutions"),
    [(block, 2), (sequence, 1), (functools.partial(sequence, groups=4), 1)],
)
def test_a_fused_model_uses_it_and_computes_the_same(build, convolutions, calls):
    fused, plain = twins(build())
    assert_same_function(fused, plain, maps(1, 256, 5, 4))
    assert len(calls) == 3 * convolutions  # training, eval and inference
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


@pytest.mark.parametrize("padding", ["same", "valid"])
@pytest.mark.parametrize("side", [1, 3, 5])
def test_a_padding_may_be_given_by_name(padding, side, calls):
    assert_same_function(*twins(sequence(kernel_size=side, padding=padding)), maps(2, 256, 7, 6))
    assert len(calls) == 3


@pytest.mark.parametrize("options", [{"groups": 4}, {"out_channels": 26}], ids=str)
def test_a_frozen_model_takes_groups_and_odd_channels(options, calls):
    frozen, plain = twins(sequence(**options).eval(), frozen=True)
    x = maps(1, 256, 5, 4)
    assert_near(frozen(x), plain(x).detach(), 1e-5)
    assert len(calls) == 1


def test_saving_memory_changes_no_bit(calls):
    model, x = nn.Sequential(block(), block()), maps(1, 256, 5, 4)
    saving = cdkernels.fuse(copy.deepcopy(model), save_memory=True)
    assert_identical(results(saving, x), results(cdkernels.fuse(model), x))
    assert len(calls) == 8


@pytest.mark.parametrize(
    "options",
    [
        {"padding": "same", "kernel_size": 2},
        {"dilation": 2},
        {"groups": 32, "kernel_size": 5},
        {"groups": 2, "stride": 2},
        {"padding_mode": "reflect"},
        {"kernel_size": (3, 1)},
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


@pytest.mark.parametrize(
    ("name", "convolutions"), [("resnet18", 20), ("mobilenet_v2", 52), sweep("resnet50", 53)]
)
@pytest.mark.parametrize("training", [True, False])
def test_a_whole_network_is_as_close_to_float64_as_torchs(name, convolutions, training, calls):
    fused, plain = twins(torchvision.models.get_model(name).train(training))
    fused.classifier = plain.classifier = nn.Identity()
    x = torch.randn(4, 3, 128, 64)
    with torch.no_grad():
        want = copy.deepcopy(plain).double()(x.double())
        ours, torchs = ((model(x) - want).norm() for model in (fused, plain))
    assert len(calls) == convolutions
    assert ours < 2 * torchs
    x[0, 0, 5, 5] = torch.nan
    assert fused(x).sum().isnan()
