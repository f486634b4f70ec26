"""Data as people really have it, through the command line. A plain manifest is the oracle."""

import re

import numpy as np
import pytest
from PIL import Image
from support.made_up import (
    EXPRESSIONS,
    call,
    face,
    features,
    idm_command,
    pattern,
    person,
    refused,
    save,
    scores,
    succeed,
    told,
    train_face_model,
    train_person_model,
    trained_weights,
    write_faces,
    write_manifest,
    write_people,
    write_plain_people,
)
from torch.optim.optimizer import register_optimizer_step_post_hook

FER2013 = ("angry", "disgust", "fear", "happy", "sad", "surprise", "neutral")
AFFECTNET = ("neutral", "happy", "sad", "surprise", "fear", "disgust", "angry")
MARKET_FOLDERS = ("bounding_box_train", "query", "bounding_box_test")
IN_IDENTITY_FOLDERS = "{id:04}/{id:04}_c{camera}s1_{shot:06}_00.jpg"
VERI_FOLDERS = ("image_train", "image_query", "image_test")
VERI_NAME = "{id:04}_c{camera:03}_{shot:08}_0.jpg"


@pytest.fixture(scope="module")
def person_model(tmp_path_factory):
    return train_person_model(tmp_path_factory.mktemp("person"))


@pytest.fixture(scope="module")
def face_model(tmp_path_factory):
    """A classifier that gets every made-up face right."""
    run = train_face_model(tmp_path_factory.mktemp("face"), "--source-iters 60 --no-local")
    assert scores(run, run.with_name("faces"))["accuracy"] == 1
    return run


def assert_same_ranking(run, data, rows):
    want = scores(run, write_manifest(data.parent / "truth.csv", rows))
    assert scores(run, data)["mAP"] == pytest.approx(want["mAP"])


def assert_six_identities(source, tmp_path, or_refusal=None):
    """The classifier must be as large as for six identities in a folder each."""
    plain = write_plain_people(tmp_path / "plain")
    outcome = call(*idm_command(source, plain, tmp_path / "got"))
    if or_refusal and refused(outcome, or_refusal):
        return
    assert outcome[0] == 0, outcome[2]
    succeed(*idm_command(plain, plain, tmp_path / "want"))
    got, want = (len(trained_weights(tmp_path / r)["classifier.weight"]) for r in ("got", "want"))
    identities = 6 + got - want
    assert identities == 6


# Expression sets


@pytest.mark.parametrize(
    ("name", "first", "order"),
    [("fer2013", 0, FER2013), ("AffectNet", 0, AFFECTNET), ("raf-db", 1, EXPRESSIONS)],
    ids=["fer2013", "affectnet", "raf-db"],
)
def test_numbered_class_folders_are_not_misread(name, first, order, face_model, tmp_path):
    write_faces(tmp_path / name / "test", range(first, first + 7), order)
    assert scores(face_model, tmp_path / name)["accuracy"] == 1


def test_numbered_class_folders_with_no_other_clue(face_model, tmp_path):
    write_faces(tmp_path / "faces/test", range(7), FER2013)
    assert told(call("evaluate", face_model, "--data", tmp_path / "faces"), "order|number")
    assert scores(face_model, f"fer2013:{tmp_path / 'faces'}")["accuracy"] == 1


def test_a_valid_folder_stands_in_for_test(face_model, tmp_path):
    write_faces(tmp_path / "faces/train", expressions=EXPRESSIONS[::-1])  # must not be scored
    write_faces(tmp_path / "faces/valid")
    assert scores(face_model, tmp_path / "faces")["accuracy"] == 1


def write_raf_list(basic):
    """Returns (name without suffix, expression) for each line."""
    forms = "train_{:05}", "test_{:04}"
    lines = [(form.format(label), label) for form in forms for label in range(1, 8)]
    (basic / "EmoLabel").mkdir(parents=True)
    text = "".join(f"{name}.jpg {label}\n" for name, label in lines)
    (basic / "EmoLabel/list_patition_label.txt").write_text(text)
    return [(name, EXPRESSIONS[label - 1]) for name, label in lines]


def test_official_raf_db_with_its_boxes_and_landmarks(face_model, tmp_path):
    basic, rows = tmp_path / "RAF-DB/basic", []
    box, points = (20, 8, 52, 40), [(27, 16), (45, 17), (35, 25), (29, 35), (44, 34)]
    for name, expression in write_raf_list(basic):
        scene = pattern(name, side=64)
        scene[8:40, 20:52] = face(expression, 0)
        file = save(basic / f"Image/original/{name}.jpg", scene)
        marks = "".join(f"{x:.3f}\t{y:.3f}\n" for x, y in points) + "2\n0\n1\n"
        for note, text in (
            (f"boundingbox/{name}_boundingbox.txt", "".join(f"{side:.6f} " for side in box)),
            (f"manual/{name}_manu_attri.txt", marks),
        ):
            (basic / "Annotation" / note).parent.mkdir(parents=True, exist_ok=True)
            (basic / "Annotation" / note).write_text(text)
        rows.append((file, expression, name.split("_")[0], *box, *np.ravel(points)))
    header = "path,id,split,left,top,right,bottom,x1,y1,x2,y2,x3,y3,x4,y4,x5,y5"
    both = basic.parent, write_manifest(tmp_path / "truth.csv", rows, header)
    with_landmarks = train_face_model(tmp_path, "--source-iters 1")
    got, want = (features(with_landmarks, data, "--split", "test") for data in both)
    np.testing.assert_allclose(got, want, atol=1e-4)
    assert scores(face_model, both[0])["accuracy"] == scores(face_model, both[1])["accuracy"]


def test_official_raf_db_with_only_its_aligned_faces(face_model, tmp_path):
    basic = tmp_path / "RAF-DB/basic"
    for name, expression in write_raf_list(basic):
        save(basic / f"Image/aligned/{name}_aligned.jpg", face(expression, 0, side=100))
    assert scores(face_model, basic.parent)["accuracy"] == 1


def test_fer2013_csv(face_model, tmp_path):
    rows = [
        (label, " ".join(map(str, (255 * face(name, shot, side=48)).astype(int).flat)), usage)
        for shot, usage in enumerate(("Training", "PublicTest", "PrivateTest"))
        for label, name in enumerate(FER2013)
    ]
    file = write_manifest(tmp_path / "fer2013.csv", rows, "emotion,pixels,Usage")
    assert scores(face_model, file)["accuracy"] == 1


# Re-identification sets


def test_market_in_identity_folders_keeps_its_cameras(person_model, tmp_path):
    rows = write_people(tmp_path / "market", IN_IDENTITY_FOLDERS)
    assert_same_ranking(person_model, tmp_path / "market", rows)


def test_market_in_identity_folders_drops_junk(person_model, tmp_path):
    root, rows = tmp_path / "market", []
    for identity in range(1, 7):  # no match shares its query's camera, so only junk can matter
        for split, camera in (("query", 1), ("gallery", 2)):
            file = root / split / IN_IDENTITY_FOLDERS.format(id=identity, camera=camera, shot=0)
            rows.append((save(file, person(identity, camera, 0)), identity, camera, split))
        save(root / f"gallery/-1/-1_c3s1_{identity:06}_00.jpg", person(identity, 1, 1))
    assert_same_ranking(person_model, root, rows)


def test_market_in_identity_folders_beside_train_all_and_multi_query(person_model, tmp_path):
    rows = write_people(tmp_path / "pytorch", IN_IDENTITY_FOLDERS)
    write_people(tmp_path / "pytorch", IN_IDENTITY_FOLDERS, ("train_all", "multi-query"))
    write_people(tmp_path / "pytorch", IN_IDENTITY_FOLDERS, ["val"], cameras=[3])
    assert_same_ranking(person_model, tmp_path / "pytorch", rows)


def test_veri_trains_on_its_vehicles(tmp_path):
    write_people(tmp_path / "VeRi", VERI_NAME, VERI_FOLDERS)
    assert_six_identities(tmp_path / "VeRi", tmp_path)


def test_veri_is_scored_with_all_digits_of_its_cameras(person_model, tmp_path):
    rows = write_people(tmp_path / "VeRi", VERI_NAME, VERI_FOLDERS, cameras=(2, 12))
    assert_same_ranking(person_model, tmp_path / "VeRi", rows)


def test_the_two_editions_of_cuhk03_np_are_not_identities(tmp_path):
    for edition in ("detected", "labeled"):
        root = tmp_path / "cuhk03-np" / edition
        write_people(root, "{id:04}_c{camera}_{shot}.png", MARKET_FOLDERS)
    assert_six_identities(tmp_path / "cuhk03-np", tmp_path, or_refusal="detected.*labeled")


def test_the_folder_that_occluded_duke_was_unpacked_in(tmp_path):
    root = tmp_path / "data/Occluded_Duke"
    write_people(root, "{id:04}_c{camera}_f{shot:07}.jpg", MARKET_FOLDERS)
    assert_six_identities(tmp_path / "data", tmp_path)


def test_msmt17_v2_without_its_lists(tmp_path):
    name = "{id:04}/{id:04}_{shot:03}_{camera:02}_0303morning_0001_0.jpg"
    write_people(tmp_path / "MSMT17_V2", name, ("mask_train_v2", "mask_test_v2"))
    assert_six_identities(tmp_path / "MSMT17_V2", tmp_path, or_refusal=r"list_\S*txt")


def test_training_first_says_how_many_images_and_identities_it_found(tmp_path):
    write_people(tmp_path / "source", "{id}/{camera}-{shot}.png", ["."], identities=13)
    target = write_plain_people(tmp_path / "target")
    status, _, err = call(*idm_command(tmp_path / "source", target, tmp_path / "run"))
    assert status == 0, err
    before_the_first_epoch = err.split("1/1")[0]
    assert {"52", "13", "24"} <= set(re.findall(r"\d+", before_the_first_epoch))


def test_a_target_with_one_camera_does_not_fail_after_training_began(tmp_path):
    rows = write_people(tmp_path / "images", "{id}-{shot}.png", cameras=[1])
    target, steps = write_manifest(tmp_path / "target.csv", rows), []
    command = idm_command(write_plain_people(tmp_path / "source"), target, tmp_path / "run")
    with register_optimizer_step_post_hook(lambda *_: steps.append(1)):
        status, _, err = call(*command)
    assert "camera" in err
    assert status == 0 or not steps, f"refused after training began: {err}"


# Manifests


def test_a_manifest_whose_id_column_is_identity(person_model, tmp_path):
    rows = write_people(tmp_path / "images", "{id}-{camera}-{shot}.png")
    file = write_manifest(tmp_path / "metadata.csv", rows, "path,identity,camera,split")
    assert_same_ranking(person_model, file, rows)


def respelled(tmp_path, identity="unit {}", camera="door {}"):
    """A manifest that spells every other gallery row in these ways, and its rows as meant."""
    rows = write_people(tmp_path / "images", "{id}-{camera}-{shot}.png")
    written = [
        (file, identity.format(i), camera.format(c), split)
        if split == "gallery" and row % 2
        else (file, f"unit {i}", f"door {c}", split)
        for row, (file, i, c, split) in enumerate(rows)
    ]
    return write_manifest(tmp_path / "typed.csv", written), rows


@pytest.mark.parametrize("change", [{"identity": "Unit {}"}, {"camera": "Door {}"}], ids=min)
def test_names_that_differ_only_by_case(change, person_model, tmp_path):
    file, rows = respelled(tmp_path, **change)
    if not told(call("evaluate", person_model, "--data", file), r"\bcase\b|(unit|door) \d"):
        assert_same_ranking(person_model, file, rows)


@pytest.mark.parametrize("column", ["identity", "camera"])
@pytest.mark.parametrize("fault", ["no-break space", "full-width letters"])
def test_names_that_differ_only_by_their_characters_form(fault, column, person_model, tmp_path):
    word = {"identity": "unit", "camera": "door"}[column]
    wide = "".join(chr(ord(letter) + 0xFEE0) for letter in word)
    spelling = word + "\N{NO-BREAK SPACE}{}" if fault == "no-break space" else wide + " {}"
    assert_same_ranking(person_model, *respelled(tmp_path, **{column: spelling}))


# Grey images of more than 8 bits


def write_deep_and_plain(tmp_path, name, brightest):
    """One picture, from black to white, with 8 bits and with 16."""
    levels = pattern("grey")
    levels = (255 * (levels - levels.min()) / np.ptp(levels)).round() / 255
    Image.fromarray((brightest * levels).round().astype(np.uint16)).save(tmp_path / name)
    return tmp_path / name, save(tmp_path / "plain.png", levels)


def test_a_16_bit_pgm_is_scaled_and_not_clipped(person_model, tmp_path):
    files = write_deep_and_plain(tmp_path, "deep.pgm", 65535)
    got, want = (features(person_model, file) for file in files)
    np.testing.assert_allclose(got, want, atol=5e-3)


def test_10_bit_levels_in_a_16_bit_png_do_not_silently_turn_black(person_model, tmp_path):
    deep, plain = write_deep_and_plain(tmp_path, "deep.png", 1023)
    err = call("embed", person_model, deep, "--out", tmp_path / "deep.npy")[2]
    if not re.search(r"\bbits?\b|levels|range", err):  # the file does not say where white is
        got, want = (features(person_model, file) for file in (deep, plain))
        np.testing.assert_allclose(got, want, atol=5e-3)
