import pytest
import torch
from support import assert_near, sweep, threads

import cdkernels
from cdkernels import XBM, TripletLoss, TripletLossXBM, _backends
from cdkernels.functional import hardest_pairs


def crowded(kind, rows, width):
    noise = torch.randn(rows, width)
    if kind == "non-negative":
        return (noise + 1).relu()
    if kind == "large mean":
        return 1000 + noise
    if kind == "near-duplicates":
        return 10 * torch.randn(4, width)[torch.arange(rows) % 4] + 1e-3 * noise
    if kind == "mixed scales":
        return noise * torch.logspace(-6, 6, rows)[torch.randperm(rows), None]
    if kind == "rounding errors that add up":
        return torch.randn(rows, 1).sign() * (1 + 3e-3 * torch.rand(rows, 1)).expand(rows, width)
    return noise.round()  # many exact ties


KINDS = [
    "non-negative",
    "large mean",
    "near-duplicates",
    "mixed scales",
    "rounding errors that add up",
    "lattice",
]


def assert_finds_what_float64_would(anchors, candidates, device="cpu", has_exact_ties=False):
    n, m = len(anchors), len(candidates)
    labels, candidate_labels = torch.randint(3, (n + m,)).split([n, m])
    arguments = anchors, labels, candidates, candidate_labels
    distances, rows = (t.cpu() for t in hardest_pairs(*(t.to(device) for t in arguments)))
    exact = torch.cdist(
        anchors.double(), candidates.double(), compute_mode="donot_use_mm_for_euclid_dist"
    )
    same, finite = labels[:, None] == candidate_labels, exact.isfinite()
    best = exact.where(same & finite, -1).max(1), exact.where(~same & finite, torch.inf).min(1)
    want = torch.stack([side.values for side in best], 1)
    assert torch.equal(same.gather(1, rows), torch.tensor([True, False]).expand(n, 2))
    torch.testing.assert_close(exact.gather(1, rows), want, rtol=2e-7, atol=0)
    torch.testing.assert_close(distances.double(), want.clamp(min=1e-6), rtol=1e-6, atol=0)
    if has_exact_ties:
        assert torch.equal(rows, torch.stack([side.indices for side in best], 1))


@pytest.mark.parametrize("kind", KINDS)
def test_crowded_data_gives_the_rows_that_float64_would(kind, target):
    if target.backend == "reference":
        pytest.skip("the float32 reference resolves no finer than the expanded square")
    n, m, width = (5, 150, 70) if target.interpreted else (70, 900, 515)
    anchors, candidates = crowded(kind, n + m, width).split([n, m])
    assert_finds_what_float64_would(anchors, candidates, target.device, kind == "lattice")


class TestLargeMemory:
    """Each thread screens thousands of rows, so its list of waiting candidates overflows."""

    @pytest.fixture(autouse=True)
    def two_threads(self):
        with cdkernels.backend("cpu"), threads(2):
            yield

    @pytest.mark.parametrize("kind", KINDS)
    def test_crowded_data(self, kind):
        anchors, candidates = crowded(kind, 70 + 4500, 261).split([70, 4500])
        assert_finds_what_float64_would(anchors, candidates, has_exact_ties=kind == "lattice")

    @pytest.mark.parametrize(
        ("width", "dtype"),
        [(256, torch.float16), (383, torch.bfloat16), (8192, torch.float32), (8193, torch.float16)],
        ids=str,
    )
    def test_widths_and_dtypes(self, width, dtype):
        assert_finds_what_float64_would(torch.randn(5, width), torch.randn(4096, width).to(dtype))

    @pytest.mark.parametrize("scale", [1e-10, 1e17])
    def test_extreme_scales_and_overflowed_rows(self, scale):
        anchors, candidates = (scale * torch.randn(40 + 4096, 256)).split([40, 4096])
        candidates[::5, 3], candidates[1::5, 200] = torch.nan, torch.inf
        assert_finds_what_float64_would(anchors, candidates)

    def test_one_thread_meets_a_crowd_half_way(self):
        anchors, candidates = torch.randn(40 + 8192, 256).split([40, 8192])
        candidates[1000:4000] = 0.5 * candidates[0] + 1e-3 * candidates[1000:4000]
        assert_finds_what_float64_would(anchors, candidates)

    def test_rounding_errors_as_large_as_their_bound(self):
        # On these coordinates a peak of 127 makes the step 1, so the two rows round opposite ways.
        support = (torch.arange(2048) % 128 < 16).float()
        anchors, candidates = torch.stack([100 * support, -100 * support]), torch.zeros(4096, 2048)
        candidates[7], candidates[9] = 100.51 * support, 100.49 * support
        candidates[[7, 9], 0] = 127
        _, rows = hardest_pairs(anchors, torch.zeros(2).long(), candidates, torch.ones(4096).long())
        assert rows[0].tolist() == [-1, 9]


def test_duplicate_rows_go_to_the_lowest_index(target):
    anchors, candidates = torch.randn(3, 8), torch.randn(2, 8).repeat(100, 1)
    arguments = anchors, torch.zeros(3).long(), candidates, torch.arange(200) % 2
    assert hardest_pairs(*(t.to(target.device) for t in arguments))[1].tolist() == [[0, 1]] * 3


def test_rows_do_not_depend_on_the_thread_count():
    arguments = (
        torch.randn(40, 64),
        torch.randint(9, (40,)),
        torch.randn(5000, 64).round(),
        torch.randint(9, (5000,)),
    )
    want = hardest_pairs(*arguments)
    for count in (1, 3):
        with threads(count):
            torch.testing.assert_close(hardest_pairs(*arguments), want, rtol=0, atol=0)


@pytest.mark.parametrize("n", [1, 32, 33, 65])
@pytest.mark.parametrize("width", [1, 33, 2048])
def test_every_instruction_set_finds_the_same_rows(n, width):
    arguments, found = (torch.randn(n, width), torch.arange(n) % 3, torch.randn(97, width)), []
    for name in _backends.supported_instruction_sets():
        with cdkernels.instruction_set(name):
            found.append(hardest_pairs(*arguments, torch.arange(97) % 3)[1])
    assert all(torch.equal(rows, found[0]) for rows in found)


@pytest.mark.skipif(not _backends.has_amx(), reason="this processor lacks AMX")
@pytest.mark.parametrize("kind", KINDS)
def test_the_amx_screen_is_exact_and_leaves_torchs_tiles_alone(kind):
    anchors, candidates = crowded(kind, 70 + 900, 515).split([70, 900])
    square = torch.randn(64, 64).bfloat16()
    product = square @ square
    with cdkernels.backend("cpu"), cdkernels.instruction_set("avx512"):
        assert_finds_what_float64_would(anchors, candidates, has_exact_ties=kind == "lattice")
    assert torch.equal(square @ square, product)


def batch(device, rows=12, width=32):
    return torch.randn(rows, width, device=device), torch.arange(rows, device=device) % 4


def loss_and_gradient(anchors, *rest):
    anchors = anchors.detach().requires_grad_()
    loss = TripletLossXBM(5.0)(anchors, *rest)
    return loss, torch.autograd.grad(loss, anchors)[0]


@pytest.mark.parametrize("norm", [False, sweep(True)])
def test_float16_features_of_norm_300_stay_finite(norm, each_backend):
    x, labels = batch(each_backend.device, 24, 512)
    x = (300 * torch.nn.functional.normalize(x)).half().requires_grad_()
    for loss_of in (
        lambda x: TripletLoss(0.3, norm)(x, labels),
        lambda x: TripletLossXBM(0.3, norm)(x[:8], labels[:8], x, labels),
    ):
        loss = loss_of(x)
        assert_near(loss, loss_of(x.float()))
        assert torch.autograd.grad(loss, x)[0].isfinite().all()


def test_bfloat16_anchors_meet_a_float32_memory_under_autocast(each_backend):
    (x, labels), memory = batch(each_backend.device), batch(each_backend.device, 50)
    x = x.bfloat16().requires_grad_()
    with torch.autocast(each_backend.device, torch.bfloat16):
        loss = TripletLossXBM(5.0)(x, labels, *memory)
    loss.backward()
    want, want_grad = loss_and_gradient(x.float(), labels, *memory)
    assert (loss.dtype, x.grad.dtype) == (torch.float32, torch.bfloat16)
    assert_near(loss, want)
    assert_near(x.grad, want_grad, 2**-8)


@pytest.mark.parametrize(
    "memory_labels", [[], [0, 0], [1, 2]], ids=["empty", "no negative", "no positive"]
)
def test_an_anchor_without_a_triplet_adds_zero(memory_labels, each_backend):
    x, labels = batch(each_backend.device, 1)
    memory_labels = torch.tensor(memory_labels, dtype=torch.int64, device=x.device)
    loss, grad = loss_and_gradient(x, labels, batch(x.device, len(memory_labels))[0], memory_labels)
    assert loss == 0
    assert not grad.any()


def test_an_anchor_without_a_triplet_stays_in_the_divisor(each_backend):
    (x, labels), memory = batch(each_backend.device, 4), batch(each_backend.device, 3)
    whole = loss_and_gradient(x, labels, *memory)
    part = loss_and_gradient(x[:3], labels[:3], *memory)
    assert_near(whole[0], part[0] * 3 / 4)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [sweep(torch.nan), torch.inf, sweep(-torch.inf)])
def test_an_overflow_in_the_memory_does_not_poison_later_steps(value, target):
    (x, labels), (memory, memory_labels) = batch(target.device), batch(target.device, 40)
    memory[::3, 5] = value
    clean = torch.arange(40) % 3 != 0
    got = loss_and_gradient(x, labels, memory, memory_labels)
    torch.testing.assert_close(
        got, loss_and_gradient(x, labels, memory[clean], memory_labels[clean])
    )
    assert TripletLoss(0.3)(memory, memory_labels).isnan()


def test_enqueueing_before_backward_keeps_the_gradient(each_backend):
    (x, labels), memory = batch(each_backend.device), XBM(12, 32)
    memory.enqueue_dequeue(*batch(x.device))
    want = loss_and_gradient(x, labels, *memory.get())[1]
    loss = TripletLossXBM(5.0)(x.requires_grad_(), labels, *memory.get())
    memory.enqueue_dequeue(*batch(x.device))
    loss.backward()
    assert torch.equal(x.grad, want)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_half_precision_memory(dtype, each_backend):
    (x, labels) = batch(each_backend.device)
    (stored, stored_labels) = batch(each_backend.device, 30)
    memory = XBM(40, 32, dtype=dtype)
    memory.enqueue_dequeue(stored, stored_labels)
    assert memory.feats.element_size() == 2
    want = loss_and_gradient(x, labels, stored.to(dtype).float(), stored_labels)
    torch.testing.assert_close(loss_and_gradient(x, labels, *memory.get()), want)


def test_agrees_with_pytorch_metric_learning():
    miners = pytest.importorskip("pytorch_metric_learning.miners")
    distance = pytest.importorskip("pytorch_metric_learning.distances").LpDistance(
        normalize_embeddings=False
    )
    (x, labels), memory = batch("cpu"), batch("cpu", 200)
    _, positive, negative = miners.BatchHardMiner(distance=distance)(x, labels, *memory)
    assert torch.equal(hardest_pairs(x, labels, *memory)[1], torch.stack([positive, negative], 1))


def test_a_compiled_step_may_enqueue_between_graphs():
    memory, graphs = XBM(30, 32), []

    @torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph, dynamic=True)
    def step(x, labels):
        memory.enqueue_dequeue(x, labels)
        return TripletLossXBM()(x, labels, *memory.get())

    for _ in range(7):
        x, labels = batch("cpu", 6)
        assert step(x, labels) == cdkernels.TripletLossXBM()(x, labels, *memory.get())
    assert memory.ptr == 6


def test_the_soft_margin(each_backend):
    x = torch.randn(9, 5, device=each_backend.device, requires_grad=True)
    labels = torch.arange(9, device=each_backend.device) // 3
    distances, same = (
        (x[:, None] - x).square().sum(2).clamp(min=1e-12).sqrt(),
        labels[:, None] == labels,
    )
    gaps = distances.where(same, 0).amax(1) - distances.where(~same, torch.inf).amin(1)
    losses = cdkernels.TripletLoss(None)(x, labels), torch.nn.functional.softplus(gaps).mean()
    torch.testing.assert_close(*[(loss, *torch.autograd.grad(loss, x)) for loss in losses])
