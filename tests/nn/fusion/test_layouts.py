"""A contiguous model runs channels-last within, and its code sees the strides that it always saw."""

from functools import partial

import pytest
import torch
from support import assert_all_near
from support.fusing import results, twins
from torch import nn
from torch.utils.checkpoint import checkpoint

X = torch.randn(4, 3, 6, 5, generator=torch.Generator().manual_seed(0))


def stage(inputs):
    return nn.Sequential(nn.Conv2d(inputs, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())


class Between(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.first, self.second, self.step = stage(3), stage(8), step

    def forward(self, x):
        self.kept = [self.first(x)]
        if isinstance(self.step, str):
            compile_ = (
                torch.jit.script
                if self.step == "script"
                else partial(torch.compile, backend="eager")
            )
            return compile_(flattened)(self.kept[0])
        return self.step(self, self.kept[0])


def doubled_through_a_view(_, y):
    y = y * 1
    y.view(4, -1)[:, :40] *= 2
    return y


def flattened(y):
    return y.view(4, -1) * 2


class ViewsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y):
        ctx.save_for_backward(y)
        return y * y

    @staticmethod
    def backward(ctx, grad):
        return (flattened(ctx.saved_tensors[0]) * grad.view(4, -1)).view_as(grad)


STEPS = {
    "an autograd function": lambda m, y: m.second(ViewsInBackward.apply(y)),
    "TorchScript": "script",
    "torch.compile": "compile",
    "view": lambda m, y: m.second(y.view(4, 2, 4, -1).transpose(1, 2).reshape(y.shape)).view(4, -1),
    "a write through a view": doubled_through_a_view,
    "a random mask": lambda m, y: m.second(nn.functional.dropout(y)),
    "a gate": lambda m, y: m.second(y * y.mean((2, 3), keepdim=True).sigmoid()),
    "a pooled map": lambda m, y: m.second(nn.functional.interpolate(y.amax((2, 3), True), 3)),
    "a reduction": lambda m, y: y.sum(3).view(4, -1),
    "the user's channels-last": lambda m, y: m.second(
        y.contiguous(memory_format=torch.channels_last) + y
    ),
    "a checkpoint": lambda m, y: checkpoint(lambda z: m.second(z * 2), y, use_reentrant=False),
    "a reentrant checkpoint": lambda m, y: checkpoint(m.second, y, use_reentrant=True),
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("save_memory", [False, True])
def test_results_and_strides_are_eagers(step, save_memory):
    pair = twins(Between(STEPS[step]), save_memory=save_memory)
    got, want = (results(model, X) for model in pair)
    assert_all_near(got, want, 1e-4)
    assert got["out"].stride() == want["out"].stride()
    assert pair[0].kept[0].stride() == pair[1].kept[0].stride()


def test_hooks_and_gradients_see_contiguous_maps():
    model, seen = twins(nn.Sequential(stage(3), stage(8), stage(8)))[0], []
    model[0].register_forward_hook(lambda _, __, out: seen.append(out))
    model[1].register_full_backward_hook(lambda *_: None)
    model[2].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].view(-1)))
    x = X.clone().requires_grad_()
    seen += torch.autograd.grad(model(x).sum(), [x, model[1][0].weight])
    assert [tensor.is_contiguous() for tensor in seen] == [True] * 4


def test_nothing_is_converted_between_links(monkeypatch):
    model, restored = twins(nn.Sequential(stage(3), nn.MaxPool2d(2), stage(8)))[0], []
    clone = torch.Tensor.clone
    monkeypatch.setattr(
        torch.Tensor, "clone", lambda x, **k: restored.append(x.shape) or clone(x, **k)
    )
    out = model(X)
    assert restored == [out.shape]
