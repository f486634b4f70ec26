"""Inputs that default settings could get wrong. Each test asserts the right value or a clear refusal."""

import argparse
import contextlib
import csv
import io
import json
import os
import resource
import shutil
import signal
import stat

import numpy as np
import pytest
import torch
from PIL import Image

import cdkernels
from cdkernels.cli import main
from cdkernels.data import read_domain
from cdkernels.inference.evaluation import class_scores
from cdkernels.models.catalogue import create
from cdkernels.models.dgd import DgdNetwork
from cdkernels.models.trunks.timm_models import probed_trunk
from cdkernels.trainers.first_weights import first_levels, first_network

BRIEF = {"epochs": 1, "iters": 2, "tensorboard": False, "workers": 1}


@pytest.fixture(autouse=True)
def own_cache_and_seed(tmp_path, monkeypatch):
    monkeypatch.setenv("CDKERNELS_CACHE", str(tmp_path / "default-cache"))
    torch.manual_seed(0)


def call(*words):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main([str(word) for word in words])
    return status, out.getvalue(), err.getvalue()


def picture(file, person, shot=0):
    """Pictures of one person are alike, and unlike any other's."""
    look = np.random.default_rng(person).integers(30, 226, (4, 4, 3)).repeat(4, 0).repeat(4, 1)
    noise = np.random.default_rng([person, shot]).integers(-9, 10, look.shape)
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((look + noise).astype(np.uint8)).save(file)
    return file


def people(folder, count=4, shots=10):
    for person in range(count):
        for shot in range(shots):
            picture(folder / f"person{person}" / f"{shot}.png", person, shot)
    return folder


def scored_people(folder):
    for person in range(4):
        for shot, split in enumerate(["train"] * 9 + ["query", "gallery"]):
            picture(folder / split / f"person{person}" / f"{shot}.png", person, shot)
    return folder


def rows_of(file):
    return list(csv.DictReader(file.read_text().splitlines()))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("trained")
    data = people(root / "people")
    cdkernels.train("dgd", domain=data, out=root / "run", pipeline="jstl", cache="memory", **BRIEF)
    return root / "run"


@contextlib.contextmanager
def files_limited_to(size):
    """A write past that size fails, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


# Files of features


def test_cluster_does_not_give_a_row_the_path_of_another_folders_image(run, tmp_path):
    """Only the files' last names are compared, and each camera numbers its frames from 0."""
    cameras = ["cam1", "cam2", "cam10"]  # a folder lists cam10 before cam2
    lines = ["path,camera"]
    for person, camera in enumerate(cameras):
        for shot in range(8):
            picture(tmp_path / "crops" / camera / f"{shot}.png", person, shot)
            lines.append(f"{camera}/{shot}.png,{camera}")
    (manifest := tmp_path / "crops" / "cameras.csv").write_text("\n".join(lines))
    features, out = tmp_path / "f.npy", tmp_path / "labels.csv"
    assert call("embed", run, tmp_path / "crops", "--out", features)[0] == 0

    status, _, err = call("cluster", features, "--data", manifest, "--k1", 6, "--out", out)
    if status:
        assert "cam10" in err or "order" in err
    else:
        embedded = {row["row"]: row["path"] for row in rows_of(tmp_path / "f.names.csv")}
        assert {row["row"]: row["path"] for row in rows_of(out)} == embedded


def test_an_embed_that_fails_halfway_leaves_no_new_features_under_old_names(run, tmp_path):
    """The features are replaced before the names. Here the disk fills between the two."""
    deep = "/".join(["d" * 200] * 8)  # so that the names take more room than the features
    for person in range(4):
        picture(tmp_path / "monday" / f"person{person}.png", person)
        picture(tmp_path / "tuesday" / deep / f"{9 - person}-person{person}.png", person)
    gallery, out = tmp_path / "gallery.npy", tmp_path / "matches.csv"
    assert call("embed", run, tmp_path / "monday", "--out", gallery)[0] == 0
    with files_limited_to(gallery.stat().st_size + 500):
        assert call("embed", run, tmp_path / "tuesday", "--out", gallery)[0] == 1

    query = tmp_path / "monday" / "person0.png"
    status, _, err = call("search", run, query, "--gallery", gallery, "--top", 1, "--out", out)
    if status:
        assert "gallery" in err
    else:
        assert rows_of(out)[0]["match"].endswith("person0.png")


def test_search_does_not_draw_a_replaced_image_with_the_old_ones_similarity(run, tmp_path):
    """Only the names are compared, so the picture shows a stranger as a match of 1.000."""
    for person in range(4):
        picture(tmp_path / "crops" / f"{person}.png", person)
    query, gallery = picture(tmp_path / "wanted.png", 0), tmp_path / "gallery.npy"
    assert call("embed", run, tmp_path / "crops", "--out", gallery)[0] == 0
    picture(tmp_path / "crops" / "0.png", person=77)

    files = "--out", tmp_path / "matches.csv", "--plot", tmp_path / "matches.png"
    _, _, err = call("search", run, query, "--gallery", gallery, *files)
    assert "changed" in err


def test_search_does_not_draw_over_an_image_of_its_gallery(run, tmp_path):
    """An output that is the query is refused. One that is among the gallery's images is not."""
    files = [picture(tmp_path / "crops" / f"{person}.png", person) for person in range(4)]
    before = files[2].read_bytes()
    outputs = "--out", tmp_path / "matches.csv", "--plot", files[2]
    call("search", run, files[0], "--gallery", tmp_path / "crops", *outputs)
    assert files[2].read_bytes() == before


# Run folders and the cache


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


# Manifests


def test_a_class_column_does_not_take_the_place_of_an_identity_column(tmp_path):
    """Six vehicles are read as the two identities car and van, and would be scored as such."""
    lines = ["path,vehicle_id,class"]
    for row in range(12):
        picture(tmp_path / f"{row}.png", row // 2, row)
        lines.append(f"{row}.png,{row // 2},{'car' if row < 6 else 'van'}")
    (manifest := tmp_path / "vehicles.csv").write_text("\n".join(lines))

    status, out, err = call("inspect", manifest, "--json")
    if status or "warning" in err:
        assert "class" in err and "vehicle" in err
    else:
        assert json.loads(out)["splits"]["train"]["identities"] == 6


def test_negative_ids_other_than_junk_are_trained_on(tmp_path):
    """Only -1 is junk, and `inspect` counts six identities. Training drops three without a word."""
    hashes = [-1839201, 77120, -90417, 5512093, -4410, 310877]
    lines = ["path,id"]
    for row in range(48):
        picture(tmp_path / f"{row}.png", row % 6, row)
        lines.append(f"{row}.png,{hashes[row % 6]}")
    (manifest := tmp_path / "people.csv").write_text("\n".join(lines))

    brief = "--pipeline", "jstl", "--epochs", 1, "--iters", 2, "--no-tensorboard"
    status, _, err = call("train", "dgd", "--domain", manifest, "--out", tmp_path / "run", *brief)
    if status or "warning" in err:
        assert "negative" in err or "junk" in err
    else:
        weights = torch.load(tmp_path / "run" / "checkpoint.pt")["state_dict"]
        assert len(weights["fc8.weight"]) == 6


def test_the_manifest_behind_some_features_is_not_overwritten(run, tmp_path):
    names = [picture(tmp_path / f"{k}.png", k % 3, k).name for k in range(12)]
    (manifest := tmp_path / "m.csv").write_text(text := "\n".join(["path", *names]))
    assert call("embed", run, manifest, "--out", tmp_path / "f.npy")[0] == 0
    status, _, err = call("cluster", tmp_path / "f.npy", "--out", manifest)
    assert (status != 0, "would overwrite an input" in err, manifest.read_text()) == (
        True,
        True,
        text,
    )


def test_clusters_are_not_linked_into_their_own_data(run, tmp_path):
    data = people(tmp_path / "people")
    assert call("embed", run, data, "--out", tmp_path / "f.npy")[0] == 0
    err = call(
        "cluster", tmp_path / "f.npy", "--out", tmp_path / "c.csv", "--folders", data / "sorted"
    )[2]
    assert "each image twice" in err


def test_a_few_matches_across_cameras_do_not_stand_for_all_images(run, tmp_path):
    files = sorted(people(tmp_path, shots=3).rglob("*.png"))
    rows = [f"{file},{file.parent.name},{int(k == 0)}" for k, file in enumerate(files)]
    (tmp_path / "m.csv").write_text("\n".join(["path,id,camera", *rows]))
    assert "the queries are the 12 images" in call("evaluate", run, "--data", tmp_path / "m.csv")[2]


def numbered_folders(root, names):
    for person, name in enumerate(names):
        for shot in range(8):
            picture(root / name / f"{shot}.png", person, shot)
    return root


def test_clusters_with_outliers_train_as_identities(tmp_path):
    data = numbered_folders(tmp_path / "sorted", ["-1", "0", "1", "2"])
    model = cdkernels.train("supervised", data=data, out=tmp_path / "run", **BRIEF).load()
    with pytest.raises(cdkernels.InputError, match="has no classes"):
        model.predict(data)


def test_a_classifier_of_numbers_retrieves_new_people_and_guesses_no_expression(tmp_path):
    data = numbered_folders(tmp_path / "first", ["0", "1", "2"])
    model = cdkernels.train("supervised", data=data, out=tmp_path / "run", **BRIEF).load()
    assert "mAP" in model.evaluate(numbered_folders(tmp_path / "new", ["101", "102"]))
    with pytest.raises(cdkernels.InputError, match="bare numbers"):
        model.evaluate(numbered_folders(tmp_path / "faces", ["happy", "sad"]))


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


def test_embed_may_replace_its_own_files_among_the_images(run, tmp_path):
    command = "embed", run, people(tmp_path), "--out", tmp_path / "f.npy"
    assert [call(*command)[0] for _ in range(2)] == [0, 0]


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


def test_a_model_writes_over_neither_its_run_nor_its_data_from_python(run, tmp_path):
    model, data = cdkernels.load(run), scored_people(tmp_path / "people")
    for attempt in (
        lambda: model.export(run / "checkpoint.pt"),
        lambda: model.evaluate(data, plot=data / "query" / "person0" / "9.png"),
    ):
        with pytest.raises(cdkernels.InputError, match="would overwrite an input"):
            attempt()


def test_a_tilde_is_the_home_folder_in_every_path(run, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    shutil.copytree(run, home / "run")
    picture(home / "a.png", 0)
    (home / "m.csv").write_text("path\na.png\n")
    assert call("embed", "~/run", "~/m.csv", "--out=~/f.npy")[0] == 0
    cdkernels.load("~/run").export("~/weights.pt")
    assert {"f.npy", "weights.pt"} <= {file.name for file in home.iterdir()}
    words = "search", "~/run", "manifest:~/m.csv", "--gallery=~/f.npy", "--out", home / "m.csv"
    assert "would overwrite an input" in call(*words)[2]


def test_features_need_no_suffix_but_the_name_of_a_file(run, tmp_path):
    query, out = picture(tmp_path / "a.png", 0), tmp_path / "m.csv"
    assert call("embed", run, query, "--out", tmp_path / "features")[0] == 0
    assert call("search", run, query, "--gallery", tmp_path / "features", "--out", out)[0] == 0
    with pytest.raises(SystemExit):
        call("embed", run, query, "--out", ".")


def test_matches_say_which_box_of_a_photograph_they_mean(run, tmp_path):
    picture(tmp_path / "a.png", 0)
    (boxes := tmp_path / "boxes.csv").write_text("path,bbox\na.png,0 0 8 16\na.png,8 0 8 16\n")
    assert (
        call("search", run, boxes, "--gallery", boxes, "--top", 1, "--out", tmp_path / "m.csv")[0]
        == 0
    )
    pairs = [(row["query_row"], row["match_row"]) for row in rows_of(tmp_path / "m.csv")]
    assert pairs == [("0", "0"), ("1", "1")]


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


def recalibrate(network):
    network.train()(torch.randn(8, 3, 32, 32))
    network.eval()


def average_through_data(network):
    for parameter in network.parameters():
        parameter.data.lerp_(torch.randn_like(parameter), 0.05)


@pytest.mark.parametrize("change", [recalibrate, average_through_data])
def test_a_model_follows_its_network_and_then_refuses_its_old_gallery(change, run, tmp_path):
    query, gallery = picture(tmp_path / "a.png", 0), tmp_path / "gallery.npy"
    assert call("embed", run, query, "--out", gallery)[0] == 0
    used, fresh = cdkernels.load(run), cdkernels.load(run)
    used.search(query, gallery)
    for model in (used, fresh):
        torch.manual_seed(0)
        change(model.network)
    assert np.array_equal(used.embed(query)[1], fresh.embed(query)[1])
    with pytest.raises(cdkernels.InputError, match="another model"):
        used.search(query, gallery)


def test_a_query_does_not_match_its_own_copy(run, tmp_path):
    """Each identity's two pictures show two people, and the query's person is another identity's too."""
    for identity in range(2):
        picture(tmp_path / "query" / str(identity) / "a.png", identity)
        picture(tmp_path / "gallery" / str(identity) / "copy.png", identity)
        picture(tmp_path / "gallery" / str(identity) / "other.png", 1 - identity, shot=1)
    assert cdkernels.load(run).evaluate(tmp_path)["rank1"] == 0


def test_queries_that_train_are_pointed_out(tmp_path):
    for shot in range(2):
        picture(tmp_path / f"{shot}.png", 0, shot)
    (tmp_path / "m.csv").write_text("path,id,split\n0.png,a,train\n0.png,a,query\n1.png,a,gallery")
    assert "1 queries are training images" in call("inspect", tmp_path / "m.csv")[2]


def test_classes_that_nobody_has_do_not_lower_a_classifiers_means():
    labels, classes = np.array([1, 2]), "012"
    assert class_scores(labels, labels, classes, as_agra=False)["f1"] == 1


def test_clusters_of_boxes_read_back_as_boxes(run, tmp_path):
    picture(tmp_path / "a.png", 0)
    rows = (f"a.png,{k} 0.5 6 12" for k in range(10))
    (boxes := tmp_path / "boxes.csv").write_text("\n".join(["path,bbox", *rows]))
    assert call("embed", run, boxes, "--out", tmp_path / "f.npy")[0] == 0
    assert call("cluster", tmp_path / "f.npy", "--data", boxes, "--out", tmp_path / "c.csv")[0] == 0
    read_back, given = (
        read_domain(file).splits["train"].boxes for file in (tmp_path / "c.csv", boxes)
    )
    assert read_back.tolist() == given.tolist()


@pytest.mark.parametrize("pipeline", ["individually", "ft-jstl"])
def test_a_pipeline_for_one_domain_trains_without_a_test_set(pipeline, tmp_path):
    data = people(tmp_path / "people")
    result = cdkernels.train("dgd", domain=data, out=tmp_path / "run", pipeline=pipeline, **BRIEF)
    assert len(result.load().embed(data)[0]) == 40


def test_too_few_labels_are_refused_before_training(tmp_path):
    junk, classes, common = (
        tmp_path / "junk.csv",
        tmp_path / "classes",
        {"out": tmp_path / "run", **BRIEF},
    )
    for name in ("101", "102"):
        for shot in range(8):
            picture(classes / name / f"{shot}.png", int(name), shot)
    junk.write_text("path,id\nclasses/101/0.png,-1\nclasses/101/1.png,-1")
    with pytest.raises(cdkernels.InputError, match="two identities"):
        cdkernels.train("idm", source=junk, target=classes, **common)
    with pytest.raises(cdkernels.InputError, match="103 classes, 0 to 102"):
        cdkernels.train("agra", source=classes, target=classes, **common)


def test_a_mean_in_levels_up_to_255_is_refused(tmp_path):
    with pytest.raises(cdkernels.InputError, match="by 255"):
        cdkernels.train(
            "supervised", data=people(tmp_path), out=tmp_path / "run", mean=(124, 116, 104)
        )


def test_a_pil_image_that_cannot_be_read_is_named(run, tmp_path):
    with Image.open(picture(tmp_path / "a.png", 0)) as closed:
        pass
    for image in (closed, Image.new("RGB", (0, 9))):
        with pytest.raises(cdkernels.InputError, match="image 0: "):
            cdkernels.load(run).embed([image])
