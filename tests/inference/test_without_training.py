"""A pretrained model as it is, scores without queries, clusters as folders, and an export's notes."""

import re

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from sklearn.metrics import average_precision_score
from support import ROOT, assert_near, sweep
from support.runs import call, failure, quick_command, read_rows, result, write_digit_files

import cdkernels
from cdkernels.data import read_domain

NAME = "timm/test_resnet"


@pytest.fixture
def trunk(monkeypatch):
    """Stands in for the download."""
    model = timm.create_model("test_resnet", num_classes=0).eval()
    for norm in model.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            torch.nn.init.ones_(norm.weight)
    monkeypatch.setattr("cdkernels.inference.networks.trunk_weights", lambda *_: model.state_dict())
    return model


@pytest.mark.parametrize("size", [{}, {"height": 64, "width": 32}], ids=str)
def test_a_model_of_timm_gives_its_pooled_features(trunk, size):
    pixels = np.random.default_rng(0).integers(256, size=(50, 30, 3), dtype=np.uint8)
    own = trunk.pretrained_cfg
    resized = Image.fromarray(pixels).resize(
        tuple(size.values())[::-1] or own["input_size"][1:],
        Image.Resampling[own["interpolation"].upper()],
    )
    x = (
        torch.tensor((np.asarray(resized) / 255 - own["mean"]) / own["std"])
        .float()
        .permute(2, 0, 1)
    )
    want = torch.nn.functional.normalize(trunk(x[None])).detach()
    assert_near(cdkernels.load(NAME, **size).embed(pixels)[1], want, 1e-4)


def test_each_image_is_a_query_against_the_others(trunk, tmp_path):
    write_digit_files(tmp_path, ["{digit}/{row}.png"] * 40)
    model = cdkernels.load(NAME, height=32, width=32)
    names, features = model.embed(tmp_path)
    ids, precisions, penalties = np.array([name[0] for name in names]), [], []
    for row, similar in enumerate(features.astype(float) @ features.T):
        is_match, similar = np.delete(ids == ids[row], row), np.delete(similar, row)
        precisions.append(average_precision_score(is_match, similar))
        penalties.append(is_match.sum() / (similar >= similar[is_match].min()).sum())
    scores = model.evaluate(tmp_path)
    assert (scores["mAP"], scores["mINP"]) == pytest.approx(
        (np.mean(precisions), np.mean(penalties)), abs=2e-3
    )


def test_clusters_become_folders_that_read_back(trunk, tmp_path):
    write_digit_files(tmp_path / "all", [f"{row}/same.png" for row in range(90)])
    features, out, folders = tmp_path / "x.npy", tmp_path / "labels.csv", tmp_path / "sorted"
    call("embed", NAME, tmp_path / "all", "--height", 32, "--width", 32, "--out", features)
    status, printed, err = call("cluster", features, "--out", out, "--folders", folders)
    assert (status, "--jaccard spcl" in err) == (0, True)
    assert re.fullmatch(r"eps 0\.\d+: \d+ clusters, \d+ outliers, largest cluster \d+\n", printed)
    images = read_domain(folders).splits["train"]
    found = {
        (tmp_path / file).resolve().parent.name: label
        for file, label in zip(images.images, images.ids, strict=True)
    }
    assert found == {row["path"].split("/")[0]: int(row["label"]) for row in read_rows(out)}
    assert "not an empty folder" in failure("cluster", features, "--out", out, "--folders", folders)


@pytest.mark.parametrize(
    ("method", "flags"),
    [
        ("supervised", "--normalization per-image"),
        ("supervised", "--normalization standard --preprocessing photograph --width 24"),
        ("dgd", "--normalization caffe --preprocessing window --pipeline jstl"),
        sweep("supervised", "--normalization unit"),
    ],
)
def test_the_walk_throughs_snippet_prepares_any_exports_input(method, flags, tmp_path):
    result(*quick_command(method, tmp_path), "--epochs", 1, *flags.split())
    model = cdkernels.load(tmp_path / "run")
    model.export(tmp_path / "model.onnx")
    Image.fromarray(np.random.default_rng(0).integers(256, size=(30, 20, 3), dtype=np.uint8)).save(
        tmp_path / "a.png"
    )
    page = (ROOT / "docs" / "walkthrough.md").read_text(encoding="utf-8")
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names := {})
    assert_near(
        names["embed"](tmp_path / "model.onnx", tmp_path / "a.png"),
        model.embed(tmp_path / "a.png")[1][0],
        1e-4,
    )
