"""Recognising a layout, and the readers under stress."""

import csv
import io
import json
import os
import re
import shutil
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support.runs import call, failure, history, quick_command, read_rows, result
from support.runs import write_digit_files as write_digits

from cdkernels import InputError
from cdkernels._files import as_text_cell, write_csv
from cdkernels.data import read_domain, read_images
from cdkernels.data.faces.classes import class_names
from cdkernels.data.image_set import ImageSet, as_files
from cdkernels.data.summary import counts

MARKET = ["bounding_box_train/1_c1.jpg", "query/2_c1.jpg", "bounding_box_test/2_c2.jpg"]


def touch(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def sizes(domain):
    return {split: tuple(row.values()) for split, row in counts(domain)["splits"].items()}


ONE_EACH = dict.fromkeys(("train", "query", "gallery"), (1, 1, 1))


@pytest.mark.parametrize(
    ("names", "layout", "want"),
    [
        ([f"unpacked/deeper/{name}" for name in MARKET], "market", ONE_EACH),
        (
            [f"set/{name}" for name in MARKET] + ["set/gt_bbox/1_c1.jpg", "preview.png"],
            "market",
            ONE_EACH,
        ),
        (
            ["image_train/1_c001_0.jpg", "image_query/2_c002_0.jpg", "image_test/2_c012_0.jpg"],
            "veri",
            ONE_EACH,
        ),
        (
            ["train/1_c1.jpg", "probe/2_c1.jpg", "test/2_c2.jpg", "test/-1_c2.jpg"],
            "market-names",
            ONE_EACH,
        ),
        (
            ["train_all/1/1_c1.jpg", "train_all/1/1_c2.jpg", "train/1/1_c1.jpg", "val/1/1_c2.jpg"],
            "market-names",
            {"train": (2, 1, 2)},
        ),
        (
            ["0/0000_000_01_0303noon_1.jpg", "0/0000_001_14_0303noon_1.jpg"],
            "market-names",
            {"train": (2, 1, 2)},
        ),
        (
            ["Training/a/1.png", "Testing/a/1.png"],
            "folders",
            {"train": (1, 1, 0), "test": (1, 1, 0)},
        ),
        (
            ["top/train/a/1.png", "top/validation/a/1.png"],
            "folders",
            {"train": (1, 1, 0), "test": (1, 1, 0)},
        ),
        (["top/ann/1.png", "top/bo/1.png"], "folders", {"train": (2, 2, 0)}),
        (["ann/1.png", "ann/meta.json", "bo/1.png"], "folders", {"train": (2, 2, 0)}),
        (["valid/1.png", "invalid/1.png"], "folders", {"train": (2, 2, 0)}),
        (["PublicTest/sad/1.png", "PrivateTest/sad/2.png"], "folders", {"test": (2, 1, 0)}),
        (
            ["train/7/train_00001_aligned.jpg", "test/1/test_0001_aligned.jpg"],
            "raf-db",
            {"train": (1, 1, 0), "test": (1, 1, 0)},
        ),
    ],
)
def test_clear_evidence_is_read_without_a_warning(names, layout, want, tmp_path, capsys):
    domain = read_domain(touch(tmp_path, names))
    assert (domain.layout, sizes(domain), capsys.readouterr().err) == (layout, want, "")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (
            [f"{name}/{file}" for name in ("a", "b") for file in MARKET],
            "data sets a, b; .* folders:",
        ),
        ([f"a/{file}" for file in MARKET] + ["b/1.png"], "data set a and other images"),
        ([f"{s}/{part}/x/1.png" for s in "ab" for part in ("train", "test")], "data sets a, b"),
        (["val/a/1.png", "valid/a/1.png"], "the same split"),
    ],
)
def test_two_readings_are_refused(names, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_domain(touch(tmp_path, names)).check_labels()
    assert len(read_images(tmp_path)["images"]) == len(names)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["c1/1_c1.jpg", "c1/2_c1.jpg", "c2/1_c2.jpg"], "names give other ids.* market-names:"),
        (["1/1_c1.jpg", "1/1_c2.jpg", "2/copy.jpg"], r"copy\.jpg is of another kind"),
        (["Ann/1.png", "ann/1.png"], "'Ann' and 'ann' differ only by case"),
    ],
)
def test_doubtful_labels_are_refused_and_the_images_still_read(names, message, tmp_path):
    assert re.search(message, failure("inspect", touch(tmp_path, names)))
    assert len(read_images(tmp_path)["images"]) == len(names)


def test_a_named_layout_overrules_the_evidence_and_a_path_overrules_that(tmp_path, monkeypatch):
    monkeypatch.chdir(
        touch(
            tmp_path, ["d/c1/1_c1.jpg", "d/c1/2_c1.jpg", "veri:d/1.png", "n/0/1.png", "n/1/1.png"]
        )
    )
    assert sizes(read_domain("market-names:d")) == {"train": (2, 2, 1)}
    assert sizes(read_domain("veri:d")) == {"train": (1, 0, 0)}
    assert read_domain("AffectNet:n").id_names[:2] == ("neutral", "happy")
    assert "did you mean the layout market?" in failure("inspect", "markt:d")
    assert "holds no images in the layout market" in failure("inspect", "market:n")
    assert "which are not raf-db's" in failure("inspect", "raf-db:n")
    assert "is for a file" in failure("inspect", "manifest:n")


@pytest.mark.parametrize("version", [1, 2])
def test_a_run_resumes_with_its_stored_reading_or_says_how_to_go_on(version, tmp_path):
    write_digits(tmp_path / "fer2013", ["{digit}/{row}.png"] * 7 + ["0/{row}.png"] * 9)
    data = "--source", f"folders:{tmp_path}/fer2013", "--target", f"folders:{tmp_path}/fer2013"
    result(*quick_command("agra", tmp_path), *data, "--source-epochs", 0, "--epochs", 1)
    file = tmp_path / "run" / "settings.json"
    if version == 1:  # as that version stored it: with plain paths, and no record of the data
        stored = json.loads(file.read_text().replace("folders:", "")) | {"data": None}
        file.write_text(json.dumps(stored))
        saved = torch.load(tmp_path / "run" / "checkpoint.pt")
        saved["settings"] |= {name: stored[name] for name in ("source", "target")}
        torch.save(saved | {"data": None}, tmp_path / "run" / "checkpoint.pt")
    plain = "--source", tmp_path / "fer2013", "--target", tmp_path / "fer2013"
    if version == 1:  # today's reading names the classes, which its checkpoint has as numbers
        assert "as --weights" in failure("train", "agra", "--out", tmp_path / "run", "--resume")
        anew = "--weights", tmp_path / "run", "--out", tmp_path / "next", "--source-epochs", 0
        result(*quick_command("agra", tmp_path), *data, *anew, "--epochs", 1)
    for epochs in (2, 3) if version == 2 else ():
        status, _, err = call(
            "train", "agra", *plain, "--out", tmp_path / "run", "--resume", "--epochs", epochs
        )
        assert (status, "read as folders" in err) == (0, True), err
    got, want = (
        result("evaluate", tmp_path / "run", "--data", form) for form in (plain[1], data[1])
    )
    assert got == want


@pytest.fixture
def manifest(tmp_path):
    def read(text):
        (tmp_path / "list.csv").write_bytes(text.encode())
        return read_domain(touch(tmp_path, ["a.png", "b.png", "c.png"]) / "list.csv")

    return read


@pytest.mark.parametrize(
    ("header", "want"),
    [
        ("path,image_id,identity,cam_no", [0, 0, 1]),
        (
            "path,id,individual,Camera Name",
            [0, 0, 1],
        ),  # an id that differs in every row numbers them
        ("path,label,notes,cam", [1, 2, 3]),
    ],
)
def test_other_names_for_ids_and_cameras(header, want, manifest):
    part = manifest(f"{header}\na.png,1,x,4\nb.png,2,x,5\nc.png,3,y,5\n").splits["train"]
    assert (part.ids.tolist(), part.cameras.tolist()) == (want, [4, 5, 5])


@pytest.mark.parametrize(
    "rows",
    [
        'a.png,1,fine\nb.png,"2,x\nc.png,3,x\n',
        'a.png,1,fine\nb.png,2,"x\nc.png,3,x',
        'a.png,1,fine\nb.png,2,"x\nc.png,3,x"\n',
        'a.png,1,fine\nb.png,"2\nc.png",3\n',
        'a.png,1,fine\nb.png,2,"x',
        'a.png,1,fine\nb.png,2,"x\n' + "c.png,3,x\n" * 20_000,
    ],
    ids=range(6),
)
def test_an_unclosed_quote_is_refused_with_its_line(rows, manifest):
    with pytest.raises(InputError, match=r"line 3: .*quote"):
        manifest(f"path,id,note\n{rows}")


def test_a_note_may_have_several_lines(manifest):
    assert sizes(manifest('path,id,note\na.png,1,"red coat,\nno hat"\nb.png,2,')) == {
        "train": (2, 2, 0)
    }


SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=100)
NAMES = st.text("ab é,;\"'=$-7", min_size=1, max_size=4).map(str.strip).filter(bool)


def groups(values):
    first = {}
    return [first.setdefault(value, len(first)) for value in values]


@SEEDED
@given(
    st.lists(st.tuples(NAMES, NAMES), min_size=1, max_size=6),
    st.sampled_from(",;\t"),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.data(),
)
def test_any_manifest_gives_its_rows_or_an_input_error(
    tmp_path_factory, rows, separator, ending, data
):
    root, files = tmp_path_factory.mktemp("manifest"), [f"{k}.png" for k in range(len(rows))]
    writer = csv.writer(text := io.StringIO(), delimiter=separator, lineterminator=ending)
    writer.writerows(
        [("path", "id", "note"), *((f, *row) for f, row in zip(files, rows, strict=True))]
    )
    clean, file = text.getvalue(), touch(root, files) / "list.csv"
    file.write_bytes(clean.encode())
    part = read_domain(file).splits["train"]
    assert groups(part.ids) == groups(identity for identity, _ in rows)

    at = data.draw(st.integers(0, len(clean)))
    file.write_bytes(
        clean[:at].encode()
        + data.draw(st.sampled_from([b'"', b"\0", b"\xff"]))
        + clean[at:].encode()
    )
    try:
        found = read_domain(file).splits["train"].images
    except InputError:
        return
    assert found.tolist() == part.images.tolist()


@SEEDED
@given(
    st.sets(
        st.tuples(NAMES, st.sampled_from(["", "day 1/", "x/y/"]), NAMES), min_size=1, max_size=6
    )
)
def test_any_folders_give_their_rows_or_an_input_error(tmp_path_factory, rows):
    root = tmp_path_factory.mktemp("folders")
    wanted = {f"{root}/train/{name}/{inner}{file}.png": name for name, inner, file in rows}
    touch(root, [*wanted, "train/.hidden/1.png", "notes/read me.txt"])
    part = read_domain(root).splits["train"]
    assert sorted(part.images) == sorted(wanted)
    assert groups(part.ids) == groups(wanted[file] for file in part.images)


def test_deep_folders_and_loops_are_refused(tmp_path):
    deepest = tmp_path / "deep" / "a"
    touch(deepest, ["1.png"])
    for _ in range(600):
        (deepest := deepest / "d").mkdir()
    touch(tmp_path, ["loop/a/1.png"])
    (tmp_path / "loop/a/back").symlink_to(tmp_path / "loop")
    for read in (read_domain, read_images):
        with pytest.raises(InputError, match="more than 100 deep"):
            read(tmp_path / "deep")
        with pytest.raises(InputError, match="a link to a folder above it"):
            read(tmp_path / "loop")


@pytest.mark.parametrize("rows", [10**7, 10**12, 10**30])
def test_an_archive_that_claims_a_huge_array(rows, tmp_path):
    with (
        zipfile.ZipFile(tmp_path / "a.npz", "w") as archive,
        archive.open("train_images.npy", "w") as file,
    ):
        header = {"descr": "|u1", "fortran_order": False, "shape": (rows, 256, 128, 3)}
        np.lib.format.write_array_header_1_0(file, header)
    assert "a.npz" in failure("inspect", tmp_path / "a.npz")


def test_dates_as_class_folders_are_names(tmp_path):
    domain = read_domain(touch(tmp_path, ["20240101/1.png", "20240102/1.png", "3/1.png"]))
    assert class_names(domain, 0) == ["3", "20240101", "20240102"]


def test_any_name_stays_one_text_cell(tmp_path):
    names = ["a\r=1+1.png", "b\n@x.png", "\t=c", 'd"e']
    write_csv(tmp_path / "out.csv", ["path"], ([as_text_cell(name)] for name in names))
    assert [row["path"] for row in read_rows(tmp_path / "out.csv")] == [*names[:2], "'\t=c", 'd"e']


@pytest.mark.draws
def test_odd_names_are_drawn_and_only_present_classes_are_averaged(tmp_path):
    names = ["$5_$10", os.fsdecode(b"caf\xe9"), "_x"]
    for row, name in enumerate(names):
        write_digits(tmp_path / "set" / "train" / name, ["{row}.png"] * 6, 10 * row)
    write_digits(tmp_path / "set" / "test" / names[0], ["{row}.png"] * 3)
    data = "--source", tmp_path / "set", "--target", tmp_path / "set", "--epochs", 1
    status, out, err = call(*quick_command("agra", tmp_path), *data, "--source-iters", 10)
    assert (status, "not drawn" in err, "caf\\xe9" in err, "$5_$10" in out) == (
        0,
        False,
        True,
        True,
    )
    assert (tmp_path / "run" / "confusion.png").exists()
    last = history(tmp_path / "run")[-1]
    assert last["balanced_accuracy"] == last["accuracy"] == pytest.approx(3 * last["recall"])
    assert " recall " not in err


@pytest.mark.draws
def test_a_domain_whose_name_is_odd_and_a_plot_that_fails(tmp_path, monkeypatch):
    command, odd = quick_command("dgd", tmp_path), tmp_path / os.fsdecode(b"$5_$10 \xff.npz")
    shutil.copy(tmp_path / "source.npz", odd)
    status, out, err = call(*command, "--domain", odd, "--epochs", 1, "--iters", 2)
    assert (status, "not drawn" in err, "$5_$10 \\xff" in out) == (0, False, True)
    monkeypatch.setattr("cdkernels.inference.evaluation.draw_sheet", lambda *_: 1 / 0)
    status, out, err = call(
        "evaluate", tmp_path / "run", "--data", odd, "--plot", tmp_path / "x.png"
    )
    assert (status, "mAP" in out, "x.png was not drawn" in err) == (0, True, True)


@pytest.mark.parametrize(
    ("dtype", "white", "name", "refusal"),
    [
        (np.uint16, 65535, "a.tif", None),
        (np.int32, 65535, "a.tif", None),
        (np.float32, 1, "a.tif", None),
        (np.float32, 255, "a.tif", None),
        (np.uint16, 4095, "a.png", "reach only 4095"),
        (np.float32, 1000, "a.tif", "run from 0 to 1000"),
        (np.int32, 2**20, "a.tif", "run from 0 to"),
    ],
)
def test_deep_grey_is_scaled_or_refused(dtype, white, name, refusal, tmp_path):
    levels = np.arange(256).reshape(16, 16)
    Image.fromarray((levels * white / 255).astype(dtype)).save(tmp_path / name)
    images = ImageSet(as_files([tmp_path / name]))
    if refusal:
        with pytest.raises(InputError, match=refusal):
            images.picture(0)
    else:
        assert np.array_equal(np.asarray(images.picture(0))[..., 0], levels)
