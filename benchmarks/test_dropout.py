import pytest
import torch
from harness import OURS, copy_of, forward_backward, headline, on_cuda_cpp, rivals

from cdkernels import DomainGuidedDropout


def by_comparison(x, scores, domains):
    """The sigmoid is taken of the table, not of the gathered rows."""
    return x * (torch.rand_like(x) < torch.sigmoid(scores / 1.0)[domains])


def in_place(x, scores, domains):
    """The mask stays float32, so neither product converts it."""
    return x * torch.rand_like(x).lt_(torch.sigmoid(scores / 1.0).index_select(0, domains))


class Empty(torch.autograd.Function):
    """The floor of a small op that has an autograd function in Python: it only allocates."""

    @staticmethod
    def forward(ctx, x):
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx, grad):
        return torch.empty_like(grad)


@pytest.mark.parametrize("shape", [headline(2, "64x256"), "4096x2048"])
def test_guided_dropout(compare, device, shape):
    rows, width = map(int, shape.split("x"))
    layer = DomainGuidedDropout(torch.randn(7, width), "stochastic").to(device)
    x = torch.ones(rows, width, device=device, requires_grad=True)
    domains, upstream = torch.randint(7, (rows,), device=device), torch.ones_like(x)
    contenders = rivals(
        lambda: layer(x, domains),
        [x],
        upstream,
        lambda: by_comparison(x, layer.scores, domains),
        in_place=lambda: in_place(x, layer.scores, domains),
    )
    contenders |= on_cuda_cpp(contenders[OURS], device)
    for contender in contenders.values():
        out, grad = contender()
        assert torch.equal(out, grad)
        assert abs(out.mean() - layer.scores.sigmoid()[domains].mean()) < 0.02
    empty = forward_backward(lambda: Empty.apply(x), [x], upstream)
    floor = empty if rows == 64 and device == "cpu" else copy_of(4 * x.nbytes, device)
    compare(contenders | {"floor": floor}, device, rounds=15)
