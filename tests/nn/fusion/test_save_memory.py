import copy
import gc
import importlib

import numpy as np
import pytest
import timm
import torch
import torchvision
from support import assert_all_near, assert_identical, assert_near, sweep
from support import pasted_blocks as blocks
from support.fusing import randomised, results, twins
from support.live_memory import LiveBytes, activation_bytes
from support.runs import checkpoint as stored
from support.runs import quick_command, result
from torch import nn
from torch.utils.checkpoint import checkpoint

import cdkernels
from cdkernels.inference.cudnn import repeatable_convolutions
from cdkernels.ops import _recipes

install_module = importlib.import_module("cdkernels.nn.fusion.install")


def chain(length=3):
    later = [blocks.Block() for _ in range(length - 1)]
    for block in later:
        block.downsample = None
    stem = blocks.conv(), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    head = nn.Flatten(2), nn.Linear(12, 3)
    return randomised(nn.Sequential(*stem, blocks.Block(), *later, *head))


def saving_and_not(model):
    return cdkernels.fuse(copy.deepcopy(model), save_memory=True), cdkernels.fuse(model)


def images(device="cpu"):
    return torch.randn(12, 4, 8, 6, device=device)


@pytest.mark.parametrize(
    ("dtype", "layout", "variant"),
    [
        (torch.float32, torch.contiguous_format, "groups"),
        (torch.bfloat16, torch.channels_last, "plain"),
        sweep(torch.float32, torch.channels_last, "frozen"),
        sweep(torch.float16, torch.contiguous_format, "plain"),
    ],
    ids=str,
)
def test_gradients_are_the_same_bit_for_bit(dtype, layout, variant, fused):
    model = chain(2).to(fused.device, memory_format=layout).train(variant != "frozen")
    if variant == "groups":
        cdkernels.convert_dsbn(model)
        model[1].group_size = model[4].bn2.group_size = 3
    x = images(fused.device).to(memory_format=layout)
    autocast = torch.autocast(fused.device, dtype, enabled=dtype != torch.float32)
    with repeatable_convolutions(), autocast:
        assert_identical(*(results(twin, x) for twin in saving_and_not(model)))


@pytest.mark.filterwarnings("ignore:cdkernels.fuse fused nothing")
@pytest.mark.parametrize(
    ("name", "share"),
    [
        ("resnet50", 0.55),
        ("mobilenet_v2", 0.38),
        ("timm/vit_tiny_patch16_224", 0.66),
        sweep("efficientnet_b0", 0.35),
        sweep("densenet121", 0.26),
        sweep("convnext_tiny", 0.53),
        sweep("swin_t", 0.68),
    ],
)
def test_a_model_holds_little_more_than_its_heavy_ops_outputs(name, share):
    build = timm.create_model if "/" in name else torchvision.models.get_model
    model, x = build(name.removeprefix("timm/"), num_classes=4), torch.randn(2, 3, 224, 224)
    eager, _ = activation_bytes(model, x)
    saving, fused = saving_and_not(model)
    assert_identical(results(saving, x), results(fused, x))
    assert activation_bytes(saving, x)[0] < share * eager


def test_the_report_gives_the_memory_saved_on_the_example():
    report = cdkernels.fusion_report(cdkernels.fuse(chain(), save_memory=True, example=images()))
    assert 0.3 < report.memory < 0.7
    assert f"{1 - report.memory:.0%} of the activation memory saved" in str(report)


def without_gradients(y):
    with torch.no_grad():
        y.clamp_(-0.5, 0.5)


def through_numpy(y):
    y.detach().numpy()[:, :, :2] = 0


EDITS = {
    "data": lambda y: y.data.round_(),
    "no_grad": without_gradients,
    "numpy": through_numpy,
    "a view": lambda y: y[:, :2].mul_(2),
}


class Edits(nn.Module):
    def __init__(self, edit):
        super().__init__()
        self.first, self.norm, self.last, self.edit = (
            blocks.conv(),
            nn.BatchNorm2d(4),
            blocks.conv(),
            edit,
        )

    def forward(self, x):
        offset = torch.ones_like(x)
        y = self.norm(self.first(x)) + offset
        offset.mul_(3)
        self.edit(y)
        return self.last(y)


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_write_in_forward_is_seen(edit, layout):
    model, plain = twins(Edits(EDITS[edit]), save_memory=True)
    x = images().to(memory_format=layout)
    assert_all_near(results(model, x), results(plain, x), 1e-4)


def test_nothing_outlives_the_step_without_the_garbage_collector():
    model, x = saving_and_not(chain())[0], images()
    gc.disable()
    try:
        with LiveBytes() as live:
            model(x)
            (loss := model(x).sum()).backward()
            model.zero_grad()
        assert live.now == loss.nbytes
    finally:
        gc.enable()


def test_a_second_backward_and_a_long_chain():
    x, gradients = images(), []
    for model in saving_and_not(chain(_recipes.LONGEST_CHAIN + 4)):
        loss = model(x).sum()
        gradients += [torch.autograd.grad(loss, model[0].weight, retain_graph=True) for _ in "12"]
    assert_identical(gradients[:3], gradients[1:])


@pytest.mark.parametrize("victim", ["input", "convolution's output", "block's output", "weight"])
def test_an_in_place_change_of_a_saved_tensor_still_raises(victim):
    model, x, kept = saving_and_not(chain())[0], images(), {}
    model[0].register_forward_hook(lambda _, __, out: kept.update({"convolution's output": out}))
    model[4].register_forward_hook(lambda _, __, out: kept.update({"block's output": out}))
    loss = model(x).sum()
    with torch.no_grad():
        (kept | {"input": x, "weight": model[5].bn1.weight})[victim][:1] *= 2
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_output_that_changes_before_it_is_saved_is_kept():
    layers = blocks.conv(), cdkernels.FusedBatchNorm2d(4), nn.LeakyReLU(inplace=True), blocks.conv()
    x = images()
    assert_identical(*(results(twin, x) for twin in saving_and_not(nn.Sequential(*layers))))


class ChangesWhatAnUnusedBranchSaved(blocks.Block):
    def forward(self, x):
        out = self.conv1(x)
        unused = self.conv2(out)
        return out.view(len(x), -1).relu_(), unused.sum().detach()


def test_a_map_that_is_viewed_and_then_changed_in_place():
    x = images()
    twins = saving_and_not(ChangesWhatAnUnusedBranchSaved())
    assert_identical(*(results(twin, x, lambda x, twin=twin: twin(x)[0]) for twin in twins))


def test_a_pool_whose_size_is_a_numpy_integer():
    layers = blocks.conv(), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(np.int64(2)), blocks.conv()
    x = images()
    assert_identical(*(results(twin, x) for twin in saving_and_not(nn.Sequential(*layers))))


@pytest.mark.parametrize(
    ("where", "call"),
    [
        ("checkpoint", lambda model, x: checkpoint(model, x, use_reentrant=False)),
        ("compile", lambda model, x: torch.compile(model, fullgraph=True, backend="eager")(x)),
    ],
)
def test_it_warns_once_where_it_cannot_save(where, call, monkeypatch):
    monkeypatch.setattr(install_module, "_warned", set())
    torch.compiler.reset()
    model = saving_and_not(chain(1))[0]
    with pytest.warns(UserWarning, match=where) as caught:
        for _ in range(2):
            call(model, images()).sum().backward()
    assert sum("saves nothing" in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize("method", ["idm", sweep("dgd"), sweep("agra")])
def test_a_trainer_ends_with_the_same_weights(method, tmp_path):
    for name in ("no-save-memory", "save-memory"):
        (tmp_path / name).mkdir()
        result(
            *quick_command(method, tmp_path / name), "--epochs", 1, "--device", "cpu", f"--{name}"
        )
    assert_identical(*(stored(folder / "run")["state_dict"] for folder in tmp_path.iterdir()))


class Merge(nn.Module):
    """torch saves the concatenation, and none of its parts."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv2d(4, 4, 1), nn.Conv2d(8, 4, 1)

    def forward(self, x):
        self.kept = self.first(x.sin())
        return self.last(torch.cat([x, self.kept], 1))


@pytest.mark.parametrize(
    "write", [lambda x: x.detach().zero_(), lambda x: x.detach().numpy().fill(0)]
)
def test_a_map_that_torch_never_saved_may_change_before_backward(write):
    x, grads = images().contiguous(memory_format=torch.channels_last), []
    for model in twins(Merge(), save_memory=True):
        out = model(x.clone().requires_grad_() + 1)
        write(model.kept)
        grads.append(torch.autograd.grad(out.square().sum(), model.last.weight)[0])
    assert_near(*grads)
