"""What a release promises: its names are documented, and its files keep opening."""

import importlib
import json
import pickle
import re
import shutil

import numpy as np
import pytest
import torch
from support import ROOT, assert_near
from support.runs import call, history, result, write_classes, write_digits

import cdkernels
from cdkernels._moved import MOVED
from cdkernels.inference.checkpoints import FORMAT_VERSION
from cdkernels.trainers.registry import METHODS

RELEASED = ROOT / "tests" / "released"


def test_the_api_page_names_everything_public():
    words = set(re.findall(r"\w+", (ROOT / "docs" / "api.md").read_text(encoding="utf-8")))
    assert {*cdkernels.__all__, *cdkernels.functional.__all__} - words == set()


ARCHIVES = sorted(file.name.removesuffix(".tar.xz") for file in RELEASED.glob("*.tar.xz"))


def test_every_format_has_a_stored_run_of_every_method():
    versions = range(1, FORMAT_VERSION + 1)
    wanted = {f"format{version}-{method}" for version in versions for method in METHODS}
    assert wanted - set(ARCHIVES) == {
        "format1-cluster-contrast",
        "format1-supervised",
        "format2-supervised",
    }  # these methods came later


@pytest.fixture
def stored(request, tmp_path, monkeypatch):
    """Unpacks a run beside its data, and gives its method."""
    shutil.unpack_archive(RELEASED / f"{request.param}.tar.xz", tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    method = next(name for name in METHODS if f"-{name}" in request.param)
    write = write_classes if method == "agra" else write_digits
    write(tmp_path / "source.npz")
    write(tmp_path / "target.npz", 300)
    return method


def resume(method):
    more = ("--pipeline", "jstl+dropout") if method == "dgd" else ("--epochs", 2)
    result("train", method, "--out", "run", "--resume", *more)


@pytest.mark.parametrize("stored", ARCHIVES, indirect=True)
def test_stored_runs_still_score_and_resume(stored, tmp_path):
    want, before = json.loads((tmp_path / "scores.json").read_text()), history(tmp_path / "run")
    got = result("evaluate", "run", "--data", "target.npz")
    assert {key: got[key] for key in want} == pytest.approx(want, abs=2e-3)
    if (tmp_path / "pins.json").exists():  # they show that the preprocessing is the run's own
        features = cdkernels.load("run").embed("target.npz", split="train")[1]
        assert_near(features[:4, :16], np.array(pins(tmp_path)["features"]), 1e-4)
    for _ in range(2):  # the second time, the folder holds files of both formats
        resume(stored)
    assert history(tmp_path / "run")[0] == before[0]
    assert len(history(tmp_path / "run")) > len(before)


def pins(folder):
    return json.loads((folder / "pins.json").read_text())


def test_check_passes_and_fails_on_a_wrong_kernel(monkeypatch):
    monkeypatch.setattr("cdkernels.cli.check._why_not_run", lambda name: name != "cpu")
    status, out, _ = call("check")
    assert (
        status,
        f"torch {torch.__version__}" in out,
        "cpu (portable): ok: augment, centres, conv, crop, " in out,
    ) == (
        0,
        True,
        True,
    )
    monkeypatch.setattr(
        "cdkernels.ops.crop.crop_backward", lambda _, grad, points, *shape: grad.new_zeros(1)
    )
    status, out, _ = call("check")
    assert (status, "cpu (portable): FAILED" in out, "crop-odd torch.float32" in out) == (
        1,
        True,
        True,
    )


@pytest.mark.parametrize("stored", MOVED)
def test_pickles_find_the_classes_that_have_moved(stored):
    name, module = MOVED[stored]
    pickled = f"c{stored}\n{name}\n.".encode()
    assert pickle.loads(pickled) is getattr(importlib.import_module(module), name)


def test_a_fused_model_that_version_0_2_pickled():
    model, x, want = torch.load(RELEASED / "format2-fused-model.pt", weights_only=False)
    assert_near(model(x), want)
    assert cdkernels.fusion_report(model).fused["0.bn2"] == "norm + add + ReLU"
