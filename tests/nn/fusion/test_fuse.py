"""What `fuse` fuses, and that it never changes what a model computes."""

import copy
import functools
import importlib.util
import random

import pytest
import timm
import torch
import torchvision
from support import assert_near, real_blocks, sweep
from support import pasted_blocks as blocks
from support.fusing import assert_same_function, count_fused_calls, results, twins
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

import cdkernels

X = torch.randn(6, blocks.WIDTH, 3, 2, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("name", "joined", "norms"),
    [
        ("resnet18", 17, 20),
        ("timm/resnet10t", 11, 14),
        ("mobilenet_v3_small", 29, 34),
        sweep("resnet50", 49, 53),
        sweep("resnext50_32x4d", 49, 53),
        sweep("vgg11_bn", 8, 8),
        sweep("mobilenet_v2", 45, 52),
        sweep("efficientnet_b0", 33, 49),
        sweep("densenet121", 121, 121),
        sweep("timm/mobilenetv2_100", 45, 52),
        sweep("timm/mobilenetv3_large_100", 41, 46),
        sweep("timm/efficientnet_b0", 42, 49),
        sweep("timm/densenet121", 121, 121),
    ],
)
def test_library_models(name, joined, norms):
    build = timm.create_model if "/" in name else torchvision.models.get_model
    model = build(name.removeprefix("timm/"), num_classes=5)
    keys, parameters, kind = list(model.state_dict()), list(model.parameters()), type(model)
    x = torch.randn(4, 3, 64, 32)
    model, plain = twins(model)
    assert len(cdkernels.fusion_report(model).fused) == norms
    assert count_fused_calls(model, x) == norms
    assert (
        sum("+" in pattern for pattern in cdkernels.fusion_report(model).fused.values()) == joined
    )
    model.load_state_dict(plain.state_dict())
    with torch.no_grad():
        assert_near(model.eval()(x), plain.eval()(x), 1e-4)
    assert isinstance(model, kind)
    assert repr(model) == repr(plain)
    assert list(model.state_dict()) == keys
    assert all(now is before for now, before in zip(model.parameters(), parameters, strict=True))
    assert_same_function(model.double(), plain.double(), x.double(), 1e-9)
    assert {type(m) for m in cdkernels.unfuse(model).modules()} == set(map(type, plain.modules()))


def with_norms(norm):
    block = blocks.Block()
    block.bn1, block.bn2, block.downsample[1] = norm(), norm(), norm()
    return block


WHOLE = {"bn1": "norm + ReLU", "bn2": "norm + add + ReLU", "downsample.1": "norm"}


@pytest.mark.parametrize(
    ("build", "patterns"),
    [
        (blocks.Block, WHOLE),
        (blocks.IbnA, {"bn1.BN": "norm", "bn2": WHOLE["bn2"], "downsample.1": "norm"}),
        (blocks.IbnB, WHOLE | {"bn2": "norm + add"}),
        (blocks.WithHelper, {"bn1": WHOLE["bn1"], "bn2": WHOLE["bn2"]}),
        (lambda: with_norms(lambda: cdkernels.DSBN2d_idm(4)), WHOLE),
        (lambda: with_norms(blocks.TheirDsbn), WHOLE),
        (lambda: with_norms(lambda: nn.BatchNorm2d(4, affine=False, momentum=None)), WHOLE),
        (lambda: with_norms(lambda: nn.BatchNorm2d(4, track_running_stats=False)), WHOLE),
        (lambda: nn.Sequential(timm.layers.BatchNormAct2d(4)), {"0": "norm + ReLU"}),
        (
            lambda: nn.Sequential(timm.layers.BatchNormAct2d(4, act_layer=nn.SiLU)),
            {"0": "norm + SiLU"},
        ),
        (lambda: nn.Sequential(nn.BatchNorm2d(4), nn.Identity(), nn.ReLU()), {"0": "norm + ReLU"}),
        (lambda: nn.Sequential(nn.BatchNorm2d(4), nn.ReLU6()), {"0": "norm + ReLU6"}),
        (lambda: nn.Sequential(nn.BatchNorm2d(4), nn.Sequential(nn.ReLU())), {"0": "norm + ReLU"}),
        (lambda: nn.Sequential(nn.BatchNorm2d(4), nn.Hardtanh(0, 1)), {"0": "norm"}),
        (lambda: nn.Sequential(nn.BatchNorm2d(4), nn.LeakyReLU(0.2)), {"0": "norm + leaky ReLU"}),
        (lambda: nn.Sequential(nn.BatchNorm2d(4), nn.PReLU()), {"0": "norm + PReLU"}),
        (lambda: nn.Sequential(nn.BatchNorm2d(4), nn.GELU()), {"0": "norm + GELU"}),
        (lambda: nn.Sequential(nn.BatchNorm2d(4), timm.layers.GELU()), {"0": "norm + GELU"}),
        (lambda: nn.Sequential(nn.BatchNorm2d(4), nn.GELU("tanh")), {"0": "norm"}),
        (
            lambda: nn.Sequential(torchvision.ops.FrozenBatchNorm2d(4), nn.ReLU()),
            {"0": "norm + ReLU"},
        ),
    ],
)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_pasted_blocks(build, patterns, layout):
    model, plain = twins(build())
    assert_same_function(model, plain, X.to(memory_format=layout))
    assert count_fused_calls(model, X.clone().requires_grad_()) == len(patterns)
    assert cdkernels.fusion_report(model).fused == patterns


@pytest.mark.parametrize("kind", [blocks.DsbnInAnotherOrder, blocks.DsbnWithSwitch])
def test_a_module_that_only_looks_like_a_dsbn(kind):
    assert_same_function(*twins(with_norms(kind)), X)


@pytest.mark.parametrize("name", real_blocks.PATTERNS)
@pytest.mark.parametrize("save_memory", [False, True])
def test_the_patterns_of_real_models(name, save_memory, monkeypatch):
    build, shape = real_blocks.PATTERNS[name]
    x = torch.randn(shape)
    model, plain = twins(build(), save_memory=save_memory, example=x)
    assert cdkernels.fusion_report(model).skipped == {}
    assert_same_function(model, plain, x)
    if name == "global_flag":
        monkeypatch.setattr(real_blocks, "RECOMPUTE", True)
        assert_same_function(model, plain, x)


def test_a_patched_layer_is_called(monkeypatch):
    model, plain = twins(blocks.Block())
    for kind in (nn.BatchNorm2d, nn.ReLU, nn.Conv2d):
        patched = functools.wraps(kind.forward)(lambda self, x, old=kind.forward: old(self, x) * 2)
        monkeypatch.setattr(kind, "forward", patched)
        assert_same_function(model, plain, X)
    assert "a forward of its own" in cdkernels.fusion_report(model).skipped["bn1"]


def test_a_bias_may_move_before_backward():
    gradients = []
    for model in twins(blocks.Block()):
        loss = model(X).square().sum()
        model.bn1.bias.data += 0.5
        gradients.append(torch.autograd.grad(loss, model.conv1.weight)[0])
    assert_near(*gradients, 1e-4)


def test_a_registry_does_not_hear_of_the_fused_class():
    heard = []

    class Listening(type):
        def __init__(cls, *arguments):
            heard.append(cls)

    class Base(blocks.Block, metaclass=Listening):
        def __init_subclass__(cls):
            heard.append(cls)

    assert count_fused_calls(cdkernels.fuse(Base()), X) == 3
    assert heard == [Base]


def test_a_block_on_every_back_end(each_backend):
    model, plain = twins(blocks.Block().to(each_backend.device))
    assert_same_function(model, plain, X.to(each_backend.device))


@pytest.mark.parametrize("kind", blocks.TRICKY, ids=lambda kind: kind.__name__)
@pytest.mark.parametrize("save_memory", [False, True])
def test_tricky_blocks(kind, save_memory):
    model, plain = twins(kind(), save_memory=save_memory)
    for seed, flag in enumerate((True, True, False)):
        model.flag = plain.flag = flag
        assert_same_function(model, plain, X, seed=seed)
    assert type(getattr(model, "feat", X)) is torch.Tensor


def test_the_report_says_why():
    model = cdkernels.fuse(blocks.Block())
    model.double()(X.double())
    assert "the reference back end ran" in cdkernels.fusion_report(model).skipped["bn1"]
    with pytest.warns(UserWarning, match="fused nothing .*its own variables"):
        cdkernels.fuse(blocks.ReadsItsLocals())


CHANGES = {
    "shortcut": lambda block: setattr(block, "downsample", None),
    "longer shortcut": lambda block: block.downsample.append(nn.Tanh()),
    "activation": lambda block: setattr(block, "relu", nn.Tanh()),
    "identity": lambda block: setattr(block, "se", nn.Softsign()),
    "norm": lambda block: setattr(block, "bn2", nn.GroupNorm(2, 4)),
    "norm with a ReLU": lambda block: setattr(block, "bn2", cdkernels.DSBN2d(4, relu=True)),
    "instance forward": lambda block: setattr(block.bn1, "forward", torch.sin),
    "frozen": lambda block: block.bn2.requires_grad_(False),
    "no statistics": lambda block: block.bn1._buffers.update(running_mean=None, running_var=None),
    "spectral norm": lambda block: (
        torch.manual_seed(0),
        spectral_norm(block.conv1, n_power_iterations=1),
    ),
    "dsbn": cdkernels.convert_dsbn,
    "sync": nn.SyncBatchNorm.convert_sync_batchnorm,
    "timm's freeze": timm.layers.freeze_batch_norm_2d,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_block_that_is_changed_after_fusing(change):
    model, plain = twins(blocks.Block())
    CHANGES[change](model), CHANGES[change](plain)
    assert_same_function(model, plain, X)


def test_methods_that_are_replaced_after_fusing(monkeypatch):
    model, plain = twins(blocks.WithHelper())
    model.tail = plain.tail = torch.mul
    assert_same_function(model, plain, X)
    del model.tail, plain.tail
    monkeypatch.setattr(blocks.WithHelper, "tail", lambda self, out, x: out - x)
    assert_same_function(model, plain, X)


def test_a_sequence_can_be_sliced():
    model, plain = twins(nn.Sequential(blocks.conv(), nn.BatchNorm2d(4), nn.ReLU(), nn.Tanh()))
    for part in (slice(2), slice(3), slice(1, None)):
        assert_same_function(model[part], plain[part], X)


def test_an_in_place_add_keeps_its_dtype():
    model, plain = twins(blocks.Block())
    model.downsample = plain.downsample = None
    cdkernels.fuse(model)
    with torch.autocast("cpu", torch.bfloat16):
        assert_same_function(model, plain, X, 2e-2)


def test_fusing_twice_changes_nothing_and_an_unfused_model_says_so():
    model = blocks.Block()
    assert set(cdkernels.fusion_report(model).skipped) == set(WHOLE)
    kind = type(cdkernels.fuse(model))
    assert type(cdkernels.fuse(model)) is kind is type(cdkernels.fuse(blocks.Block()))
    assert kind.__bases__[1:] == (blocks.Block,)
    with pytest.raises(TypeError, match=r"expected an nn\.Module, got OrderedDict"):
        cdkernels.fuse(model.state_dict())


def test_an_example_passes_a_right_fusion_and_stops_a_wrong_one(monkeypatch):
    model = blocks.Block()
    nn.init.zeros_(model.bn2.weight)  # this would hide the first norm
    cdkernels.unfuse(cdkernels.fuse(model, example=X))
    assert model.bn1.num_batches_tracked == 0
    state = torch.get_rng_state()
    monkeypatch.setattr("cdkernels.ops.dsbn.passes.dsbn_replay", lambda _, x, *rest: x)
    with pytest.raises(RuntimeError, match="the gradient of"):
        cdkernels.fuse(model, save_memory=True, example=X)
    monkeypatch.setattr("cdkernels.nn.fusion.pending.normalize_branches", lambda _, x, *rest: x)
    with pytest.raises(RuntimeError, match="in training mode, output 0 differs"):
        cdkernels.fuse(model, example=(X,))
    assert type(model) is blocks.Block
    assert torch.equal(state, torch.get_rng_state())


def test_an_example_that_cannot_train_is_said_to_have_been_tried():
    model = nn.Sequential(nn.BatchNorm1d(3), nn.ReLU()).eval()
    with pytest.raises(ValueError, match="unfused copy on `example`, in eval and in training mode"):
        cdkernels.fuse(model, example=torch.ones(1, 3))


def imported(file, lines):
    head = "import torch\nfrom support import pasted_blocks\n\nclass Made(pasted_blocks.Block):\n"
    file.write_text(head + "    def forward(self, x):\n" + "".join(f"        {x}\n" for x in lines))
    spec = importlib.util.spec_from_file_location(file.stem, file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.Made


@pytest.mark.parametrize("edit", ["method", "keyword", "deleted"])
def test_a_source_file_that_is_no_longer_the_running_code(edit, tmp_path):
    file = tmp_path / "made.py"
    kind = imported(file, [f"{edit} = self.bn1(x)", f"return {edit}.tanh().clamp(min=0)"])
    if edit == "deleted":
        file.unlink()
    else:
        old, new = {"method": ("tanh", "relu"), "keyword": ("min", "max")}[edit]
        file.write_text(file.read_text().replace(old, new))
    model, plain = twins(kind())
    assert "the source of forward" in cdkernels.fusion_report(model).skipped["bn1"]
    assert_same_function(model, plain, X)


GRAMMAR = [
    *["{0} = self.bn{n}(self.conv{m}({1}))"] * 7,
    *["{0} = self.relu({0})", "{0} = torch.relu({1})", "{0} = {0} + {1}", "{0} += {1}"] * 2,
    *["{0} = torch.relu(self.bn{n}(self.conv{m}({1})) + {2})"] * 4,
    "{0} = self.bn{n}({1})",
    "{0} = self.conv{m}({1})",
    "{0} = self.downsample({1})",
    "{0} = self.se({1})",
    "{0} = {1}",
    "{0} = {1} + {0}",
    "{0} = {0}.add_({1})",
    "{0} = {1}.mul(2)",
    "{0}.mul_(0.5)",
    "self.relu({0})",
    "for _ in range(2): {0} = self.relu({1}) + {0}",
    "with torch.no_grad(): {0} = self.bn{n}({1})",
    "{0} = {1} if self.flag else self.bn{n}({0})",
    "{0} = {1}.view(6, -1).view(x.shape)",
    "{0} = {0} * self.bn{n}.running_mean.sum()",
    "if self.flag: {0} = {0} + {1}",
    "if not self.training: {0} = {0}.relu_()",
]


def random_lines(rng):
    def line():
        numbers = {"n": rng.choice("12"), "m": rng.choice("12")}
        return rng.choice(GRAMMAR).format(*rng.choices("abc", (3, 1, 1), k=3), **numbers)

    start = ["a = self.conv1(x)", "b = x.clone()", "c = x * 2"]
    return [
        *start,
        *(line() for _ in range(rng.randint(3, 8))),
        rng.choice(["return a", "return a - 0.3 * b"]),  # no line can make these two cancel
    ]


@pytest.mark.parametrize("seed", [0, *map(sweep, range(1, 30))])
def test_random_blocks(seed, tmp_path):
    rng, compared, fused = random.Random(seed), 0, 0
    for index in range(100 if seed else 50):
        lines = random_lines(rng)
        model, plain = twins(imported(tmp_path / f"b{index}.py", lines)(), save_memory=index % 2)
        for flag in (True, False):
            model.flag = plain.flag = flag
            try:
                for training in (False, True):
                    results(plain.train(training), X)
            except RuntimeError:  # the block itself overwrites what its backward needs
                break
            model.load_state_dict(plain.state_dict())
            try:
                assert_same_function(model, plain, X, 2e-3)
            except (AssertionError, RuntimeError) as error:
                raise AssertionError("\n".join(lines)) from error
            compared += 1
        fused += any("+" in pattern for pattern in cdkernels.fusion_report(model).fused.values())
    assert compared > 25
    assert fused > 10


def test_a_fused_layer_that_is_parametrized_later_can_be_copied():
    layer = cdkernels.fuse(nn.MultiheadAttention(8, 2), save_memory=True)
    nn.utils.parametrize.register_parametrization(layer, "in_proj_weight", nn.Tanh())
    x = torch.randn(3, 8)
    torch.testing.assert_close(copy.deepcopy(layer)(x, x, x), layer(x, x, x))
