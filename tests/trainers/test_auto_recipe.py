"""What a run with no flags chooses, prints and stores."""

import json
import re

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from sklearn.metrics import adjusted_rand_score
from support.runs import call, failure, history, quick_command

import cdkernels
from cdkernels.data.cameras import guessed_cameras
from cdkernels.data.image_set import Domain, ImageSet
from cdkernels.trainers.registry import METHODS, method_named


def blank(count, height, width, cameras=None):
    images = np.broadcast_to(np.uint8(0), (count, height, width, 3))
    return Domain("made", {"train": ImageSet(images, np.arange(count) % 5, cameras)})


def chosen(method, domain, **given):
    settings = method_named(method).settings
    return settings.for_data(
        {name: [domain] for name in settings.data_settings() - {"data_dir"}}, given
    )


@pytest.mark.parametrize("method", METHODS)
def test_small_images_get_the_small_recipe_and_larger_ones_imagenet(method):
    assert chosen(method, blank(50, 32, 32)) == method_named(method).settings.from_recipe(
        recipe="small"
    )
    few, many = (chosen(method, blank(count, 48, 48)) for count in (300, 30_000))
    assert (few.recipe, few.arch, few.weights, few.height, few.width) == (
        "auto",
        "resnet18",
        "imagenet",
        96,
        96,
    )
    assert many.iters * many.batch_size > 10 * few.iters * few.batch_size


def test_an_arch_with_a_tag_starts_from_those_weights_on_small_images_too():
    settings = chosen("supervised", blank(50, 32, 32), arch="timm/resnet18.a1_in1k")
    assert (settings.recipe, settings.weights) == ("small", "imagenet")


def test_the_size_keeps_the_shape_and_what_is_given_wins():
    def size(domain, **given):
        settings = chosen("cluster-contrast", domain, **given)
        return settings.height, settings.width

    assert size(blank(9, 256, 128)) == (128, 64)
    assert size(blank(9, 200, 300)) == (64, 96)
    assert size(blank(9, 256, 128), height=256) == (256, 128)


@pytest.mark.parametrize("method", ["idm", "cluster-contrast"])
def test_cameras_are_used_where_known_and_guessed_for_upright_crops(method):
    def clustering(domain, **given):
        settings = chosen(method, domain, **given)
        return settings.jaccard, settings.guess_cameras, settings.eps

    assert clustering(blank(300, 128, 64, np.arange(300) % 2)) == ("camera", 0, "auto")
    assert clustering(blank(300, 128, 64)) == ("camera", 6, "auto")
    assert clustering(blank(300, 64, 64)) == ("spcl", 0, "auto")
    assert clustering(blank(300, 128, 64), jaccard="idm", eps=0.4) == ("idm", 0, 0.4)


def test_a_given_setting_without_effect_is_named(capsys):
    given = {"ratio": 0.5, "k1": 9, "k2": 6}
    settings = chosen("idm", blank(400, 128, 64, np.arange(400) % 3), **given)
    settings.warn_of_unused(given)
    assert re.findall("warning: (.*)", capsys.readouterr().err) == [
        "`k1` has no effect, since `jaccard` is camera",
        "`ratio` has no effect, since `use_xbm` is False",
    ]


def test_the_settings_that_prevent_a_collapse_stay():
    faces, people = chosen("agra", blank(9, 48, 48)), chosen("idm", blank(9, 128, 64))
    assert (faces.tie_domains, faces.swap_sides, people.mu2, people.mu3) == (True, True, 0.01, 10)


def test_a_faint_tint_tells_cameras_apart_under_changing_light(monkeypatch):
    monkeypatch.setattr("cdkernels.data.cameras.FITTED_IMAGES", 45)
    rng, cameras = np.random.default_rng(0), np.arange(120) // 40
    tints = np.array([[1.05, 1, 1], [1, 1.05, 1], [1, 1, 1.05]])[cameras]
    light = rng.uniform(100, 160, (120, 1, 1, 1)) * rng.uniform(0.5, 1.4, (120, 64, 32, 1))
    images = (light * tints[:, None, None]).astype(np.uint8)
    assert adjusted_rand_score(cameras, guessed_cameras(ImageSet(images), 3)) == 1


def test_equal_grey_backgrounds_are_one_camera():
    assert not guessed_cameras(ImageSet(np.zeros((9, 64, 32, 3), np.uint8)), 6).any()


def test_backgrounds_stand_in_for_cameras():
    rng, cameras = np.random.default_rng(0), np.arange(90) % 3
    images = (60 * cameras[:, None, None, None] + rng.integers(20, size=(90, 64, 32, 3))).astype(
        np.uint8
    )
    images[:, :, 6:-6] = rng.integers(256, size=(90, 1, 1, 3))
    assert adjusted_rand_score(cameras, guessed_cameras(ImageSet(images), 3)) == 1


@pytest.fixture
def train(tmp_path):
    """Eight coats of their own colours in a flat folder, and weights that need no download."""
    rng = np.random.default_rng(0)
    (tmp_path / "crops").mkdir()
    for row, colours in enumerate(rng.integers(200, size=(8, 2, 1, 3)).repeat(8, 0)):
        pixels = colours.repeat(24, 0).repeat(24, 1) + rng.integers(50, size=(48, 24, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / "crops" / f"{row}.png")
    torch.save(torchvision.models.resnet18().state_dict(), tmp_path / "start.pt")
    data = (
        "--target",
        tmp_path / "crops",
        "--weights",
        tmp_path / "start.pt",
        "--out",
        tmp_path / "run",
    )
    return "train", "cluster-contrast", *data, "--height", 32, "--iters", 4, "--no-tensorboard"


def test_a_run_prints_and_stores_its_choices_and_resumes_with_them(train, tmp_path):
    status, _, err = call(*train, "--epochs", 1)
    assert status == 0, err
    assert re.search("recipe auto chose --arch resnet18, .*--eps auto", err)
    assert re.search(r"the whole run has about \d+:\d\d left", err)
    stored = json.loads((tmp_path / "run" / "settings.json").read_text())
    assert (stored["recipe"], stored["eps"], stored["jaccard"]) == ("auto", "auto", "spcl")
    cdkernels.train("cluster-contrast", out=tmp_path / "run", resume=True, recipe="auto", epochs=2)
    first, _ = history(tmp_path / "run")
    assert first["clusters"] >= 4 <= first["largest_cluster"]
    assert cdkernels.load(tmp_path / "run").network.layer4[0].conv1.stride == (2, 2)
    assert chosen("supervised", blank(9, 256, 128), weights=str(tmp_path / "run")).height == 32


def test_a_run_named_with_the_idm_suffix_starts_other_methods(train, tmp_path):
    """IDM's paper recipe names its network resnet50_idm, which is a plain ResNet to the others."""
    assert call(*train, "--epochs", 1, "--iters", 1, "--arch", "resnet18_idm")[0] == 0
    earlier = str(tmp_path / "run")
    for given in ({}, {"arch": "resnet18"}):
        settings = chosen("dgd", blank(9, 256, 128), weights=earlier, **given)
        assert (settings.arch, settings.height) == ("resnet18", 32)
    options = {"target": tmp_path / "crops", "epochs": 1, "iters": 1, "tensorboard": False}
    later = cdkernels.train(
        "cluster-contrast", out=tmp_path / "later", weights=earlier, pooling="gem", **options
    )
    assert isinstance(later.load().network.gap, cdkernels.GeneralizedMeanPooling)


def test_with_too_few_clusters_a_run_stops_and_keeps_its_model(train, tmp_path):
    status, _, err = call(*train, "--batch-size", 128)
    assert status == 0
    assert re.search("warning: .*stopped, and keeps the weights that it began with: no radius", err)
    kept = cdkernels.load(tmp_path / "run").network.conv.conv1.weight
    assert torch.equal(kept.cpu(), torch.load(tmp_path / "start.pt")["conv1.weight"])


def test_weights_that_cannot_be_fetched_name_the_cure(train, monkeypatch):
    monkeypatch.setattr("timm.create_model", lambda *_, **__: open("/nonexistent"))  # noqa: PTH123, SIM115
    assert "give --weights a file" in failure(*train, "--weights", "imagenet")


def test_a_run_ends_beside_its_starting_scores_after_a_resume_too(tmp_path):
    command = quick_command("supervised", tmp_path)
    start = re.search(r"before training  mAP ([\d.]+)", call(*command, "--epochs", 1)[2])[1]
    assert (
        f"starting weights -> trained: mAP {float(start):.1%} -> " in call(*command, "--resume")[2]
    )
