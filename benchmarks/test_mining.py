import importlib.util

import pytest
import torch
from harness import assert_same_results, copy_of, forward_backward, rivals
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
    "case", ["29000-gaussian", "29000-pooled", "29000-float16", "29000-spiked", "128-gaussian"]
)
def test_mining(compare, device, case):
    size, kind = case.split("-")
    labels = torch.arange(128 + int(size), device=device) % min(int(size) // 4, 1400)
    features = torch.randn(len(labels), 2048, device=device)
    if kind == "pooled":  # like pooled ReLU maps: non-negative, in clusters, about a common mean
        features = (
            0.5 * features + 0.3 * torch.randn(1400, 2048, device=device)[labels] + 1
        ).relu()
    if kind == "spiked":  # one coordinate dwarfs the rest, which defeats the screen in bytes
        features[:, 0] *= 40
    stored = features[128:].half() if kind == "float16" else features[128:]
    anchors = features[:128].clone().requires_grad_()
    batch = anchors, labels[:128], stored.float(), labels[128:]
    criterion = TripletLossXBM(MARGIN)
    contenders = rivals(
        lambda: criterion(*batch[:2], stored, batch[3]),
        [anchors],
        baseline=lambda: batch_hard(*batch),
    )
    contenders["floor"] = copy_of(stored.nbytes, device)
    # The rivals' float32 expansion can settle a near tie the other way.
    contenders["float64"] = forward_backward(
        lambda: batch_hard(anchors.double(), batch[1], stored.double(), batch[3]), [anchors]
    )
    assert_same_results(contenders, against="float64")
    del contenders["float64"]
    if case == "29000-gaussian":
        contenders["per-anchor loop"] = forward_backward(lambda: per_anchor_loop(*batch), [anchors])
        if importlib.util.find_spec("pytorch_metric_learning"):
            contenders["pytorch-metric-learning"] = forward_backward(
                lambda: metric_learning(*batch), [anchors]
            )
    compare(contenders, device, rounds=5)
