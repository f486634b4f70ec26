import pytest
import torch
from harness import OURS, on_reference
from torch.nn.functional import cross_entropy, linear

import cdkernels


def brute_force(features, weight, bias, labels):
    """The authors' way: the classifier again for each neuron."""
    base, scores = cross_entropy(linear(features, weight, bias), labels, reduction="none"), []
    for neuron in range(features.shape[1]):
        ablated = features.clone()
        ablated[:, neuron] = 0
        scores.append(
            (cross_entropy(linear(ablated, weight, bias), labels, reduction="none") - base).mean()
        )
    return torch.stack(scores)


# Larger weights need longer series, and at last the exponential itself.
@pytest.mark.parametrize("weight_std", [0.06, 0.5])
def test_exact_impact_scores(compare, device, weight_std):
    features = torch.randn(2048, 256, device=device).relu()
    labels = torch.randint(2629, (2048,), device=device)
    inputs = (
        features,
        weight_std * torch.randn(2629, 256, device=device),
        torch.zeros(2629, device=device),
        labels,
    )
    contenders = {
        OURS: lambda: cdkernels.impact_scores(*inputs, 0),
        "eager": on_reference(lambda: cdkernels.impact_scores(*inputs, 0)),
        "cdkernels, Taylor": lambda: cdkernels.impact_scores(*inputs, 0, method="taylor"),
        "brute force": lambda: brute_force(*inputs),
    }
    scores = contenders[OURS]()[0]
    assert (scores - brute_force(*inputs)).abs().max() < 1e-3 * scores.abs().max()
    compare(contenders, device, rounds=1 if device == "cpu" else 5, warm_up=0)
