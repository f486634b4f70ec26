"""What a layer costs the host, where the tensors are too small to matter."""

import json
import subprocess
import sys

import pytest
import torch
from harness import forward_backward, split_and_concatenate
from support import ROOT, compiling_environment
from support.layer_calls import BUILDERS

import cdkernels
from cdkernels.ops.dropout import reference


@pytest.mark.parametrize("layer", ["ResNet-50", *BUILDERS])
def test_gpu_host_time(report, layer):
    """The Triton path under the recording driver: all but the driver's own launch call."""
    environment = compiling_environment()
    command = [sys.executable, ROOT / "benchmarks" / "host_worker.py", layer]
    report(json.loads(subprocess.check_output(command, env=environment)))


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
