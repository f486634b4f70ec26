import pytest
import torch
from support.runs import call, failure, read_rows, result, write_classes, write_digits

import cdkernels

BRIEF = "--height", 16, "--width", 16, "--epochs", 1, "--iters", 60, "--no-tensorboard"


def test_identities_are_learnt_and_scored_again(tmp_path):
    data = write_digits(tmp_path / "people.npz")
    scores = result("train", "supervised", "--data", data, "--out", tmp_path / "run", *BRIEF)
    assert scores["mAP"] > 0.85
    assert result("evaluate", tmp_path / "run", "--data", data) == pytest.approx(scores)
    assert "has no classes" in failure(
        "predict", tmp_path / "run", data, "--out", tmp_path / "a.csv"
    )


def test_classes_are_learnt_predicted_and_exported(tmp_path):
    data, run = write_classes(tmp_path / "pets.npz", names=["cat", "dog", "eel"]), tmp_path / "run"
    scores = result("train", "supervised", "--data", data, "--out", run, *BRIEF)
    assert scores["accuracy"] > 0.9
    assert result("evaluate", run, "--data", data) == scores
    assert call("predict", run, data, "--out", tmp_path / "a.csv")[0] == 0
    assert {row["class"] for row in read_rows(tmp_path / "a.csv")} == {"cat", "dog", "eel"}
    cdkernels.load(run).export(tmp_path / "model.pt")
    assert len(torch.load(tmp_path / "model.pt")["classifier.weight"]) == 3
    assert "mAP" in result("evaluate", run, "--data", write_digits(tmp_path / "people.npz"))


def test_a_classifier_scores_labels_that_it_never_saw_as_identities(tmp_path):
    result(
        "train",
        "supervised",
        "--data",
        write_classes(tmp_path / "a.npz", names=["cat", "dog", "eel"]),
        "--out",
        tmp_path / "run",
        *BRIEF,
    )
    others = write_classes(tmp_path / "b.npz", names=["ann", "bo", "cy"])
    assert result("evaluate", tmp_path / "run", "--data", others)["mAP"] > 0.8
