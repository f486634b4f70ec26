import numpy as np
import pytest
import torch
from PIL import Image
from support.runs import call, failure, quick_command, read_rows, result, write_digit_files

import cdkernels
from cdkernels.retrieval.knn import search


def brute_force(queries, gallery, top):
    def unit(x):
        lengths = np.linalg.norm(x := x.astype(np.float64), axis=1, keepdims=True)
        return x / np.where(lengths > 0, lengths, 1)

    cosines = (unit(queries)[:, None] * unit(gallery)).sum(2)
    rows = np.argsort(-cosines, axis=1, kind="stable")[:, :top]
    return rows, np.take_along_axis(cosines, rows, 1)


@pytest.mark.parametrize("kind", ["spread", "crowded", "repeated", "zeros", "half"])
@pytest.mark.parametrize("top", [1, 7, 70, 500])
def test_search_equals_brute_force_in_float64(kind, top, each_backend, monkeypatch):
    monkeypatch.setattr(search, "ROW_BLOCK", 64 * 24)
    monkeypatch.setattr(search, "DISTANCE_BLOCK", 64 * 16)
    rng = np.random.default_rng(0)
    x = rng.normal(size=(170, 24)) * rng.uniform(0.1, 10, (170, 1))
    if kind == "crowded":  # the cosines differ by less than float32 resolves
        x = 1 + 1e-4 * x
    elif kind == "repeated":
        x = x[rng.integers(9, size=170)]
    elif kind == "zeros":
        x[::4] = 0
    queries, gallery = np.split(x.astype(np.float16 if kind == "half" else np.float32), [20])
    rows, cosines = search.most_similar(queries, gallery, top, torch.device(each_backend.device))
    want_rows, want = brute_force(queries, gallery, top)
    np.testing.assert_array_equal(rows, want_rows)
    np.testing.assert_allclose(cosines, want, rtol=0, atol=1e-14)


def test_a_non_finite_row_is_named():
    gallery = np.ones((5, 3))
    gallery[3, 1] = np.nan
    with pytest.raises(cdkernels.InputError, match="gallery: row 3 holds NaN"):
        search.most_similar(gallery[:1], gallery, 2, torch.device("cpu"))


def test_the_command_searches_images_or_what_embed_wrote(tmp_path):
    result(*quick_command("idm", tmp_path), "--epochs", 1)
    run, gallery, stored = tmp_path / "run", tmp_path / "gallery", tmp_path / "gallery.npy"
    files = write_digit_files(gallery, ["={row}.png", "'={row}.png", *["{digit}/{row}.png"] * 20])
    command = "search", run, files[0], "--top", 4, "--out", tmp_path / "matches.csv", "--gallery"
    assert call(*command, gallery)[0] == 0
    matches = read_rows(tmp_path / "matches.csv")
    assert list(matches[0].values()) == ["'=0.png", "1", "'=0.png", "1.00000000"]

    assert call("embed", run, gallery, "--out", stored)[0] == 0
    assert call(*command, stored, "--plot", tmp_path / "matches.png")[::2] == (0, "")
    assert read_rows(tmp_path / "matches.csv") == matches
    assert Image.open(tmp_path / "matches.png").width > 500

    model = cdkernels.load(run)
    want = model.search(files[:1], gallery, top=4)
    assert [f"{cosine:.8f}" for cosine in want[3][0]] == [row["similarity"] for row in matches]
    for embedded in (stored, model.embed(gallery)):
        np.testing.assert_equal(model.search(files[:1], embedded, top=4), want)

    assert "embedded by another model" in call(*command, stored, "--domain", "source")[2]
    assert "would overwrite" in failure(*command, stored, "--out", tmp_path / "gallery.names.csv")
    assert "name of a picture" in failure(*command, stored, "--plot", tmp_path / "matches.doc")
    np.save(stored, np.ones((22, 5), np.float32))
    assert "embed both with one model" in failure(*command, stored)
    np.save(stored, np.ones((21, 128), np.float32))
    assert "expected the rows 0 to 20" in failure(*command, stored)
