import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from support.people import people
from support.runs import call, failure, history, result, write_digits

from cdkernels.data import read_domain
from cdkernels.models.dgd import DgdNetwork
from cdkernels.trainers.methods.dgd.joint import JointSet, validation_rows
from cdkernels.trainers.methods.dgd.schedule import CaffeSGD, schedule
from cdkernels.trainers.methods.dgd.settings import PIPELINES, DgdSettings


@pytest.fixture
def train(tmp_path):
    a, b = write_digits(tmp_path / "a.npz"), write_digits(tmp_path / "b.npz", 900, invert=True)
    quick = "--height", 16, "--width", 16, "--epochs", 2, "--iters", 15, "--batch-size", 16
    return "train", "dgd", "--domain", a, "--domain", b, *quick, "--out", tmp_path / "run"


@pytest.mark.draws
def test_pipelines_reuse_each_others_checkpoints(train, tmp_path):
    first, run = result(*train), tmp_path / "run"
    assert list(first["pipelines"]) == ["jstl", "jstl+dgd"]
    written = (run / "stages" / "jstl.pt").stat().st_mtime_ns
    status, table, _ = call(*train, "--resume", "--pipeline", "all")
    assert (status, (run / "stages" / "jstl.pt").stat().st_mtime_ns) == (0, written)
    assert [line.split()[1] for line in table.splitlines()[2:]] == list(PIPELINES)
    at_once = result(*train, "--pipeline", "all", "--out", tmp_path / "again")["pipelines"]
    assert json.loads((run / "results.json").read_text()) == at_once
    for checkpoint, pipeline in (
        (run, "jstl+dgd"),
        (run / "stages" / "ft-jstl+dgd-b.pt", "ft-jstl+dgd"),
    ):
        scores = result("evaluate", checkpoint, "--data", tmp_path / "b.npz")
        assert scores == pytest.approx(at_once[pipeline]["b"], abs=1e-4)
    assert {"impact_scores.png", "score_correlation.png"} <= {file.name for file in run.iterdir()}


def test_a_domain_without_queries_is_scored_on_its_test_split(train, tmp_path):
    for split in ("train", "test"):
        people(tmp_path / "people" / split)
    status, table, _ = call(*train, "--domain", tmp_path / "people", "--pipeline", "jstl")
    scores = json.loads((tmp_path / "run/results.json").read_text())["jstl"]["people"]
    evaluated = result("evaluate", tmp_path / "run", "--data", tmp_path / "people")
    assert scores == pytest.approx(evaluated, abs=1e-4)
    assert (status, table.split("|")[-2].strip()) == (0, f"{100 * scores['mAP']:.1f}")


def test_fused_and_reference_trainers_agree_step_for_step(train, tmp_path):
    def losses(folder, backend, *flags):
        steps = "--epochs", 30, "--iters", 1, "--score-head", "joint", "--eval-step", 30
        result(*train, *steps, *flags, "--backend", backend, "--out", tmp_path / folder)
        return [record["loss"] for record in history(tmp_path / folder)]

    joint = [losses(name, name, "--pipeline", "jstl")[:5] for name in ("auto", "reference")]
    assert joint[0] == pytest.approx(joint[1], rel=1e-4)
    # A mask is the sign of a score, so both sides must score the same trained weights.
    shutil.copytree(tmp_path / "auto", tmp_path / "copy")
    guided = "--resume", "--pipeline", "jstl+dgd"
    fused = losses("auto", "auto", *guided)
    assert [record["stage"] for record in history(tmp_path / "auto")].count("jstl+dgd") == 8
    assert losses("copy", "reference", *guided) == pytest.approx(fused, rel=1e-4)


def test_the_papers_options_run(train):
    options = (
        "--score-method",
        "taylor",
        "--score-head",
        "joint",
        "--masked-features",
        "--reuse-scores",
    )
    scores = result(*train, *options, "--convention", "paper", "--pipeline", "ft-jstl+dgd")
    assert scores["pipelines"]["ft-jstl+dgd"]["a"]["mAP"] > 0.2


def test_labels_are_merged_in_the_order_of_the_domains(tmp_path):
    files = [write_digits(tmp_path / f"{k}.npz", train_pids=np.arange(200) % k * 7) for k in (3, 5)]
    data = JointSet([read_domain(file) for file in files], DgdSettings())
    assert data.labels.tolist() == [*(np.arange(200) % 3), *(3 + np.arange(200) % 5)]
    second = data.members[1]
    assert (len(second.validation_rows), sorted([*second.train_rows, *second.validation_rows])) == (
        40,
        [*range(200, 400)],
    )


def test_single_shot_identities_give_at_most_one_image_to_validation():
    ids = np.repeat(np.arange(316), 2)
    assert len(set(ids[validation_rows(ids, np.random.default_rng(0))])) == 126


def test_the_paper_network_and_schedules():
    network = DgdNetwork("inception", 2629, 144, 56, False)
    assert sum(p.numel() for p in network.parameters()) == 7_429_573
    assert network.trunk[:-2](torch.zeros(2, 3, 144, 56)).shape[1:] == (1536, 9, 4)
    settings = DgdSettings.from_recipe(recipe="paper")
    assert [schedule("ft-jstl", ids, settings).steps for ids in (1367, 485, 285, 316, 93, 59)] == [
        10000,
        2000,
        3000,
        500,
        500,
        200,
    ]
    assert [schedule("jstl", 2629, settings).factor(t / 55000) for t in (1999, 2000, 54000)] == [
        1,
        0.96,
        0.005,
    ]


def test_the_optimiser_applies_the_rate_inside_the_momentum():
    parameter = torch.zeros((), requires_grad=True)
    optimizer, velocity, want = CaffeSGD([parameter], 1, momentum=0.9), 0, 0
    for rate, gradient in ((0.1, 1.0), (0.05, -2.0), (0.3, 0.5)):
        optimizer.param_groups[0]["lr"], parameter.grad = rate, torch.tensor(gradient)
        optimizer.step()
        velocity = 0.9 * velocity + rate * gradient
        want -= velocity
    assert parameter.item() == pytest.approx(want, abs=1e-6)


@pytest.fixture
def formatted(tmp_path):
    folder, rng = tmp_path / "viper", np.random.default_rng(0)
    identities = [
        [[f"cam_{c}/{i:05d}_{n:05d}.png" for n in range(2)] for c in range(2)] for i in range(7)
    ]
    for name in np.ravel(identities):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(32, 12, 3), dtype=np.uint8)).save(folder / name)
    (folder / "meta.json").write_text(json.dumps({"identities": identities}), encoding="utf-8-sig")
    (folder / "split.json").write_text(
        json.dumps({"trainval": [5, 0, 2, 6], "test_probe": [1, 3], "test_gallery": [1, 3, 4]})
    )
    return folder


@pytest.mark.slow
def test_the_paper_recipe_runs_on_the_authors_folders(formatted, tmp_path):
    splits = read_domain(formatted).splits
    assert (splits["query"].ids.tolist(), splits["gallery"].ids.tolist()) == (
        [1, 1, 3, 3],
        [1, 1, 3, 3, 4, 4, 4, 4],
    )
    command = (
        "train",
        "dgd",
        "--recipe",
        "paper",
        "--domain",
        formatted,
        "--epochs",
        1,
        "--iters",
        2,
        "-b",
        8,
    )
    assert result(*command, "-j", 1, "--out", tmp_path / "run")["pipelines"]["jstl+dgd"]["viper"][
        "single_shot_rank5"
    ] == pytest.approx(1)
    (formatted / "cam_0/00001_00000.png").write_text("damaged")
    assert "00001_00000.png: cannot read" in failure(
        "evaluate", tmp_path / "run", "--data", formatted
    )
    (formatted / "cam_0/00001_00000.png").unlink()
    assert "00001_00000.png: listed in meta.json" in failure(*command, "--out", tmp_path / "other")
