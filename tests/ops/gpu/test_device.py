"""What only a GPU can show, and tensors past 2^31 elements on any device."""

import pytest
import torch
from support import FIRST_SAMPLES, GPU, TARGETS, assert_identical, assert_near

import cdkernels
from cdkernels import _backends
from cdkernels.ops._samples import evaluate

# A GPU's convolutions are cuDNN's, whose gradients need not repeat.
SAMPLES = [sample for sample in FIRST_SAMPLES if not sample.cpu_only]
every_op = pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.name)


def skip_without(backend):
    """A GPU needs no nvcc, so the cuda back end may be absent. Triton must be there."""
    if not GPU:
        pytest.skip("there is no GPU")
    if backend == "cuda" and (reason := _backends.why_unavailable(backend)):
        pytest.skip(f"the cuda back end is unavailable: {reason}")


@pytest.fixture(params=["triton", "cuda"])
def on_gpu(request):
    skip_without(request.param)
    with cdkernels.backend(request.param):
        yield


def test_a_gpu_without_nvcc_skips_the_cuda_back_end_alone(monkeypatch):
    monkeypatch.setitem(globals(), "GPU", True)
    monkeypatch.setattr(_backends, "why_unavailable", lambda _: "no nvcc was found")
    skip_without("triton")
    with pytest.raises(pytest.skip.Exception, match="no nvcc was found"):
        skip_without("cuda")


def prepared(sample, device="cuda"):
    """A forward and backward pass that copies nothing from the host, its first input and its results."""
    arguments = sample.arguments(device, torch.float32)

    def step():
        leaves = {name: arguments[name].detach().requires_grad_() for name in sample.differentiable}
        outputs = sample.op(**arguments | leaves)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        grads = (
            torch.autograd.grad(
                outputs[0].square().sum(), list(leaves.values()), materialize_grads=True
            )
            if leaves
            else ()
        )
        return [result.detach() for result in (*outputs, *grads)]

    return step, arguments[sample.activations[0]], step()


@every_op
def test_the_step_of_these_tests_repeats_on_the_host(sample):
    step, _, want = prepared(sample, "cpu")
    assert_identical(step(), want)


@every_op
def test_ops_use_the_current_stream(sample, on_gpu):
    step, x, want = prepared(sample)
    values = x.clone()
    x.fill_(torch.nan)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)  # a kernel on another stream would now read NaN
        x.copy_(values)
        got = step()
    torch.cuda.synchronize()
    assert_identical(got, want)


@every_op
def test_ops_never_wait_for_the_device(sample, on_gpu):
    step, _, want = prepared(sample)
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_identical(got, want)


@every_op
def test_ops_replay_from_a_cuda_graph(sample, on_gpu):
    (step, x, _), graph = prepared(sample), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = step()
    x.mul_(0.5)
    graph.replay()
    assert_identical(got, step())


@every_op
def test_ops_use_the_tensors_own_device(sample, on_gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("there is one GPU")
    first, second = (
        evaluate(sample.op, sample.arguments(f"cuda:{k}", torch.float32), sample.differentiable)
        for k in (0, 1)
    )
    torch.testing.assert_close(first, second, check_device=False)


def test_a_bad_id_makes_its_row_nan_and_the_memory_refuses_capture(on_gpu):
    x, ids = torch.ones(3, 8, device="cuda"), torch.tensor([0, 2**40, -1], device="cuda")
    layer = cdkernels.DomainGuidedDropout(torch.ones(2, 8)).cuda()
    memory = cdkernels.XBM(8, 8).cuda()
    assert layer(x, ids).isnan().sum(1).tolist() == [0, 8, 8]
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="capture"):
        memory.enqueue_dequeue(x + 1, ids)


@pytest.mark.slow
@pytest.mark.parametrize("op", ["dropout", "dsbn", "idm", "crop"])
@pytest.mark.parametrize(
    "where",
    [t for t in TARGETS if t.is_default and t.backend != "reference" and not t.interpreted],
    ids=str,
)
def test_rows_past_2_to_the_31_elements(op, where):
    """Every image is the same, so the last rows must equal those of a batch of two."""
    function = {
        "dropout": lambda x: layers[0](x, 0),
        "dsbn": lambda x: layers[1](x),
        "idm": lambda x: layers[2](x)[0],
        "crop": lambda x: cdkernels.crop_landmarks(x, torch.full((len(x), 5, 2), 100)),
    }[op]
    layers = [
        cdkernels.DomainGuidedDropout(torch.randn(1, 64)),
        cdkernels.DSBN2d(64),
        cdkernels.IDM(64),
    ]
    layers = [layer.to(where.device) for layer in layers]
    image, results = torch.randn(1, 64, 128, 128).to(where.device, torch.bfloat16), []
    with where.active():
        for rows in (2, 2050):
            x = image.repeat(rows, 1, 1, 1).requires_grad_()
            out = function(x)
            results.append(
                (out[-1].detach().clone(), torch.autograd.grad(out, x, out.detach())[0][-1].clone())
            )
            del x, out
    assert_near(results[1][0], results[0][0], 2**-7)
    assert (results[1][1] - results[0][1]).abs().max() <= 2**-6 * image.abs().max()


def test_ids_may_live_on_either_device(on_gpu):
    """A copy to the host must be waited for, and a pinned source may be overwritten at once."""
    scores, x = torch.tensor([[1.0], [-1.0]]), torch.ones(4, 1)
    ids = torch.zeros(4, dtype=torch.int64, device="cuda")
    torch.cuda._sleep(100_000_000)
    ids.add_(1)
    with cdkernels.backend(None):
        assert not cdkernels.DomainGuidedDropout(scores)(x, ids).any()
    layer, x, ids = cdkernels.DomainGuidedDropout(scores).cuda(), x.cuda(), ids.cpu().pin_memory()
    torch.cuda._sleep(100_000_000)
    out = layer(x, ids)
    ids.zero_()
    assert not out.any()
