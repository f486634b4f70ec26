import copy

import pytest
import torch
from harness import (
    LAYOUTS,
    OURS,
    assert_same_results,
    copy_of,
    forward_backward,
    headline,
    on_cuda_cpp,
    rivals,
)
from torch.nn.functional import dropout, pad, pairwise_distance

import cdkernels


def plain_stack(stack, x):
    """The authors' steps, with both halves in one batch."""
    p, q = stack.IntraAdjMatrix, stack.InterAdjMatrix
    with torch.no_grad():
        q.mul_(stack.InterMaskMatrix)
        for adjacency in (p, q):
            adjacency.clamp_(min=0).div_(adjacency.sum(1, keepdim=True))
    hidden = dropout((p @ stack.IntraGCN_1.FC(x.view(-1, 6, 64))).relu(), training=stack.training)
    return q @ stack.InterGCN.FC((p @ stack.IntraGCN_2.FC(hidden)).view(-1, 12, 64))


@pytest.mark.parametrize(
    "batch", [headline(3, 64, id="64x12x64"), pytest.param(1024, id="1024x12x64")]
)
def test_graph_stack(compare, device, batch):
    stack = cdkernels.GraphStack().to(device).eval()
    x, upstream = torch.randn(2, batch, 12, 64, device=device)
    x = x.clone().requires_grad_()
    contenders = rivals(
        lambda: stack(x), [x, *stack.parameters()], upstream, lambda: plain_stack(stack, x)
    )
    assert_same_results(contenders, 2e-3)
    stack.train()
    # The floor is one matrix product with as many multiplications as the three layers' weights need.
    left, right = torch.randn(12 * batch, 192, device=device), torch.randn(192, 320, device=device)
    contenders |= on_cuda_cpp(contenders[OURS], device) | {"floor": lambda: left @ right}
    compare(contenders, device, rounds=15)


def loop_over_faces(feature_map, locations):
    return torch.stack(
        [
            torch.stack([face[:, y : y + 7, x : x + 7] for x, y in points])
            for face, points in zip(pad(feature_map, [3] * 4), locations.tolist(), strict=True)
        ]
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_crop(compare, device, layout):
    x = torch.randn(64, 128, 28, 28).to(device, memory_format=LAYOUTS[layout]).requires_grad_()
    locations = torch.randint(3, 25, (64, 5, 2), device=device)
    upstream = torch.randn_like(cdkernels.crop_landmarks(x, locations))
    contenders = rivals(lambda: cdkernels.crop_landmarks(x, locations), [x], upstream)
    contenders["loop over faces"] = forward_backward(
        lambda: loop_over_faces(x, locations), [x], upstream
    )
    assert_same_results(contenders, against="loop over faces")
    compare(
        contenders | {"floor": copy_of(x.nbytes + 3 * upstream.nbytes, device)}, device, rounds=5
    )


def test_cluster_bank(compare, device):
    """An update and a lookup for 64 rows."""
    bank, x = cdkernels.ClusterBank(384).to(device), torch.randn(64, 384, device=device)
    bank.init(torch.randn(7, 384))
    centres, queues = copy.deepcopy(bank.running_mean), [[] for _ in range(7)]

    def nearest(row):
        return int(pairwise_distance(row[None], centres).argmin())

    def loop_over_rows():
        for row in x:
            queues[nearest(row)].append(row)
        for centre, queue in zip(centres, queues, strict=True):
            if len(queue) > 32:
                centre.lerp_(torch.stack(queue).mean(0), 0.1)
                queue.clear()
        return [torch.stack([centres[nearest(row)] for row in x])]

    contenders = {OURS: lambda: [bank.sample(bank(x))], "loop over rows": loop_over_rows}
    for _ in range(8):  # every call updates the centres, so each side is called once in a round
        torch.testing.assert_close(*(call() for call in contenders.values()), rtol=1e-4, atol=1e-4)
    compare(contenders, device)
