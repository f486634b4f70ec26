"""A run folder holds one run, whole, and says so when it does not."""

import json
import re
import shutil
import time

import numpy as np
import pytest
import torch
from support.runs import call, checkpoint, failure, history, quick_command, result, write_digits

from cdkernels import _console
from cdkernels.trainers.methods.idm.stages import Adaptation
from cdkernels.trainers.runs import folder

SHORT = "--epochs", 1, "--warmup-iters", 2, "--no-tensorboard"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("trained")
    result(*quick_command("idm", root), *SHORT)
    return root


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained / "run", tmp_path / "run")


def resuming(run, *flags):
    return "train", "idm", "--out", run, "--resume", "--epochs", 2, *flags


def edit_settings(run, **changes):
    file = run / "settings.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_another_runs_checkpoint_is_refused(run, tmp_path):
    other = tmp_path / "other"
    other.mkdir()
    command = *quick_command("idm", other), *SHORT
    result(*command, "--seed", 2)
    shutil.copy(other / "run" / "checkpoint.pt", run)
    assert re.search("--seed 2, not 1 .* another run", failure(*resuming(run)))
    write_digits(other / "target.npz", 600)
    result(*command, "--out", other / "same-seed")
    shutil.copy(other / "same-seed" / "checkpoint.pt", run)
    assert "another run, with other images as --target" in failure(*resuming(run))
    shutil.copy(run / "stages" / "warm-up.pt", run / "checkpoint.pt")
    assert "holds the stage warm-up" in failure(*resuming(run))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lr": 0.5}, "--lr 0.0015, not 0.5 .* was edited"),
        ({"iters": "3"}, "settings.json: --iters: expected a whole number"),
        ({"use_xbm": None}, "expected True or False"),
        ({"learning_rate": 1}, "no setting `learning_rate`"),
        ({"format_version": "2"}, "format version"),
        ({"data": [1]}, "not the settings of a run"),
    ],
)
def test_edited_settings_are_refused(changes, message, run):
    edit_settings(run, **changes)
    before = (run / "settings.json").read_text()
    assert re.search(message, failure(*resuming(run)))
    assert (run / "settings.json").read_text() == before


def test_moved_data_resumes_and_other_data_does_not(run, trained, tmp_path):
    other = write_digits(tmp_path / "other.npz", 600)
    assert "images or labels of --target have changed" in failure(*resuming(run, "--target", other))
    relabelled = write_digits(tmp_path / "relabelled.npz", train_pids=np.arange(200) % 10)
    assert "of --source have changed" in failure(*resuming(run, "--source", relabelled))
    result(*resuming(run, "--target", shutil.copy(trained / "target.npz", tmp_path / "moved.npz")))
    assert history(run)[-1]["epoch"] == 2


def test_a_damaged_or_bare_checkpoint_is_named(run, trained):
    file, saved = run / "checkpoint.pt", checkpoint(run)
    contents = bytearray(file.read_bytes())
    contents[200_000:240_960] = bytes(40_960)
    file.write_bytes(contents)
    for command in (resuming(run), ("evaluate", run, "--data", trained / "target.npz")):
        assert "damaged" in failure(*command)
    torch.save(saved["state_dict"], file)
    assert "holds bare weights" in failure(*resuming(run))
    for lacking in ("architecture", "optimizer"):
        torch.save({key: value for key, value in saved.items() if key != lacking}, file)
        assert f"it lacks {lacking}" in failure(*resuming(run))


def test_one_process_at_a_time_trains_in_a_folder(run):
    with folder.locked(run):
        assert "another process is training in it" in failure(*resuming(run))
    result(*resuming(run))


def test_non_finite_statistics_never_replace_a_good_checkpoint(run, monkeypatch):
    def overflowing(self, *arguments, losses=Adaptation.losses):
        terms = losses(self, *arguments)
        self.network.feat_bn.BN_S.running_var.fill_(torch.inf)
        return terms

    before = (run / "checkpoint.pt").read_bytes()
    assert "--lr 0.0015, not 0.001" in failure(*resuming(run, "--lr", 1e-3))
    with monkeypatch.context() as patch:
        patch.setattr(Adaptation, "losses", overflowing)
        assert re.search(
            "diverged in epoch 2.* --resume with a lower --lr", failure(*resuming(run))
        )
    assert (run / "checkpoint.pt").read_bytes() == before
    result(*resuming(run, "--lr", 1e-3))
    assert checkpoint(run)["optimizer"]["param_groups"][0]["lr"] == 1e-3
    result(*resuming(run, "--epochs", 3))


@pytest.mark.parametrize("again", [(), ("--resume",)], ids=["anew", "resumed"])
def test_a_run_that_diverges_at_once_can_start_again(again, tmp_path):
    command = *quick_command("idm", tmp_path), *SHORT, "--warmup-iters", 0
    assert "lower --lr" in failure(*command, "--lr", 1e30)
    assert result(*command, *again, "--lr", 1e-3)["mAP"] > 0.2


@pytest.mark.draws
def test_a_waiting_user_gets_first_scores_plots_and_signs_of_life(tmp_path, monkeypatch):
    plots_seen = []

    def slow(self, *arguments, begin_epoch=Adaptation.begin_epoch):
        plots_seen.append({file.name for file in (tmp_path / "run").glob("*.png")})
        time.sleep(0.3)
        return begin_epoch(self, *arguments)

    monkeypatch.setattr(_console, "LONGEST_SILENCE", 0.1)
    monkeypatch.setattr(Adaptation, "begin_epoch", slow)
    status, _, err = call(*quick_command("idm", tmp_path), "--warmup-iters", 0)
    assert (status, plots_seen) == (0, [set(), {"history.png", "neighbours.png"}])
    assert err.index("before training  mAP 0.") < err.index("idm 1/2")
    assert re.search(r"^idm 3/6, about \d\d:\d\d left  \(\d\d:\d\d so far\)$", err, re.MULTILINE)
