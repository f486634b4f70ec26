import pytest
import torch
from harness import LAYOUTS, on_reference
from support import saved_bytes

import cdkernels
from cdkernels.models.catalogue import create
from cdkernels.trainers.idm.objective import step_losses


@pytest.mark.parametrize("layout", LAYOUTS)
def test_resnet50_step(compare, device, layout):
    """Forward, every loss, backward and Adam, with a full memory of 29,000."""
    pairs, classes = (16 if device == "cpu" else 64), 1400
    network = create("resnet50_idm", 13638).to(device, memory_format=LAYOUTS[layout])
    network.split_domains(0)
    optimizer = torch.optim.Adam(network.parameters(), 0.0, fused=True)
    images = torch.randn(2 * pairs, 3, 256, 128).to(device, memory_format=LAYOUTS[layout])
    labels = torch.arange(2 * pairs, device=device) // 4
    memory = cdkernels.XBM(29000, 2048)
    memory.enqueue_dequeue(torch.rand(29000, 2048, device=device), torch.randint(classes, (29000,)))

    def loss():
        return step_losses(network(images), labels, classes, 0.3, (0.7, 0.1, 1.0), memory)["loss"]

    def step():
        optimizer.zero_grad()
        value = loss()
        value.backward()
        optimizer.step()
        return value

    contenders = {"ours": step, "eager": on_reference(step)}
    torch.testing.assert_close(step(), contenders["eager"](), rtol=2e-3, atol=0)
    saved = [saved_bytes(run) / 2**20 for run in (loss, on_reference(loss))]
    assert saved[0] <= saved[1]
    compare(contenders, device, 3, 0, "saves {:.0f} MiB for backward (eager {:.0f})".format(*saved))
