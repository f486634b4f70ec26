import re
import warnings

import numpy as np
import pytest
import torch
from support import TARGETS, sweep
from support.synthetic_features import hard_features, pairwise_f1

import cdkernels
from cdkernels.retrieval.knn import approximate
from cdkernels.retrieval.knn.lists import NO_KEY, NeighbourCounts, columns_of, distances_of
from cdkernels.retrieval.knn.neighbours import nearest_neighbours
from cdkernels.retrieval.knn.rows import Rows, as_unit_rows
from cdkernels.retrieval.knn.sharing import WorkSplit


@pytest.fixture
def few_rows_too(monkeypatch):
    monkeypatch.setattr(approximate, "LEAST_ROWS", 0)


def printed_recall(capsys):
    return float(re.findall(r"recall ([\d.]+)%", capsys.readouterr().err)[-1]) / 100


def test_labels_are_nearly_the_exact_ones(capsys):
    x = hard_features(approximate.LEAST_ROWS, 64)
    got = cdkernels.pseudo_labels(x, engine="approximate")
    assert 0.9 < printed_recall(capsys) < 1
    assert pairwise_f1(got, cdkernels.pseudo_labels(x)) > 0.98


@pytest.mark.parametrize(
    "target", [sweep(t) if t.interpreted else t for t in TARGETS], ids=str, indirect=True
)
def test_distances_are_exact_lists_are_full_and_the_recall_is_true(
    target, few_rows_too, capsys, monkeypatch
):
    monkeypatch.setattr(approximate, "CELLS_PER_ROW", 3)
    x = hard_features(1000, 21).to(target.device)
    cameras = (np.arange(len(x)) % 2 + 2 * (np.arange(len(x)) < 5)).astype(np.int32)
    wanted = NeighbourCounts(5, 9, cameras, largest=True)
    got, want = (
        nearest_neighbours(Rows(x), wanted, e, WorkSplit(), float)[0]
        for e in ("approximate", "native")
    )
    found, exact = (torch.cat(lists.keys, 1) for lists in (got, want))
    assert torch.equal(found == NO_KEY, exact == NO_KEY)
    own, keys = (found != NO_KEY).nonzero()[:, 0], found[found != NO_KEY]
    x = x.cpu()
    assert torch.equal(
        distances_of(keys), (x[own].double() - x[columns_of(keys)]).square().sum(1).float()
    )
    assert torch.stack([own, keys]).unique(dim=1).shape[1] == len(keys)
    recall = (exact[:, :, None] == found[:, None]).any(2).float().mean()
    assert printed_recall(capsys) == pytest.approx(recall.item(), abs=0.02)
    assert recall > 0.85
    assert (got.largest / want.largest - 1).abs().mean() < 0.03


def test_a_low_recall_gets_a_warning(few_rows_too, monkeypatch):
    monkeypatch.setattr(approximate, "CELLS_PER_ROW", 2)
    noise = torch.nn.functional.normalize(torch.randn(6000, 256))
    with pytest.warns(UserWarning, match="recall is only"):
        cdkernels.pseudo_labels(noise, engine="approximate")


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("engine", ["native", "approximate"])
def test_a_mapped_file_is_read_in_place(dtype, engine, few_rows_too, tmp_path):
    np.save(tmp_path / "x.npy", (3 * hard_features(1500, 37).numpy()).astype(dtype))
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    with warnings.catch_warnings(action="ignore"):
        rows = as_unit_rows(mapped)
        got = cdkernels.jaccard_graph(mapped, engine=engine)
    assert rows.data.data_ptr() == mapped.ctypes.data
    assert (got != cdkernels.jaccard_graph(rows[:], engine=engine)).nnz == 0


def test_a_small_set_is_searched_exactly(capsys):
    x = hard_features(100)
    assert torch.equal(cdkernels.pseudo_labels(x, engine="approximate"), cdkernels.pseudo_labels(x))
    assert printed_recall(capsys) == 1
