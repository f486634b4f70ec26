"""Domain Guided Dropout in a classifier for two domains: digits, and digits lying on their side."""

import torch
from sklearn.datasets import load_digits
from torch import nn

import cdkernels

torch.manual_seed(0)
digits = load_digits()
upright, ids = torch.tensor(digits.images / 16, dtype=torch.float32), torch.tensor(digits.target)
x = torch.cat([upright, upright.mT]).flatten(1)
domains = torch.arange(2).repeat_interleave(len(ids))
labels = ids.repeat(2) + 10 * domains
train, validation, test = torch.randperm(len(x)).split([2400, 600, 594])

encoder, classifier = nn.Sequential(nn.Linear(64, 128), nn.ReLU()), nn.Linear(128, 20)
optimizer = torch.optim.Adam([*encoder.parameters(), *classifier.parameters()], 5e-3)


def fit(drop):
    for rows in train[torch.randint(len(train), (300, 64))]:
        logits = classifier(drop(encoder(x[rows]), domains[rows]))
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits, labels[rows]).backward()
        optimizer.step()


# Train jointly, score each neuron for each domain, then train on with each domain's own neurons.
fit(lambda features, _: nn.functional.dropout(features))
scores = cdkernels.impact_scores(
    encoder(x[validation]),
    classifier.weight,
    classifier.bias,
    labels[validation],
    domains[validation],
)
guided = cdkernels.DomainGuidedDropout(scores)
fit(guided)

predicted = classifier(guided.eval()(encoder(x[test]), domains[test])).argmax(1)
print(f"neurons kept per domain: {(scores > 0).sum(1).tolist()} of 128")
print(f"accuracy {(predicted == labels[test]).float().mean():.3f}")
