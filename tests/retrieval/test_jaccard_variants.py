"""SpCL's and the camera-aware distance, identical rows, and work that processes share."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import ROOT, assert_near, golden
from support import dense_retrieval as dense
from support.synthetic_features import hard_features

import cdkernels
from cdkernels.compat import ca_jaccard, spcl
from cdkernels.retrieval import index

SETTINGS = ["k1", "k2", "ckrnns", "clqe", "k1_intra", "k1_inter", "k2_intra", "k2_inter"]
pytestmark = pytest.mark.filterwarnings("ignore:all images have one camera")


def options(g):
    return SimpleNamespace(**{name: int(g[name]) for name in SETTINGS})


@pytest.mark.parametrize("case", range(5))
def test_spcl_matches_the_authors(case, each_backend):
    g = golden("jaccard_variants", f"spcl{case}", each_backend.device)
    sizes, radius = (int(g["k1"]), int(g["k2"])), (g["eps"].item(), int(g["min_samples"]))
    distances = spcl.compute_jaccard_distance(g["x"].requires_grad_(), *sizes, search_option=3)
    assert distances.dtype == np.float32
    assert_near(distances, g["dist"])
    if not each_backend.interpreted:
        assert_near(cdkernels.pseudo_labels(g["x"], *sizes, *radius, variant="spcl"), g["labels"])
        halved = spcl.compute_jaccard_distance(g["x"], *sizes, use_float16=True)
        assert np.array_equal(halved, distances.astype(np.float16))


@pytest.mark.parametrize("case", range(8))
def test_the_camera_aware_distance_matches_the_authors(case, each_backend):
    g = golden("jaccard_variants", f"ca{case}", each_backend.device)
    args, eps = options(g), g["eps"].item()
    assert_near(ca_jaccard.compute_jaccard_distance(g["x"], g["cams"], 1, args), g["dist"])
    if args.ckrnns and args.clqe and not each_backend.interpreted:
        given = {name: getattr(args, name) for name in SETTINGS[4:]}
        given |= {"variant": "camera", "cameras": [f"door {c}" for c in g["cams"].tolist()]}
        labels = cdkernels.pseudo_labels(
            g["x"], eps=eps, min_samples=int(g["min_samples"]), **given
        )
        assert_near(labels, g["labels"])
        graph = cdkernels.jaccard_graph(g["x"], max_distance=eps, **given)
        assert_near(graph.toarray(), g["dist"] * (g["dist"] <= eps))


def test_the_first_epoch_warms_up():
    g = golden("jaccard_variants", "ca0")
    args = options(g)
    first = ca_jaccard.compute_jaccard_distance(g["x"], g["cams"], 0, args)
    args.k2_intra = args.k2_inter = 3
    assert np.array_equal(first, ca_jaccard.compute_jaccard_distance(g["x"], g["cams"], None, args))


@pytest.mark.parametrize("case", range(6))
def test_camera_aware_reranking_matches_the_authors(case, each_backend):
    g = golden("jaccard_variants", f"rerank{case}")
    q, gallery, cameras = g["q_feats"], g["g_feats"], (g["q_cams"], g["g_cams"])
    blocks = [dense.squared_distances(*pair) for pair in ((q, gallery), (q, q), (gallery, gallery))]
    got = ca_jaccard.re_ranking(*blocks, torch.cat(cameras), options(g), g["lambda_value"].item())
    assert_near(got, g["dist"])
    if list(vars(options(g)).values()) == [30, 6, 1, 1, 5, 20, 3, 3]:
        features = (side.to(each_backend.device) for side in (q, gallery))
        scores = cdkernels.evaluate_retrieval(
            *features, g["q_ids"], g["g_ids"], *cameras, rerank="camera"
        )
        assert scores[1] == pytest.approx(g["mAP"].item(), abs=1e-5)
    else:
        assert case > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"variant": "SpCL"}, "variant: expected"),
        ({"variant": "camera"}, "needs each image's camera"),
        ({"variant": "camera", "cameras": [0, 1]}, "cameras: expected 40 values"),
        ({"variant": "camera", "cameras": range(40), "k1_inter": 0}, "k1_inter: expected"),
        ({"group": True}, "group: expected"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(cdkernels.InputError, match=message):
        cdkernels.pseudo_labels(hard_features(40), **options)


def test_one_camera_gets_a_warning_and_none_an_error():
    x = hard_features(40)
    with pytest.warns(UserWarning, match="cameras have no effect"):
        cdkernels.pseudo_labels(x, variant="camera", cameras=[3] * 40)
    with pytest.raises(cdkernels.InputError, match="needs each image's camera"):
        cdkernels.evaluate_retrieval(x, x, range(40), range(40), rerank="camera")
    with pytest.raises(cdkernels.InputError, match="rerank: expected"):
        cdkernels.evaluate_retrieval(x, x, range(40), range(40), rerank="spcl")


@pytest.mark.parametrize("variant", ["idm", "spcl", "camera"])
@pytest.mark.parametrize("min_samples", [1, 4, 9])
def test_many_copies_of_a_row_get_the_labels_of_the_whole_graph(variant, min_samples, monkeypatch):
    x, cameras = hard_features(400, 16), torch.arange(400) % 2
    for original, copies in enumerate(torch.randperm(400)[:260].split(150)):
        x[copies] = x[original].clone()
    given = {"k1": 8, "variant": variant, "cameras": cameras, "k1_inter": 8}
    got = {
        eps: cdkernels.pseudo_labels(x, eps=eps, min_samples=min_samples, **given)
        for eps in (0.1, 0.6)
    }
    monkeypatch.setattr("cdkernels.retrieval.knn.neighbours.identical_rows", lambda *_: [])
    graph = cdkernels.jaccard_graph(x, **given).tocoo()
    distances = np.ones((400, 400), np.float32)
    distances[graph.row, graph.col] = graph.data
    for eps, labels in got.items():
        assert torch.equal(labels, dense.dbscan(distances, eps, min_samples))


def test_a_stuck_camera_is_one_cluster_and_its_graph_is_refused():
    x = torch.cat([hard_features(200, 16), hard_features(20, 16)[:1].expand(50_000, -1)])
    labels = cdkernels.pseudo_labels(x)
    assert labels[200] >= 0
    assert (labels[200:] == labels[200]).all()
    assert len(x) > index.MOST_COPIES_IN_A_GRAPH
    with pytest.raises(cdkernels.InputError, match="identical copies"):
        cdkernels.jaccard_graph(x)


@pytest.mark.parametrize("value", [1e7, -1e15])
def test_one_corrupt_value_spoils_no_other_ranking(value, each_backend):
    ids = torch.arange(120) % 20
    x = torch.randn(20, 64)[ids] + torch.randn(120, 64)
    x[20, 5] = value
    exact = torch.cdist(
        x[:20].double(), x[20:].double(), compute_mode="donot_use_mm_for_euclid_dist"
    )
    want = cdkernels.evaluate_rank(exact, ids[:20], ids[20:], None, None)[1]
    x = x.to(each_backend.device)
    assert cdkernels.evaluate_retrieval(x[:20], x[20:], ids[:20], ids[20:])[1] == want > 0.8
    assert cdkernels.single_shot_cmc(x[:20], x[20:], ids[:20], ids[20:])[0] > 0.8


ONE_OF_SEVERAL = """
import sys, warnings, numpy as np, torch, cdkernels
from cdkernels.retrieval.knn import approximate
from support.synthetic_features import hard_features
warnings.simplefilter("ignore")
torch.set_num_threads(1)
rank, size, store = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)
approximate.LEAST_ROWS, approximate.CELLS_PER_ROW = 0, 4
x, ids = hard_features(700, 24), torch.arange(700) % 35
x[300:400], cameras = x[0].clone(), torch.arange(700) % 3

def results(group):
    for backend, engine in (("cpu", "native"), ("reference", "native"), ("cpu", "approximate")):
        with cdkernels.backend(backend):
            for variant in ("idm", "camera"):
                given = {"engine": engine, "variant": variant, "cameras": cameras, "group": group}
                yield cdkernels.pseudo_labels(x, **given)
                if backend == "cpu":
                    yield cdkernels.jaccard_graph(x, **given).toarray()
    for queries, rerank in ((1, False), (101, True), (101, "camera")):
        sides = [part for whole in (x, ids, cameras) for part in (whole[:queries], whole[queries:])]
        yield from cdkernels.evaluate_retrieval(*sides, rerank=rerank, group=group)

world = torch.distributed.group.WORLD
print(all(np.array_equal(*pair) for pair in zip(list(results(world)), list(results(None)))))
try:
    cdkernels.pseudo_labels(x[rank:], group=world)
except cdkernels.InputError as error:
    print(error)
torch.distributed.destroy_process_group()
"""


@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_several_processes_give_one_processs_results(size, tmp_path):
    commands = (
        [sys.executable, "-c", ONE_OF_SEVERAL, str(rank), str(size)] for rank in range(size)
    )
    processes = [
        subprocess.Popen([*command, tmp_path / "store"], cwd=ROOT / "tests", stdout=subprocess.PIPE)
        for command in commands
    ]
    try:
        for process in processes:
            verdict, refusal = process.communicate(timeout=200)[0].decode().splitlines()
            assert verdict == "True"
            assert "different features" in refusal
    finally:
        for process in processes:
            process.kill()
