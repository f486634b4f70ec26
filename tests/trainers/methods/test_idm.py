import re

import numpy as np
import pytest
from support import sweep
from support.runs import call, failure, history, quick_command, result, write_digits


@pytest.fixture
def train(tmp_path):
    return quick_command("idm", tmp_path)


@pytest.mark.parametrize("arm", ["idm", sweep("no-idm"), sweep("source-only")])
@pytest.mark.draws
def test_evaluate_repeats_the_last_score_of_each_arm(arm, train, tmp_path):
    scores = result(*train, "--arm", arm)
    assert scores["mAP"] > 0.4
    test_only = write_digits(
        tmp_path / "test.npz", 900, train_images=None, train_pids=None, train_camids=None
    )
    assert result("evaluate", tmp_path / "run", "--data", test_only) == pytest.approx(
        scores, abs=1e-4
    )
    last = history(tmp_path / "run")[-1]
    assert ("bridge_prob" in last, "clusters" in last) == (arm == "idm", arm != "source-only")
    assert (tmp_path / "run" / "history.png").stat().st_size > 10_000


def test_fused_and_reference_trainers_agree_on_every_term(train, tmp_path):
    logs = []
    for backend in ("auto", "reference"):
        # Adam turns rounding in a near-zero gradient into a whole step, which can move a cluster's edge.
        options = "--warmup-iters", 0, "--epochs", 4, "--iters", 1, "--use-xbm", "--lr", 2e-5
        result(*train, *options, "--backend", backend, "--out", tmp_path / backend)
        logs.append(history(tmp_path / backend))
    terms = "loss", "ce", "triplet", "xbm", "bridge_prob", "bridge_feat", "diversity", "clusters"
    for fused, reference in zip(*logs, strict=True):
        for term in terms:
            assert fused[term] == pytest.approx(reference[term], rel=1e-3, abs=1e-5), term


def test_a_resumed_run_equals_an_unbroken_one(train, tmp_path):
    result(*train, "--use-xbm", "--epochs", 3, "--out", tmp_path / "whole")
    result(*train, "--use-xbm", "--epochs", 1)
    assert "not empty" in failure(*train)
    assert "was trained with --seed 1, not 2" in failure(*train, "--resume", "--seed", 2)
    result("train", "idm", "--out", tmp_path / "run", "--resume", "--epochs", 3)
    assert history(tmp_path / "run") == history(tmp_path / "whole")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--min-samples", 300), "found 0 clusters .* eps 0.5"),
        (("--source", "nowhere.npz"), "nowhere.npz: no such file"),
        (("--batch-size", 7), "not a multiple of --num-instances 4"),
        (("--stage", 9), r"--stage: expected 0\.\.3, got 9"),
        (("--epochs", 0), "--epochs: expected at least 1"),
        (("--device", "abacus"), "--device abacus"),
        (("--backend", "cuda", "--device", "cpu"), "cuda back end"),
    ],
)
def test_bad_flags_give_one_line(flags, message, train):
    assert re.search(message, failure(*train, *flags))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train_images": None}, "no array train_images"),
        ({"train_pids": None}, "train images need ids"),
        ({"train_pids": np.arange(3)}, "train_pids as 200 integers"),
        ({"train_images": np.zeros((200, 8, 8))}, "train_images as uint8"),
        ({"train_images": np.zeros((200, 3, 8, 8), np.uint8)}, "N x H x W x 3"),
    ],
)
def test_bad_archives_give_one_line(changes, message, train, tmp_path):
    assert message in failure(*train, "--source", write_digits(tmp_path / "bad.npz", **changes))
    assert not (tmp_path / "run").exists()


def test_files_that_are_not_what_they_claim_give_one_line(train, tmp_path):
    (tmp_path / "text.npz").write_text("not an archive")
    assert "not a readable .npz" in failure(*train, "--target", tmp_path / "text.npz")
    assert "not a checkpoint" in failure("evaluate", tmp_path / "text.npz", "--data", "unused")
    assert "no such checkpoint" in failure("evaluate", tmp_path, "--data", "unused")


@pytest.mark.slow
@pytest.mark.draws
def test_the_demo_adapts_through_the_compiled_kernel(tmp_path):
    pytest.importorskip("mlxtend")
    status, out, _ = call("demo", "--out", tmp_path)
    before, after = map(float, re.findall(r"adaptation: +([\d.]+)%", out))
    assert status == 0
    assert after > max(before + 5, 85)
    assert re.search(r"Back end: (cpu|triton)\nFused IDM speed-up", out)
    assert (tmp_path / "history.png").exists()


def test_a_collapsed_mixing_weight_gets_one_warning(train):
    status, _, err = call(
        *train, "--mu2", 50, "--mu3", 0, "--lr", 0.02, "--iters", 6, "--epochs", 3
    )
    assert status == 0
    assert len(re.findall(r"cdkernels: warning: .* collapsed .* --mu2", err)) == 1
