import _thread
import csv
import signal
import threading
import time

import numpy as np
import pytest
import torch
from support import assert_near, golden, threads
from support import dense_retrieval as dense
from support.runs import call, failure

import cdkernels
from cdkernels.retrieval import _inputs
from cdkernels.retrieval.knn.lists import NO_KEY, NeighbourCounts, keys_of
from cdkernels.retrieval.knn.neighbours import nearest_neighbours
from cdkernels.retrieval.knn.rows import Rows
from cdkernels.retrieval.knn.sharing import WorkSplit


def clustered(rows=300, width=24, classes=12, noise=0.6):
    x = torch.randn(classes, width)[torch.randint(classes, (rows,))] + noise * torch.randn(
        rows, width
    )
    return torch.nn.functional.normalize(x)


@pytest.mark.parametrize("case", range(4))
def test_matches_the_authors(case, target):
    g = golden("jaccard", f"case{case}", target.device)
    k1, k2, eps = int(g["k1"]), int(g["k2"]), g["eps"].item()
    distances = cdkernels.compute_jaccard_distance(g["x"], k1, k2)
    assert distances.dtype == torch.float32
    assert_near(distances, g["dist"])
    assert_near(cdkernels.pseudo_labels(g["x"], k1, k2, eps, int(g["min_samples"])), g["labels"])


@pytest.mark.parametrize("case", range(4))
def test_the_dense_oracle_matches_the_authors(case):
    g = golden("jaccard", f"case{case}")
    assert_near(dense.compute_jaccard_distance(g["x"], int(g["k1"]), int(g["k2"])), g["dist"])


@pytest.mark.parametrize("max_distance", [0, 0.4, 0.999])
def test_the_graph_is_the_dense_matrix_within_the_radius(max_distance):
    x = clustered()
    graph = cdkernels.jaccard_graph(x, 10, 3, max_distance).tocoo()
    matrix = cdkernels.compute_jaccard_distance(x, 10, 3).numpy()
    assert np.array_equal(matrix, matrix.T)
    assert np.array_equal(
        np.stack([graph.row, graph.col]), np.nonzero(matrix <= np.float32(max_distance))
    )
    assert np.array_equal(graph.data, matrix[graph.row, graph.col])


def awkward(kind, rows):
    if kind == "duplicates":
        return clustered(5)[torch.randint(5, (rows,))]
    if kind == "all equal":
        return clustered(1).repeat(rows, 1)
    if kind == "ties":
        return torch.randn(rows, 16).sign() / 4
    if kind == "common mean":
        return torch.nn.functional.normalize(1 + 1e-3 * torch.randn(rows, 37))
    return clustered(rows, 70, 3, 1e-4 if kind == "tight clusters" else 1)


KINDS = ["duplicates", "all equal", "ties", "common mean", "tight clusters", "ordinary"]


def check_neighbours(x, k, engine):
    """Without cameras, and with a dominant one beside small ones."""
    exact, rows = (x.double()[:, None] - x).square().sum(2).float().cpu(), torch.arange(len(x))
    keys = keys_of(exact, rows).fill_diagonal_(NO_KEY)
    cameras = torch.randint(4, rows.shape).clamp(min=2).where(rows > 2, rows // 2).int()
    for wanted in (
        NeighbourCounts(k, largest=True),
        NeighbourCounts(k - 3, k, cameras.numpy(), largest=True),
    ):
        got, _ = nearest_neighbours(Rows(x), wanted, engine, WorkSplit(), float)
        is_same = (cameras[:, None] == cameras) | (wanted.cameras is None)
        for found, is_kind, size in zip(got.keys, (is_same, ~is_same), wanted.sizes, strict=True):
            assert torch.equal(found, keys.where(is_kind, NO_KEY).sort().values[:, :size])
        assert torch.equal(got.largest, exact.amax(1))


@pytest.mark.parametrize("kind", KINDS)
def test_neighbours_are_exact_with_ties_to_the_lowest_row(kind, target):
    check_neighbours(
        awkward(kind, 90 if target.interpreted else 610).to(target.device), 7, "native"
    )


@pytest.mark.parametrize("kind", KINDS)
def test_faiss_gives_the_same_neighbours_and_labels(kind):
    pytest.importorskip("faiss")
    x = awkward(kind, 300)
    check_neighbours(x, 7, "faiss")
    assert torch.equal(cdkernels.pseudo_labels(x, engine="faiss"), cdkernels.pseudo_labels(x))


@pytest.mark.parametrize("kind", ["ties", "ordinary"])
def test_distances_and_labels_equal_the_dense_ones(kind, each_backend):
    x = awkward(kind, 100)
    moved = x.to(each_backend.device)
    assert_near(
        cdkernels.compute_jaccard_distance(moved, 9, 4), dense.compute_jaccard_distance(x, 9, 4)
    )
    assert torch.equal(cdkernels.pseudo_labels(moved, 9, 4), dense.pseudo_labels(x, 9, 4))


def test_results_depend_on_neither_threads_nor_blocks(monkeypatch):
    x = clustered(1500)
    want = cdkernels.compute_jaccard_distance(x)
    for count in (1, 5):
        with threads(count):
            assert torch.equal(cdkernels.compute_jaccard_distance(x), want)
    monkeypatch.setattr(_inputs, "BLOCK_ELEMENTS", 50_000)
    with cdkernels.backend("reference"):
        assert_near(cdkernels.compute_jaccard_distance(x), want)


@pytest.mark.parametrize(("rows", "labels"), [(1, [-1]), (3, [-1] * 3), (5, [0] * 5)])
def test_fewer_rows_than_k1_give_no_cluster_or_one(rows, labels, each_backend):
    assert cdkernels.pseudo_labels(clustered(rows).to(each_backend.device)).tolist() == labels


FORMS = {
    "list": torch.Tensor.tolist,
    "list of tensors": list,
    "float64": torch.Tensor.double,
    "float16": lambda x: x.half().numpy(),
    "bfloat16": torch.Tensor.bfloat16,
    "big-endian": lambda x: x.numpy().astype(">f4"),
    "long double": lambda x: x.numpy().astype(np.longdouble),
    "column-major": lambda x: np.asfortranarray(x.numpy()),
    "negative strides": lambda x: x.numpy()[::-1].copy()[::-1],
    "needs gradient": lambda x: x.clone().requires_grad_(),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.filterwarnings("error")
def test_any_form_of_the_same_numbers_gives_the_same_labels(form):
    x = (clustered() * 256).round() / 256  # exact in every type
    assert torch.equal(cdkernels.pseudo_labels(FORMS[form](x), 10), cdkernels.pseudo_labels(x, 10))


def test_other_lengths_are_scaled_to_one_with_a_warning():
    x = clustered()
    stretched = x * 2.0 ** torch.randint(-3, 9, (len(x), 1))
    before = stretched.clone()
    with pytest.warns(UserWarning, match="scaled to length 1"):
        assert torch.equal(cdkernels.pseudo_labels(stretched), cdkernels.pseudo_labels(x))
    assert torch.equal(stretched, before)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (torch.nan, "holds NaN"),
        (-torch.inf, "holds NaN or inf"),
        (0, "is zero"),
        (1e30, "is too large"),
    ],
)
def test_a_bad_row_is_named(value, message):
    x = clustered()
    x[17] = value
    with pytest.raises(ValueError, match=f"row 17 {message}"):
        cdkernels.pseudo_labels(x)


@pytest.mark.parametrize(
    "options",
    [{"eps": 1.0}, {"k1": 0}, {"k2": 2.5}, {"engine": "gpu"}, {"min_samples": 0}],
    ids=str,
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))}: expected"):
        cdkernels.pseudo_labels(clustered(), **options)


def test_the_dense_form_refuses_a_large_input_at_once():
    with pytest.raises(ValueError, match="jaccard_graph"):
        cdkernels.compute_jaccard_distance(torch.ones(1, 1).expand(10**6, 10**6))


def test_more_than_2_to_the_31_pairs():
    # Tight groups of 8, among 48,000 rows: 2.3e9 pairs.
    x = clustered(6000, 12, 6000).repeat_interleave(8, 0) + 1e-4 * torch.randn(48000, 12)
    labels = cdkernels.pseudo_labels(x, 7, 3)
    assert torch.equal(labels, torch.arange(6000).repeat_interleave(8))


def test_a_long_search_reports_progress_frees_the_gil_and_stops_on_ctrl_c(request):
    # A shell's background job starts with SIGINT ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    x, seen = clustered(100_000, 128), []

    def interrupt_once_started():
        while not seen:
            time.sleep(0.01)
        _thread.interrupt_main()

    threading.Thread(target=interrupt_once_started, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        nearest_neighbours(Rows(x), NeighbourCounts(30), "native", WorkSplit(), seen.append)
    assert seen[-1] < 1


def test_the_cluster_command_tries_several_radii(tmp_path):
    x, out = clustered(), tmp_path / "labels.csv"
    np.save(tmp_path / "x.npy", x)
    status, printed, _ = call(
        "cluster", tmp_path / "x.npy", "--out", out, "--eps", 0.2, 0.6, "--k1", 12
    )
    rows = list(csv.DictReader(out.read_text().splitlines()))
    assert status == 0
    for eps, line in zip((0.2, 0.6), printed.splitlines(), strict=True):
        want = cdkernels.pseudo_labels(x, 12, eps=eps)
        assert [int(row[f"label_eps{eps}"]) for row in rows] == want.tolist()
        sizes = want[want >= 0].bincount()
        counts = f"{len(sizes)} clusters, {(want < 0).sum()} outliers"
        assert line == f"eps {eps}: {counts}, largest cluster {sizes.max()}"
    assert "not a .npy file" in failure("cluster", out, "--out", tmp_path / "again.csv")
    assert "overwrite" in failure("cluster", tmp_path / "x.npy", "--out", tmp_path / "x.npy")
    assert "No such file" in failure("cluster", tmp_path / "absent.npy", "--out", out)
