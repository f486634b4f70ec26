import copy
import gc
import itertools

import pytest
import torch
import torchvision
from support import assert_identical, sweep
from support import pasted_blocks as blocks
from support.fusing import randomised, results, twins
from support.live_memory import LiveBytes, activation_bytes
from support.runs import checkpoint as stored
from support.runs import quick_command, result
from torch import nn
from torch.utils.checkpoint import checkpoint

import cdkernels
from cdkernels.ops import _replay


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
    with torch.autocast(fused.device, dtype, enabled=dtype != torch.float32):
        assert_identical(*(results(twin, x) for twin in saving_and_not(model)))


@pytest.mark.parametrize("dtype", [torch.float32, sweep(torch.bfloat16)], ids=str)
def test_resnet50_holds_little_more_than_its_convolutions_outputs(dtype):
    model, x = torchvision.models.resnet50(num_classes=4), torch.randn(4, 3, 128, 64)
    held, _ = activation_bytes(model, x, dtype)
    assert activation_bytes(cdkernels.fuse(model, save_memory=True), x, dtype)[0] < 0.56 * held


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
    for model in saving_and_not(chain(_replay.LONGEST_CHAIN + 4)):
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


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_pooling_keeps_a_byte_and_chooses_as_torch_does(layout):
    x = torch.randint(3, (2, 3, 19, 300)).float()  # with ties
    x[0, 0, 4, 4:6], x[1, 1, :6, :6] = torch.nan, -torch.inf
    x = x.to(memory_format=layout)
    sizes = itertools.product(
        [2, (3, 2), 16], [None, 1, (2, 3)], [0, 1], [1, (1, 2)], [False, True]
    )
    for kernel, stride, padding, dilation, ceil_mode in list(sizes)[::5]:
        pool = nn.MaxPool2d(kernel, stride, padding, dilation, ceil_mode=ceil_mode)
        model, plain = twins(pool, save_memory=True)
        assert_identical(results(model, x), results(plain, x))
        out = model(x.clone().requires_grad_())
        assert [saved.nbytes for saved in out.grad_fn.saved_tensors] == [out.numel()]
    assert_identical(results(model, x[0]), results(plain, x[0]))


@pytest.mark.parametrize(
    ("where", "call"),
    [
        ("checkpoint", lambda model, x: checkpoint(model, x, use_reentrant=False)),
        ("compile", lambda model, x: torch.compile(model, fullgraph=True, backend="eager")(x)),
        ("reference", lambda model, x: cdkernels.backend("reference")(model)(x)),
    ],
)
def test_it_warns_once_where_it_cannot_save(where, call, monkeypatch):
    monkeypatch.setattr(_replay, "_warned", set())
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
