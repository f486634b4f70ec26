"""Times the host's work on the GPU path, and prints each round's seconds as JSON. See test_host_time.py.

Triton binds, compiles and plans as it would for an H100, but its launches are recorded and not run.
"""

import collections
import copy
import json
import sys

import torch
import torchvision
from support.gpu import recording_driver
from support.layer_calls import BUILDERS

import cdkernels
from cdkernels._timing import timed_rounds


def resnet50_steps():
    """Forward and backward on [6, 3, 1, 1]. Convolutions hand on their input, so every norm has three
    channels, torch's own kernels take no time, and nothing that both sides share hides the difference.
    """
    torch.nn.functional.conv2d = lambda x, *parameters: x
    plain = torchvision.models.resnet50(norm_layer=lambda _: torch.nn.BatchNorm2d(3))
    plain.fc = torch.nn.Identity()
    images = torch.randn(6, 3, 1, 1, requires_grad=True)

    def stepper(model):
        leaves = [images, *model.parameters()]

        def step():
            for leaf in leaves:
                leaf.grad = None
            model(images).sum().backward()

        return step

    return {
        "cdkernels": stepper(cdkernels.fuse(copy.deepcopy(plain))),
        "eager": stepper(plain),
        "cdkernels, save_memory": stepper(cdkernels.fuse(copy.deepcopy(plain), save_memory=True)),
    }


if __name__ == "__main__":
    driver = recording_driver.install()
    driver.launches = collections.deque(maxlen=0)  # a record would keep tensors alive
    torch.set_num_threads(1)
    with cdkernels.backend("triton"):
        name = sys.argv[1]
        calls = resnet50_steps() if name == "ResNet-50" else {"cdkernels": BUILDERS[name]()}
        print(json.dumps(timed_rounds(calls, rounds=41)))
