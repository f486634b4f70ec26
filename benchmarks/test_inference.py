"""Inference beside ONNX Runtime and eager, with the same threads."""

import copy
import io
import time

import numpy as np
import onnxruntime
import pytest
import timm
import torch
import torchvision
from harness import OURS
from PIL import Image

import cdkernels
from cdkernels._timing import timed_rounds
from cdkernels.models.catalogue import create

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def session_of(contents):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(contents, options, ["CPUExecutionProvider"])
    return lambda x: session.run(None, {session.get_inputs()[0].name: x})[0]


def assert_all_give(contenders, want):
    for name, contender in contenders.items():
        assert (contender() - want).norm() < 1e-4 * want.norm(), name


def in_turns(contenders, calls, rounds=25):
    """Each runtime's idle threads spin for a while, and would slow the other's turn."""
    samples = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            time.sleep(0.1)
            contender()
            samples[name] += timed_rounds({name: contender}, calls, warm_up=0)[name]
    return samples


@pytest.mark.parametrize("rows", [1, 16])
@pytest.mark.parametrize("name", ["resnet18", "resnet50", "mobilenet_v2"])
@torch.no_grad()
def test_frozen_inference(record, name, rows):
    plain, x, file = (
        torchvision.models.get_model(name).eval(),
        torch.randn(rows, 3, 256, 128),
        io.BytesIO(),
    )
    torch.onnx.export(plain, (x,), file, dynamo=False)
    frozen, live = (cdkernels.fuse(copy.deepcopy(plain), frozen=frozen) for frozen in (True, False))
    run, channels_last = session_of(file.getvalue()), x.to(memory_format=torch.channels_last)
    plain.to(memory_format=torch.channels_last)
    contenders = {
        OURS: lambda: frozen(x),
        "ONNX Runtime": lambda: torch.from_numpy(run(x.numpy())),
        "cdkernels, not frozen": lambda: live(x),
        "eager nhwc": lambda: plain(channels_last),
    }
    assert_all_give(contenders, plain(x))
    record(in_turns(contenders, 16 // rows, 25 if rows == 1 else 9))


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("regnety_002", (256, 128)),
        ("mobilevit_xxs", (256, 128)),
        ("efficientvit_m0", (224, 224)),
        ("levit_128s", (224, 224)),
    ],
    ids=lambda value: value if isinstance(value, str) else "x".join(map(str, value)),
)
@torch.no_grad()
def test_frozen_light_model_on_one_image(record, name, size):
    """Here the time goes into Python, and not into the kernels."""
    plain, x = timm.create_model(name).eval(), torch.randn(1, 3, *size)
    frozen, live = (cdkernels.fuse(copy.deepcopy(plain), frozen=frozen) for frozen in (True, False))
    converted, channels_last = (
        copy.deepcopy(own).to(memory_format=torch.channels_last) for own in (plain, x)
    )
    contenders = {
        OURS: lambda: frozen(x),
        "cdkernels, not frozen": lambda: live(x),
        "eager nchw": lambda: plain(x),
        "eager nhwc": lambda: converted(channels_last),
    }
    assert_all_give(contenders, plain(x))
    record(in_turns(contenders, 8, 12))


def test_embedding_one_image(record, tmp_path):
    torch.save(create("resnet50", 10, idm=False).state_dict(), tmp_path / "model.pth")
    model = cdkernels.load(tmp_path / "model.pth", device="cpu")
    model.export(tmp_path / "model.onnx")
    run = session_of((tmp_path / "model.onnx").read_bytes())
    picture = Image.fromarray(
        np.random.default_rng(0).integers(256, size=(300, 120, 3), dtype=np.uint8)
    )
    mean, std = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])

    def by_hand():
        levels = np.asarray(picture.resize((128, 256), Image.BICUBIC), np.float32) / 255
        return run(((levels - mean) / std).transpose(2, 0, 1)[None])

    np.testing.assert_allclose(model.embed(picture)[1], by_hand(), atol=1e-4)
    record(in_turns({OURS: lambda: model.embed(picture), "ONNX Runtime and Pillow": by_hand}, 8))
