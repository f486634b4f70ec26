import pytest
import torch
from support import assert_all_near, assert_near, golden, gradients, under

import cdkernels
from cdkernels.compat import agra


def test_the_reversal_schedule_matches_the_authors():
    case = golden("agra_adversarial", "coeff")
    assert list(map(agra.calc_coeff, case["iter"].tolist())) == pytest.approx(
        case["value"].tolist()
    )


@pytest.mark.parametrize("number", range(10))
def test_adversarial_losses_match_the_authors(number):
    case = golden("agra_adversarial", f"case{number}")
    state = under(case, "param")
    network = agra.AdversarialNetwork(*state["ad_layer1.weight"].shape[::-1]).train(
        bool(case["training"])
    )
    network.load_state_dict(state)
    network.iter_num, network.dropout1.p, network.dropout2.p = int(case["iter_before"]), 0, 0
    leaves = {name: case[name].requires_grad_() for name in ("feature", "logits") if name in case}
    if case["method"] == 0:
        loss = agra.DANN(case["feature"], network)
    else:
        p, layer = case["logits"].softmax(1), None
        if "random0" in case:
            layer = agra.RandomLayer([24, 7], 40)
            layer.random_matrix = [case["random0"], case["random1"]]
        weighting = (
            (agra.Entropy(p), float(case["entropy_coeff"])) if case["method"] == 2 else (None, None)
        )
        loss = agra.CDAN([case["feature"], p], network, *weighting, layer)
    loss.backward()
    assert network.iter_num == case["iter_after"]
    assert_near(loss, case["loss"], 5e-5)
    got = {f"grad_{name}": leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}
    assert_all_near(got, {k: v for k, v in case.items() if k.startswith("grad_")}, 5e-5)
    assert_all_near(gradients(network), under(case, "grad"), 5e-5)


@pytest.mark.parametrize("name", ["hafn", "safn"])
def test_norm_losses_match_the_authors(name):
    case = golden("agra_adversarial", name)
    loss = getattr(agra, name.upper())(
        case["feature"].requires_grad_(), float(case["weight"]), float(case["radius"])
    )
    loss.backward()
    assert_near(loss, case["loss"], 5e-5)
    assert_near(case["feature"].grad, case["grad_feature"], 5e-5)


def test_an_odd_batch_is_refused_and_nan_reaches_the_loss():
    network = cdkernels.DomainDiscriminator(4, 8)
    with pytest.raises(ValueError, match=r"even.*got 3"):
        cdkernels.dann_loss(torch.zeros(3, 4), network)
    assert cdkernels.dann_loss(torch.full((2, 4), torch.nan), network).isnan()
