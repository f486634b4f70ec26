import os
import subprocess
import sys
import unicodedata
import zipfile

import numpy as np
import pytest
from PIL import Image
from support import real_data
from support.runs import write_digit_files

from cdkernels._errors import InputError
from cdkernels.data import read_domain, read_images
from cdkernels.data.image_set import ImageSet, as_files


def touch(root, names, text=""):
    for folder in {name.rpartition("/")[0] for name in names}:
        (root / folder).mkdir(parents=True, exist_ok=True)
    for name in names:
        (root / name).write_text(text, encoding="utf-8")


def listing(archive):
    with zipfile.ZipFile(real_data(f"lists/{archive}")) as files:
        return {name.split("/")[-1]: files.read(name).decode() for name in files.namelist()}


def counts(domain):
    return {s: (len(p), len(set(p.ids)), len(set(p.cameras))) for s, p in domain.splits.items()}


def rows(domain):
    return {
        split: [
            (
                part.name(k).removeprefix(
                    f"{domain.path if domain.path.is_dir() else domain.path.parent}/"
                ),
                *(column[k] for column in (part.ids, part.cameras) if column is not None),
            )
            for k in range(len(part))
        ]
        for split, part in domain.splits.items()
    }


def test_market_1501s_real_names(tmp_path):
    root = tmp_path / "run1_c2" / "Market-1501-v15.09.15"
    for name, text in listing("market1501_names.zip").items():
        touch(root / name.removesuffix(".txt"), [*text.split(), "Thumbs.db"])
    want = {"train": (12936, 751, 6), "query": (3368, 750, 6), "gallery": (15913, 751, 6)}
    assert counts(read_domain(root.parent)) == want


def test_msmt17s_real_lists(tmp_path, monkeypatch):
    for name, text in listing("msmt17_lists.zip").items():
        (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=r"list_train.txt, line 1: there is no file"):
        read_domain(tmp_path)
    monkeypatch.setattr("os.path.isfile", lambda file: True)
    want = {"train": (32621, 1041, 15), "query": (11659, 3060, 15), "gallery": (82161, 3060, 15)}
    assert counts(read_domain(tmp_path)) == want


def test_duke_personx_and_unreal(tmp_path):
    touch(
        tmp_path / "duke/DukeMTMC-reID",
        ["query/0005_c2_f01.JPG", "bounding_box_test/0007_c8_f02.jpg"],
    )
    assert rows(read_domain(tmp_path / "duke")) == {
        "query": [("query/0005_c2_f01.JPG", 5, 0)],
        "gallery": [("bounding_box_test/0007_c8_f02.jpg", 7, 1)],
    }
    touch(tmp_path / "x/bounding_box_train", ["1_c10s1.jpg", "1_c11s1.jpg", "2_c3s1.jpg"])
    assert read_domain(tmp_path / "x").splits["train"].cameras.tolist() == [1, 2, 0]
    touch(tmp_path / "x/bounding_box_train", ["holiday.jpg"])
    with pytest.raises(InputError, match=r"holiday\.jpg is of another kind"):
        read_domain(tmp_path / "x").check_labels()
    touch(tmp_path / "u", ["unreal_v1.1/a b.jpg", "unreal_v1.1/c.jpg"])
    touch(
        tmp_path / "u",
        ["list_unreal_train.txt"],
        "\ufeffunreal_v1.1/a b.jpg 9 3\r\n\r\nunreal_v1.1/c.jpg 10 4",
    )
    assert rows(read_domain(tmp_path / "u")) == {
        "train": [("unreal_v1.1/a b.jpg", 1, 3), ("unreal_v1.1/c.jpg", 0, 4)]
    }


def test_folders_as_people_keep_them(tmp_path):
    clutter = [
        ".DS_Store",
        "Thumbs.db",
        "Zoë K/._1.jpg",
        "__MACOSX/x.jpg",
        ".ipynb_checkpoints/1.png",
    ]
    touch(tmp_path / "ids", ["Zoë K/1.JPG", "Zoë K/day 2/2.jpeg", "007/a.png", "7/a.png", *clutter])
    assert rows(read_domain(tmp_path / "ids")) == {
        "train": [("007/a.png", 0), ("7/a.png", 1), ("Zoë K/1.JPG", 2), ("Zoë K/day 2/2.jpeg", 2)]
    }
    touch(
        tmp_path / "parts",
        ["Train/x.png", "query/b/1.png", "gallery/a/1.png", "gallery/b/2.png", "val/a/3.png"],
    )
    assert rows(read_domain(tmp_path / "parts")) == {
        "train": [("Train/x.png",)],
        "query": [("query/b/1.png", 1)],
        "gallery": [("gallery/a/1.png", 0), ("gallery/b/2.png", 1)],
        "test": [("val/a/3.png", 0)],
    }
    touch(tmp_path / "ids", ["loose.png"])
    with pytest.raises(InputError, match=r"found both loose\.png and 007/"):
        read_domain(tmp_path / "ids").check_labels()
    assert len(read_images(tmp_path / "ids")["images"]) == 5


def test_any_stored_form_of_an_image_gives_the_same_picture(tmp_path):
    (plain,) = write_digit_files(tmp_path, ["grey.png"])
    with Image.open(plain) as grey:
        exif = Image.Exif()
        exif[0x0112] = 6
        grey.rotate(90).save(tmp_path / "rotated.png", exif=exif)
        grey.convert("RGBA").save(tmp_path / "alpha.png")
        grey.convert("P").save(tmp_path / "palette.gif")
        Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save(tmp_path / "deep.png")
    images = read_domain(tmp_path).splits["train"]
    assert (len(images), len({images.picture(row).tobytes() for row in range(5)})) == (5, 1)
    plain.write_bytes(plain.read_bytes()[:60])
    with pytest.raises(InputError, match=r"grey\.png: cannot read"):
        ImageSet(as_files([plain])).picture(0)


CLEAN = "path,id,camera,split\nimg/é 1.png,Zoë,door,train\nimg/2.png,Al,hall,query\n"


@pytest.fixture
def manifest(tmp_path):
    touch(tmp_path, ["img/é 1.png", "img/2.png"])

    def read(text, encoding="utf-8"):
        (tmp_path / "list.csv").write_bytes(text.encode(encoding))
        return read_domain(tmp_path / "list.csv")

    return read


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , ").replace("train", "Train"),
        CLEAN.replace("path,id,camera,split", '"Path",ID,Camera ID,SPLIT'),
        CLEAN.replace("\n", ",,\n,,,\n\n"),
        "Door cameras, May;;;\n\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("/", "\\"),
        unicodedata.normalize("NFD", CLEAN),
    ],
)
def test_a_manifest_as_spreadsheets_save_it(text, manifest):
    assert rows(manifest(text)) == {
        "train": [("img/é 1.png", 1, 0)],
        "query": [("img/2.png", 0, 1)],
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("path", "file"), "line 1: expected a header with a column named path"),
        (CLEAN.replace("camera", "id"), "line 1: two columns give the id"),
        (CLEAN.replace("2.png", "3.png"), "line 3: there is no file"),
        (CLEAN.replace("query", "later"), "line 3: expected a split"),
        (CLEAN.replace("Al", "Al,Jr"), "line 3: 5 cells under 4 columns"),
        (CLEAN + "img/2.png,,hall,train", "line 4: id is blank"),
        ("path,left,top\nimg/2.png,1,2", "right is absent"),
        ("path;left;top;right;bottom\nimg/2.png;1,5;2;3;4", "line 2: expected left in pixels"),
        ("path,id\n", "no rows"),
    ],
)
def test_a_faulty_manifest_names_the_line_and_the_cause(text, message, manifest):
    with pytest.raises(InputError, match=message):
        manifest(text).check_labels()


def test_a_manifest_in_another_encoding_says_so(manifest):
    with pytest.raises(InputError, match="line 2: not UTF-8"):
        manifest(CLEAN, "cp1252")


def test_a_manifest_with_boxes_and_landmarks(manifest):
    header = "path,label,left,top,right,bottom," + ",".join(f"x{k},y{k}" for k in range(1, 6))
    part = manifest(f"{header}\nimg/2.png,3.0,1,2,30.5,40,0,1,2,3,4,5,6,7,8,9").splits["train"]
    assert (part.ids.tolist(), part.boxes.tolist()) == ([3], [[1, 2, 30.5, 40]])
    assert part.landmarks.tolist() == np.arange(10).reshape(1, 5, 2).tolist()


BOX, POINTS = "1.9 2 30 40", "0 1\n2 3\n4 5\n6 7\n8.5 9\n"
MARKS = "annos/landmark_5/a.txt"
# A happy face in each set: (list, its row, image, box file, landmark file).
FACE_SETS = {
    "RAF": ("basic/EmoLabel/list_patition_label.txt", "train_1.jpg 4", "basic/Image/original/train_1.jpg",
            "basic/Annotation/boundingbox/train_1.txt", "basic/Annotation/Landmarks_5/train_1.txt"),
    "AsianMovie": ("list/train_list.txt", f"a.jpg {BOX} 0 1\nb.jpg {BOX} 0 8", "images/a.jpg", None, MARKS),
    "CK": (None, None, "Train/CK+_Train_crop/Happy/a.png", None,
           "Train/CK+_Train_crop/landmark_5/Happy/a.txt"),
    "JAFFE": ("list/list_putao.txt", "a.tiff 3", "images/a.tiff", "annos/bbox/a.txt", MARKS),
    "SFEW": (None, None, "Train/imgs/Happy/a.png", "Train/Annotations/Bboxs/Happy/a.txt",
             "Train/Annotations/Landmarks_5/Happy/a.txt"),
    "fer": ("list/train_list.txt", "a.jpg 3", "images/a.jpg", None, MARKS),
    "ExpW": ("list/Landmarks_5/train_list_5landmarks.txt", f"a.jpg 0 {BOX} 3 {' '.join(POINTS.split())}",
             "data/image/origin/a.jpg", None, None),
    "mm": ("list/list.txt", "a.jpg 3", "images/a.jpg", "annos/bbox/a.txt", MARKS),
    "cas": ("list/list.txt", "a.jpg 3", "images/a.jpg", None, "annos/landmark_5/VL_Acropped/Strong/a.txt"),
    "WFED": ("list/train_random.txt", f"a {BOX} 1", "images/a.jpg", None, "annos/5_landmarks/a.txt"),
}  # fmt: skip


@pytest.mark.parametrize("name", FACE_SETS)
def test_the_expression_sets(name, tmp_path):
    (file, row, image, box, marks), root = FACE_SETS[name], tmp_path / name
    for path, text in ((file, row), (image, ""), (box, BOX), (marks, POINTS)):
        touch(root, [path] if path else [], text)
    part = read_domain(root).splits["train"]
    assert (part.images.tolist(), part.ids.tolist()) == ([str(root / image)], [3])
    np.testing.assert_equal(part.boxes[0], [1, 2, 30, 40] if box or BOX in (row or "") else np.nan)
    assert part.landmarks.ravel().tolist() == list(range(10))
    assert sum(map(len, read_images(root).values())) == 1
    if marks:
        (root / marks).write_text("1 2\n3")
        with pytest.raises(InputError, match="expected 10 numbers"):
            read_domain(root)
        (root / marks).unlink()
        with pytest.raises(InputError, match=r"there is no file .*\.txt"):
            read_domain(root)


def test_a_manifests_text_does_not_depend_on_the_locale():
    program = (
        "from cdkernels.data.labels import numbered as n; print(ascii(n({'': ['Zo\\xeb']}, '')[1]))"
    )
    ascii_locale = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    printed = subprocess.check_output([sys.executable, "-c", program], env=ascii_locale, text=True)
    assert printed.strip() == ascii(("Zoë",))
