"""What a trained model writes and reads back."""

import contextlib
import resource
import shutil
import signal

import numpy as np
import pytest
import torch
from matplotlib.backend_bases import FigureCanvasBase
from PIL import Image
from support.people import people, picture, scored_people
from support.runs import call, read_rows

import cdkernels
from cdkernels._files import csv_text
from cdkernels.data import read_domain
from cdkernels.data.readers.listing import images_below
from cdkernels.data.survey import labels_are_classes
from cdkernels.inference.embeddings import images_behind
from cdkernels.plots.figures import plot_matrix


@contextlib.contextmanager
def files_limited_to(size):
    """A write past that size fails, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_cluster_does_not_give_a_row_the_path_of_another_folders_image(run, tmp_path):
    """Only the files' last names are compared, and each camera numbers its frames from 0."""
    cameras = ["cam1", "cam2", "cam10"]  # a folder lists cam10 before cam2
    lines = ["path,camera"]
    for person, camera in enumerate(cameras):
        for shot in range(8):
            picture(tmp_path / "crops" / camera / f"{shot}.png", person, shot)
            lines.append(f"{camera}/{shot}.png,{camera}")
    (manifest := tmp_path / "crops" / "cameras.csv").write_text("\n".join(lines))
    features, out = tmp_path / "f.npy", tmp_path / "labels.csv"
    assert call("embed", run, tmp_path / "crops", "--out", features)[0] == 0

    status, _, err = call("cluster", features, "--data", manifest, "--k1", 6, "--out", out)
    if status:
        assert "cam10" in err or "order" in err
    else:
        embedded = {row["row"]: row["path"] for row in read_rows(tmp_path / "f.names.csv")}
        assert {row["row"]: row["path"] for row in read_rows(out)} == embedded


def test_an_embed_that_fails_halfway_leaves_no_new_features_under_old_names(run, tmp_path):
    """The features are replaced before the names. Here the disk fills between the two."""
    deep = "/".join(["d" * 200] * 8)  # so that the names take more room than the features
    for person in range(4):
        picture(tmp_path / "monday" / f"person{person}.png", person)
        picture(tmp_path / "tuesday" / deep / f"{9 - person}-person{person}.png", person)
    gallery, out = tmp_path / "gallery.npy", tmp_path / "matches.csv"
    assert call("embed", run, tmp_path / "monday", "--out", gallery)[0] == 0
    with files_limited_to(gallery.stat().st_size + 500):
        assert call("embed", run, tmp_path / "tuesday", "--out", gallery)[0] == 1

    query = tmp_path / "monday" / "person0.png"
    status, _, err = call("search", run, query, "--gallery", gallery, "--top", 1, "--out", out)
    if status:
        assert "gallery" in err
    else:
        assert read_rows(out)[0]["match"].endswith("person0.png")


def test_search_does_not_draw_a_replaced_image_with_the_old_ones_similarity(run, tmp_path):
    """Only the names are compared, so the picture shows a stranger as a match of 1.000."""
    for person in range(4):
        picture(tmp_path / "crops" / f"{person}.png", person)
    query, gallery = picture(tmp_path / "wanted.png", 0), tmp_path / "gallery.npy"
    assert call("embed", run, tmp_path / "crops", "--out", gallery)[0] == 0
    picture(tmp_path / "crops" / "0.png", person=77)

    files = "--out", tmp_path / "matches.csv", "--plot", tmp_path / "matches.png"
    _, _, err = call("search", run, query, "--gallery", gallery, *files)
    assert "changed" in err


def test_search_does_not_draw_over_an_image_of_its_gallery(run, tmp_path):
    """An output that is the query is refused. One that is among the gallery's images is not."""
    files = [picture(tmp_path / "crops" / f"{person}.png", person) for person in range(4)]
    before = files[2].read_bytes()
    outputs = "--out", tmp_path / "matches.csv", "--plot", files[2]
    call("search", run, files[0], "--gallery", tmp_path / "crops", *outputs)
    assert files[2].read_bytes() == before


def test_the_manifest_behind_some_features_is_not_overwritten(run, tmp_path):
    names = [picture(tmp_path / f"{k}.png", k % 3, k).name for k in range(12)]
    (manifest := tmp_path / "m.csv").write_text(text := "\n".join(["path", *names]))
    assert call("embed", run, manifest, "--out", tmp_path / "f.npy")[0] == 0
    status, _, err = call("cluster", tmp_path / "f.npy", "--out", manifest)
    assert (status != 0, "would overwrite an input" in err, manifest.read_text()) == (
        True,
        True,
        text,
    )


def test_clusters_are_not_linked_into_their_own_data(run, tmp_path):
    data = people(tmp_path / "people")
    assert call("embed", run, data, "--out", tmp_path / "f.npy")[0] == 0
    err = call(
        "cluster", tmp_path / "f.npy", "--out", tmp_path / "c.csv", "--folders", data / "sorted"
    )[2]
    assert "each image twice" in err


def test_clusters_are_not_linked_beside_the_split_that_they_repeat(run, tmp_path):
    site = scored_people(tmp_path / "site")
    assert call("embed", run, site / "train", "--out", tmp_path / "f.npy")[0] == 0
    outputs = "--out", tmp_path / "c.csv", "--folders", site / "sorted"
    assert "each image twice" in call("cluster", tmp_path / "f.npy", *outputs)[2]


@pytest.mark.parametrize("name", ["top100.png", "person0/matches.png"])
def test_a_plot_among_the_images_does_not_become_one_of_them(name, run, tmp_path):
    data = people(tmp_path / "people")
    outputs = "--out", tmp_path / "m.csv", "--plot", data / name, "--top", 100
    for _ in range(2):
        assert call("search", run, data / "person0/0.png", "--gallery", data, *outputs)[0] == 0
        assert len(read_rows(tmp_path / "m.csv")) == 40
    assert (data / name).exists()
    assert read_domain(data).doubt is None


@pytest.mark.parametrize("kind", ["png", "jpg", "jpeg", "gif", "tif", "tiff", "webp", "avif"])
def test_a_plot_of_any_format_is_no_data(kind, tmp_path):
    if kind not in FigureCanvasBase.get_supported_filetypes():
        pytest.skip(f"this matplotlib writes no {kind}")
    Image.new("RGB", (8, 8)).save(tmp_path / f"alice.{kind}")
    plot_matrix(tmp_path / f"plot.{kind}", np.eye(2), ["a", "b"], "title", 0)
    assert images_below(tmp_path) == [f"{tmp_path}/alice.{kind}"]


def test_numbered_photographs_are_listed_without_being_opened(tmp_path, monkeypatch):
    for name in ("img1.jpg", "img2.jpg", "0.png", "frame001.png", "top5.png"):
        (tmp_path / name).touch()
    monkeypatch.setattr("cdkernels.data.readers.listing.is_our_plot", (opened := []).append)
    assert len(images_below(tmp_path)) == 5
    assert opened == [f"{tmp_path}/top5.png"]


def test_features_that_hold_a_sets_one_list_twice_keep_their_images(tmp_path):
    files = [picture(tmp_path / f"{k}.png", k).name for k in range(3)]
    (tmp_path / "f.names.csv").write_text(csv_text(["row", "path"], enumerate(files * 2)))
    assert images_behind(tmp_path / "f.npy", 6, str(tmp_path), None).names == files * 2


def test_a_table_does_not_replace_other_features(run, tmp_path):
    data = people(tmp_path / "people")
    for name in ("f.npy", "g.npy"):
        assert call("embed", run, data, "--out", tmp_path / name)[0] == 0
    assert "would overwrite" in call("cluster", tmp_path / "f.npy", "--out", tmp_path / "g.npy")[2]
    assert len(np.load(tmp_path / "g.npy")) == 40


def test_clusters_stay_identities_without_their_outliers(run, tmp_path):
    assert call("embed", run, people(tmp_path / "people"), "--out", tmp_path / "f.npy")[0] == 0
    outputs = "--out", tmp_path / "c.csv", "--folders", tmp_path / "sorted"
    assert call("cluster", tmp_path / "f.npy", *outputs)[0] == 0
    shutil.rmtree(tmp_path / "sorted/-1", ignore_errors=True)
    assert not labels_are_classes(read_domain(tmp_path / "sorted"))


@pytest.mark.parametrize("wrapper", ["images", "unknown"])
def test_val_is_scored_where_test_has_no_labels(wrapper, run, tmp_path):
    people(tmp_path / "train", count=2)
    wanted = cdkernels.load(run).evaluate(people(tmp_path / "val"))
    picture(tmp_path / "test" / wrapper / "0.png", 0)
    assert cdkernels.load(run).evaluate(tmp_path) == wanted


def test_a_picture_with_too_many_pixels_is_refused_with_the_cure(run, tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(cdkernels.InputError, match=r"a\.png: has over 200 pixels.*scale it down"):
        cdkernels.load(run).embed(picture(tmp_path / "a.png", 0))


def test_embed_may_replace_its_own_files_among_the_images(run, tmp_path):
    command = "embed", run, people(tmp_path), "--out", tmp_path / "f.npy"
    assert [call(*command)[0] for _ in range(2)] == [0, 0]


def test_a_model_writes_over_neither_its_run_nor_its_data_from_python(run, tmp_path):
    model, data = cdkernels.load(run), scored_people(tmp_path / "people")
    for attempt in (
        lambda: model.export(run / "checkpoint.pt"),
        lambda: model.evaluate(data, plot=data / "query" / "person0" / "9.png"),
    ):
        with pytest.raises(cdkernels.InputError, match="would overwrite an input"):
            attempt()


def test_a_tilde_is_the_home_folder_in_every_path(run, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    shutil.copytree(run, home / "run")
    picture(home / "a.png", 0)
    (home / "m.csv").write_text("path\na.png\n")
    assert call("embed", "~/run", "~/m.csv", "--out=~/f.npy")[0] == 0
    cdkernels.load("~/run").export("~/weights.pt")
    assert {"f.npy", "weights.pt"} <= {file.name for file in home.iterdir()}
    words = "search", "~/run", "manifest:~/m.csv", "--gallery=~/f.npy", "--out", home / "m.csv"
    assert "would overwrite an input" in call(*words)[2]


def test_features_need_no_suffix_but_the_name_of_a_file(run, tmp_path):
    query, out = picture(tmp_path / "a.png", 0), tmp_path / "m.csv"
    assert call("embed", run, query, "--out", tmp_path / "features")[0] == 0
    assert call("search", run, query, "--gallery", tmp_path / "features", "--out", out)[0] == 0
    with pytest.raises(SystemExit):
        call("embed", run, query, "--out", ".")


@pytest.mark.parametrize("gallery", ["boxes.csv", "f.npy"])
def test_matches_say_which_box_of_a_photograph_they_mean(gallery, run, tmp_path):
    picture(tmp_path / "a.png", 0)
    (boxes := tmp_path / "boxes.csv").write_text("path,bbox\na.png,0 0 8 16\na.png,8 0 8 16\n")
    assert call("embed", run, boxes, "--out", tmp_path / "f.npy")[0] == 0
    words = "--gallery", tmp_path / gallery, "--top", 1, "--out", tmp_path / "m.csv"
    assert call("search", run, boxes, *words)[0] == 0
    pairs = [(row["query_bbox"], row["match_bbox"]) for row in read_rows(tmp_path / "m.csv")]
    assert pairs == [("0 0 8 16",) * 2, ("8 0 8 16",) * 2]


@pytest.mark.parametrize("is_link", [False, True])
def test_the_images_of_a_manifest_are_found_again(is_link, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    query, manifest = picture(tmp_path / "a.png", 0), tmp_path / "crops.csv"
    if is_link:
        (tmp_path / "store").mkdir()
        manifest.symlink_to(tmp_path / "store" / "blob")
    manifest.write_text(f"path\n{query.name if is_link else query}\n")
    assert call("embed", run, manifest.name, "--out", "f.npy")[0] == 0
    words = "--gallery", "f.npy", "--out", "m.csv", "--plot", "m.png"
    assert (call("search", run, query, *words)[0], (tmp_path / "m.png").exists()) == (0, True)


@pytest.mark.parametrize(
    ("pattern", "status"), [("*/{id}/*", 1), ("people/{id}/*", 0), ("p*/{id}/*", 0)]
)
def test_clusters_may_lie_where_a_pattern_does_not_look(pattern, status, run, tmp_path):
    people(tmp_path / "people")
    assert call("embed", run, tmp_path / pattern, "--out", tmp_path / "f.npy")[0] == 0
    words = "--out", tmp_path / "l.csv", "--folders", tmp_path / "sorted"
    assert call("cluster", tmp_path / "f.npy", *words)[0] == status


def recalibrate(network):
    network.train()(torch.randn(8, 3, 32, 32))
    network.eval()


def average_through_data(network):
    for parameter in network.parameters():
        parameter.data.lerp_(torch.randn_like(parameter), 0.05)


@pytest.mark.parametrize("change", [recalibrate, average_through_data])
def test_a_model_follows_its_network_and_then_refuses_its_old_gallery(change, run, tmp_path):
    query, gallery = picture(tmp_path / "a.png", 0), tmp_path / "gallery.npy"
    assert call("embed", run, query, "--out", gallery)[0] == 0
    used, fresh = cdkernels.load(run), cdkernels.load(run)
    used.search(query, gallery)
    for model in (used, fresh):
        torch.manual_seed(0)
        change(model.network)
    assert np.array_equal(used.embed(query)[1], fresh.embed(query)[1])
    with pytest.raises(cdkernels.InputError, match="another model"):
        used.search(query, gallery)


def test_clusters_of_boxes_read_back_as_boxes(run, tmp_path):
    picture(tmp_path / "a.png", 0)
    rows = (f"a.png,{k} 0.5 6 12" for k in range(10))
    (boxes := tmp_path / "boxes.csv").write_text("\n".join(["path,bbox", *rows]))
    assert call("embed", run, boxes, "--out", tmp_path / "f.npy")[0] == 0
    assert call("cluster", tmp_path / "f.npy", "--data", boxes, "--out", tmp_path / "c.csv")[0] == 0
    read_back, given = (
        read_domain(file).splits["train"].boxes for file in (tmp_path / "c.csv", boxes)
    )
    assert read_back.tolist() == given.tolist()


def test_a_pil_image_that_cannot_be_read_is_named(run, tmp_path):
    with Image.open(picture(tmp_path / "a.png", 0)) as closed:
        pass
    for image in (closed, Image.new("RGB", (0, 9))):
        with pytest.raises(cdkernels.InputError, match="image 0: "):
            cdkernels.load(run).embed([image])


def test_exported_weights_are_not_taken_for_the_authors(run, tmp_path):
    """AGRA's would run at the paper's size, and with its classes."""
    cdkernels.load(run).export(tmp_path / "weights.pt")
    with pytest.raises(cdkernels.InputError, match="give its run"):
        cdkernels.load(tmp_path / "weights.pt")


def test_a_plot_without_a_suffix_does_not_replace_the_query(run, tmp_path):
    query = picture(tmp_path / "wanted.png", 0)
    outputs = "--out", tmp_path / "m.csv", "--plot", tmp_path / "wanted"
    assert "would overwrite" in call("search", run, query, "--gallery", query, *outputs)[2]


def test_a_private_result_stays_private_and_a_folder_in_the_way_costs_no_file(run, tmp_path):
    words = "embed", run, picture(tmp_path / "a.png", 0), "--out", tmp_path / "f.npy"
    call(*words)
    (tmp_path / "f.npy").chmod(0o600)
    assert (call(*words)[0], (tmp_path / "f.npy").stat().st_mode & 0o777) == (0, 0o600)
    (tmp_path / "f.origin.json").unlink()
    (tmp_path / "f.origin.json").mkdir()
    assert (call(*words)[0], (tmp_path / "f.names.csv").exists()) == (1, True)


def test_embed_says_what_a_pattern_leaves_out(run, tmp_path):
    picture(tmp_path / "ann" / "a.png", 0), picture(tmp_path / "ann" / "b.jpg", 0)
    outputs = "--out", tmp_path / "f.npy"
    assert "1 images do not match" in call("embed", run, tmp_path / "{id}/*.png", *outputs)[2]
    assert "not **" in call("embed", run, tmp_path / "**/*.png", *outputs)[2]


def test_a_buffer_of_the_users_leaves_a_model_its_gallery(run, tmp_path):
    query, model = picture(tmp_path / "a.png", 0), cdkernels.load(run)
    call("embed", run, query, "--out", tmp_path / "f.npy")
    model.network.register_buffer("mean", torch.ones(3, 1).expand(3, 32))
    assert model.search(query, tmp_path / "f.npy")[3].item() == pytest.approx(1)
