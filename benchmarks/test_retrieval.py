import importlib.util
import zipfile

import numpy as np
import pytest
import torch
from support import dense_retrieval as dense
from support import real_data
from support.synthetic_features import identity_features

import cdkernels
from cdkernels.retrieval.knn.search import most_similar


def test_pseudo_labels_12936(compare, device):
    x = identity_features(torch.randint(751, (12936,)), 2048).to(device)
    labels = {}

    def keeping(name, function, *args, **options):
        return lambda: labels.update({name: function(*args, **options)})

    contenders = {
        "ours": keeping("ours", cdkernels.pseudo_labels, x),
        "dense steps": keeping("dense", dense.pseudo_labels, x.cpu()),
        "bare x @ x.T": lambda: x @ x.T,
    }
    if importlib.util.find_spec("faiss"):
        import faiss

        contenders["our faiss engine"] = keeping(
            "faiss", cdkernels.pseudo_labels, x, engine="faiss"
        )
        contenders["faiss's search alone"] = lambda: faiss.knn(*[x.cpu().numpy()] * 2, 31)
    contenders["ours"]()
    compare(contenders, device, rounds=1, warm_up=0)
    assert labels["ours"].max() > 500
    assert all(torch.equal(other, labels["ours"]) for other in labels.values())


@pytest.mark.parametrize(("rows", "width"), [(32621, 2048), (100_000, 256)])
def test_pseudo_labels_at_scale(measure_once, device, rows, width):
    ids = torch.randint(rows // 30, (rows,))
    x = identity_features(ids, width).to(device)
    labels = measure_once(lambda: cdkernels.pseudo_labels(x), device)
    assert abs(labels.max() / ids.max() - 1) < 0.1


def test_ranking_a_matrix(compare):
    ids = [torch.randint(n, (size,)) for n in (750, 6) for size in (3368, 15913)]
    features = identity_features(torch.cat(ids[:2]), 256, noise=4)
    distances = dense.squared_distances(features[:3368], features[3368:])
    want = dense.evaluate_rank(distances[:200], ids[0][:200], ids[1], ids[2][:200], ids[3])
    got = cdkernels.evaluate_rank(distances[:200], ids[0][:200], ids[1], ids[2][:200], ids[3])
    assert got[1] == pytest.approx(want[1])
    contenders = {
        "ours": lambda: cdkernels.evaluate_rank(distances, *ids),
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
    _, mean_ap = measure_once(
        lambda: cdkernels.evaluate_retrieval(query, gallery, *ids, *cameras, rerank=rerank), device
    )
    assert 0.05 < mean_ap < 1


def test_msmt17_search(measure_once, device):
    ids = torch.randint(3060, (11659 + 82161,))
    queries, gallery = identity_features(ids, 2048, 3).split([11659, 82161])
    rows, _ = measure_once(lambda: most_similar(queries, gallery, 10, torch.device(device)), device)
    some = torch.nn.functional.normalize(queries[:32].double())
    blocks = (torch.nn.functional.normalize(block.double()) for block in gallery.split(8192))
    assert np.array_equal(
        rows[:32], torch.cat([some @ block.T for block in blocks], 1).topk(10).indices
    )
