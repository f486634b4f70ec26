"""Run folders, the cache and first weights."""

import argparse
import json
import os
import re
import shutil
import stat

import numpy as np
import pytest
import torch
import torchvision
from support import assert_identical
from support.people import BRIEF, numbered_folders, people, scored_people
from support.runs import call

import cdkernels
from cdkernels.models.catalogue import create
from cdkernels.models.dgd import DgdNetwork
from cdkernels.models.trunks.timm_models import probed_trunk
from cdkernels.trainers.first_weights import first_levels, first_network, first_shape


def test_a_run_folder_within_the_data_is_not_read_as_an_identity(tmp_path):
    """As with `--domain . --out run`. The run's own plots make `resume` see other images."""
    data = people(tmp_path / "people")
    try:
        cdkernels.train("dgd", domain=data, out=data / "run", pipeline="jstl", **BRIEF)
    except cdkernels.InputError as error:
        assert "`out`" in str(error) or "inside" in str(error) or "within" in str(error)
    else:
        assert cdkernels.train("dgd", out=data / "run", resume=True).history


def test_a_run_resumes_after_its_first_weights_have_moved(tmp_path):
    """The checkpoint has every weight. Yet the old path is opened, and the new one is refused."""
    data = people(tmp_path / "people", shots=12)
    brief = BRIEF | {"target": data, "batch_size": 8, "k1": 8}
    cdkernels.train("cluster-contrast", out=tmp_path / "first", **brief)
    cdkernels.train("cluster-contrast", out=tmp_path / "run", weights=tmp_path / "first", **brief)
    moved = (tmp_path / "first").rename(tmp_path / "archived")

    resume = {"out": tmp_path / "run", "resume": True, "epochs": 2}
    try:
        result = cdkernels.train("cluster-contrast", **resume)
    except cdkernels.InputError:
        result = cdkernels.train("cluster-contrast", weights=moved, **resume)
    assert len(result.history) == 2


def test_weights_imagenet_is_not_taken_for_a_folder_of_that_name(tmp_path, monkeypatch):
    """The paper recipe's default. Beside a copy of ImageNet, it looks for imagenet/checkpoint.pt."""
    import timm
    import torchvision

    monkeypatch.setattr(timm, "create_model", lambda *_, **__: torchvision.models.resnet18())
    data = people(tmp_path / "people", shots=12)
    (tmp_path / "imagenet" / "train").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    settings = {"arch": "resnet18", "weights": "imagenet", "batch_size": 8, "k1": 8}
    assert cdkernels.train("cluster-contrast", target=data, out="run", **settings, **BRIEF).history


@pytest.mark.parametrize(("first", "added"), [("jstl", "individually"), ("individually", "jstl")])
def test_adding_a_pipeline_keeps_the_runs_model_and_results(first, added, tmp_path):
    data = scored_people(tmp_path / "people")
    cdkernels.train("dgd", domain=data, out=tmp_path / "run", pipeline=first, **BRIEF)
    before = cdkernels.load(tmp_path / "run").embed(data)[1]

    cdkernels.train("dgd", out=tmp_path / "run", resume=True, pipeline=added)
    results = json.loads((tmp_path / "run" / "results.json").read_text())
    is_same_model = np.allclose(cdkernels.load(tmp_path / "run").embed(data)[1], before, atol=1e-5)
    assert (set(results), is_same_model) == ({"jstl", "individually"}, True)


def test_decoded_images_are_private_in_a_cache_folder_that_exists(tmp_path):
    """Only a folder that the run makes is private. In a shared one, anyone can read every image."""
    data = people(tmp_path / "people")
    data.chmod(0o700)
    (scratch := tmp_path / "scratch").mkdir()
    scratch.chmod(0o1777)
    mask = os.umask(0o022)
    try:
        cdkernels.train(
            "dgd", domain=data, out=tmp_path / "run", pipeline="jstl", cache=scratch, **BRIEF
        )
    finally:
        os.umask(mask)
    files = list(scratch.glob("*.pixels"))
    assert [stat.filemode(f.stat().st_mode) for f in files if f.stat().st_mode & 0o044] == []


def test_cache_none_does_not_write_the_images_to_a_folder_named_none(tmp_path, monkeypatch):
    """`--weights none` means no weights. `--cache none` stores every image in ./none."""
    data = people(tmp_path / "people")
    monkeypatch.chdir(tmp_path)
    brief = "--pipeline", "jstl", "--epochs", 1, "--iters", 2, "--no-tensorboard"
    status, _, err = call(
        "train", "dgd", "--domain", data, "--out", "run", "--cache", "none", *brief
    )
    assert not (tmp_path / "none").exists()
    assert status == 0 or "off" in err


def test_a_runs_checkpoint_file_gives_its_normalisation(tmp_path):
    options = {"data": scored_people(tmp_path / "people"), "arch": "resnet18", **BRIEF}
    cdkernels.train("supervised", out=tmp_path / "a", normalization="caffe", **options)
    cdkernels.train(
        "supervised", out=tmp_path / "b", weights=tmp_path / "a" / "checkpoint.pt", **options
    )
    assert json.loads((tmp_path / "b" / "settings.json").read_text())["normalization"] == "caffe"


def test_flags_that_hold_a_path_and_levels_up_to_1(tmp_path):
    flags, levels = argparse.Namespace(out=tmp_path), torch.tensor([0.5, 0.25, 0.125])
    torch.save(
        {"args": flags, "model": {"pixel_mean": levels, "pixel_std": levels}}, tmp_path / "w.pth"
    )
    assert first_levels(str(tmp_path / "w.pth"), "resnet18")["std"] == (0.5, 0.25, 0.125)


def test_a_position_grid_of_another_shape_and_the_same_length_is_refused():
    with pytest.raises(cdkernels.InputError, match="as many patches"):
        probed_trunk("test_vit", (320, 80), {})


def test_a_cache_limit_that_is_no_number_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("CDKERNELS_CACHE_GIB", "10G")
    with pytest.raises(cdkernels.InputError, match="CDKERNELS_CACHE_GIB"):
        cdkernels.train(
            "supervised", data=people(tmp_path / "people"), out=tmp_path / "run", **BRIEF
        )


def test_a_dgd_run_gives_its_trunk_to_a_network_named_with_the_idm_suffix(tmp_path):
    options = {"arch": "resnet18", "pipeline": "jstl", **BRIEF}
    run = cdkernels.train("dgd", domain=people(tmp_path / "people"), out=tmp_path / "a", **options)
    network = first_network(
        lambda weights: create("resnet18_idm", 4, weights=weights), str(run.folder), "resnet18_idm"
    )
    assert torch.equal(network.conv.conv1.weight, run.load().network.trunk.conv.conv1.weight.cpu())


def test_another_methods_run_gives_its_trunk(tmp_path):
    data, options = people(tmp_path / "people"), {"arch": "resnet18", **BRIEF}
    first = cdkernels.train("supervised", data=data, out=tmp_path / "a", **options).load()
    network = first_network(
        lambda weights: DgdNetwork("resnet18", 4, 16, 16, False, weights=weights),
        str(tmp_path / "a"),
        "resnet18",
    )
    stems = [
        next(m for m in n.modules() if isinstance(m, torch.nn.Conv2d))
        for n in (first.network, network)
    ]
    assert torch.equal(stems[0].weight, stems[1].weight)


@pytest.mark.parametrize("exported", [False, True])
def test_a_run_of_a_timm_network_gives_its_trunk_and_its_input(exported, tmp_path):
    options = {"data": people(tmp_path / "people"), **BRIEF}
    own = {"arch": "timm/test_efficientnet", "normalization": "per-image"}
    first = cdkernels.train("supervised", out=tmp_path / "a", **options | own).load()
    first.export(tmp_path / "a.pt")
    weights = str(tmp_path / ("a.pt" if exported else "a"))
    assert first_levels(weights, own["arch"])["normalization"] == "per-image"
    assert first_shape(weights, None)["arch"] == own["arch"]
    network = first_network(
        lambda weights: DgdNetwork(own["arch"], 4, 32, 32, False, weights), weights, own["arch"]
    )
    assert_identical(network.trunk.state_dict(), first.network.trunk.state_dict())


def test_a_run_whose_target_can_no_longer_be_scored_resumes(tmp_path, capsys):
    source = numbered_folders(tmp_path / "source", ["0", "1"])
    for split in ("train", "test"):
        numbered_folders(tmp_path / "target" / split, ["0", "1"])
    options = {"source": source, "target": tmp_path / "target", "out": tmp_path / "run", **BRIEF}
    options |= {"source_epochs": 0, "batch_size": 4, "bank": "mean"}
    cdkernels.train("agra", **options)
    shutil.rmtree(tmp_path / "target" / "test")
    numbered_folders(tmp_path / "target" / "test", ["7", "8"])
    cdkernels.train("agra", **options | {"epochs": 2}, resume=True)
    assert "goes on without those scores" in capsys.readouterr().err


def test_a_run_resumes_with_its_folder_and_cache_beside_the_one_folder_of_its_data(tmp_path):
    people(tmp_path / "people")
    settings = {"domain": tmp_path, "pipeline": "jstl", "cache": str(tmp_path / "cache"), **BRIEF}
    cdkernels.train("dgd", out=tmp_path / "runs" / "first", **settings)
    assert cdkernels.train("dgd", out=tmp_path / "runs" / "first", resume=True).history


def test_the_cache_drops_what_a_killed_run_left_unfinished(tmp_path, monkeypatch):
    (cache := tmp_path / "cache").mkdir()
    (left := cache / f"{'0' * 32}.pixels.partial").write_bytes(bytes(2**20))
    monkeypatch.setenv("CDKERNELS_CACHE_GIB", str(2**-10))
    data = people(tmp_path / "people")
    cdkernels.train(
        "dgd", domain=data, out=tmp_path / "run", pipeline="jstl", cache=str(cache), **BRIEF
    )
    assert not left.exists()


def test_a_runs_position_grid_is_not_taken_for_a_turned_one(tmp_path):
    common = {
        "data": people(tmp_path / "people"),
        "arch": "timm/test_vit",
        "batch_size": 8,
        **BRIEF,
    }
    cdkernels.train("supervised", out=tmp_path / "a", height=64, width=32, **common)
    for weights in (tmp_path / "a", tmp_path / "a" / "checkpoint.pt"):
        with pytest.raises(cdkernels.InputError, match="grid for images of 64 x 32"):
            cdkernels.train(
                "supervised", out=tmp_path / "b", weights=weights, height=32, width=64, **common
            )


def test_register_tokens_are_not_dropped_as_a_head():
    weights = probed_trunk("test_vit", (160, 160), None)[0].state_dict()
    with pytest.raises(cdkernels.InputError, match="register_tokens is not part of it"):
        probed_trunk("test_vit", (160, 160), weights | {"register_tokens": torch.ones(1, 4, 64)})


@pytest.mark.parametrize("pipeline", ["individually", "ft-jstl"])
def test_a_pipeline_for_one_domain_trains_without_a_test_set(pipeline, tmp_path):
    data = people(tmp_path / "people")
    result = cdkernels.train("dgd", domain=data, out=tmp_path / "run", pipeline=pipeline, **BRIEF)
    assert len(result.load().embed(data)[0]) == 40


def test_a_mean_in_levels_up_to_255_is_refused(tmp_path):
    with pytest.raises(cdkernels.InputError, match="by 255"):
        cdkernels.train(
            "supervised", data=people(tmp_path), out=tmp_path / "run", mean=(124, 116, 104)
        )


@pytest.mark.parametrize("weights", ["first", "first/checkpoint.pt"])
def test_a_run_on_small_images_gives_its_input_size(tmp_path, weights):
    data = people(tmp_path / "people")
    cdkernels.train("supervised", data=data, out=tmp_path / "first", height=64, width=16, **BRIEF)
    cdkernels.train(
        "supervised", data=data, out=tmp_path / "next", weights=tmp_path / weights, **BRIEF
    )
    settings = json.loads((tmp_path / "next/settings.json").read_text())
    assert (settings["height"], settings["width"]) == (64, 16)


def test_dgd_compares_its_own_model_with_its_start(tmp_path, capsys):
    domains = [scored_people(tmp_path / name) for name in "ab"]
    result = cdkernels.train("dgd", domain=domains, out=tmp_path / "run", pipeline="all", **BRIEF)
    line = next(line for line in capsys.readouterr().err.splitlines() if "-> trained" in line)
    for name, own in result.scores["pipelines"]["jstl+dgd"].items():
        assert re.search(rf"{name}/mAP \S+ -> {own['mAP']:.1%}", line)


def test_dgd_gives_each_domain_a_name_of_its_own(tmp_path):
    domains = [scored_people(tmp_path / name) for name in ("x/d", "y/d", "d-1")]
    result = cdkernels.train(
        "dgd", domain=domains, out=tmp_path / "run", pipeline="individually", **BRIEF
    )
    assert len(result.scores["pipelines"]["individually"]) == 3


def test_dgds_resnet_is_exported_under_torchvisions_keys(tmp_path):
    options = {"arch": "resnet18", "weights": "none", "pipeline": "jstl", **BRIEF}
    result = cdkernels.train(
        "dgd", domain=people(tmp_path / "people"), out=tmp_path / "run", **options
    )
    result.load().export(tmp_path / "model.pt")
    loaded = torchvision.models.resnet18().load_state_dict(
        torch.load(tmp_path / "model.pt"), strict=False
    )
    assert loaded.missing_keys == ["fc.weight", "fc.bias"]


def test_a_run_that_stops_at_once_reports_the_model_that_it_keeps(tmp_path):
    data = scored_people(tmp_path / "people")
    options = {"eps": "auto", "batch_size": 128, **BRIEF}
    result = cdkernels.train("cluster-contrast", target=data, out=tmp_path / "run", **options)
    assert result.scores["mAP"] == pytest.approx(result.load().evaluate(data)["mAP"])


def test_classes_take_any_batch_size(tmp_path):
    options = {"data": people(tmp_path / "people"), "batch_size": 10, **BRIEF}
    assert cdkernels.train("supervised", out=tmp_path / "run", task="classes", **options).history
    with pytest.raises(cdkernels.InputError, match="not a multiple"):
        cdkernels.train("supervised", out=tmp_path / "other", task="identities", **options)
