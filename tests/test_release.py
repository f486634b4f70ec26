"""What a release promises: its names keep working, and its files keep opening."""

import inspect
import json
import re
import shutil
from dataclasses import fields

import numpy as np
import pytest
import torch
from public_names import public_objects
from runs import call, checkpoint, history, result, write_classes, write_digits
from support import ROOT, assert_near

import cdkernels
from cdkernels.trainers.methods import METHODS, method_named
from cdkernels.trainers.storage import FORMAT_VERSION

RELEASED = ROOT / "tests" / "released"


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    text = str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))
    return re.sub(r" at 0x\w+", "", text)


def public_surface():
    """One line per function, class, method and training setting."""
    for name, value in public_objects().items():
        yield name if value is cdkernels.InputError else f"{name}{signature(value)}"
        methods = inspect.getmembers(value, inspect.isfunction) if isinstance(value, type) else ()
        for method, function in methods:
            is_ours = function.__module__.startswith("cdkernels")
            is_inherited = function.__module__ == "cdkernels.models.agra"
            if is_ours and not is_inherited and method[0] != "_" and method != "extra_repr":
                yield f"{name}.{method}{signature(function)}"
    for name in METHODS:
        method = method_named(name)
        yield from (f"train {name}: {entry.name}" for entry in fields(method.settings))


def accepts_the_calls_of(now, released):
    """Whether a line only adds arguments that have defaults, or gives defaults to old ones."""
    (name, _, old), (new_name, _, new) = released.partition("("), now.partition("(")
    if now == released or name != new_name or not old:
        return now == released
    before, after = (parameters_in(text) for text in (old, new))
    positional = [p.name for p in before.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
    kept = all(
        key in after and p.default in (p.empty, after[key].default) and after[key].kind <= p.kind
        for key, p in before.items()
    )
    optional = (p for key, p in after.items() if key not in before)
    are_optional = all(p.default is not p.empty or p.kind is p.VAR_POSITIONAL for p in optional)
    return kept and are_optional and list(after)[: len(positional)] == positional


def parameters_in(text):
    function = eval(f"lambda {re.sub('<.*?>', '0', text[:-1])}: None", {"torch": torch})
    return inspect.signature(function).parameters


def test_every_released_signature_still_holds():
    surface, listed = list(public_surface()), (RELEASED / "signatures.txt").read_text().splitlines()
    broken = [old for old in listed if not any(accepts_the_calls_of(now, old) for now in surface)]
    assert broken == []
    assert [now for now in surface if now not in listed] == [], "add new lines to signatures.txt"


def test_the_api_page_names_everything_public():
    words = set(re.findall(r"\w+", (ROOT / "docs" / "api.md").read_text(encoding="utf-8")))
    assert {*cdkernels.__all__, *cdkernels.functional.__all__} - words == set()


ARCHIVES = sorted(file.name.removesuffix(".tar.xz") for file in RELEASED.glob("*.tar.xz"))


def test_every_format_has_a_stored_run_of_every_method():
    versions = range(1, FORMAT_VERSION + 1)
    wanted = {f"format{version}-{method}" for version in versions for method in METHODS}
    assert wanted - set(ARCHIVES) == {"format1-cluster-contrast"}  # it came with format 2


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
    assert history(tmp_path / "run")[-1] != before[-1]


def pins(folder):
    return json.loads((folder / "pins.json").read_text())


# The paper recipes' augmentation has other draws than in version 0.1, and so other losses.
@pytest.mark.parametrize("stored", ["format1-idm-timm"], indirect=True)
def test_training_and_resuming_give_the_first_releases_losses(stored, tmp_path):
    want = pins(tmp_path)
    result("train", *want["command"].split(), "--mu2", 0.1, "--out", "fresh")
    resume(stored)
    for folder, key in (("fresh", "losses"), ("run", "resumed_losses")):
        assert [r["loss"] for r in history(tmp_path / folder)] == pytest.approx(want[key], rel=1e-3)
    weights = checkpoint(tmp_path / "run")["state_dict"]
    sums = {key: float(weights[key].double().abs().sum()) for key in want["resumed_weight_sums"]}
    assert sums == pytest.approx(want["resumed_weight_sums"], rel=1e-4)


@pytest.mark.parametrize(
    "stored", [name for name in ARCHIVES if name.endswith("paper")], indirect=True
)
def test_the_paper_recipes_stay_near_the_first_releases_losses(stored, tmp_path):
    resume(stored)
    losses = [record["loss"] for record in history(tmp_path / "run")]
    assert losses == pytest.approx(pins(tmp_path)["resumed_losses"], rel=0.25)


def test_check_passes_and_fails_on_a_wrong_kernel(monkeypatch):
    monkeypatch.setattr("cdkernels.cli.check._why_not_run", lambda name: name != "cpu")
    status, out, _ = call("check")
    assert (
        status,
        f"torch {torch.__version__}" in out,
        "cpu (portable): ok: augment, centres, crop, " in out,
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
