"""What a release promises: its names keep working, and its files keep opening."""

import inspect
import json
import re
import shutil
from dataclasses import fields

import pytest
import torch
from runs import call, history, result, write_classes, write_digits
from support import ROOT

import cdkernels
from cdkernels.compat import agra
from cdkernels.trainers.methods import METHODS
from cdkernels.trainers.storage import FORMAT_VERSION

RELEASED = ROOT / "tests" / "released"


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    text = str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))
    return re.sub(r" at 0x\w+", "", text)


def public_surface():
    """One line per function, class, method and training setting."""
    compat = [
        n
        for n, v in vars(agra).items()
        if n[0] != "_" and getattr(v, "__module__", "") == agra.__name__
    ]
    for module, names in (
        (cdkernels, cdkernels.__all__),
        (cdkernels.functional, cdkernels.functional.__all__),
        (agra, compat),
    ):
        for name in sorted(names):
            if callable(value := getattr(module, name)):
                yield f"{module.__name__}.{name}{signature(value)}"
            for method, function in (
                inspect.getmembers(value, inspect.isfunction) if isinstance(value, type) else ()
            ):
                if (
                    method[0] != "_"
                    and function.__module__.startswith("cdkernels")
                    and function.__module__ != "cdkernels.models.agra"
                    and method != "extra_repr"
                ):
                    yield f"{module.__name__}.{name}.{method}{signature(function)}"
    for name, method in METHODS.items():
        yield from (f"train {name}: {entry.name}" for entry in fields(method.settings))


def test_the_public_signatures_are_those_released():
    assert list(public_surface()) == (RELEASED / "signatures.txt").read_text().splitlines()


def test_the_api_page_names_everything_public():
    words = set(re.findall(r"\w+", (ROOT / "docs" / "api.md").read_text(encoding="utf-8")))
    assert {*cdkernels.__all__, *cdkernels.functional.__all__} - words == set()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_stored_runs_still_score_and_resume(version, method, tmp_path, monkeypatch):
    shutil.unpack_archive(RELEASED / f"format{version}-{method}.tar.xz", tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    write = write_classes if method == "agra" else write_digits
    write(tmp_path / "source.npz")
    write(tmp_path / "target.npz", 300)
    want, before = json.loads((tmp_path / "scores.json").read_text()), history(tmp_path / "run")
    got = result("evaluate", "run", "--data", "target.npz")
    assert {key: got[key] for key in want} == pytest.approx(want, abs=2e-3)
    more = ("--pipeline", "jstl+dropout") if method == "dgd" else ("--epochs", 2)
    assert call("train", method, "--out", "run", "--resume", *more)[0] == 0
    assert history(tmp_path / "run")[0] == before[0]
    assert history(tmp_path / "run")[-1] != before[-1]


def test_check_passes_and_fails_on_a_wrong_kernel(monkeypatch):
    monkeypatch.setattr("cdkernels.cli.check._why_not_run", lambda name: name != "cpu")
    status, out, _ = call("check")
    assert (status, f"torch {torch.__version__}" in out, "cpu (portable): ok: crop, " in out) == (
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
