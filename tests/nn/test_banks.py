import pytest
import torch
from support import assert_near, golden, under

import cdkernels
from cdkernels.compat import agra


def momentum(case):
    return None if case["momentum"] < 0 else float(case["momentum"])


@pytest.mark.parametrize("name", ["mean0", "mean1", "cov0"])
def test_mean_and_covariance_match_the_authors(name):
    case = golden("agra_bank", name)
    kind = agra.CountMeanAndCovOfFeature if name == "cov0" else agra.CountMeanOfFeature
    bank = kind(len(case["init"]), momentum(case))
    bank.init(*(case[key] for key in ("init", "init_cov") if key in case))
    for step, x in enumerate(case["x"]):
        assert bank(x) is x
        for key in {"running_mean", "running_cov"} & case.keys():
            assert_near(getattr(bank, key), case[key][step], name=key)
    assert_near(bank.eval().getSample(case["query"]), case["sample"])
    with pytest.raises(AssertionError):
        bank(x)


@pytest.mark.parametrize("rule", ["authors", "paper"])
@pytest.mark.parametrize("number", range(3))
def test_clusters_match_the_authors(number, rule):
    case = golden("agra_bank", f"cluster{number}")
    want = under(case, rule)
    kind = agra.CountMeanOfFeatureInCluster if rule == "authors" else cdkernels.ClusterBank
    bank = kind(*case["init"].shape[::-1], momentum(case))
    bank.init(case["init"])
    for step, x in enumerate(case["x"]):
        assert_near(bank.assign(x), want["assign"][step])
        bank(x)
        assert_near(bank.running_mean, want["running_mean"][step])
        assert_near(bank.queued[:, 0], want["pending"][step])
    assert_near(bank.sample(case["query"]), want["sample"])


def test_a_sweep_gives_true_statistics_or_the_authors_recurrence():
    case, bank = golden("agra_bank", "sweep"), cdkernels.GaussianBank(12)
    rows = case["x"].flatten(0, 1)
    for batch, mean, covariance in (
        (None, rows.mean(0), rows.T.cov()),
        (6, case["mean"], case["cov"]),
    ):
        cdkernels.initialize_bank(bank, rows, recurrence_batch=batch)
        assert_near(bank.running_mean, mean)
        assert_near(bank.running_cov, covariance)


def test_k_means_is_seeded():
    rows, banks = torch.randn(200, 8), [cdkernels.ClusterBank(8) for _ in range(3)]
    for bank, seed in zip(banks, (1, 1, 2), strict=True):
        cdkernels.initialize_bank(bank, rows, seed=seed)
    assert [torch.equal(bank.running_mean, banks[0].running_mean) for bank in banks] == [
        True,
        True,
        False,
    ]
    with pytest.raises(ValueError, match="at least 7 finite rows"):
        cdkernels.initialize_bank(banks[0], rows[:6])


def test_an_empty_cluster_stays_where_it_is():
    bank = cdkernels.ClusterBank(2, 2, threshold=0)
    bank.init([[0.0, 0.0], [9.0, 9.0]])
    bank(torch.ones(3, 2))
    assert_near(bank.running_mean, torch.tensor([[0.1, 0.1], [9, 9]]))


@pytest.mark.parametrize(
    "kind", [cdkernels.MeanBank, cdkernels.GaussianBank, cdkernels.ClusterBank]
)
def test_non_finite_rows_are_skipped(kind):
    clean, dirty = kind(3), kind(3)
    for x in torch.randn(8, 10, 3):
        clean(x)
        dirty(torch.cat([x, torch.tensor([[torch.nan, 0, 0], [0, -torch.inf, 0]])]))
    torch.testing.assert_close(dict(dirty.named_buffers()), dict(clean.named_buffers()))
    assert clean.running_mean.any()


def test_draws_follow_a_singular_covariance():
    bank, factor = cdkernels.GaussianBank(4), torch.randn(4, 2)
    bank.init(torch.arange(4.0), factor @ factor.T)
    draws = bank.sample(torch.zeros(40000, 4))
    assert_near(draws.mean(0), bank.running_mean, 0.02)
    assert_near(draws.T.cov(), bank.running_cov, 0.03)
