"""Which labels train, and how they are scored."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from support.people import BRIEF, numbered_folders, people, picture
from support.runs import call

import cdkernels
from cdkernels.data.faces.classes import relabelled
from cdkernels.data.image_set import Domain, ImageSet
from cdkernels.inference.evaluation import class_scores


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


def test_a_few_matches_across_cameras_do_not_stand_for_all_images(run, tmp_path):
    files = sorted(people(tmp_path, shots=3).rglob("*.png"))
    rows = [f"{file},{file.parent.name},{int(k == 0)}" for k, file in enumerate(files)]
    (tmp_path / "m.csv").write_text("\n".join(["path,id,camera", *rows]))
    assert "the queries are the 12 images" in call("evaluate", run, "--data", tmp_path / "m.csv")[2]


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
    assert "1 test images are training images" in call("inspect", tmp_path / "m.csv")[2]


def test_one_test_identity_is_not_scored(run, tmp_path):
    with pytest.raises(cdkernels.InputError, match="every match would be right"):
        cdkernels.load(run).evaluate(f"folders:{people(tmp_path / 'test', count=1).parent}")


@pytest.mark.parametrize("names", [["5", "10", "500"], ["car", "van"]])
def test_a_classifier_has_the_classes_that_it_trains_on(names, tmp_path):
    numbered_folders(tmp_path / "data/train", names)
    numbered_folders(tmp_path / "data/test", [*names, "7", "unknown"])
    command = "train", "supervised", "--data", tmp_path / "data", "--out", tmp_path / "run"
    status, _, err = call(*command, "--task", "classes", "--epochs", 1, "--iters", 1)
    assert (status, "lack 7" in err, "8 test images are labelled unknown" in err) == (0, True, True)
    assert list(cdkernels.load(tmp_path / "run")._loaded.classes) == names


def test_a_split_that_stands_in_for_another_keeps_its_own_name(run, tmp_path):
    people(tmp_path / "train")
    people(tmp_path / "val", count=2)
    assert len(cdkernels.load(run).embed(tmp_path, split="val")[0]) == 20


def test_classes_that_nobody_has_do_not_lower_a_classifiers_means():
    labels, classes = np.array([1, 2]), "012"
    assert class_scores(labels, labels, classes, as_agra=False)["f1"] == 1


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


def test_a_set_whose_queries_find_only_themselves_trains_without_scores(tmp_path):
    people(tmp_path / "data" / "train")
    for split in ("query", "gallery"):
        picture(tmp_path / "data" / split / "ann" / "a.png", 9)
    result = cdkernels.train(
        "dgd", domain=tmp_path / "data", out=tmp_path / "run", pipeline="jstl", **BRIEF
    )
    assert (len(result.history), result.scores) == (1, {})


def test_a_run_does_not_resume_with_its_numbers_in_another_order(tmp_path):
    data, common = (
        numbered_folders(tmp_path / "faces", ["0", "1"]),
        {"out": tmp_path / "run", **BRIEF},
    )
    cdkernels.train("supervised", data=f"agra:{data}", **common)
    with pytest.raises(cdkernels.InputError, match="other data"):
        cdkernels.train("supervised", data=f"fer2013:{data}", resume=True, **common)


def test_a_folders_name_gives_no_order_to_numbers_that_are_not_that_sets():
    faces = Domain(
        Path("faces"), {"test": ImageSet(np.zeros((1, 4, 4)), np.array([0]))}, ("happy",)
    )
    with pytest.raises(cdkernels.InputError, match="bare numbers"):
        relabelled(faces, "test", list("0123456"), "RAF-DB")
    assert relabelled(faces, "test", list("01234567"), "RAF-DB").ids.tolist() == [4]
