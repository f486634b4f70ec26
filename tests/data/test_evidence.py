"""Trees and tables that could be read in two ways."""

import re

import numpy as np
import pytest
from PIL import Image

from cdkernels import InputError
from cdkernels.data import read_domain
from cdkernels.data.named import named_images
from cdkernels.data.pictures import open_picture
from cdkernels.data.summary import counts


def tree(root, *levels):
    folders = [root]
    for level in levels:
        folders = [folder / name for folder in folders for name in level.split()]
    for index, folder in enumerate(folders):
        folder.mkdir(parents=True)
        for shot in range(4):
            (folder / f"shot{index}-{shot}.jpg").touch()
    return root


def sizes(data):
    return {
        split: tuple(row.values()) for split, row in counts(read_domain(data))["splits"].items()
    }


@pytest.mark.parametrize(
    ("tops", "cameras"),
    [
        ("c1 c2", 2),
        ("cam_a cam_b", 2),
        ("camera_entrance camera_exit", 2),
        ("cam1_rgb cam2_ir", 2),
        ("cctv11 cctv12", 2),
        ("MOT17-02 MOT17-04", 2),
        ("entrance exit", 0),
    ],
)
def test_the_pattern_that_a_refusal_suggests_finds_the_identities(tops, cameras, tmp_path):
    doubt = read_domain(tree(tmp_path, tops, "01 02 03 04 05 06")).doubt
    assert sizes(re.search("such as '(.*?)'", doubt)[1]) == {"train": (48, 6, cameras)}


@pytest.mark.parametrize(
    "below",
    ["jan feb mar apr may jun", "2015 2016 2017 2018 2019 2020", "cam0 cam1 cam2 cam3 cam4 cam5"],
)
def test_a_persons_photographs_may_lie_in_the_same_subfolders(below, tmp_path):
    assert read_domain(tree(tmp_path, "ann bob cy", below)).doubt is None
    assert sizes(tmp_path) == {"train": (72, 3, 0)}


@pytest.mark.parametrize(
    ("name", "header", "line"),
    [
        ("list.txt", "", "{path} {label} 1"),
        ("list.txt", "", "{label} {path}"),
        ("labels.CSV", "filename,name\n", "{path},{label}"),
        ("meta/labels.csv", "image,id\n", "{stem},{label}"),
    ],
)
def test_a_list_with_other_labels_is_noticed(name, header, line, tmp_path):
    files = [f.relative_to(tmp_path) for f in sorted(tree(tmp_path, "part0 part1").rglob("*.jpg"))]
    lines = [line.format(path=f, stem=f.stem, label=k % 3) for k, f in enumerate(files)]
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(header + "\n".join(lines))
    assert "gives its images other labels" in read_domain(tmp_path).doubt


@pytest.mark.parametrize("name", ["2024010{}_c1_0.jpg", "{}_c1f3a9e.jpg", "-1_c{}s1_0.jpg"])
def test_a_date_a_hash_and_junk_give_no_identities(name, tmp_path):
    for number in (1, 2, 3):
        (tmp_path / name.format(number)).touch()
    assert sizes(tmp_path) == {"train": (3, 0, 0)}


def test_marss_junk_is_no_identity(tmp_path):
    assert sizes(tree(tmp_path, "00-1 0001 0002")) == {"train": (12, 2, 0)}


def test_other_folders_beside_splits_train_without_labels_and_without_the_test_images(tmp_path):
    assert read_domain(tree(tmp_path, "train bus test")).doubt
    assert sizes(tmp_path) == {"train": (8, 0, 0), "test": (4, 0, 0)}


def test_a_plus_makes_fer2013_another_set(tmp_path):
    assert read_domain(tree(tmp_path / "fer2013+", "0 1 2")).id_names is None


@pytest.fixture
def table(tmp_path):
    Image.new("RGB", (40, 40)).save(tmp_path / "a.png")

    def write(header, *rows):
        (tmp_path / "t.csv").write_text(
            "\n".join([f"path,{header}", *(f"a.png,{r}" for r in rows)])
        )
        return tmp_path / "t.csv"

    return write


def test_other_names_of_a_tables_columns(table):
    file = table(
        "id,Usage,bb_left,bb_top,bb_width,bb_height", "a,Training,1,2,9,8", "b,probe,0,0,5,5"
    )
    splits = read_domain(file).splits
    assert (splits["train"].boxes.tolist(), len(splits["query"])) == ([[1, 2, 10, 10]], 1)


def test_boxes_of_an_unknown_form_are_refused(table):
    with pytest.raises(InputError, match="seem to have boxes"):
        read_domain(table("id,box", "a,1 2 9 9", "b,9 9 20 20"))


@pytest.mark.parametrize(
    ("lines", "doubt"),
    [
        (("track_id,class", "1,car", "2,car"), "either trackid or class"),
        (("id", "a", ""), "is blank"),
    ],
)
def test_a_table_with_doubtful_ids_still_gives_its_images(lines, doubt, table):
    assert doubt in read_domain(table(*lines)).doubt
    assert len(named_images(table(*lines)).names) == 2


def test_a_moved_box_changes_an_images_digest(table):
    first, second = (named_images(table("bbox", box)).digests() for box in ("0 0 9 9", "5 0 9 9"))
    assert first != second


def test_a_transparent_grey_level_is_white_and_broken_tags_do_not_count(tmp_path):
    levels = Image.fromarray(np.array([[0, 32768]], np.uint16))
    levels.save(tmp_path / "a.png", transparency=0, exif=b"Exif\0\0broken")
    assert np.asarray(open_picture(str(tmp_path / "a.png")))[0, :, 0].tolist() == [255, 128]


def test_12_bits_in_a_16_bit_colour_file_are_refused(tmp_path):
    (tmp_path / "a.png").write_bytes(
        pytest.importorskip("cv2").imencode(".png", np.full((4, 4, 3), 4095, np.uint16))[1]
    )
    with pytest.raises(InputError, match="would be dark"):
        open_picture(str(tmp_path / "a.png"))
