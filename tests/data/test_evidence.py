"""Trees that could be read in two ways."""

import itertools
import json
import re

import pytest
import yaml

from cdkernels import InputError
from cdkernels.data import read_domain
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
        ("cam1-door cam2-hall", 2),
        ("front_cam rear_cam", 2),
        ("ch01 ch02", 2),
        ("MOT17-02 MOT17-04", 2),
        ("entrance exit", 0),
        ("fold0 fold1", 0),
    ],
)
def test_the_pattern_that_a_refusal_suggests_finds_the_identities(tops, cameras, tmp_path):
    doubt = read_domain(tree(tmp_path, tops, "01 02 03 04 05 06")).doubt
    assert sizes(re.search("such as '(.*?)'", doubt)[1]) == {"train": (48, 6, cameras)}


@pytest.mark.parametrize(
    "below",
    [
        "jan feb mar apr may jun",
        "2015 2016 2017 2018 2019 2020",
        "cam0 cam1 cam2 cam3 cam4 cam5",
        *(" ".join(f"{start}{k}" for k in range(1, 7)) for start in ("2024-01-0", "session")),
    ],
)
def test_a_persons_photographs_may_lie_in_the_same_subfolders(below, tmp_path):
    assert read_domain(tree(tmp_path, "ann bob cy", below)).doubt is None
    assert sizes(tmp_path) == {"train": (72, 3, 0)}


@pytest.mark.parametrize(
    ("name", "header", "line"),
    [
        ("list.txt", "", "{path} {label} 1"),
        ("list.txt", "", "{path} {label} 1 0"),
        ("list.txt", "", "{label} {path}"),
        ("meta/splits/train.txt", "", "{path} {label}"),
        ("labels.CSV", "filename,name\n", "{path},{label}"),
        ("meta/labels.csv", "image,id\n", "{stem},{label}"),
        ("list.txt", "", "{stem} {label}"),
        ("list.txt", "# the labels\n", "{path} {label}"),
        ("train.lst", "", "7\t{label}\t{path}"),
        ("labels.csv", "8\nimage,whale_id\n", "{path},{label}"),
        ("metadata.csv", "file_name,species\n", "{path},kind{label}"),
        ("list.txt", "", "{path} 10{label} 2 450"),
        ("labels.csv", "path,target\n", "/home/me/data/{path},{label}"),
    ],
)
def test_a_list_with_other_labels_is_noticed(name, header, line, tmp_path):
    files = [f.relative_to(tmp_path) for f in sorted(tree(tmp_path, "part0 part1").rglob("*.jpg"))]
    lines = [line.format(path=f, stem=f.stem, label=k % 3) for k, f in enumerate(files)]
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text(header + "\n".join(lines))
    assert "gives its images other labels" in read_domain(tmp_path).doubt


@pytest.mark.parametrize(
    ("places", "numbers"),
    [
        ("entrance lobby", "0001 0002 0003"),
        ("entrance lobby roof", "1 2 3 4 5"),
        ("entrance lobby roof yard", "0001 0002 0003 0004 0005"),
    ],
)
def test_places_over_numbered_folders_are_not_identities(places, numbers, tmp_path):
    doubt = read_domain(tree(tmp_path, places, numbers)).doubt
    assert sizes(re.search("such as '(.*?)'", doubt)[1])["train"][1] == len(numbers.split())


@pytest.mark.parametrize(
    "levels",
    [
        ("north south", "cam1 cam2", "0001 0002 0003"),
        ("north south", "may june", "person1 person2 person3"),
        ("2024-05-01 2024-05-02 2024-05-03 2024-05-04", "ann bob cy"),
    ],
)
def test_sites_and_days_above_the_identities_are_noticed(levels, tmp_path):
    doubt = read_domain(tree(tmp_path, *levels)).doubt
    assert sizes(re.search("such as '(.*?)'", doubt)[1])["train"][1] == 3


@pytest.mark.parametrize(
    "levels",
    [
        ("MOT17-02-FRCNN MOT17-04-FRCNN", "img1"),
        ("fold0 fold1 fold2 fold3 fold4", "happy sad"),
        ("lobby.mp4 door.mp4 hall.mp4 yard.mp4", "1 2 3"),
        ("siteA siteB siteC siteD", "1 2 3"),
        ("images masks",),
        ("100RECNX 101RECNX",),
        ("2024-05-01 2024-05-02",),
    ],
)
def test_days_recordings_and_parts_of_a_set_are_not_identities(levels, tmp_path):
    assert "days, recordings or parts" in read_domain(tree(tmp_path, *levels)).doubt


@pytest.mark.parametrize(
    ("folders", "name", "is_refused"),
    [
        ("occluded partial whole", "{series:03}_{shot:03}.jpg", True),
        ("detected labeled", "1_{series:03}_2_{shot:02}.png", True),
        ("P1/cam1 P1/cam2 P2/cam1 P2/cam2", "{series:03}_{shot:05}.png", True),
        ("ann bob", "{series}{shot}_01.jpg", False),
        ("ann bob", "202405{series:02}_1200{shot:02}.jpg", False),
        ("ann bob", "2024_05_{series:02}_{shot}.jpg", False),
        ("ann bob", "{series:02}_05_2024_{shot}.jpg", False),
        ("female male", "{series}_0_1_2017011617452512{shot}.jpg", False),
        ("train/real train/fake test/real test/fake", "{series:03}_{shot:03}.png", False),
        ("ann bob cy dee eve fay", "{series:03}_{shot:03}.jpg", False),
    ],
)
def test_a_few_folders_of_many_numbered_series_are_not_identities(
    folders, name, is_refused, tmp_path
):
    for folder, series, shot in itertools.product(folders.split(), range(1, 31), range(3)):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        (tmp_path / folder / name.format(series=series, shot=shot)).touch()
    doubt = read_domain(tmp_path).doubt
    assert "start its files' names" in doubt if is_refused else doubt is None


@pytest.mark.parametrize(
    ("start", "folders", "shots", "reason"),
    [
        ("c", 3, 100, "named like cameras"),
        ("video_", 2, 100, "named like cameras"),
        ("part", 2, 100, "parts of a set"),
        ("c", 3, 20, None),
        ("c", 10, 100, None),
        ("part", 3, 20, None),
        ("train/c", 3, 100, None),
    ],
)
def test_a_few_full_folders_named_like_recordings_are_not_identities(
    start, folders, shots, reason, tmp_path
):
    for folder, shot in itertools.product(range(folders), range(shots)):
        (tmp_path / f"{start}{folder}").mkdir(parents=True, exist_ok=True)
        (tmp_path / f"{start}{folder}" / f"shot{shot}.jpg").touch()
    doubt = read_domain(tmp_path).doubt
    assert reason in doubt if reason else doubt is None


@pytest.mark.parametrize(
    ("tops", "kind"),
    [("trainval holdout", "splits"), ("DevData eval1", "splits"), ("c1 c2", "cameras")],
)
def test_splits_and_cameras_are_noticed_above_named_people(tops, kind, tmp_path):
    assert f"named like {kind}" in read_domain(tree(tmp_path, tops, "ann bob")).doubt


@pytest.mark.parametrize("wrapper", ["images", "test", "no_label"])
def test_a_folder_that_wraps_a_whole_test_split_is_no_identity(wrapper, tmp_path):
    tree(tmp_path, "train", "ann bob")
    assert sizes(tree(tmp_path, "test", wrapper)) == {"train": (8, 2, 0), "test": (4, 0, 0)}


@pytest.mark.parametrize("levels", [("DEVON VALERIE ANN",), ("c0 c1 c2 c3", "left right")])
def test_names_that_only_resemble_splits_or_cameras_are_identities(levels, tmp_path):
    assert read_domain(tree(tmp_path, *levels)).doubt is None


@pytest.mark.parametrize("folders", ["test", "train test", "train extra"])
def test_images_beside_the_splits_are_counted(folders, tmp_path):
    (tree(tmp_path, folders) / "cover.jpg").touch()
    assert read_domain(tmp_path).left_out == 1


@pytest.mark.parametrize("size", ["{} 480", "{} 480 3", "3 480 {}"])
def test_sizes_and_a_models_outputs_are_no_labels(size, tmp_path):
    files = sorted(tree(tmp_path, "ann bob cy dee").glob("*/*"))
    rows = [f"{file} {size.format(640 + row % 5)}" for row, file in enumerate(files)]
    (tmp_path / "sizes.txt").write_text("\n".join(rows))
    (tmp_path / "outputs/first").mkdir(parents=True)
    rows = [f"{file},{row % 3}" for row, file in enumerate(files)]
    (tmp_path / "outputs/first/predictions.csv").write_text("\n".join(["image,label", *rows]))
    assert read_domain(tmp_path).doubt is None


def test_empty_folders_do_not_make_one_persons_occasions_the_identities(tmp_path):
    (tree(tmp_path, "alice", "home work") / "bob").mkdir()
    assert "single identity" in read_domain(tmp_path).doubt


def test_a_recycle_bin_is_no_identity(tmp_path):
    assert sizes(tree(tmp_path, "ann bob $RECYCLE.BIN #recycle")) == {"train": (8, 2, 0)}


@pytest.mark.parametrize(("people", "loose"), [("Ann Val", "a.txt"), ("Ann Bob", "preview.png")])
def test_a_tree_that_only_looks_irregular_is_given_a_pattern(people, loose, tmp_path):
    (tree(tmp_path, people) / loose).touch()
    assert sizes(re.search("write '(.*?)'", read_domain(tmp_path).doubt)[1]) == {"train": (8, 2, 0)}


def test_places_that_share_no_number_are_not_identities(tmp_path):
    tree(tmp_path, "entrance", "0001 0002")
    assert "within its folders" in read_domain(tree(tmp_path, "lobby", "0003 0004")).doubt


@pytest.mark.parametrize(("people", "below"), [("ann bob", "1 2"), ("a b c d", "1 2 3 4 5")])
def test_a_persons_photographs_may_lie_in_numbered_subfolders(people, below, tmp_path):
    assert read_domain(tree(tmp_path, people, below)).doubt is None


def as_coco(labels):
    images = [{"id": k, "file_name": name} for k, name in enumerate(labels)]
    notes = [{"id": k, "image_id": k, "category_id": c} for k, c in enumerate(labels.values())]
    return {"images": images, "annotations": notes}


JSON_FORMS = {
    "columns": lambda labels: {"paths": list(labels), "labels": list(labels.values())},
    "by image": lambda labels: labels,
    "by stem": lambda labels: {name[6:-4]: label for name, label in labels.items()},
    "objects by image": lambda labels: {name: {"pid": c, "cam": 1} for name, c in labels.items()},
    "by label": lambda labels: {c: [n for n in labels if labels[n] == c] for c in labels.values()},
    "rows": lambda labels: {"name": "set", "train": [[n, c, 0] for n, c in labels.items()]},
    "numbered objects": lambda labels: [
        {"id": k, "file": name, "label": labels[name]} for k, name in enumerate(labels)
    ],
    "objects by label": lambda labels: [
        {"id": c, "images": [n for n in labels if labels[n] == c]} for c in set(labels.values())
    ],
    "coco": as_coco,
}


@pytest.mark.parametrize(("name", "dump"), [("labels.json", json.dumps), ("labels.yml", yaml.dump)])
@pytest.mark.parametrize("form", JSON_FORMS)
def test_nested_lists_count_only_if_their_labels_differ(form, name, dump, tmp_path):
    files = sorted(tree(tmp_path, "part0 part1").rglob("*.jpg"))
    names = [file.relative_to(tmp_path).as_posix() for file in files]
    other = {name: k % 3 for k, name in enumerate(names)}
    same = {name: k // 4 for k, name in enumerate(names)}
    (tmp_path / name).write_text(dump(JSON_FORMS[form](other)))
    assert f"{name} gives its images other labels (such as part0/" in read_domain(tmp_path).doubt
    (tmp_path / name).write_text(dump(JSON_FORMS[form](same)))
    assert read_domain(tmp_path).doubt is None


def test_yaml_that_is_broken_or_repeats_itself_does_not_hold_up_the_reading(tmp_path):
    doublings = (f"- &a{k + 1} [*a{k}, *a{k}]" for k in range(60))
    (tree(tmp_path, "ann bob") / "a.yaml").write_text("\n".join(["- &a0 []", *doublings]))
    (tmp_path / "b.yaml").write_text("a: [b")
    assert read_domain(tmp_path).doubt is None


SIDECARS = {
    ".json": '{{"version": "5.2", "shapes": [{{"label": "{}", "points": [[0, 0], [9, 9]]}}]}}',
    ".jpg.json": '{{"identity": "{}"}}',
    ".xml": "<annotation><object><name>{}</name><pose>Left</pose></object></annotation>",
    ".txt": "{}\n",
}


@pytest.mark.parametrize("suffix", SIDECARS)
def test_a_label_file_for_each_image_counts_only_if_its_labels_differ(suffix, tmp_path):
    files = sorted(tree(tmp_path, "part0 part1").rglob("*.jpg"))

    def doubt_with(label_of):
        for k, file in enumerate(files):
            file.with_suffix(suffix).write_text(SIDECARS[suffix].format(label_of(k)))
        return read_domain(tmp_path).doubt

    assert f"part0/shot0-0{suffix}, with the files like it, gives" in doubt_with(lambda k: k % 3)
    assert doubt_with(lambda k: k // 4) is None
    assert doubt_with(lambda k: "person") is None


@pytest.mark.parametrize("text", ["a photograph of {}", "{} 0.5 0.5 0.2 0.4", "{},2", ""])
def test_captions_and_boxes_beside_the_images_are_no_labels(text, tmp_path):
    for k, file in enumerate(sorted(tree(tmp_path, "ann bob").rglob("*.jpg"))):
        file.with_suffix(".txt").write_text(text.format(k % 3))
    assert read_domain(tmp_path).doubt is None


@pytest.mark.parametrize("relative", [False, True])
def test_a_list_in_each_folder_names_that_folders_images(relative, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder, shot in itertools.product(("part0", "part1"), range(4)):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / f"{shot}.jpg").touch()

    def doubt_with(labels):
        for folder in tmp_path.iterdir():
            lines = (f"{shot}.jpg,{label}" for shot, label in enumerate(labels))
            (folder / "labels.csv").write_text("\n".join(["file,id", *lines]))
        return read_domain("." if relative else tmp_path).doubt

    assert "part0/labels.csv gives its images other labels" in doubt_with("aabb")
    assert doubt_with("aaaa") is None


def test_json_lines_with_other_labels_are_noticed(tmp_path):
    files = sorted(tree(tmp_path, "part0 part1").rglob("*.jpg"))
    lines = (json.dumps({"file_name": f.name, "label": k % 3}) for k, f in enumerate(files))
    (tmp_path / "metadata.jsonl").write_text("\n".join(lines))
    assert "gives its images other labels" in read_domain(tmp_path).doubt


XML_ITEMS = {
    "attributes": '<Item imageName="{name}" vehicleID="{label}" cameraID="c001"/>',
    "children": "<image><file>{name}</file><person_id> {label} </person_id></image>",
}


@pytest.mark.parametrize("form", XML_ITEMS)
def test_xml_with_other_labels_is_noticed_and_with_the_same_ones_is_not(form, tmp_path):
    names = [file.name for file in sorted(tree(tmp_path, "part0 part1").rglob("*.jpg"))]

    def doubt_with(label_of):
        items = (XML_ITEMS[form].format(name=n, label=label_of(k)) for k, n in enumerate(names))
        head = '<?xml version="1.0" encoding="gb2312" ?>\n'
        (tmp_path / "labels.xml").write_text(f"{head}<Set><Items>{''.join(items)}</Items></Set>")
        return read_domain(tmp_path).doubt

    (tmp_path / "broken.xml").write_text("<a><b></a>")
    assert "labels.xml gives its images other labels" in doubt_with(lambda k: k % 3)
    assert doubt_with(lambda k: k // 4) is None


def test_a_list_that_is_too_large_to_check_is_named(tmp_path):
    with (tree(tmp_path, "ann bob") / "labels.json").open("w") as file:
        file.truncate(65 << 20)
    assert "labels.json is too large" in read_domain(tmp_path).doubt
    assert sizes(f"folders:{tmp_path}") == {"train": (8, 2, 0)}


def test_json_without_labels_does_not_count(tmp_path):
    names = [file.name for file in sorted(tree(tmp_path, "ann bob").rglob("*.jpg"))]
    others = [
        {"files": names},
        {"train": names[::2], "test": names[1::2]},
        {name: f"checksum {k}" for k, name in enumerate(names)},
        {name: [0, 0, k % 3, 9] for k, name in enumerate(names)},
        [{"file": name, "width": k % 3} for k, name in enumerate(names)],
        {"images": 8, "annotations": None},
    ]
    for k, text in enumerate([*map(json.dumps, others), "{broken", "[" * 100_000, ""]):
        (tmp_path / f"{k}.json").write_text(text)
    assert read_domain(tmp_path).doubt is None


def numbered_names(root, numbers, cameras, shots=1):
    for number, camera, shot in itertools.product(numbers, cameras, range(shots)):
        (root / f"{number:06}_c{camera}_{shot}.jpg").touch()
    return root


@pytest.mark.parametrize("cameras", [[1], [1, 2]])
def test_a_number_that_comes_once_per_camera_is_a_frame(cameras, tmp_path):
    domain = read_domain(numbered_names(tmp_path, range(6), cameras))
    assert re.search(r"frame's does \(such as 000000_c1_0.jpg.*market-names:", domain.doubt)
    assert len(set(domain.split("train").cameras)) == len(cameras)
    assert read_domain(f"market-names:{tmp_path}").doubt is None


def test_a_number_that_a_camera_sees_again_is_an_identity_unless_it_is_the_only_one(tmp_path):
    assert "the same number" in read_domain(numbered_names(tmp_path, [7], [1, 2], 2)).doubt
    assert read_domain(numbered_names(tmp_path, [8], [1, 2], 2)).doubt is None
    lines = (f"{file.name} {k % 3}" for k, file in enumerate(sorted(tmp_path.iterdir())))
    (tmp_path / "labels.txt").write_text("\n".join(lines))
    assert "gives its images other labels" in read_domain(tmp_path).doubt


@pytest.mark.parametrize("relative", [False, True])
def test_several_sets_train_without_labels_and_without_their_test_images(
    relative, tmp_path, monkeypatch
):
    monkeypatch.chdir(tree(tree(tmp_path, "a b", "train test", "x y"), "loose"))
    domain = read_domain(root := "." if relative else tmp_path)
    assert sizes(root) == {"train": (20, 0, 0), "test": (16, 0, 0)}
    assert not any("/test/" in file for file in domain.split("train").images)
    with pytest.raises(InputError, match="holds the data sets a, b"):
        domain.split("train", labelled=True)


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


def test_market_keeps_images_in_subfolders_and_under_a_plain_name(tmp_path):
    for folder in ("bounding_box_train", "bounding_box_train/0001", "Query", "gallery"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "0001_c1s1_000001_00.jpg").touch()
    assert sizes(tmp_path) == {"train": (2, 1, 1), "query": (1, 1, 1), "gallery": (1, 1, 1)}


def suggested(root):
    return re.search("such as '(.*?)'", read_domain(root).doubt)[1]


@pytest.mark.parametrize(
    "tops", ["test_probe test_gallery", "queries_all database_all", "traindata testdata"]
)
def test_splits_under_longer_names_are_not_identities(tops, tmp_path):
    assert list(sizes(suggested(tree(tmp_path, tops, "ann bob"))).values()) == [(8, 2, 0)] * 2


def test_a_split_that_was_unpacked_into_itself_is_no_identity(tmp_path):
    for split in ("train", "test"):
        tree(tmp_path, split, split, "ann bob")
    assert sizes(suggested(tmp_path)) == {"train": (8, 2, 0), "test": (8, 2, 0)}


def test_a_few_groups_of_many_folders_are_not_identities(tmp_path):
    for species in ("cats", "dogs"):
        tree(tmp_path, species, " ".join(species[0] + letter for letter in "abcdefghij"))
    assert sizes(suggested(tmp_path)) == {"train": (80, 20, 0)}


def test_expressions_are_classes_whatever_lies_within_them(tmp_path):
    assert read_domain(tree(tmp_path, "happy sad", "subject01 subject02")).doubt is None


def test_a_suggested_pattern_finds_the_id_in_a_name(tmp_path):
    for camera, person in itertools.product("ab", range(3)):
        (tmp_path / f"cam_{camera}").mkdir(exist_ok=True)
        (tmp_path / f"cam_{camera}/{person:03}_45.bmp").touch()
    assert sizes(suggested(tmp_path)) == {"train": (6, 3, 2)}


def test_a_list_beside_a_lone_folder_counts(tmp_path):
    files = sorted(tree(tmp_path, "images", "part0 part1").rglob("*.jpg"))
    lines = (f"{file.relative_to(tmp_path)},{k % 3}" for k, file in enumerate(files))
    (tmp_path / "metadata.csv").write_text("\n".join(["path,identity", *lines]))
    assert "metadata.csv gives its images other labels" in read_domain(tmp_path).doubt


@pytest.mark.parametrize("name", ["notes.txt", "list_train.txt", "list/train_list.txt"])
@pytest.mark.parametrize("cells", [["train", "test"], ["cam0", "cam1"], ["CC-BY"] * 2])
def test_a_list_of_other_facts_does_not_count(name, cells, tmp_path):
    files = sorted(tree(tmp_path, "ann bob").rglob("*.jpg"))
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("\n".join(f"{f.name} {cells[k % 2]}" for k, f in enumerate(files)))
    assert (read_domain(tmp_path).doubt, sizes(tmp_path)) == (None, {"train": (8, 2, 0)})


def test_dukes_tracklets_give_their_cameras(tmp_path):
    for person, camera in itertools.product(("0001", "0002"), (1, 6)):
        (tmp_path / person).mkdir(exist_ok=True)
        (tmp_path / f"{person}/{person}C{camera}F0099X30823.jpg").touch()
    assert sizes(tmp_path) == {"train": (4, 2, 2)}


@pytest.mark.parametrize(
    ("header", "line"),
    [
        ("path,batch_id,is_valid\n", "{path},{other},{other}"),
        ("path,whale_id,batch_id\n", "{path},{same},{finer}"),
        ("", "{same} {other} {path}"),
        ("", "{path} {other} {same}"),
    ],
)
def test_another_column_does_not_count_if_it_is_coarser_or_one_agrees(header, line, tmp_path):
    files = enumerate(sorted(tree(tmp_path, "ann bob").rglob("*.jpg")))
    lines = (line.format(path=f.name, same=k // 4, other=k % 2, finer=k % 3) for k, f in files)
    (tmp_path / "notes.csv").write_text(header + "\n".join(lines))
    assert read_domain(tmp_path).doubt is None


def test_a_few_animals_may_have_many_clips(tmp_path):
    for name in ("bella", "rex"):
        tree(tmp_path, name, " ".join(f"{name}_{k}" for k in range(10)))
    assert read_domain(tmp_path).doubt is None


@pytest.mark.parametrize("pattern", ["{id}_c{camera}*.jpg", "{id}*_c{camera}s*.jpg"])
def test_a_field_before_a_star_takes_its_whole_number_or_word(pattern, tmp_path):
    for person, camera in itertools.product(("ann", "abe"), (1, 2, 10, 11)):
        (tmp_path / f"{person}_c{camera}s1.jpg").touch()
    assert sizes(tmp_path / pattern) == {"train": (8, 2, 4)}
