"""Faces' classes, boxes and landmarks, as users really have them."""

import numpy as np
import pytest
import torch
from support.made_up import (
    QUICK,
    call,
    face,
    refused,
    save,
    succeed,
    told,
    train_face_model,
    trained_weights,
    write_faces,
    write_manifest,
)
from support.runs import read_rows

from cdkernels import InputError
from cdkernels.data import read_domain
from cdkernels.data.image_set import EXPRESSIONS

POINTS = np.array([[10, 11], [22, 11], [16, 18], [11, 24], [21, 24]])


@pytest.fixture(scope="module")
def face_run(tmp_path_factory):
    return train_face_model(tmp_path_factory.mktemp("faces"), "--source-iters 1")


def write_text(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)


def write_ck(root, folders, points="10 11 22 11 16 18 11 24 21 24"):
    for folder in folders:
        save(root / f"Train/CK+_Train_crop/{folder}/a.png", face(folder, 0))
        write_text(root / f"landmark_5/{folder}/a.txt", points)
    return root


def test_a_class_folder_goes_by_its_name_in_any_spelling(tmp_path, capsys):
    domain = read_domain(write_ck(tmp_path, ["Angry", "happy", "Surprised", "Contempt"]))
    assert [EXPRESSIONS[index] for index in domain.ids] == ["surprise", "happy", "angry"]
    assert "leaving out 1 images of classes other than" in capsys.readouterr().err


def test_five_x_above_five_y_are_refused(tmp_path):
    with pytest.raises(InputError, match="two rows of five"):
        read_domain(write_ck(tmp_path, ["Sad"], "10 22 16 11 21\n11 11 18 24 24\n"))


def test_a_manifest_of_68_landmarks_is_refused(tmp_path):
    save(tmp_path / "a.png", face("sad", 0))
    header = "path," + ",".join(f"x{point},y{point}" for point in range(1, 69))
    write_manifest(tmp_path / "faces.csv", [["a.png", *range(136)]], header)
    with pytest.raises(InputError, match="expected five landmarks"):
        read_domain(tmp_path / "faces.csv")


@pytest.mark.parametrize(("scale", "is_refused"), [(1, False), (1 / 32, True), (4, True)])
def test_landmarks_must_be_in_the_images_pixels(face_run, tmp_path, scale, is_refused):
    images, points = np.zeros((4, 32, 32), np.uint8), np.tile(POINTS * scale, (4, 1, 1))
    np.savez(tmp_path / "faces.npz", train_images=images, train_landmarks=points)
    outcome = call("predict", face_run, tmp_path / "faces.npz", "--out", tmp_path / "out.csv")
    assert refused(outcome, "each image's own pixels") == is_refused


def test_predictions_for_one_photograph_name_their_boxes(face_run, tmp_path):
    save(tmp_path / "a.png", face("sad", 0))
    rows = [["a.png", "0 0 16 20", "test"], ["a.png", "8 4 20 24", "train"]]
    write_manifest(tmp_path / "faces.csv", rows, "path,bbox,split")
    succeed("predict", face_run, tmp_path / "faces.csv", "--out", tmp_path / "out.csv")
    assert {row["bbox"] for row in read_rows(tmp_path / "out.csv")} == {"0 0 16 20", "8 4 20 24"}


def train_briefly(source, target, out, *flags):
    brief = f"{QUICK} --arm source-only --batch-size 14 --source-iters 1".split()
    return call(
        "train", "agra", "--source", source, "--target", target, "--out", out, *brief, *flags
    )


@pytest.mark.parametrize("last", ["neutral", "contempt"])
def test_a_classifier_is_kept_only_for_the_same_classes(face_run, tmp_path, last):
    source = write_faces(tmp_path / "faces", [*EXPRESSIONS[:-1], last], shots=4)
    slowly = "--weights", face_run, "--lr", 1e-12, "--source-lr", 1e-12, "--seed", 5
    assert train_briefly(source, source, tmp_path / "run", *slowly)[0] == 0
    before, after = (trained_weights(run)["fc.weight"] for run in (face_run, tmp_path / "run"))
    assert torch.allclose(before, after, atol=1e-6) == (last == "neutral")


def test_a_run_of_seven_classes_starts_one_of_three(face_run, tmp_path):
    source = write_faces(tmp_path / "faces", "abc", EXPRESSIONS[:3], shots=6)
    assert train_briefly(source, source, tmp_path / "run", "--weights", face_run)[0] == 0
    assert len(trained_weights(tmp_path / "run")["fc.weight"]) == 3


def test_a_source_numbered_from_one_has_no_class_zero(tmp_path):
    source = write_faces(tmp_path / "source", "1234567", shots=4)
    for split in ("train", "test"):
        write_faces(tmp_path / "target" / split, "0123456")
    assert told(
        train_briefly(source, tmp_path / "target", tmp_path / "run"), "no training image of 0"
    )
