"""`ClusterMemory`, and the pooling that goes with it."""

import copy

import pytest
import torch
from support import assert_identical, assert_near, golden, under
from torch.nn.functional import cross_entropy, normalize

import cdkernels
from cdkernels.ops.centres import centres_update, reference


@pytest.mark.parametrize("case", range(6))
@pytest.mark.parametrize("defer", [False, True])
def test_matches_the_authors(case, defer, each_backend):
    g = golden("cluster_memory", f"case{case}", each_backend.device)
    options = g["temp"].item(), g["momentum"].item(), bool(g["use_hard"])
    memory = cdkernels.ClusterMemory(*g["features"].shape[::-1], *options, defer=defer)
    memory.features = g["features"]
    for index in range(1 if each_backend.interpreted else g["steps"]):
        step, before = under(g, f"step{index}"), memory.features.clone()
        loss = memory(step["x"].requires_grad_(), step["labels"])
        assert_identical(memory.features, before)
        loss.backward()
        if defer:
            assert_identical(memory.features, before)
            memory.update(step["x"], step["labels"])
        assert_near(loss, step["loss"])
        assert_near(step["x"].grad, step["grad_x"])
        assert_near(memory.features, step["features"])
        is_absent = ~torch.isin(torch.arange(len(before)), step["labels"].cpu())
        assert_identical(memory.features[is_absent], before[is_absent])


def filled(**options):
    memory = cdkernels.ClusterMemory(8, 5, **options)
    memory.features = normalize(torch.randn(5, 8))
    return memory, torch.randn(12, 8, requires_grad=True), torch.arange(12) % 4


def test_a_large_memory_gives_the_plain_loss_and_gradient():
    memory = cdkernels.ClusterMemory(1025, 1030).half()
    x = torch.randn(130, 1025, requires_grad=True)
    assert memory.features.dtype == torch.float32
    memory.features, labels = normalize(torch.randn(1030, 1025)), torch.randint(1030, (130,))
    want = cross_entropy(normalize(x) @ memory.features.clone().T / 0.05, labels)
    got = memory(x, labels)
    assert_near(got, want)
    assert_near(*(torch.autograd.grad(loss, x)[0] for loss in (got, want)))


def test_a_row_too_short_to_normalise_has_the_plain_gradient():
    memory, x, labels = filled()
    x.data[0], x.data[1] = 0, 1e-13
    want = cross_entropy(normalize(x) @ memory.features.clone().T / 0.05, labels)
    gradients = [torch.autograd.grad(loss, x)[0] for loss in (memory(x, labels), want)]
    for got_row, want_row in zip(*gradients, strict=True):
        assert_near(got_row, want_row)


def test_each_call_has_its_own_gradient_and_updates_once():
    memory, x, labels = filled()
    twin, old = copy.deepcopy(memory), memory.features.clone()
    loss = memory(x, labels) + 2 * memory(x, labels)
    (want,) = torch.autograd.grad(3 * cross_entropy(normalize(x) @ old.T / 0.05, labels), x)
    for _ in range(2):
        assert_near(torch.autograd.grad(loss, x, retain_graph=True)[0], want)
        twin.update(x, labels)
    assert_near(memory.features, twin.features)
    with torch.no_grad():
        assert_near(memory(x, labels), twin(x, labels))


@pytest.mark.parametrize("use_hard", [False, True])
def test_a_non_finite_sample_moves_nothing(use_hard, each_backend):
    memory, x, labels = (part.to(each_backend.device) for part in filled(use_hard=use_hard))
    twin, x = copy.deepcopy(memory), x.detach()
    x[0, 0], x[3::4, 1] = torch.nan, torch.inf
    assert memory(x.requires_grad_(), labels).isnan()
    memory.update(x, labels)
    twin.update(x[x.isfinite().all(1)], labels[x.isfinite().all(1)])
    assert_near(memory.features, twin.features)


def test_a_bad_id_raises_on_the_host_and_is_skipped_on_a_device():
    memory, x, labels = filled()
    labels[1], labels[2] = -1, 2**40
    with pytest.raises(IndexError, match=r"ids in 0\.\.4, got -1"):
        memory(x, labels)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    arguments = [part.detach().to(device) for part in (x, labels, memory.features)]
    got = centres_update("triton", *arguments, 0.2, False)
    assert_near(got, reference.moved_centres(*arguments, 0.2, False))
    assert_near(got[1], got[0])


@pytest.mark.parametrize("defer", [False, True])
def test_autocast_and_compile(defer):
    torch.compiler.reset()
    memory, x, labels = filled(defer=defer)
    twin, x = copy.deepcopy(memory), x.detach().bfloat16().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        loss = torch.compile(memory, fullgraph=defer, backend="aot_eager")(x, labels)
    want = twin(x, labels)
    assert_near(loss, want)
    assert_near(*(torch.autograd.grad(value, x)[0] for value in (loss, want)), 1e-2)
    assert memory.features.dtype == torch.float32
    assert_near(memory.features, twin.features)


@pytest.mark.parametrize("case", range(2))
def test_pooling_matches_the_authors(case):
    g, pool = golden("cluster_memory", f"gem{case}"), cdkernels.GeneralizedMeanPooling()
    pool.load_state_dict({"p": g["p"]})
    out = pool(g["x"].requires_grad_())
    out.backward(g["grad_out"])
    assert_near(out, g["out"])
    assert_near(g["x"].grad, g["grad_x"])
    assert_near(pool.p.grad, g["grad_p"])
    assert pool((100 * g["x"]).half()).isfinite().all()
