"""What a layer costs the host, where the tensors are too small to matter."""

import contextlib
import os
import statistics
import subprocess
import sys

import pytest
import torch
from harness import forward_backward, split_and_concatenate
from layer_calls import BUILDERS
from support import ROOT

import cdkernels
from cdkernels.ops.dropout import reference

FIRST_RELEASE = "5061b77"


def worker(package_folder):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = f"{package_folder}{os.pathsep}{ROOT / 'tests'}"
    command = [sys.executable, ROOT / "benchmarks" / "host_worker.py"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, env=environment, text=True, bufsize=1, **pipes)


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    """Today's code and the first release's, each in a process of its own."""
    released = tmp_path_factory.mktemp("released")
    archive = subprocess.run(
        ["git", "-C", ROOT, "archive", FIRST_RELEASE, "cdkernels"], capture_output=True
    )
    if archive.returncode:
        pytest.skip(f"this checkout lacks commit {FIRST_RELEASE}")
    subprocess.run(["tar", "-x", "-C", released], input=archive.stdout, check=True)
    with contextlib.ExitStack() as stack:
        yield {
            "ours": stack.enter_context(worker(ROOT)),
            "version 0.1": stack.enter_context(worker(released)),
        }


@pytest.mark.parametrize("layer", BUILDERS)
def test_gpu_host_time(report, workers, layer):
    """The Triton path under the recording driver: all but the driver's own launch call."""
    samples = {name: [] for name in workers}
    for _ in range(15):
        for name, process in workers.items():
            print(layer, file=process.stdin)
            samples[name].append(float(process.stdout.readline()))
    report({name: statistics.median(times) for name, times in samples.items()})


def test_tiny_dsbn(compare):
    layer = cdkernels.DSBN2d_idm(8, relu=True)
    x, residual, upstream = (torch.randn(6, 8, 2, 2) for _ in range(3))
    leaves = [x.requires_grad_(), residual.requires_grad_(), *layer.parameters()]
    contenders = {
        "ours": lambda: layer(x, residual),
        "eager": lambda: split_and_concatenate(layer, x, residual),
    }
    torch.testing.assert_close(contenders["ours"](), contenders["eager"]())
    compare({k: forward_backward(f, leaves, upstream) for k, f in contenders.items()}, rounds=21)


class Empty(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx, grad):
        return torch.empty_like(grad)


def test_small_dropout_against_its_floor(compare):
    """The floor is an autograd function that only allocates, and two passes of the bare kernel."""
    layer = cdkernels.DomainGuidedDropout(torch.randn(7, 256), "stochastic")
    x, domains = torch.ones(64, 256, requires_grad=True), torch.randint(7, (64,))
    upstream, out, seed = torch.ones_like(x), torch.empty_like(x), torch.tensor(1)
    layer(x, domains)
    kernel, scores = torch.ops.cdkernels_cpu.guided_dropout.default, layer.scores
    empty = forward_backward(lambda: Empty.apply(x), [x], upstream)

    def floor():
        empty()
        for _ in range(2):
            kernel(upstream, scores, domains, 0, seed, reference.DRAW, 1.0, False, out)

    def eager():
        return x * (torch.rand_like(x) < torch.sigmoid(layer.scores / 1.0)[domains])

    ours = forward_backward(lambda: layer(x, domains), [x], upstream)
    compare(
        {"ours": ours, "eager": forward_backward(eager, [x], upstream), "floor": floor}, rounds=21
    )
