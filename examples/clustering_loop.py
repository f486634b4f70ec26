"""Learns an embedding of scikit-learn's digits without labels: cluster, train, and again."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import normalize

import cdkernels

torch.manual_seed(0)
digits = load_digits()
x, ids = torch.tensor(digits.data / 16, dtype=torch.float32), digits.target
network = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 64))
optimizer, triplet = torch.optim.Adam(network.parameters(), 1e-3), cdkernels.TripletLoss(margin=0.3)


def score(features):
    return cdkernels.evaluate_retrieval(features[:200], features[200:], ids[:200], ids[200:])[1]


features = normalize(x)
print(f"mAP of raw pixels {score(features):.3f}")
for _ in range(3):
    labels = cdkernels.pseudo_labels(features, k1=100, eps=0.5)
    clustered = (labels >= 0).nonzero()[:, 0]  # -1 marks an outlier
    for rows in clustered[torch.randint(len(clustered), (100, 96))]:
        optimizer.zero_grad()
        triplet(network(x[rows]), labels[rows]).backward()
        optimizer.step()
    features = normalize(network(x).detach())
    print(f"{labels.max() + 1} clusters, mAP {score(features):.3f}")
