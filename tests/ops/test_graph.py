import copy

import pytest
import torch
from support import assert_all_near, assert_near, golden, gradients, threads, under
from torch import nn

import cdkernels
from cdkernels.compat import agra


class GivenMask(nn.Module):
    def __init__(self, keep):
        super().__init__()
        self.halves = list(keep.chunk(2, 1))

    def forward(self, x):
        return 2 * x * self.halves.pop(0)


def test_the_initial_graph_and_its_projection(each_backend):
    case = golden("agra_gcn", "init", each_backend.device)
    stack = agra.GCNwithIntraAndInterMatrix(64, 128, 64).to(each_backend.device)
    for key in ("IntraAdjMatrix", "InterAdjMatrix", "InterMaskMatrix"):
        assert_near(stack.state_dict()[key], case[key], 1e-6)
    stack.eval()(torch.randn(1, 12, 64, device=each_backend.device))
    for key, want in under(case, "after").items():
        assert_near(stack.state_dict()[key], want, 1e-6)


def test_one_layer_matches_the_authors(target):
    case = golden("agra_gcn", "layer", target.device)
    layer = agra.GraphConvolution(20, 12).to(target.device)
    layer.load_state_dict(under(case, "param"))
    out = layer(case["x"].requires_grad_(), case["adj"].requires_grad_())
    out.backward(case["grad_out"])
    got = {"out": out, "grad_x": case["x"].grad, "grad_adj": case["adj"].grad}
    assert_all_near(got | gradients(layer), {k: case[k] for k in got} | under(case, "grad"))


@pytest.mark.parametrize("number", range(8))
def test_the_stack_matches_the_authors(target, number):
    case = golden("agra_gcn", f"case{number}", target.device)
    intra, inter = map(bool, case["flags"])
    stack = agra.GCNwithIntraAndInterMatrix(
        *case["dims"].tolist(), useIntraGCN=intra, useInterGCN=inter
    )
    stack.to(target.device).eval().load_state_dict(under(case, "param"))
    if "keep" in case:
        stack.Dropout = GivenMask(case["keep"])
    out = stack(case["x"].requires_grad_())
    out.backward(case["grad_out"])
    assert_near(out, case["out"])
    assert_near(case["x"].grad, case["grad_x"])
    assert_all_near(gradients(stack), under(case, "grad"))
    for key, want in under(case, "after").items():
        assert_near(stack.state_dict()[key], want, name=key)


def test_a_row_with_no_positive_entry_becomes_the_identitys(each_backend):
    stack = cdkernels.GraphStack(4, 4, 4).to(each_backend.device)
    with torch.no_grad():
        stack.IntraAdjMatrix[2], stack.InterAdjMatrix[7] = -1, 0
    assert stack(torch.randn(2, 12, 4, device=each_backend.device)).isfinite().all()
    assert stack.IntraAdjMatrix[2].tolist() == torch.eye(6)[2].tolist()
    assert stack.InterAdjMatrix[7].tolist() == torch.eye(12)[7].tolist()


def test_two_forwards_then_one_backward(each_backend):
    stack = cdkernels.GraphStack(5, 9, 5).to(each_backend.device).eval()
    twin, x = copy.deepcopy(stack), torch.randn(4, 12, 5, device=each_backend.device)
    (stack(x[:1]).square().sum() + stack(x[1:]).square().sum()).backward()
    twin(x).square().sum().backward()
    assert_all_near(gradients(stack), gradients(twin))


def test_dropout_keeps_its_share_and_doubles_the_rest(each_backend):
    layer = cdkernels.GraphConvolution(4, 64, dropout=0.5).to(each_backend.device)
    x, graph = torch.randn(16, 12, 4).to(each_backend.device), torch.eye(12).to(each_backend.device)
    first, second, plain = layer(x, graph), layer(x, graph), layer.eval()(x, graph)
    assert abs((first != 0).float().mean() - 0.5) < 0.02
    assert abs(((first != 0) == (second != 0)).float().mean() - 0.5) < 0.02
    assert_near(first, 2 * plain * (first != 0))


def test_results_repeat_on_several_threads():
    arguments = (
        torch.randn(200, 6, 64),
        torch.rand(6, 6, requires_grad=True),
        torch.randn(9, 64, requires_grad=True),
    )
    with threads(3):
        runs = [
            torch.autograd.grad(
                cdkernels.functional.graph_convolution(*arguments).square().sum(), arguments[1:]
            )
            for _ in range(2)
        ]
    torch.testing.assert_close(*runs, rtol=0, atol=0)


def test_bad_shapes_say_what_was_expected(each_backend):
    stack = cdkernels.GraphStack(4, 4, 4).to(each_backend.device)
    with pytest.raises(ValueError, match=r"\[B, 12, C\], got \[2, 11, 4\]"):
        stack(torch.zeros(2, 11, 4, device=each_backend.device))
    with pytest.raises(ValueError, match="features of width 5"):
        stack(torch.zeros(2, 12, 5, device=each_backend.device))
