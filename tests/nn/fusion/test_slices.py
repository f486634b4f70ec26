"""Slices of a marked map stay channels-last, and still act as views of a contiguous one."""

import random

import pytest
import torch
from support import assert_all_near, assert_identical, assert_near, sweep
from support.fusing import results, twins
from torch import nn

X = torch.randn(4, 3, 6, 5, generator=torch.Generator().manual_seed(0))


class Cuts(nn.Module):
    """Its first stage has no ReLU, whose backward would refuse a write to the map."""

    def __init__(self, step):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8))
        self.narrow = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU())
        self.step = step

    def forward(self, x):
        return self.step(self, self.first(x))


def joined(model, first, second):
    return torch.cat([first, model.narrow(second) + first], 1)


CUTS = {
    "an index": lambda m, y: joined(m, y[:, :4], y[:, -4:]),
    "split": lambda m, y: joined(m, *torch.split(y, [4, 4], dim=1)),
    "chunk": lambda m, y: joined(m, *y.chunk(2, 1)),
    "narrow": lambda m, y: joined(m, y.narrow(1, 1, 4), torch.narrow(y, 1, 3, 4)),
    "the whole": lambda m, y: joined(m, *y[:, :8, :, :].chunk(2, 1)),
    "a crop": lambda m, y: joined(m, *y[1:, ..., 1:-1, 2:].split(4, 1)),
}


@pytest.mark.parametrize("cut", CUTS)
def test_only_the_output_is_converted(cut, restored):
    fused, plain = twins(Cuts(CUTS[cut]))
    got, want = results(fused, X), results(plain, X)
    assert_all_near(got, want, 1e-4)
    assert got["out"].is_contiguous()
    assert restored.count(got["out"].shape) == len(restored) <= 2  # the argument is still alive


def random_index(chance, shape):
    starts = [chance.randrange(size) if size and chance.random() < 0.4 else 0 for size in shape]
    ends = [chance.randint(start + 1, size + 1) for start, size in zip(starts, shape, strict=True)]
    return tuple(map(slice, starts, ends))


def random_program(seed, seen):
    """Cuts, reads and writes in any order. `seen` gets the geometry that the program can observe."""

    def program(_, y):
        chance, maps = random.Random(seed), [y * 1]
        for _ in range(12):
            x = chance.choice(maps)
            match chance.randrange(10):
                case 0 | 1 | 2:
                    maps.append(x[random_index(chance, x.shape)])
                case 3:
                    maps.append(x.narrow(1, x.shape[1] // 2, -(-x.shape[1] // 2)))
                case 4:
                    maps.append(x + 1)
                case 5 | 6:
                    x.mul_(1.5)
                case 7:
                    x[..., 0] = 2.0
                case 8:
                    seen.append(geometry(x))
                case 9:  # only its slices may be left
                    maps = [other for other in maps if other is not x] or maps
        return maps

    return program


def geometry(x):
    strides = [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]
    return strides, x.storage_offset()


@pytest.mark.parametrize("first", [0, *map(sweep, range(25, 500, 25))])
@pytest.mark.parametrize("mode", ["training", "save_memory", "no_grad", "inference_mode"])
@pytest.mark.usefixtures("_any_maps_are_small")
def test_random_cuts_and_writes_give_eagers_values_and_strides(first, mode):
    for seed in range(first, first + 25):
        seen, found = [], []
        for model in twins(Cuts(random_program(seed, seen)), save_memory=mode == "save_memory"):
            with getattr(torch, mode, torch.enable_grad)():
                maps = model(X)
                maps[-1].add_(1)  # the caller's write reaches the same views
                values = torch.cat([x.flatten() for x in maps])
            if values.requires_grad:
                values.backward(torch.linspace(-1, 2, len(values)))
            found.append(
                (values.detach(), model.first[0].weight.grad, [*seen, *map(geometry, maps)])
            )
            seen.clear()
        (values, gradient, shapes), want = found
        assert shapes == want[2], seed
        assert_near(values, want[0], 1e-4)
        if gradient is not None:
            assert_near(gradient, want[1], 1e-4)


@pytest.mark.parametrize("cut", CUTS)
def test_saving_memory_keeps_the_bits_also_where_a_slice_is_then_viewed(cut):
    def step(model, y):
        y = y.relu()
        return CUTS[cut](model, y).sum() + y[:, 2:].sigmoid().sum() + y[1:].view(3, -1).tanh()

    usual, plain = twins(Cuts(step))
    saving = twins(Cuts(step), save_memory=True)[0]
    saving.load_state_dict(plain.state_dict())
    got = results(usual, X)
    assert_all_near(got, results(plain, X), 1e-4)
    assert_identical(got, results(saving, X))


def through_dlpack(model, y):
    alias = torch.from_dlpack(torch.utils.dlpack.to_dlpack(y))
    alias[:, 0] = 5
    return y


def through_a_parameter(model, y):
    alias = nn.Parameter(y, requires_grad=False)
    alias[:, 0] = 5
    return y


def through_set(model, y):
    alias = torch.empty(0).set_(y)
    alias[:, 0] = 5
    return y


@pytest.mark.parametrize("method", [through_dlpack, through_a_parameter, through_set])
@torch.no_grad()
def test_an_alias_that_no_function_mode_sees_shares_the_map(method):
    class Aliases(Cuts):
        write = method

        def forward(self, x):
            return self.write(self.first(x))

    fused, plain = twins(Aliases(None).eval())
    assert_near(fused(X), plain(X), 1e-5)
