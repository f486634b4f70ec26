import pytest
import torch
from scipy import stats
from support import assert_near, golden, saved_bytes, threads
from torch.utils.checkpoint import checkpoint

import cdkernels
from cdkernels import DomainGuidedDropout
from cdkernels.functional import domain_guided_dropout
from cdkernels.ops._seeds import draw_seed, philox_uniform, philox_words
from cdkernels.ops.dropout import MASKS, reference


def close(got, want):
    torch.testing.assert_close(got.cpu().double(), want.cpu(), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("case", range(5))
@pytest.mark.filterwarnings("ignore:domains")
def test_matches_the_golden_values(case, each_backend):
    g = golden("dgd", f"case{case}", each_backend.device)
    x = g["features"][g["rows"]]
    domains = g["domains"][g["rows"]]
    scores = g["impact_exact"].float()
    for convention in ("paper", "code"):
        close(
            DomainGuidedDropout(scores, convention=convention)(x, domains), g[f"det_{convention}"]
        )
    for k, temperature in enumerate(g["temperatures"].tolist()):
        layer = DomainGuidedDropout(scores, "stochastic", temperature, normalize=True).eval()
        close(layer.scores, g["impact_norm"])
        close(layer(x, domains), g["stoch_test_paper"][k])
        for convention in ("paper", "code"):
            options = reference.DRAW, temperature, convention == "code", g["uniform"]
            close(
                reference.guided_dropout(x, layer.scores, domains, *options),
                g[f"stoch_train_{convention}"][k],
            )
    assert torch.equal(
        DomainGuidedDropout(scores, "stochastic", convention="code").eval()(x, domains), x
    )


def test_the_generator_gives_philox_known_answers():
    zeros = philox_words(torch.tensor(0), list(torch.zeros(4, 1, dtype=torch.int64)))
    assert torch.cat(zeros).tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


def mask(scores, rows, seed, temperature=1.0):
    ones = torch.ones(rows, scores.shape[1], device=scores.device)
    seed = torch.tensor(seed, device=scores.device)
    return domain_guided_dropout(ones, scores, 0, "stochastic", temperature, seed=seed).cpu()


def test_draws_at_the_threshold_fall_alike_on_every_back_end(target):
    if target.backend == "reference":
        pytest.skip("the reference draws from torch's generator")
    draws = philox_uniform(torch.tensor(5), 1, 3000)
    scores = draws.logit().float()  # each probability lies within rounding of its draw
    want = draws < scores.double().sigmoid()
    assert 0.3 < want.double().mean() < 0.7
    assert torch.equal(mask(scores.to(target.device), 1, 5).bool(), want)


def test_the_mask_depends_on_neither_threads_nor_batch_size():
    scores = torch.randn(1, 300)
    want = mask(scores, 1000, 7)
    with threads(3):
        assert torch.equal(mask(scores, 777, 7), want[:777])


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_keep_rates_and_independence(backend):
    scores, rows = torch.linspace(-4, 4, 128).view(2, 64), 20_000
    layer, domains = DomainGuidedDropout(scores, "stochastic", 2.0), torch.arange(2 * rows) % 2
    with cdkernels.backend(backend):
        first, second = (layer(torch.ones(2 * rows, 64), domains).view(rows, 128) for _ in range(2))
    p = (scores.flatten() / 2).sigmoid()
    z, next_call = ((kept - p) / (p * (1 - p)).sqrt() for kept in (first, second))

    def assert_standard_normal(values):
        assert 1e-4 < stats.chi2.cdf(values.square().sum(), values.numel()) < 1 - 1e-4

    assert_standard_normal(z.sum(0) / rows**0.5)  # each unit's rate
    for a, b in ((z, z), (z[1:], z[:-1]), (z, next_call)):  # units, rows and calls, pair by pair
        correlations = a.T @ b / len(a) ** 0.5
        assert_standard_normal(correlations[*torch.triu_indices(128, 128, 1 if a is b else 0)])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_limits_of_the_temperature(each_backend):
    scores = torch.randn(1, 4000, device=each_backend.device)
    for tiny in (1e-9, 1e-300):
        assert torch.equal(mask(scores, 2, 1, tiny), (scores.cpu() > 0).float().expand(2, -1))
    for huge in (1e9, float("inf")):
        kept = mask(scores, 2, 1, huge)
        assert abs(kept[:, scores[0].cpu() > 0].mean() - 0.5) < 0.04
        assert abs(kept[:, scores[0].cpu() < 0].mean() - 0.5) < 0.04


def test_backward_redraws_the_mask_instead_of_storing_it():
    layer = DomainGuidedDropout(torch.randn(2, 64), "stochastic")
    x = torch.ones(500, 64, requires_grad=True)
    out = layer(x, 1)
    out.sum().backward()
    assert torch.equal(x.grad, out)
    assert saved_bytes(lambda: layer(x, 1)) < 1000


def test_the_seed_comes_from_torchs_generator(each_backend):
    layer = DomainGuidedDropout(torch.zeros(1, 64), "stochastic").to(each_backend.device)
    x, outputs = torch.ones(2, 64, device=each_backend.device), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        outputs.append(layer(x, 0))
    assert [torch.equal(outputs[0], other) for other in outputs[1:]] == [True, False]


def test_scores_and_temperature_survive_state_dict_and_half():
    saved = DomainGuidedDropout(1e-9 * torch.randn(2, 8), "stochastic", 1e-9).eval()
    loaded = DomainGuidedDropout(torch.zeros(2, 8), "stochastic").eval()
    loaded.load_state_dict(saved.state_dict())
    assert (loaded.temperature, loaded.half().scores.dtype) == (1e-9, torch.float32)
    assert_near(loaded(torch.ones(1, 8), 1), (saved.scores[1:] * 1e9).sigmoid())


def test_a_domain_with_no_positive_score_warns_and_stays_unscaled():
    with pytest.warns(UserWarning, match=r"domains \[1\]"):
        layer = DomainGuidedDropout([[1.0, 2], [-1, -3]], normalize=True)
    assert layer.scores[1].tolist() == [-1, -3]


@pytest.mark.parametrize(
    "domains", [2, -1, torch.tensor([0, 2]), torch.tensor([-1, 0], dtype=torch.int32)], ids=str
)
def test_a_domain_out_of_range_is_named(domains, each_backend):
    layer = DomainGuidedDropout(torch.ones(2, 4)).to(each_backend.device)
    with pytest.raises(IndexError, match=r"domains: expected ids in 0\.\.1, got (2|-1)"):
        layer(torch.ones(2, 4, device=each_backend.device), domains)


def test_a_bad_id_that_only_the_kernel_sees_makes_its_row_nan(each_backend):
    if each_backend.backend != "triton":
        pytest.skip("ids on the host raise")
    ones = torch.ones(3, 4, device=each_backend.device)
    ids = torch.tensor([0, 2**40, -1], device=each_backend.device)
    out = torch.ops.cdkernels.guided_dropout("triton", ones, ones, ids, 0, None, 0, 1.0, True)
    assert out.isnan().sum(1).tolist() == [0, 4, 4]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: DomainGuidedDropout([[0, torch.nan]]), "domain 0, neuron 1"),
        (
            lambda: DomainGuidedDropout([[1.0]]).load_state_dict(
                {"scores": torch.full((1, 1), torch.nan)}
            ),
            "NaN",
        ),
        (lambda: DomainGuidedDropout([1.0]), r"\[domains, C\]"),
        (lambda: DomainGuidedDropout([[1.0]], temperature=0), "temperature: expected a positive"),
        (lambda: DomainGuidedDropout([[1.0]], temperature=torch.nan), "temperature"),
        (lambda: DomainGuidedDropout([[1.0]], "random"), "mode"),
        (
            lambda: DomainGuidedDropout([[1.0]])(torch.ones(2, 3), 0),
            r"one width C, got \[2, 3\] and \[1, 1\]",
        ),
        (
            lambda: DomainGuidedDropout([[1.0]])(torch.ones(2, 1), torch.zeros(3).long()),
            r"\[2\], got \[3\]",
        ),
    ],
)
def test_bad_input_names_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_stored_mask_equals_one_that_is_drawn_again():
    """A small float32 batch on the CPU keeps its mask, and a bfloat16 one draws it in each pass."""
    layer, masks = cdkernels.DomainGuidedDropout(torch.randn(3, 40), "stochastic"), []
    for dtype in (torch.float32, torch.bfloat16):
        torch.manual_seed(1)
        x = torch.ones(8, 40, dtype=dtype, requires_grad=True)
        (out := layer(x, torch.arange(8) % 3)).sum().backward()
        assert torch.equal(out, x.grad)
        masks.append(out != 0)
    assert torch.equal(*masks)


@pytest.mark.parametrize("shape", [(64, 256), (5, 131), (0, 8)])
@pytest.mark.parametrize("options", MASKS)
def test_a_small_matrix_gets_the_general_kernels_result_in_one_op(shape, options):
    mode, convention, training = options
    x, upstream = torch.randn(shape, requires_grad=True), torch.randn(shape)
    arguments = x, torch.randn(3, shape[1]), torch.arange(shape[0]) % 3, mode, 0.75

    def dropped(passes_seed):
        torch.manual_seed(3)
        seed = draw_seed(x.device) if passes_seed else None
        out = domain_guided_dropout(*arguments, convention=convention, training=training, seed=seed)
        return out, *torch.autograd.grad(out, x, upstream)

    with cdkernels.backend("cpu"):
        general, small = dropped(passes_seed=True), dropped(passes_seed=False)
    assert (general[0].grad_fn.name(), small[0].grad_fn.name()) == ("_DropBackward", "MulBackward0")
    torch.testing.assert_close(small, general, rtol=0, atol=0)


def test_a_checkpoint_may_end_in_a_small_dropout():
    x, layer = (
        torch.ones(4, 8, requires_grad=True),
        DomainGuidedDropout(torch.randn(2, 8), "stochastic"),
    )
    domains = torch.arange(4) % 2
    layer(x, domains)
    out = checkpoint(lambda y: layer(y * y, domains), x, use_reentrant=False)
    assert torch.equal(torch.autograd.grad(out.sum(), x)[0], 2 * out)
