import pytest
import torch
from support import assert_near, golden

import cdkernels
from cdkernels.functional import sample_impact_scores

INPUTS = "features", "weight", "bias", "labels", "domains"


@pytest.mark.parametrize("case", range(5))
@pytest.mark.parametrize("method", ["exact", "taylor"])
def test_matches_brute_force(case, method, target):
    g = golden("dgd", f"case{case}", target.device)
    features, weight, bias, labels, domains = (g[name] for name in INPUTS)
    rows = g["rows"]
    per_sample = sample_impact_scores(features[rows], weight, bias, labels[rows], method=method)
    # Scaled clear of the 1e-7 floor.
    assert_near(per_sample * 1e6, g[f"sample_{method}"] * 1e6, 1e-4)
    if target.interpreted and case == 1:
        return  # the whole set is too slow there
    scores = cdkernels.impact_scores(features, weight, bias, labels, domains, method=method)
    want = g[f"impact_{method}"]
    assert ((scores - want).abs() <= 1e-4 * want.abs().amax(1, keepdim=True)).all()
    assert torch.equal(scores == 0, want == 0)
    assert torch.equal(scores > 0, g["mask" if method == "exact" else "mask_taylor"])


def test_streaming_equals_one_call():
    features, weight, bias, labels, domains = (golden("dgd", "case0")[name] for name in INPUTS)
    accumulator = cdkernels.ImpactAccumulator(3)
    for rows in torch.arange(len(labels)).split(7):
        accumulator.update(features[rows], weight, bias, labels[rows], domains[rows])
    assert_near(
        accumulator.scores(), cdkernels.impact_scores(features, weight, bias, labels, domains)
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"domains": torch.tensor([0, 2])}, "domain 1 has no samples"),
        ({"domains": torch.tensor([0, -1])}, "domains: expected ids in 0..0, got -1"),
        ({"labels": torch.tensor([0, 3])}, "labels: expected ids in 0..2, got 3"),
        ({"weight": torch.ones(3, 5)}, r"\[classes, 4\], got \[3, 5\]"),
        ({"features": torch.full((2, 4), torch.nan)}, "NaN"),
        ({"method": "fast"}, "method"),
    ],
)
def test_bad_input_names_the_cause(changes, message):
    good = {
        "features": torch.ones(2, 4),
        "weight": torch.ones(3, 4),
        "bias": None,
        "labels": torch.tensor([0, 1]),
        "domains": 0,
    }
    with pytest.raises((ValueError, IndexError), match=message):
        cdkernels.impact_scores(**good | changes)
