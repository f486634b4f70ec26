import pytest
import torch
from harness import copy_of, on_cuda_cpp, rivals

from cdkernels import DomainGuidedDropout


def plain(x, scores, domains):
    """The quickest plain form: the sigmoid of the table, not of the gathered rows."""
    keep = torch.sigmoid(scores / 1.0)[domains]
    return x * (torch.rand_like(x) < keep)


@pytest.mark.parametrize(
    "shape", [(64, 256), (4096, 2048)], ids=lambda shape: "x".join(map(str, shape))
)
def test_stochastic_dropout(compare, device, shape):
    layer = DomainGuidedDropout(torch.randn(7, shape[1]), "stochastic").to(device)
    x = torch.ones(shape, device=device, requires_grad=True)
    domains = torch.randint(7, shape[:1], device=device)
    contenders = rivals(
        lambda: layer(x, domains),
        [x],
        torch.ones_like(x),
        baseline=lambda: plain(x, layer.scores, domains),
    )
    contenders |= on_cuda_cpp(contenders["ours"], device)
    for contender in contenders.values():
        out, grad = contender()
        assert torch.equal(out, grad)
        assert abs(out.mean() - layer.scores.sigmoid()[domains].mean()) < 0.02
    compare(contenders | {"floor": copy_of(4 * x.nbytes, device)}, device, rounds=15)
