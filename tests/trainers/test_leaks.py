"""A run does not train on the images that it is scored on."""

import json
import shutil

import pytest
from support.people import people, picture, scored_people
from support.runs import call, history

from cdkernels.data import read_domain
from cdkernels.trainers import leaks

BRIEF = "--epochs", 1, "--iters", 1, "--no-tensorboard", "--workers", 0


def supervised(data, out, *flags):
    status, _, err = call("train", "supervised", "--data", data, "--out", out, *BRIEF, *flags)
    assert status == 0, err
    return err


def trained_on(run, setting="data"):
    return json.loads((run / "settings.json").read_text())["data"][setting][0]["splits"]["train"]


def with_copy(data, split):
    shutil.copy(next((data / split / "person1").iterdir()), data / "train/person1/copy.png")
    return data


@pytest.mark.parametrize("split", ["query", "test", "val"])
def test_a_copy_of_a_test_image_changes_nothing(split, tmp_path):
    data = scored_people(tmp_path / "data")
    if split != "query":
        shutil.rmtree(data / "gallery")
        (data / "query").rename(data / split)
    supervised(data, tmp_path / "clean")
    err = supervised(with_copy(data, split), tmp_path / "run")
    assert (
        "1 training images, such as" in err and "copy.png, are test images too, and are not" in err
    )
    assert history(tmp_path / "run") == history(tmp_path / "clean")
    assert "are not trained on" in supervised(data, tmp_path / "run", "--resume", "--epochs", 2)


def test_a_source_does_not_train_on_the_targets_queries(tmp_path):
    target, source = scored_people(tmp_path / "target"), people(tmp_path / "source", shots=9)
    clean = read_domain(source).split("train").digest()
    picture(source / "person0/9.png", 0, shot=9)
    flags = "--source", source, "--target", target, "--out", tmp_path / "run", "--warmup-iters", 0
    status, _, err = call("train", "idm", *flags, *BRIEF, "--k1", 4, "--k2", 1, "--min-samples", 2)
    assert status == 0, err
    assert trained_on(tmp_path / "run", "source") == clean


def test_a_gallery_may_be_trained_on(tmp_path):
    data = with_copy(scored_people(tmp_path / "data"), "gallery")
    assert "test images too" not in supervised(data, tmp_path / "run")
    assert trained_on(tmp_path / "run") == read_domain(data).split("train").digest()


def test_a_run_that_began_with_the_copies_resumes_with_them(tmp_path, monkeypatch):
    data = with_copy(scored_people(tmp_path / "data"), "query")
    with monkeypatch.context() as patch:
        patch.setattr(leaks, "USERS_LAYOUTS", ())
        supervised(data, tmp_path / "run")
    assert "do not show" in supervised(data, tmp_path / "run", "--resume", "--epochs", 2)
    assert trained_on(tmp_path / "run") == read_domain(data).split("train").digest()


def test_a_set_that_is_its_own_test_keeps_its_images(tmp_path):
    shutil.copytree(people(tmp_path / "data/train"), tmp_path / "data/test")
    assert "40 training images" in (err := supervised(tmp_path / "data", tmp_path / "run"))
    assert "do not show" in err


def test_another_box_of_a_tested_photograph_is_trained_on(tmp_path):
    picture(tmp_path / "a.png", 0)
    rows = [f"a.png,{left},train,{left},0,16,16" for left in range(4)] + ["a.png,0,test,0,0,16,16"]
    (tmp_path / "m.csv").write_text("\n".join(["path,id,split,left,top,right,bottom", *rows]))
    domain = read_domain(tmp_path / "m.csv")
    kept = leaks.without_tested(domain, leaks.tested_digests([domain]), None)
    assert kept.split("train").boxes[:, 0].tolist() == [1, 2, 3]
