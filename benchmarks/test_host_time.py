"""What a layer costs the host, where the tensors are too small to matter."""

import json
import subprocess
import sys

import pytest
import torch
from harness import OURS, forward_backward, split_and_concatenate
from support import ROOT, compiling_environment
from support.layer_calls import BUILDERS

import cdkernels


@pytest.mark.parametrize("layer", ["ResNet-50", *BUILDERS])
def test_gpu_host_time(record, layer):
    """The Triton path under the recording driver: all but the driver's own launch call."""
    environment = compiling_environment()
    command = [sys.executable, ROOT / "benchmarks" / "host_worker.py", layer]
    record(json.loads(subprocess.check_output(command, env=environment)))


def test_tiny_dsbn(compare):
    layer = cdkernels.DSBN2d_idm(8, relu=True)
    x, residual, upstream = (torch.randn(6, 8, 2, 2) for _ in range(3))
    leaves = [x.requires_grad_(), residual.requires_grad_(), *layer.parameters()]
    contenders = {
        OURS: lambda: layer(x, residual),
        "eager": lambda: split_and_concatenate(layer, x, residual),
    }
    torch.testing.assert_close(contenders[OURS](), contenders["eager"]())
    compare({k: forward_backward(f, leaves, upstream) for k, f in contenders.items()}, rounds=21)
