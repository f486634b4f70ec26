import os
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from support import real_data
from support.runs import call, failure, read_rows

from cdkernels.data import read_domain

cv2 = pytest.importorskip("cv2")


def find_the_white_square(canvas):
    """In the network's place: the square is the face, and its corner every landmark."""
    rows, columns = np.nonzero(canvas[..., 0] > 127)
    if not len(rows):
        return 1, None
    corner = [columns.min(), rows.min()]
    face = [*corner, np.ptp(columns) + 1, np.ptp(rows) + 1, *corner * 5, 0.9]
    return 1, np.array([[0, 0, 1, 1, *[0] * 11], face], np.float32)


def test_the_manifest_keeps_classes_and_splits_and_lists_the_rest(tmp_path, monkeypatch):
    network = SimpleNamespace(detect=find_the_white_square)
    monkeypatch.setattr(cv2, "FaceDetectorYN", SimpleNamespace(create=lambda *_: network))
    for name, colour in {
        "train/sad/a.png": "white",
        "test/happy/b.png": "white",
        "test/sad/c.png": "black",
    }.items():
        (file := tmp_path / "=faces" / name).parent.mkdir(parents=True)
        (picture := Image.new("RGB", (1024, 512))).paste(colour, (400, 100, 600, 400))
        picture.save(file)
    (model := tmp_path / "model.onnx").touch()
    status, _, err = call(
        "landmarks", tmp_path / "=faces", "--out", tmp_path / "m.csv", "--detector", model
    )
    assert (status, "no face in 1 images" in err) == (0, True)
    assert read_rows(tmp_path / "m.no-face.csv") == [{"path": "./=faces/test/sad/c.png"}]
    domain = read_domain(tmp_path / "m.csv")
    for split, name in (("train", "sad"), ("test", "happy")):
        part = domain.splits[split]
        assert [domain.id_names[number] for number in part.ids] == [name]
        assert part.boxes.tolist() == [[400, 100, 600, 400]]
        assert part.landmarks.tolist() == [[[400, 100]] * 5]


def test_each_box_of_a_photograph_gets_its_own_face(tmp_path, monkeypatch):
    network = SimpleNamespace(detect=find_the_white_square)
    monkeypatch.setattr(cv2, "FaceDetectorYN", SimpleNamespace(create=lambda *_: network))
    picture, faces = Image.new("RGB", (512, 300)), [[40, 60, 200, 220], [300, 80, 380, 160]]
    for face in faces:
        picture.paste("white", face)
    picture.save(tmp_path / "two.png")
    (boxes := tmp_path / "boxes.csv").write_text(
        "path,bbox\ntwo.png,0 20 256 256\ntwo.png,256 20 256 256"
    )
    (model := tmp_path / "model.onnx").touch()
    assert call("landmarks", boxes, "--out", tmp_path / "m.csv", "--detector", model)[0] == 0
    assert read_domain(tmp_path / "m.csv").splits["train"].boxes.tolist() == faces


def test_a_file_that_is_no_model(tmp_path):
    Image.new("RGB", (8, 8)).save(image := tmp_path / "a.png")
    assert "not a YuNet model" in failure(
        "landmarks", image, "--out", tmp_path / "m.csv", "--detector", image
    )


def test_real_faces_get_the_landmarks_that_another_detector_gave(tmp_path):
    if not (model := os.environ.get("CDKERNELS_TEST_YUNET")):
        pytest.skip("set CDKERNELS_TEST_YUNET to YuNet's .onnx file")
    with np.load(real_data("classification/expression_london.npz")) as archive:
        images, want = archive["test_images"], archive["test_landmarks"]
    (tmp_path / "faces").mkdir()
    for row, image in enumerate(images):
        Image.fromarray(image).save(tmp_path / "faces" / f"{row:03}.png")
    assert (
        call("landmarks", tmp_path / "faces", "--out", tmp_path / "m.csv", "--detector", model)[0]
        == 0
    )
    got = read_domain(tmp_path / "m.csv").splits["train"].landmarks
    assert np.linalg.norm(got - want, axis=2).mean() < 4  # pixels, of 112
