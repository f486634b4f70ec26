import zipfile

import numpy as np
import pytest
import torch
from harness import OURS, headline
from support import dense_retrieval as dense
from support import real_data
from support.synthetic_features import identity_features

import cdkernels
from cdkernels.retrieval.knn.search import most_similar


@pytest.mark.parametrize("shape", [headline(6, "12936x2048")])
def test_pseudo_labels(measure_once, device, shape):
    """At the size of Market-1501's training set."""
    x = identity_features(torch.randint(751, (12936,)), 2048).to(device)
    cdkernels.pseudo_labels(x[:500])  # imports and first-use checks

    def check(labels):
        assert labels[OURS].max() > 500
        assert torch.equal(labels[OURS], labels["dense steps"])

    contenders = {
        OURS: lambda: cdkernels.pseudo_labels(x),
        "dense steps": lambda: dense.pseudo_labels(x.cpu()),
    }
    measure_once(contenders, device, check)


@pytest.mark.parametrize(("rows", "width"), [(32621, 2048), (100_000, 256)])
def test_pseudo_labels_at_scale(measure_once, device, rows, width):
    ids = torch.randint(rows // 30, (rows,))
    x = identity_features(ids, width).to(device)

    def check(labels):
        assert abs(labels[OURS].max() / ids.max() - 1) < 0.1

    measure_once({OURS: lambda: cdkernels.pseudo_labels(x)}, device, check)


def test_ranking_a_matrix(compare):
    ids = [torch.randint(n, (size,)) for n in (750, 6) for size in (3368, 15913)]
    features = identity_features(torch.cat(ids[:2]), 256, noise=4)
    distances = dense.squared_distances(features[:3368], features[3368:])
    want = dense.evaluate_rank(distances[:200], ids[0][:200], ids[1], ids[2][:200], ids[3])
    got = cdkernels.evaluate_rank(distances[:200], ids[0][:200], ids[1], ids[2][:200], ids[3])
    assert got[1] == pytest.approx(want[1])
    contenders = {
        OURS: lambda: cdkernels.evaluate_rank(distances, *ids),
        "NumPy's argsort alone": lambda: np.argsort(distances),
    }
    compare(contenders, rounds=3, warm_up=1)


@pytest.mark.parametrize("rerank", [False, True, "camera"], ids=["plain", "rerank", "camera"])
def test_msmt17_evaluation(measure_once, device, rerank):
    ids, cameras = [], []
    with zipfile.ZipFile(real_data("lists/msmt17_lists.zip")) as lists:
        for part in ("query", "gallery"):
            member = next(name for name in lists.namelist() if name.endswith(f"list_{part}.txt"))
            lines = [line.split() for line in lists.read(member).decode().splitlines()]
            ids.append(torch.tensor([int(identity) for _, identity in lines]))
            cameras.append([int(path.split("_")[2]) for path, _ in lines])
    query, gallery = identity_features(torch.cat(ids), 2048, 3).to(device).split([11659, 82161])

    def evaluate():
        return cdkernels.evaluate_retrieval(query, gallery, *ids, *cameras, rerank=rerank)[1]

    def check(mean_ap):
        assert 0.05 < mean_ap[OURS] < 1

    measure_once({OURS: evaluate}, device, check)


def test_msmt17_search(measure_once, device):
    ids = torch.randint(3060, (11659 + 82161,))
    queries, gallery = identity_features(ids, 2048, 3).split([11659, 82161])
    some = torch.nn.functional.normalize(queries[:32].double())
    blocks = (torch.nn.functional.normalize(block.double()) for block in gallery.split(8192))
    wanted = torch.cat([some @ block.T for block in blocks], 1).topk(10).indices
    measure_once(
        {OURS: lambda: most_similar(queries, gallery, 10, torch.device(device))[0]},
        device,
        lambda rows: np.testing.assert_array_equal(rows[OURS][:32], wanted),
    )
