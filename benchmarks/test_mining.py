import importlib.util

import pytest
import torch
from harness import OURS, assert_same_results, copy_of, forward_backward, headline, rivals
from plain_idm import batch_hard

from cdkernels import TripletLossXBM

MARGIN = 0.3


def distance_matrix(anchors, memory):
    norms = anchors.square().sum(1, keepdim=True) + memory.square().sum(1)
    return torch.addmm(norms, anchors, memory.T, alpha=-2).clamp(min=1e-12).sqrt()


def per_anchor_loop(anchors, labels, memory, memory_labels):
    distances, same = distance_matrix(anchors, memory), labels[:, None] == memory_labels
    gaps = [distances[i][same[i]].max() - distances[i][~same[i]].min() for i in range(len(labels))]
    return (torch.stack(gaps) + MARGIN).relu().mean()


def metric_learning(*batch):
    from pytorch_metric_learning import distances, losses, miners, reducers

    distance = distances.LpDistance(normalize_embeddings=False)
    triplets = miners.BatchHardMiner(distance=distance)(*batch)
    loss = losses.TripletMarginLoss(MARGIN, distance=distance, reducer=reducers.MeanReducer())
    return loss(*batch[:2], triplets, *batch[2:])


@pytest.mark.parametrize(
    "case", [headline(4, "29000-pooled"), "29000-gaussian", "29000-float16", "128-gaussian"]
)
def test_mining(compare, device, case):
    size, kind = case.split("-")
    labels = torch.arange(128 + int(size), device=device) % min(int(size) // 4, 1400)
    features = torch.randn(len(labels), 2048, device=device)
    if kind == "pooled":  # like pooled ReLU maps: non-negative, in clusters, about a common mean
        features = (
            0.5 * features + 0.3 * torch.randn(1400, 2048, device=device)[labels] + 1
        ).relu()
    stored = features[128:].half() if kind == "float16" else features[128:]
    anchors = features[:128].clone().requires_grad_()
    batch = anchors, labels[:128], stored.float(), labels[128:]
    criterion = TripletLossXBM(MARGIN)
    contenders = rivals(
        lambda: criterion(*batch[:2], stored, batch[3]),
        [anchors],
        baseline=lambda: batch_hard(*batch),
    )
    exact = forward_backward(
        lambda: batch_hard(anchors.double(), batch[1], stored.double(), batch[3]), [anchors]
    )
    assert_same_results({OURS: contenders[OURS], "float64": exact}, against="float64")
    if case == "29000-gaussian":
        contenders["per-anchor loop"] = forward_backward(lambda: per_anchor_loop(*batch), [anchors])
        if importlib.util.find_spec("pytorch_metric_learning"):
            contenders["pytorch-metric-learning"] = forward_backward(
                lambda: metric_learning(*batch), [anchors]
            )
    wanted = exact()[0]
    # The baselines' float32 expansion can settle a near tie the other way, which moves a gradient.
    for contender in contenders.values():
        torch.testing.assert_close(contender()[0].double(), wanted, rtol=1e-3, atol=0)
    compare(contenders | {"floor": copy_of(stored.nbytes, device)}, device, rounds=5)
