"""Runs the examples, and the code in the README and the walk-through."""

import re
import runpy
import shlex

import pytest
from support import ROOT, sweep
from support.runs import call, write_digit_files

import cdkernels


@pytest.mark.parametrize(
    ("name", "least"),
    [sweep("idm_in_torchvision", 0.85), ("guided_dropout", 0.9), ("clustering_loop", 0.74)],
)
def test_the_examples_learn(name, least, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    assert float(capsys.readouterr().out.split()[-1]) > least


def blocks(page, language):
    return re.findall(
        rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL
    )


def test_the_readmes_code():
    names = {}
    exec("".join(blocks("README.md", "python")), names)
    assert len(cdkernels.fusion_report(names["model"]).fused) == 20
    assert names["model"].conv1.weight.grad.any()
    assert names["labels"].shape == (1000,)


@pytest.fixture
def folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_digit_files(tmp_path, ["labelled/person {digit}/{row}.jpg"] * 200)
    write_digit_files(tmp_path, ["site/train/{row}.jpg"] * 200, first=900)
    write_digit_files(
        tmp_path,
        ["site/query/{digit}/{row}.jpg"] * 20 + ["site/gallery/{digit}/{row}.jpg"] * 60,
        first=1200,
    )


def test_training_loading_and_searching_from_python(folders, monkeypatch, capsys):
    script = ROOT / "examples" / "train_and_search.py"
    assert len(script.read_text().splitlines()) <= 15
    monkeypatch.setattr("sys.argv", [script.name, "labelled", "site"])
    runpy.run_path(str(script))
    matches = [line.split("\t") for line in capsys.readouterr().out.splitlines()]
    assert len(matches) == 20
    assert (
        sum(query[0] == match[0] for query, match, _ in matches) >= 14
    )  # each starts with its digit


def test_the_walk_through(folders):
    for line in "".join(blocks("docs/walkthrough.md", "sh")).splitlines():
        words = shlex.split(line)[1:]
        shorter = ["--warmup-iters", 30, "--epochs", 1, "--iters", 3] * (words[0] == "train")
        status, _, err = call(*words, *shorter)
        assert status == 0, err
    names = {}
    exec("".join(blocks("docs/walkthrough.md", "python")), names)
    assert names["difference"] < 1e-4
