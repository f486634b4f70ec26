"""`train cluster-contrast`, and the choice of Jaccard distance on the command line."""

import numpy as np
import pytest
import torch
from PIL import Image
from support import assert_identical, sweep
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
from cdkernels.trainers.methods.contrast.settings import ContrastSettings
from cdkernels.trainers.shared import clustering


@pytest.fixture
def train(tmp_path):
    return quick_command("cluster-contrast", tmp_path)


@pytest.fixture
def asked(monkeypatch):
    """The options of each clustering."""
    calls, define = [], clustering.for_clustering

    def spy(variant, count, k1, k2, cameras, k2_by_camera):
        within, across = k2_by_camera
        calls.append(
            {"variant": variant, "cameras": cameras, "k2_intra": within, "k2_inter": across}
        )
        return define(variant, count, k1, k2, cameras, k2_by_camera=k2_by_camera)

    monkeypatch.setattr(clustering, "for_clustering", spy)
    return calls


def test_it_learns_resumes_and_scores_again(train, tmp_path):
    scores = result(*train, "--iters", 20, "--out", tmp_path / "whole")
    result(*train, "--iters", 20, "--epochs", 1)
    result("train", "cluster-contrast", "--out", tmp_path / "run", "--resume", "--epochs", 2)
    assert history(tmp_path / "run") == history(tmp_path / "whole")
    assert scores["mAP"] > 0.6
    data = "--data", tmp_path / "target.npz"
    assert result("evaluate", tmp_path / "run", *data) == pytest.approx(scores, abs=1e-4)
    assert not checkpoint(tmp_path / "run")["state_dict"]["feat_bn.bias"].any()

    model = cdkernels.load(tmp_path / "run")
    by_camera = result("evaluate", tmp_path / "run", *data, "--rerank", "--jaccard", "camera")
    assert by_camera == model.evaluate(data[1], rerank="camera") != model.evaluate(data[1], True)
    assert "needs --rerank" in failure("evaluate", tmp_path / "run", *data, "--jaccard", "camera")


@pytest.mark.draws
def test_a_flat_folder_trains_and_an_earlier_run_is_a_start(train, tmp_path):
    write_digit_files(tmp_path / "flat", ["{row}.png"] * 150)
    assert result(*train, "--target", tmp_path / "flat", "--epochs", 1) == {}
    assert (tmp_path / "run" / "history.png").exists()
    again = "--weights", tmp_path / "run", "--lr", 0, "--epochs", 1, "--out", tmp_path / "again"
    result(*train, *again)
    assert_identical(
        *(checkpoint(tmp_path / run)["state_dict"]["gap.1.weight"] for run in ("run", "again"))
    )
    refusal = failure(
        *train, "--target", tmp_path / "flat", "--jaccard", "camera", "--out", tmp_path / "no"
    )
    assert "--jaccard camera needs each training image's camera" in refusal
    assert not (tmp_path / "no").exists()


@pytest.mark.parametrize("method", ["cluster-contrast", sweep("idm")])
def test_the_camera_aware_distance_warms_up(method, asked, tmp_path):
    result(*quick_command(method, tmp_path), "--jaccard", "camera")
    assert [(c["variant"], c["k2_intra"], c["k2_inter"]) for c in asked] == [
        ("camera", 3, 3),
        ("camera", 2, 4),
    ]
    assert np.array_equal(asked[0]["cameras"], np.arange(200) % 3)


def test_the_paper_recipe_learns_its_pooling_and_exports(train, asked, tmp_path):
    small = (
        "--arch",
        "resnet18",
        "--weights",
        "none",
        "--num-instances",
        4,
        "--iters",
        1,
        "--epochs",
        1,
    )
    result(*train, "--recipe", "paper", *small)
    assert asked[0]["variant"] == "spcl"
    assert checkpoint(tmp_path / "run")["state_dict"]["gap.p"] != 3
    model = cdkernels.load(tmp_path / "run")
    assert model.export(tmp_path / "model.pt") < 1e-4
    assert {"conv1.weight", "gap.p", "feat_bn.weight"} < set(torch.load(tmp_path / "model.pt"))


def test_the_camera_aware_distance_brings_average_pooling_unless_told():
    choices = {}, {"jaccard": "camera"}, {"jaccard": "camera", "pooling": "gem"}
    poolings = [ContrastSettings.from_recipe(**given).pooling for given in choices]
    assert poolings == ["gem", "average", "gem"]


def test_the_cluster_command_takes_cameras_and_names_from_the_data(train, tmp_path):
    result(*train, "--epochs", 1)
    data, features, out = tmp_path / "target.npz", tmp_path / "x.npy", tmp_path / "labels.csv"
    call("embed", tmp_path / "run", data, "--split", "train", "--out", features)
    command = "cluster", features, "--out", out, "--jaccard", "camera", "--eps", 0.6
    assert call(*command, "--data", data, "--plot", tmp_path / "sheet.png")[0] == 0
    want = cdkernels.pseudo_labels(np.load(features), variant="camera", cameras=np.arange(200) % 3)
    assert [(int(r["label"]), r["path"]) for r in read_rows(out)] == [
        (label, f"train {row}") for row, label in enumerate(want.tolist())
    ]
    assert Image.open(tmp_path / "sheet.png").height > 500
    assert "need --data" in failure(*command)
    assert "has 200 rows, but" in failure(*command, "--data", data, "--split", "gallery")
    assert "gives none" in failure(
        *command, "--data", write_digits(tmp_path / "b.npz", 900, train_camids=None)
    )
    write_digit_files(tmp_path / "others" / "train", ["{row}.png"] * 200)
    assert "row 0 of" in failure(*command, "--data", tmp_path / "others")


def test_a_new_run_refuses_a_pooling_that_its_network_would_ignore():
    with pytest.raises(ValueError, match="give resnet18 for gem"):
        ContrastSettings.for_data({}, {"recipe": "small", "arch": "resnet18_idm"})
