"""On a CPU, a gradient takes the memory of a saved map that nothing else holds."""

import functools

import pytest
import torch
from support import assert_identical, gradients, needs_convolution_kernels
from support.fusing import randomised
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torchvision.models.resnet import Bottleneck

import cdkernels

pytestmark = needs_convolution_kernels
X = torch.randn(2, 32, 6, 5).to(memory_format=torch.channels_last)


def network(**options):
    torch.manual_seed(0)
    layers = [nn.Conv2d(32, 32, 1), Bottleneck(32, 8), Bottleneck(32, 8), nn.Conv2d(32, 4, 1)]
    return cdkernels.fuse(randomised(nn.Sequential(*layers)), **options)


def calls_in_backward(model, **options):
    loss = model(X).sum()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        loss.backward(**options)
    return [event.name for event in profile.events()]


def test_backward_allocates_few_maps_and_still_adds_in_place():
    last, retaining = (calls_in_backward(network(), retain_graph=keeps) for keeps in (False, True))
    allocations = [
        calls.count("aten::empty") + calls.count("aten::empty_strided")
        for calls in (last, retaining)
    ]
    # Of six norms, two have an add. Of seven inputs of convolutions, two have another reader.
    assert allocations[1] - allocations[0] >= 6 + 2 + 4
    assert (last.count("aten::add"), last.count("aten::add_")) == (0, 2)


@pytest.mark.parametrize("save_memory", [False, True])
def test_a_retained_graph_gives_the_same_bits_twice(save_memory):
    model = network(save_memory=save_memory)
    loss, weights = model(X).square().sum(), list(model.parameters())
    first, second = (
        torch.autograd.grad(loss, weights, retain_graph=keeps) for keeps in (True, False)
    )
    assert_identical(first, second)


def through_storage(x):
    """As a hook that offloads may do, it keeps no tensor."""
    storage, geometry = x.untyped_storage(), (x.storage_offset(), x.shape, x.stride())
    return lambda: torch.empty(0).set_(storage, *geometry)


def through(hold, read=lambda held: held):
    return lambda x: functools.partial(read, hold(x))


WAYS_TO_HOLD = {
    "itself": through(lambda x: x),
    "a view": through(lambda x: x[1]),
    "an array": through(lambda x: x.detach().numpy(), torch.from_numpy),
    "DLPack": through(lambda x: torch.from_dlpack(x.detach())),
    "a storage": through_storage,
}


@pytest.mark.parametrize("way", WAYS_TO_HOLD)
@pytest.mark.parametrize("hook", ["forward", "saved tensors"])
def test_nothing_that_the_user_holds_is_overwritten(way, hook):
    model, untouched, held = network(), network(), []

    def keep(x):
        read = WAYS_TO_HOLD[way](x)
        held.append((read, read().detach().clone()))
        return x.detach()

    if hook == "forward":
        for layer in model:
            layer.register_forward_hook(lambda _, __, out: (keep(out), None)[1])
        loss = model(X).sum()
    else:
        with saved_tensors_hooks(keep, lambda x: x):
            loss = model(X).sum()
    loss.backward()
    assert held and all(torch.equal(read(), before) for read, before in held)
    if hook == "saved tensors":  # a forward hook leaves its layer to torch, which rounds otherwise
        untouched(X).sum().backward()
        assert_identical(gradients(model), gradients(untouched))


def test_an_input_in_an_arrays_memory_is_not_overwritten():
    array = X.numpy().copy(order="K")
    x = torch.from_numpy(array).add_(torch.zeros((), requires_grad=True))
    loss = network()(x).sum()
    del x
    loss.backward()
    assert torch.equal(torch.from_numpy(array), X)
