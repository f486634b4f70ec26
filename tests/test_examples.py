"""Runs the examples, and the code in the README and the walk-through."""

import re
import runpy
import shlex
from types import SimpleNamespace

import pytest
import torch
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
    exec("\n".join(blocks("README.md", "python")), names)
    assert len(cdkernels.fusion_report(names["model"]).fused) == 20
    assert names["model"].conv1.weight.grad.any()
    assert names["labels"].shape == (1000,)
    assert len(names["mixed"]) == 12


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
        shorter = ["--epochs", 1, "--iters", 3] + ["--warmup-iters", 3] * ("idm" in words)
        status, _, err = call(*words, *shorter * (words[0] == "train"))
        assert status == 0, err


def test_the_swap_for_cluster_contrasts_script():
    """The last lines are that script's own, which count clusters with a set."""
    people = torch.eye(16)[:5].repeat_interleave(30, 0)
    names = {"features": torch.nn.functional.normalize(people + 0.02 * torch.randn(150, 16))}
    names |= {"cdkernels": cdkernels, "args": SimpleNamespace(k1=30, k2=6, eps=0.6)}
    exec(
        next(block for block in blocks("docs/clustering.md", "python") if "args.eps" in block),
        names,
    )
    labels = names["pseudo_labels"]
    assert len(set(labels)) - (1 if -1 in labels else 0) == 5
