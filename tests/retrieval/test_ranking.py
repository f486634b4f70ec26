import numpy as np
import pytest
import torch
from support import assert_near, golden, threads
from support import dense_retrieval as dense

import cdkernels
from cdkernels.retrieval import _inputs
from cdkernels.retrieval._routines import routines


def assert_same_scores(got, want, tolerance=1e-12):
    assert_near(got[0], want[0], tolerance)
    assert got[1] == pytest.approx(float(want[1]), rel=tolerance)


@pytest.mark.parametrize("case", range(2))
def test_matches_the_authors(case, target):
    g = golden("ranking", f"case{case}", target.device)
    features, ids = (g["q_feats"], g["g_feats"]), (g["q_ids"], g["g_ids"], g["q_cams"], g["g_cams"])
    assert_same_scores(cdkernels.evaluate_rank(g["dist"], *ids), (g["cmc"], g["mAP"]), 1e-5)
    assert_same_scores(cdkernels.evaluate_retrieval(*features, *ids), (g["cmc"], g["mAP"]), 1e-5)
    reranked = cdkernels.evaluate_retrieval(*features, *ids, rerank=True)
    assert_same_scores(reranked, (g["rerank_cmc"], g["rerank_mAP"]), 1e-5)
    within = (dense.squared_distances(x.cpu(), x.cpu()) for x in features)
    assert_near(cdkernels.re_ranking(g["dist"], *within), g["rerank_dist"])


def labels(queries, gallery, identities):
    return tuple(torch.randint(n, (size,)) for n in (identities, 3) for size in (queries, gallery))


@pytest.mark.parametrize("identities", [2, 400], ids=["many matches", "queries with no match"])
def test_tied_distances_rank_by_row(identities, target):
    query, gallery = (torch.randint(3, (rows, 5)) + 100.0 for rows in (70, 900))
    ids = labels(70, 900, identities)
    distances = (query[:, None] - gallery).square().sum(2)
    want = dense.evaluate_rank(distances, *ids)
    for dtype in (torch.float32, torch.float64, torch.bfloat16, torch.int64):
        assert_same_scores(cdkernels.evaluate_rank(distances.to(dtype), *ids), want)
    assert_same_scores(cdkernels.evaluate_retrieval(query, gallery.to(target.device), *ids), want)


@pytest.mark.parametrize("rerank", [False, True])
def test_results_depend_on_neither_threads_nor_blocks(rerank, monkeypatch):
    # Distances crowd within rounding of each other, so any change of summation order would show.
    gallery = torch.randn(9, 100)[torch.randint(9, (1100,))] + 1e-6 * torch.randn(1100, 100)
    arguments = torch.randn(150, 100), gallery, *labels(150, 1100, 20)
    want = cdkernels.evaluate_retrieval(*arguments, rerank=rerank)
    for count, elements in ((1, 7000), (3, 80_000)):
        monkeypatch.setattr(_inputs, "BLOCK_ELEMENTS", elements)
        with threads(count):
            got = cdkernels.evaluate_retrieval(*arguments, rerank=rerank)
        assert (got[0].tolist(), got[1]) == (want[0].tolist(), want[1])


def test_re_ranking_in_blocks_equals_the_dense_steps(monkeypatch):
    query, gallery = 3 * torch.randn(30, 8), 3 * torch.randn(100, 8)
    parts = [
        dense.squared_distances(*p) for p in ((query, gallery), (query, query), (gallery, gallery))
    ]
    monkeypatch.setattr(_inputs, "BLOCK_ELEMENTS", 2500)
    assert_near(cdkernels.re_ranking(*parts, 7, 3, 0.5), dense.re_ranking(*parts, 7, 3, 0.5))
    parts[2][4, 9] = np.nan
    with pytest.raises(ValueError, match="gallery row 4 hold NaN"):
        cdkernels.re_ranking(*parts)


def test_cameras_remove_own_views_and_may_be_absent(each_backend):
    distances, ids = [[1.0, 2, 3, np.inf]], (["ann"], ["ann", "bo", "ann", "cy"])
    cmc, mean_ap = cdkernels.evaluate_rank(
        distances, *ids, ["door"], ["door", "door", "hall", "hall"]
    )
    assert (cmc.tolist(), mean_ap) == ([0, 1, 1, 1], 1 / 2)
    cmc, mean_ap = cdkernels.evaluate_rank(distances, *ids, None, None, max_rank=2)
    assert (cmc.tolist(), mean_ap) == ([1, 1], pytest.approx(5 / 6))


def test_float64_distances_keep_their_precision():
    assert cdkernels.evaluate_rank(np.array([[1 + 1e-12, 1]]), [0], [1, 0], None, None)[1] == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"gallery_ids": [5, 6, 7]}, "no query has a gallery image"),
        ({"gallery_ids": [0, 1]}, "gallery ids: expected 3 values"),
        ({"query_cameras": [0, 0]}, "both the queries and the gallery"),
        ({"query": [[0.0, 0], [np.nan, 1]]}, "query: row 1 holds NaN"),
        ({"query": [[0.0], [1]]}, "gallery's width, 2, got 1"),
        ({"gallery": np.zeros((0, 2))}, "non-empty"),
    ],
)
def test_bad_input_names_the_cause(changes, message):
    good = {
        "query": np.eye(2),
        "gallery": np.ones((3, 2)),
        "query_ids": [0, 1],
        "gallery_ids": [0, 1, 2],
    }
    with pytest.raises(ValueError, match=message):
        cdkernels.evaluate_retrieval(**good | changes)


def test_nan_distances_name_their_query(each_backend):
    with pytest.raises(ValueError, match="query row 1 hold NaN"):
        cdkernels.evaluate_rank([[0.0, 1], [np.nan, 1]], [0, 1], [0, 1], None, None)


def test_offsets_past_2_to_the_31():
    # Untouched zeros share one page, so this matrix of 2.1e9 entries takes almost no memory.
    queries, gallery = 2**11 + 1, 2**20
    distances = np.zeros((queries, gallery), np.float32)
    distances[-1, 7] = 1
    spans, cameras = np.tile([7, 8], (queries, 1)), np.zeros(queries, np.int64)
    arguments = np.arange(gallery), spans, cameras, np.ones(gallery, np.int64)
    assert routines().rank_matches(distances, *arguments)[0][[0, -1]].tolist() == [8, gallery]


@pytest.mark.parametrize("case", range(2))
def test_single_shot_cmc_is_the_mean_over_every_draw(case):
    g = golden("dgd", f"cmc{case}")
    arguments = [
        g[key] for key in ("probe_features", "gallery_features", "probe_ids", "gallery_ids")
    ]
    assert_near(cdkernels.single_shot_cmc(*arguments, max_rank=100), g["cmc_expected"], 1e-6)
    arguments[2][3] = 10**6
    with pytest.raises(ValueError, match="probe 3 has no image"):
        cdkernels.single_shot_cmc(*arguments)


def test_the_call_of_idms_trainer():
    arguments = np.array([[2.0, 1.0]]), [0], [0, 1], [0], [1, 1]
    for use_cython in (True, False):
        options = {"use_metric_cuhk03": False, "use_cython": use_cython}
        assert cdkernels.evaluate_rank(*arguments, **options)[1] == 0.5
    with pytest.raises(ValueError, match="use_metric_cuhk03"):
        cdkernels.evaluate_rank(*arguments, 50, True)


@pytest.mark.parametrize(
    ("query", "gallery"),
    [
        (np.array([2**60 + 1]), np.array([2**60, 2**60 + 1], np.uint64)),
        ([1.0], ["0", "1"]),
        ([1], ["00", "01"]),
        ([1], [b"0", b"1"]),
        (["b"], [b"a", b"b"]),
        (np.array([b"b"], object), np.array([b"a", b"b"], object)),
    ],
)
def test_ids_of_two_types_match_by_their_values(query, gallery):
    assert cdkernels.evaluate_rank([[1.0, 2.0]], query, gallery, None, None)[1] == 0.5


@pytest.mark.parametrize("ids", [[1, np.nan], ["a", None], np.array(["a", np.nan], object)])
def test_a_missing_id_is_refused(ids):
    with pytest.raises(cdkernels.InputError, match=r"missing|NaN"):
        cdkernels.evaluate_rank([[1.0, 2.0]], ids[:1], ids, None, None)


def test_reranking_refuses_similarities_with_a_minus_sign():
    x = torch.nn.functional.normalize(torch.randn(30, 8))
    with pytest.raises(cdkernels.InputError, match="negative"):
        cdkernels.re_ranking(*[-x @ x.T] * 3)
    assert cdkernels.re_ranking(*[2 - 2 * x @ x.T] * 3).shape == (30, 30)


@pytest.mark.parametrize(
    ("query", "gallery"),
    [
        ([2**63], [2**63 + 1, 2**63, 5]),
        (list(torch.tensor([1.0])), list(torch.tensor([0.0, 1.0, 2.0]))),
        (np.array([1], object), np.array(["junk", 1, 2], object)),
        (["ann"], np.array([b"bo", b"ann", b"cy"], object)),
    ],
)
def test_ids_of_mixed_kinds_keep_their_identity(query, gallery):
    assert cdkernels.evaluate_rank([[0, 1, 2]], query, gallery, None, None)[1] == 0.5


def test_nan_among_names_is_no_name():
    with pytest.raises(cdkernels.InputError, match="missing"):
        cdkernels.evaluate_rank([[0, 1]], ["ann"], ["ann", float("nan")], None, None)


def test_a_tie_goes_to_the_lower_identity_whatever_the_ids_dtypes():
    assert cdkernels.single_shot_cmc([[0.0]], [[1.0], [1.0]], np.uint8([2]), [1, 2]).tolist() == [
        0,
        1,
    ]
