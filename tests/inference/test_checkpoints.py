"""The authors' checkpoints and first weights in, and models out."""

import pickle
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch
import torchvision
from support import sweep
from support.runs import (
    call,
    checkpoint,
    failure,
    history,
    quick_command,
    read_rows,
    result,
    write_digit_files,
    write_digits,
)

import cdkernels
from cdkernels.data import read_domain
from cdkernels.data.loading.loader import ImageLoader
from cdkernels.inference.model import open_model
from cdkernels.models.agra import AgraNetwork
from cdkernels.models.catalogue import create
from cdkernels.trainers.registry import METHODS


def as_the_authors_save(network, file):
    state = {f"module.{key}": value for key, value in network.state_dict().items()}
    torch.save({"state_dict": state, "epoch": 3, "best_mAP": np.float64(0.5)}, file)
    return file


@pytest.mark.parametrize(
    ("arch", "mix_at", "options"),
    [
        sweep("resnet50", 0, {}),
        ("resnet_ibn50a", 2, {"num_features": 32}),
        ("resnet18", 4, {}),
        sweep("resnet34", None, {"idm": False}),
    ],
)
def test_idms_layout_is_inferred_from_the_keys(arch, mix_at, options, tmp_path):
    network, x = create(arch, 9, **options), torch.randn(4, 3, 64, 64)
    network.split_domains(mix_at)
    network(x * torch.arange(1, 5).view(4, 1, 1, 1))  # gives each domain its own statistics
    file = as_the_authors_save(network, tmp_path / "model_best.pth.tar")
    torch.testing.assert_close(open_model(file, "cpu").network(x), network.eval()(x))
    cdkernels.convert_bn_idm(network, use_target=False)
    torch.testing.assert_close(open_model(file, "cpu", "source").network(x), network(x))


def test_agras_bare_state_dict_opens_and_a_mismatch_is_an_error(tmp_path):
    network = AgraNetwork("small", bank="gaussian")
    inputs = (torch.randn(4, 3, 32, 32), torch.randint(9, (4, 5, 2)))
    network(*inputs, "both")
    state, file = network.state_dict(), tmp_path / "best.pkl"
    torch.save(state, file)
    torch.testing.assert_close(
        open_model(file, "cpu").network(*inputs), network.eval()(*inputs)[:2]
    )
    for changed, message in (
        ({k: v for k, v in state.items() if k != "SourceBN.bias"}, "SourceBN.bias is missing"),
        (state | {"extra": torch.ones(1)}, "extra is not part of it"),
        (state | {"fc.bias": torch.ones(8)}, "fc.bias is [8], not [7]"),
        ({"weight": torch.ones(1)}, "not a checkpoint of cdkernels"),
        ({"format_version": 99}, "upgrade cdkernels"),
    ):
        torch.save(changed, file)
        assert message in failure("evaluate", file, "--data", "unused")


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_loading_runs_no_code(tmp_path):
    torch.save({"state_dict": Touches(tmp_path / "ran")}, tmp_path / "a.pt")
    (tmp_path / "b.pkl").write_bytes(pickle.dumps(Touches(tmp_path / "ran"), 2))
    for name in ("a.pt", "b.pkl"):
        assert "never loaded" in failure("evaluate", tmp_path / name, "--data", "unused")
    assert not (tmp_path / "ran").exists()


@pytest.fixture
def paper(tmp_path):
    write_digit_files(tmp_path / "market", ["bounding_box_train/{digit}_c1_{row}.jpg"] * 40)
    write_digit_files(tmp_path / "crops", ["{row}.jpg"] * 60, first=100)
    options = "-ds market -dt crops --epochs 1 --iters 2 -b 8 -j 0 --height 32 --width 32"
    options += " --k1 4 --k2 2 --min-samples 2"
    return (
        "train",
        "idm",
        "--recipe",
        "paper",
        "--data-dir",
        tmp_path,
        *options.split(),
        "--logs-dir",
        tmp_path / "run",
    )


def test_the_paper_recipe_starts_from_a_file_and_exports_torchvisions_keys(paper, tmp_path):
    original = torchvision.models.resnet18()
    torch.save(original.state_dict(), tmp_path / "imagenet.pth")
    start = "--weights", tmp_path / "imagenet.pth", "--lr", 0
    assert "does not fit the network" in failure(*paper, *start)
    status, out, err = call(*paper, *start, "-a", "resnet18")
    assert (status, out, "cannot be scored" in err) == (0, "", True)
    assert torch.equal(
        checkpoint(tmp_path / "run")["state_dict"]["conv.conv1.weight"], original.conv1.weight
    )

    assert call("export", tmp_path / "run", "--out", tmp_path / "plain.pt")[0] == 0
    original.layer4[0].conv1.stride = original.layer4[0].downsample[0].stride = (1, 1)
    original.fc = torch.nn.BatchNorm1d(512)
    weights = torch.load(tmp_path / "plain.pt")
    original.load_state_dict(
        {key.replace("feat_bn.", "fc."): value for key, value in weights.items()}
    )
    x = torch.randn(2, 3, 32, 32)
    want = open_model(tmp_path / "run", "cpu").network(x)
    torch.testing.assert_close(
        torch.nn.functional.normalize(original.eval()(x)), want, atol=1e-4, rtol=0
    )


def test_a_timm_backbone_mixes_at_a_named_layer(paper, tmp_path):
    command = *paper, "-a", "timm/mobilenetv3_small_050", "--weights", "none", "--eps", 0.4
    assert "such as bn1, blocks.0" in failure(*command, "--layer", "middle")
    assert "a shortcut passes around it" in failure(
        *command, "--layer", "blocks.1.1.conv_dw", "--out", tmp_path / "no"
    )
    assert call(*command, "--layer", "blocks.1")[0] == 0
    mixed = [key for key in checkpoint(tmp_path / "run")["state_dict"] if "BN_mix.weight" in key]
    assert (
        mixed[0].startswith("trunk.blocks.2.0."),
        history(tmp_path / "run")[0]["bridge_feat"] > 0,
    ) == (True, True)
    assert (
        0
        < result("evaluate", tmp_path / "run", "--data", write_digits(tmp_path / "test.npz"))["mAP"]
        <= 1
    )


@pytest.mark.parametrize("method", [sweep(name) for name in METHODS])
def test_exported_models_give_the_embedded_features(method, tmp_path):
    result(*quick_command(method, tmp_path))
    run, data = tmp_path / "run", tmp_path / "target.npz"
    assert call("embed", run, data, "--split", "train", "--out", tmp_path / "features.npy")[0] == 0
    features, model = np.load(tmp_path / "features.npy"), open_model(run, "cpu")
    assert len(read_rows(tmp_path / "features.names.csv")) == len(features)
    assert "would overwrite" in failure("export", run, "--out", run / "checkpoint.pt")
    for suffix in ("onnx", "pt2"):
        assert call("export", run, "--out", tmp_path / f"model.{suffix}")[0] == 0
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for rows in (1, 7):
        inputs = next(
            ImageLoader(read_domain(data).split("train"), model.loading).inputs(np.arange(rows))
        )
        feeds = {name.name: x.numpy() for name, x in zip(session.get_inputs(), inputs, strict=True)}
        np.testing.assert_allclose(session.run(["features"], feeds)[0], features[:rows], atol=1e-4)

    torch.save((inputs, torch.from_numpy(features[:7])), tmp_path / "case.pt")
    alone = """
import sys, torch
sys.modules["cdkernels"] = None
inputs, want = torch.load("case.pt")
got = torch.export.load("model.pt2").module()(*inputs)
torch.testing.assert_close(got[0] if len(inputs) == 2 else got, want, atol=1e-4, rtol=0)
"""
    assert subprocess.run([sys.executable, "-c", alone], cwd=tmp_path).returncode == 0
