import json
import re

import numpy as np
import pytest
import torch
from support import real_data, sweep
from support.runs import (
    call,
    checkpoint,
    failure,
    history,
    quick_command,
    read_rows,
    result,
    write_classes,
    write_digit_files,
)

from cdkernels.models.agra import AgraNetwork


@pytest.fixture
def train(tmp_path):
    return quick_command("agra", tmp_path)


@pytest.mark.parametrize("arm", ["agra", sweep("no-graph"), sweep("source-only")])
@pytest.mark.draws
def test_evaluate_and_predict_repeat_the_last_score(arm, train, tmp_path):
    status, out, err = call(*train, "--arm", arm, "--source-iters", 60, "--seed", 2, "--json")
    scores, run, target = json.loads(out), tmp_path / "run", tmp_path / "target.npz"
    assert (status, scores["accuracy"] > 0.6) == (0, True)
    assert "five fixed points" in err and "best epoch, picked with the target's test labels" in err
    assert result("evaluate", run, "--data", target) == scores
    assert (
        call("predict", run, target, "--split", "test", "--out", tmp_path / "classes.csv")[0] == 0
    )
    predicted = [int(row["class"]) for row in read_rows(tmp_path / "classes.csv")]
    assert (predicted == np.load(target)["test_labels"]).mean() == scores["accuracy"]
    assert list(scores["class_recall"]) == ["0", "1", "2"]
    assert (run / "confusion.png").stat().st_size > 5000


def test_fused_and_reference_trainers_agree_step_for_step(train, tmp_path):
    logs = []
    for backend in ("auto", "reference"):
        steps = "--source-epochs", 0, "--epochs", 5, "--iters", 1, "--dropout", 0, "--eval-step", 5
        result(*train, *steps, "--lr", 1e-4, "--backend", backend, "--out", tmp_path / backend)
        logs.append(
            [
                r[term]
                for r in history(tmp_path / backend)
                for term in ("ce", "local_ce", "adversarial")
            ]
        )
    assert logs[0] == pytest.approx(logs[1], rel=1e-3)


@pytest.mark.parametrize(
    ("flags", "terms", "settings"),
    [
        (
            "--useLocalFeature False --methodOfDAN DANN",
            {"adversarial"},
            {"local": False, "adversary": "dann"},
        ),
        ("--useCov yes --useAFN 1 --useDAN no", {"local_ce", "afn"}, {"bank": "gaussian"}),
        (
            "--useCluster F --no-intra --adversary cdan --random-layer",
            {"local_ce", "adversarial"},
            {"bank": "mean"},
        ),
        (
            "--compat --no-inter --useAllOneMatrix t --afn --afn-method hafn",
            {"local_ce", "afn", "adversarial"},
            {"adjacency": "ones"},
        ),
    ],
)
def test_the_ablation_switches(flags, terms, settings, train, tmp_path):
    scores = result(*train, "--source-iters", 2, *flags.split())
    assert history(tmp_path / "run")[-1].keys() & {"local_ce", "afn", "adversarial"} == terms
    assert checkpoint(tmp_path / "run")["settings"].items() >= settings.items()
    assert result("evaluate", tmp_path / "run", "--data", tmp_path / "target.npz") == scores


def test_the_targets_labels_never_reach_the_weights(train, tmp_path):
    result(*train)
    bare = write_classes(
        tmp_path / "bare.npz", 300, train_labels=None, test_images=None, test_labels=None
    )
    status, out, err = call(*train, "--target", bare, "--out", tmp_path / "bare")
    assert (status, out, "cannot be scored" in err) == (0, "", True)
    torch.testing.assert_close(
        *(checkpoint(tmp_path / n)["state_dict"] for n in ("run", "bare")), rtol=0, atol=0
    )


def test_classes_are_matched_by_name(train, tmp_path):
    source = write_classes(tmp_path / "s.npz", names=["Happy", "Anger", "sad"])
    numbers = write_classes(tmp_path / "n.npz", 300, names=[3, 5, 4])
    words = write_classes(tmp_path / "w.npz", 300, names=["happiness", "angry", "SAD"])
    scores = result(*train, "--source", source, "--target", f"agra:{numbers}")
    assert list(scores["class_recall"]) == ["happy", "sad", "angry"]
    assert result("evaluate", tmp_path / "run", "--data", words) == scores
    foreign = write_classes(tmp_path / "f.npz", names=["cat", "dog", "eel"])
    assert "lack cat, dog, eel" in failure("evaluate", tmp_path / "run", "--data", foreign)


def test_predict_keeps_file_names_as_text(train, tmp_path):
    result(*train)
    write_digit_files(tmp_path / "faces", ["=1+1.png", "a, b/é.PNG"])
    assert (
        call("predict", tmp_path / "run", tmp_path / "faces", "--out", tmp_path / "out.csv")[0] == 0
    )
    assert [row["path"] for row in read_rows(tmp_path / "out.csv")] == ["'=1+1.png", "a, b/é.PNG"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--height 20", "expected a square"),
        ("--useCov y --useCluster y", "exclude each other"),
        ("--class-num 2", "expected 2 classes, found 3"),
        ("--adversary dann --random-layer", "cannot be used with dann"),
    ],
)
def test_bad_flags_give_one_line(flags, message, train):
    assert re.search(message, failure(*train, *flags.split()))


@pytest.mark.slow
def test_the_paper_recipe_starts_from_a_face_recognition_trunk(tmp_path):
    network = AgraNetwork("ir18")
    units = [unit for k in range(1, 5) for unit in getattr(network, f"layer{k}")]
    trunk = torch.nn.ModuleDict(
        {
            "input_layer": network.input_layer,
            "body": torch.nn.Sequential(*units),
            "output_layer": torch.nn.Linear(2, 2),
        }
    )
    torch.save(trunk.state_dict(), tmp_path / "trunk.pth")
    data = write_classes(tmp_path / "faces.npz", count=6, classes=2)
    options = "--Backbone ResNet18 --source-epochs 0 --epochs 1 --iters 1 -b 2 -j 0 --lr 0"
    command = (
        "train",
        "agra",
        "--recipe",
        "paper",
        "--source",
        data,
        "--target",
        data,
        *options.split(),
    )
    result(*command, "--weights", tmp_path / "trunk.pth", "--out", tmp_path / "run")
    saved = checkpoint(tmp_path / "run")
    assert torch.equal(
        saved["state_dict"]["layer3.1.res_layer.1.weight"], units[5].res_layer[1].weight
    )
    assert [group["lr"] for group in saved["optimizer"]["param_groups"]] == [0] * 12 + [1e-3]
    wrong = failure(
        *command,
        "--Backbone",
        "ResNet50",
        "--weights",
        tmp_path / "trunk.pth",
        "--out",
        tmp_path / "other",
    )
    assert "does not fit the network" in wrong


def test_real_faces_run_through_their_landmarks(tmp_path):
    london, cmu = (real_data(f"classification/expression_{name}.npz") for name in ("london", "cmu"))
    steps = "--recipe", "small", "--source-iters", 80, "--epochs", 1, "--iters", 10
    status, out, err = call(
        "train", "agra", "--source", london, "--target", cmu, *steps, "--out", tmp_path, "--json"
    )
    assert (status, "fixed points" in err) == (0, False)
    assert list(json.loads(out)["class_recall"]) == ["3", "4", "5", "6"]
    assert history(tmp_path)[0]["source_accuracy"] > 0.7
