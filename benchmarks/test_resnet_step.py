import copy

import plain_idm
import pytest
import torch
from harness import OURS, skip_unless_native

import cdkernels
from cdkernels.models.catalogue import create
from cdkernels.trainers.methods.idm.objective import step_losses

CLASSES, CLASSIFIER_ROWS, MEMORY_ROWS = 1400, 13638, 29000


def our_loss(outputs, labels, classes, memory):
    return step_losses(outputs, labels, classes, 0.3, (0.7, 0.1, 1.0), memory)["loss"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("pairs", [16, 64], ids=["16+16", "64+64"])
def test_resnet50_step(compare, device, pairs, dtype):
    """Forward, every loss, backward and Adam, channels-last, with a full memory."""
    if device == "cpu" and pairs == 64:
        pytest.skip("two copies of the paper's batch need more memory than a small machine has")
    skip_unless_native(getattr(torch, dtype), device)
    ours = create("resnet50_idm", CLASSIFIER_ROWS)
    plain = plain_idm.Network("resnet50", CLASSIFIER_ROWS)
    ours.split_domains(0)
    cdkernels.fuse(ours)
    assert plain.load_state_dict(ours.state_dict(), strict=False).missing_keys == []
    images = torch.randn(2 * pairs, 3, 256, 128).to(device, memory_format=torch.channels_last)
    labels = torch.arange(2 * pairs, device=device) // 4
    full = cdkernels.XBM(MEMORY_ROWS, 2048)
    stored = torch.rand(MEMORY_ROWS, 2048), torch.randint(CLASSES, (MEMORY_ROWS,))
    full.enqueue_dequeue(*(tensor.to(device) for tensor in stored))

    def stepper(network, loss, **compiling):
        network = copy.deepcopy(network).to(device, memory_format=torch.channels_last)
        optimizer = torch.optim.Adam(network.parameters(), 0.0, fused=True)
        memory = copy.deepcopy(full)
        forward = torch.compile(network, dynamic=False, **compiling) if compiling else network

        def step():
            optimizer.zero_grad()
            with torch.autocast(device, torch.bfloat16, enabled=dtype == "bfloat16"):
                value = loss(forward(images), labels, CLASSES, memory)
            value.backward()
            optimizer.step()
            return value.detach()

        return step

    torch.compiler.reset()
    contenders = {OURS: stepper(ours, our_loss), "eager": stepper(plain, plain_idm.step_loss)}
    if device == "cuda":  # on a CPU, compiling takes many minutes and CUDA graphs do not apply
        contenders["compiled"] = stepper(plain, plain_idm.step_loss, mode="default")
        contenders["reduce-overhead"] = stepper(plain, plain_idm.step_loss, mode="reduce-overhead")
    want, *others = (step() for step in contenders.values())
    for loss in others:
        torch.testing.assert_close(loss, want, rtol=2e-3 if dtype == "float32" else 5e-2, atol=0)
    compare(contenders, device, rounds=3, warm_up=3 * (device == "cuda"), lead_in=device == "cpu")
