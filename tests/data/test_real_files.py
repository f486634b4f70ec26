"""Data sets, pictures and weight files as people really have them. All inputs are made up."""

import argparse
import base64
import json
import struct

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from support.made_up import (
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
    train_face_model,
    train_person_model,
    trained_weights,
    write_faces,
    write_manifest,
    write_people,
    write_plain_people,
)

FERPLUS = ("neutral", "happy", "surprise", "sad", "angry", "disgust", "fear")  # then contempt


@pytest.fixture(scope="module")
def person_model(tmp_path_factory):
    return train_person_model(tmp_path_factory.mktemp("person"))


@pytest.fixture(scope="module")
def face_model(tmp_path_factory):
    """A classifier that gets every made-up face right."""
    run = train_face_model(tmp_path_factory.mktemp("face"), "--source-iters 60 --no-local")
    assert scores(run, run.with_name("faces"))["accuracy"] == 1
    return run


def identities(data):
    """How many each split has."""
    splits = json.loads(succeed("inspect", data, "--json"))["splits"]
    return {name: split["identities"] for name, split in splits.items()}


def assert_refused_or_read(data, **counts):
    """A warning is not enough: the command would still train on the wrong identities."""
    if not refused(call("inspect", data), "pattern|manifest|layout"):
        assert identities(data).items() >= counts.items()


def write_lines(file, lines):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(f"{line}\n" for line in lines))


def assert_same_ranking(run, data, rows, scratch):
    want = scores(run, write_manifest(scratch / "truth.csv", rows))
    assert scores(run, data)["mAP"] == pytest.approx(want["mAP"])


# Sets whose top folders are not identities or classes


def test_veri_wild_is_not_one_vehicle_named_images(tmp_path):
    """images/ID/IMAGE.jpg. Lists name ID/IMAGE, and vehicle_info.txt has the cameras."""
    root = tmp_path / "VERI-Wild"
    rows = write_people(root, "{id:05}/{id:03}{camera}{shot:02}.jpg", ["images"] * 3)
    named = [(f"{file.parent.name}/{file.stem}", camera, split) for file, _, camera, split in rows]
    lists = {"train": "train_list", "query": "test_3000_query", "gallery": "test_3000"}
    for split, stem in lists.items():
        write_lines(root / f"train_test_split/{stem}.txt", (n for n, _, s in named if s == split))
    notes = (f"{name};{camera};2020-01-01 10:00:00;make;sedan;red" for name, camera, _ in named)
    header = "id/image;Camera ID;Time;Model;Type;Color"
    write_lines(root / "train_test_split/vehicle_info.txt", [header, *notes])
    assert_refused_or_read(root, train=6, query=6, gallery=6)
    assert identities(root / "images/{id}/*.jpg") == {"train": 12}


def test_the_cameras_of_sysu_mm01_are_not_identities(tmp_path):
    """camN/ID/FRAME.jpg. Most code trains on the validation identities too."""
    root = tmp_path / "SYSU-MM01"
    for camera in range(1, 7):
        for identity in range(1, 13):
            save(root / f"cam{camera}/{identity:04}/0001.jpg", person(identity, camera, 0))
    for split, own in {"train": range(1, 9), "val": [9], "test": range(10, 13)}.items():
        write_lines(root / f"exp/{split}_id.txt", [",".join(map(str, own))])
    assert_refused_or_read(root, train=9)
    train = json.loads(succeed("inspect", root / "cam{camera}/{id}/*.jpg", "--json"))["splits"][
        "train"
    ]
    assert (train["images"], train["identities"], train["cameras"]) == (72, 12, 6)


def test_the_two_halves_of_mars_are_not_identities(tmp_path):
    """Names give the id, camera, tracklet and frame. The list of queries is a separate download."""
    name = "{id:04}/{id:04}C{camera}T0001F{shot:03}.jpg"
    write_people(tmp_path / "MARS", name, ("bbox_train", "bbox_test", "bbox_test"))
    assert_refused_or_read(tmp_path / "MARS", train=6)
    assert identities(tmp_path / "MARS/bbox_{split}/{id}/*C{camera}T*.jpg")["train"] == 6


def test_the_test_cameras_of_prcc_are_not_identities(tmp_path):
    """Camera A is the gallery. B holds queries in the same clothes, and C in other clothes."""
    root = tmp_path / "prcc/rgb"
    for n in range(1, 7):
        for camera in "ABC":
            save(root / f"train/{n:03}/{camera}_cropped_rgb001.jpg", person(n, camera, 1))
            save(root / f"val/{n:03}/{camera}_cropped_rgb002.jpg", person(n, camera, 2))
            save(root / f"test/{camera}/{100 + n}/cropped_rgb001.jpg", person(100 + n, camera, 1))
    assert_refused_or_read(root, train=6, query=6, gallery=6)
    assert identities(root / "train/{id}/{camera}_*.jpg") == {"train": 6}


def test_the_splits_of_ferplus_are_not_classes(tmp_path):
    """label.csv has no header: a name, a box, and votes for 8 classes, unknown and no face."""
    root = tmp_path / "FERPlus/data"
    for shot, split in enumerate(("Train", "Valid", "Test")):
        lines = []
        for label, expression in enumerate(FERPLUS):
            name = f"fer{7 * shot + label:07}.png"
            save(root / f"FER2013{split}" / name, face(expression, shot, side=48))
            votes = ",".join("10" if column == label else "0" for column in range(10))
            lines.append(f'{name},"(0, 0, 48, 48)",{votes}')
        write_lines(root / f"FER2013{split}/label.csv", lines)
    assert_refused_or_read(root, train=7)


def test_a_folder_named_fer2013plus_does_not_get_fer2013s_order(face_model, tmp_path):
    root = tmp_path / "fer2013plus"
    write_faces(root / "test", range(7), FERPLUS)
    if not refused(call("evaluate", face_model, "--data", root), "order|number"):
        assert scores(face_model, root)["accuracy"] == 1


def test_numbered_classes_in_a_table_do_not_get_a_guessed_order(face_model, tmp_path):
    """The model knows its classes by name, and nothing says which of them 0 is."""
    rows = [
        (save(tmp_path / f"{n}.png", face(name, 0)), n, "test") for n, name in enumerate(FERPLUS)
    ]
    table = write_manifest(tmp_path / "labels.csv", rows, "path,label,split")
    assert refused(call("evaluate", face_model, "--data", table), "order|number")


# Other file names


def test_ltcc_has_the_outfit_between_the_id_and_the_camera(person_model, tmp_path):
    name, root = "{id:03}_1_c{camera}_{shot:06}.png", tmp_path / "LTCC_ReID"
    rows = write_people(root, name, ("train", "query", "test"), cameras=(2, 11))
    assert_same_ranking(person_model, root / "{split}/{id}_*_c{camera}_*.png", rows, tmp_path)


def test_crops_cut_from_mot17_for_a_tracker(person_model, tmp_path):
    """Market's folders without query/, and names of ID_SEQUENCE_FRAME."""
    root = tmp_path / "MOT17-ReID"
    for identity in range(1, 7):
        for frame, split in enumerate(("train", "train", "test", "test")):
            name = f"{identity:07}_MOT17-02-FRCNN_{frame:07}_acc_data.bmp"
            save(root / f"bounding_box_{split}" / name, person(identity, 1, frame))
    assert len(features(person_model, root)) == 24, "embedding needs no labels"
    assert identities(root / "bounding_box_{split}/{id}_{camera}_*_acc_data.bmp")["train"] == 6


# Tables of animals


@pytest.mark.parametrize("columns", ["left,top,right,bottom", "bbox"])
def test_two_animals_in_one_photograph_get_their_own_features(columns, person_model, tmp_path):
    """wildlife-datasets writes `bbox` as [x, y, width, height]."""
    animals = person(1, 1, 0), person(2, 1, 0)
    save(tmp_path / "both.png", np.hstack(animals))
    crops = [save(tmp_path / f"crops/{n}.png", animal) for n, animal in enumerate(animals)]
    boxes = [[f"[{x}, 0, 32, 32]"] if columns == "bbox" else [x, 0, x + 32, 32] for x in (0, 32)]
    rows = [("both.png", n, *box) for n, box in enumerate(boxes)]
    table = write_manifest(tmp_path / "metadata.csv", rows, f"path,identity,{columns}")
    got, want = features(person_model, table), features(person_model, crops[0].parent)
    assert not np.array_equal(got[0], got[1]), "the boxes were not used"
    np.testing.assert_allclose(got, want, atol=5e-3)


def test_unknown_animals_are_not_one_individual(person_model, tmp_path):
    """wildlife-datasets gives every unidentified animal the identity `unknown`."""
    rows = write_people(tmp_path / "images", "{id}-{camera}-{shot}.png")

    def labelled(word):
        return [(file, word if n > 103 else f"lynx {n}", *rest) for file, n, *rest in rows]

    table = write_manifest(
        tmp_path / "metadata.csv", labelled("unknown"), "path,identity,camera,split"
    )
    assert_same_ranking(person_model, table, labelled(-1), tmp_path)


def test_a_split_named_database_is_the_gallery(tmp_path):
    """As in AnimalCLEF's table, whose queries have no identity."""
    rows = [
        (file, "", "query") if split == "query" else (file, f"lynx {n}", "database")
        for file, n, _, split in write_people(tmp_path / "images", "{id}-{camera}-{shot}.png")
        if split != "train"
    ]
    table = write_manifest(tmp_path / "metadata.csv", rows, "path,identity,split")
    assert identities(table)["gallery"] == 6


# Pictures


def exif_with_a_signed_latitude():
    """Orientation 6, and a GPS latitude of -33 degrees, where the standard has no sign."""
    main = struct.pack("<H" + "HHII" * 2 + "I", 2, 0x0112, 3, 1, 6, 0x8825, 4, 1, 38, 0)
    gps = struct.pack("<HHHIII", 1, 2, 10, 3, 56, 0) + struct.pack("<6i", -33, 1, 5, 1, 7, 1)
    return b"Exif\0\0II*\0\x08\0\0\0" + main + gps


def test_a_turned_photograph_with_an_odd_exif_entry(person_model, tmp_path):
    """Pillow reads the orientation, but `exif_transpose` fails to write the other entries back."""
    plain = save(tmp_path / "plain.png", pattern("photograph"))
    with Image.open(plain) as picture:
        picture.rotate(90).save(tmp_path / "a.jpg", quality=100, exif=exif_with_a_signed_latitude())
    got, want = (features(person_model, file) for file in (tmp_path / "a.jpg", plain))
    np.testing.assert_allclose(got, want, atol=5e-3)


def test_what_lies_under_transparent_pixels_does_not_count(person_model, tmp_path):
    """Two cut-outs that look the same. One still stores the background that was removed."""
    alpha = np.pad(np.ones((16, 16)), 8)
    grey = pattern("cut out")
    kept = save(tmp_path / "kept.png", np.dstack([grey] * 3 + [alpha]))
    wiped = save(tmp_path / "wiped.png", np.dstack([grey * alpha] * 3 + [alpha]))
    got, want = (features(person_model, file) for file in (kept, wiped))
    np.testing.assert_allclose(got, want, atol=1e-5)


GREY_HEIC = base64.b64decode(  # 64 x 64, of level 128
    "AAAAHGZ0eXBoZWljAAAAAG1pZjFoZWljbWlhZgAAAVZtZXRhAAAAAAAAACFoZGxyAAAAAAAAAABwaWN0AAAAAAAA"
    "AAAAAAAAAAAAACJpbG9jAAAAAERAAAEAAQAAAAABegABAAAAAAAAABAAAAAjaWluZgAAAAAAAQAAABVpbmZlAgAA"
    "AAABAABodmMxAAAAAA5waXRtAAAAAAABAAAA1mlwcnAAAAC3aXBjbwAAAHhodmNDAQNwAAAAkAAAAAAAHvAA/P34"
    "+AAADwNgAAEAGEABDAH//wNwAAADAJAAAAMAAAMAHroCQGEAAQArQgEBA3AAAAMAkAAAAwAAAwAeoCCBBZbqSSmu"
    "bgIaDAgAAAMAyAAAAwAIQGIAAQAHRAHBcrAiQAAAABNjb2xybmNseAABAA0ABoAAAAAUaXNwZQAAAAAAAABAAAAA"
    "QAAAABBwaXhpAAAAAAMICAgAAAAXaXBtYQAAAAAAAAABAAEEgQIDBAAAABhtZGF0AAAADCgBrxOA5s7D4SCrrg=="
)


def test_a_phones_picture_is_read_or_its_format_is_named(person_model, tmp_path):
    """Phones' HEIC files often arrive under a name that ends in .jpg."""
    (file := tmp_path / "IMG_0001.jpg").write_bytes(GREY_HEIC)
    if not refused(call("embed", person_model, file, "--out", tmp_path / "a.npy"), "HEI[CF]"):
        plain = save(tmp_path / "plain.png", np.full((64, 64), 128 / 255))
        want = features(person_model, plain)
        np.testing.assert_allclose(np.load(tmp_path / "a.npy"), want, atol=5e-3)


def test_a_raw_file_is_named_unless_it_has_been_developed(person_model, tmp_path):
    """Pillow would read its thumbnail."""
    picture = Image.open(save(tmp_path / "photos/first.jpg", np.full((64, 64), 0.5)))
    picture.save(raw := tmp_path / "photos/DSC_1.NEF", "TIFF")
    for given in (raw, raw.parent):
        assert refused(call("embed", person_model, given, "--out", tmp_path / "a.npy"), "NEF: is a")
    picture.save(raw.with_suffix(".JPG"))
    assert len(features(person_model, raw.parent)) == 2


def test_an_identity_behind_a_broken_link_is_not_skipped(tmp_path):
    people = write_plain_people(tmp_path / "people")
    (people / "away").symlink_to(tmp_path / "unmounted/away")
    assert refused(call("inspect", people), "away: a link to .*unmounted")


# Weight files


def start_from(contents, flags, tmp_path):
    torch.save(contents, file := tmp_path / "start.pth.tar")
    people = write_plain_people(tmp_path / "people")
    command = idm_command(people, people, tmp_path / "run", f"--arm source-only --lr 0 {flags}")
    outcome = call(*command, "--weights", file)
    file.unlink()
    return outcome


def assert_resnet_starts_from(contents, weights, tmp_path):
    status, _, err = start_from(contents, "--arch resnet18", tmp_path)
    assert status == 0, err
    key = "layer4.1.conv2.weight"
    assert torch.equal(trained_weights(tmp_path / "run")[key], weights[key])


def test_a_checkpoint_of_timms_training_script(tmp_path):
    """It stores its flags beside the weights. timm loads it with `weights_only=True`."""
    weights, flags = torchvision.models.resnet18().state_dict(), argparse.Namespace(lr=0.1)
    contents = {"epoch": 9, "arch": "resnet18", "state_dict": weights, "version": 2, "args": flags}
    assert_resnet_starts_from(contents, weights, tmp_path)


def test_a_moco_checkpoint_gives_its_query_encoder(tmp_path):
    query, key = torchvision.models.resnet18(), torchvision.models.resnet18()
    state = {"module.queue": torch.zeros(128, 4), "module.queue_ptr": torch.zeros(1)}
    state |= query.state_dict(prefix="module.encoder_q.")
    state |= key.state_dict(prefix="module.encoder_k.")
    assert_resnet_starts_from({"epoch": 200, "state_dict": state}, query.state_dict(), tmp_path)


def test_a_vit_trained_on_upright_crops_is_resampled_to_another_height(tmp_path):
    """The file does not give the shape of its grid, so a refusal that says so is right too."""
    name = "vit_tiny_patch16_224"
    weights = timm.create_model(name, img_size=(256, 128), num_classes=0).state_dict()
    weights["pos_embed"][0, 1:] = torch.arange(16.0).repeat_interleave(8)[:, None]  # its row
    outcome = start_from(weights, f"--arch timm/{name} --height 384 --width 128", tmp_path)
    if not refused(outcome, "position|pos_embed|grid"):
        trained = trained_weights(tmp_path / "run")
        (got,) = (value for key, value in trained.items() if key.endswith("pos_embed"))
        grid = got[0, 1:, 0].view(24, 8)
        torch.testing.assert_close(grid[:, 0], grid[:, -1], atol=1e-3, rtol=0)
