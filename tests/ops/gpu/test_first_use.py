"""An op's first use on a GPU compares it with the reference. Here the CPU plays the GPU."""

import pytest
import torch

import cdkernels
from cdkernels.ops import _first_use, _fused
from cdkernels.retrieval.knn import distances

ADVICE = r"(?s)differ from the reference.*cdkernels check.*CDKERNELS_BACKEND=reference"


class FakeGpu:
    """Counts the comparisons, and spoils the results of the kernels named in `wrong`."""

    def __init__(self):
        self.wrong, self.compared, self.name = set(), [], "a card, with driver 1"

    def restart_process(self):
        _first_use._passed.clear()
        _fused._launchers.clear()


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    fake, find_launcher, compare = FakeGpu(), _fused._launcher, _first_use._compare_apart

    def spoiled_launcher(package, name, backend):
        def launch(*arguments):
            find_launcher(package, name, backend)(*arguments)
            if name in fake.wrong:
                arguments[-1].mul_(1.01)

        return launch

    def counted(*arguments):
        fake.compared.append(arguments[1:])
        return compare(*arguments)

    monkeypatch.setenv("CDKERNELS_CACHE", str(tmp_path))
    monkeypatch.setattr(_fused, "_launcher", spoiled_launcher)
    monkeypatch.setattr(_first_use, "_compare_apart", counted)
    monkeypatch.setattr(_first_use, "needs_check", lambda device: True)
    monkeypatch.setattr(_first_use, "describe_device", lambda device: fake.name)
    fake.restart_process()
    yield fake
    fake.restart_process()


def normalize(dtype=torch.float32):
    return cdkernels.FusedBatchNorm2d(4)(torch.ones(2, 4, 3, 3, dtype=dtype))


@pytest.mark.parametrize(
    "kernel", ["dsbn_forward", "dsbn_forward_and_track", "dsbn_replay", "dsbn_backward"]
)
def test_a_wrong_kernel_raises_at_every_call_from_the_first(gpu, kernel):
    gpu.wrong.add(kernel)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=ADVICE):
            normalize()
    with cdkernels.backend("reference"):
        assert normalize().shape == (2, 4, 3, 3)


@pytest.mark.parametrize(
    "activation", ["ReLU", "ReLU6", "LeakyReLU", "PReLU", "SiLU", "Hardswish", "GELU"]
)
def test_each_activation_is_checked_although_the_bare_norm_has_passed(gpu, activation):
    normalize()
    gpu.wrong.add("dsbn_backward")
    block = torch.nn.Sequential(torch.nn.BatchNorm2d(4), getattr(torch.nn, activation)())
    with pytest.raises(RuntimeError, match=f"(?i){activation[-4:]}.*gradient of"):
        cdkernels.fuse(block)(torch.randn(2, 4, 3, 3))


def test_a_pass_is_remembered_for_its_dtype_card_and_driver(gpu):
    normalize().sum().backward()
    gpu.restart_process()
    normalize()
    assert len(gpu.compared) == 1
    normalize(torch.bfloat16)
    assert len(gpu.compared) == 2
    gpu.name = "a card, with driver 2"
    gpu.restart_process()
    normalize()
    assert len(gpu.compared) == 3


def test_a_cache_that_cannot_be_written_only_repeats_the_check(gpu, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CDKERNELS_CACHE", str(tmp_path / "file"))
    for count in (1, 2):
        gpu.restart_process()
        normalize()
        assert len(gpu.compared) == count


def test_the_random_state_is_undisturbed(gpu):
    layer = cdkernels.DomainGuidedDropout(torch.zeros(2, 64), "stochastic")
    draws = []
    for _ in range(2):
        torch.manual_seed(5)
        draws.append([layer(torch.ones(4, 64), 1), torch.rand(3)])
    assert len(gpu.compared) == 1
    torch.testing.assert_close(*draws, rtol=0, atol=0)


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_backward_is_checked_whatever_mode_the_caller_is_in(gpu, mode):
    gpu.wrong.add("dsbn_backward")
    with mode(), pytest.raises(RuntimeError, match="gradient of"):
        normalize()


def test_a_compiled_model_is_checked_in_one_graph(gpu):
    layer, x = cdkernels.FusedBatchNorm2d(4), torch.randn(2, 4, 3, 3)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    gpu.wrong.add("dsbn_backward")
    with pytest.raises(RuntimeError, match=ADVICE):
        compiled(x)
    gpu.wrong.clear()
    torch.testing.assert_close(compiled(x), layer(x))


def test_the_check_waits_for_the_end_of_a_graph_capture(gpu, monkeypatch):
    card, compared = torch.device("cuda", 0), []
    monkeypatch.setattr(_first_use, "_compare_apart", lambda *_: compared.append(1))
    for is_capturing in (True, False):
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda c=is_capturing: c)
        is_done = _first_use.check_on_first_use("dsbn", "triton", card, torch.float32)
        assert is_done == bool(compared) == (not is_capturing)


def test_the_distance_kernel_is_checked_too(gpu, monkeypatch):
    device, x = "cuda" if torch.cuda.is_available() else "cpu", torch.eye(16)
    block, arguments = distances._triton_block, [t.to(device) for t in (x, x, x[0])]
    with cdkernels.backend("triton"):
        with monkeypatch.context() as patch, pytest.raises(RuntimeError, match=ADVICE):
            patch.setattr(distances, "_triton_block", lambda *a: block(*a) * 1.01)
            distances.distance_block(*arguments)
        torch.testing.assert_close(distances.distance_block(*arguments).cpu(), 2 - 2 * x)
