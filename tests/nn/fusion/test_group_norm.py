"""A marked map goes through a group norm or an instance norm in our kernel, and stays marked."""

import pytest
import torch
from support import assert_all_near, assert_identical, assert_near, gradients, threads
from support.fusing import assert_same_function, results, twins
from torch import nn

import cdkernels
from cdkernels._backends import supported_instruction_sets
from cdkernels.ops.dsbn import per_image

NORMS = {
    "one group": lambda: nn.GroupNorm(1, 36),
    "four groups": lambda: nn.GroupNorm(4, 36),
    "a group for each channel": lambda: nn.GroupNorm(36, 36),
    "groups without weights": lambda: nn.GroupNorm(4, 36, affine=False),
    "instance": lambda: nn.InstanceNorm2d(36, affine=True),
    "instance without weights": lambda: nn.InstanceNorm2d(36),
}
each_norm = pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)


def around(norm):
    """Convolutions that only copy, so that every error is the norm's."""
    copying = nn.Conv2d(36, 36, 1, bias=False).requires_grad_(False)
    nn.init.dirac_(copying.weight)
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    return nn.Sequential(copying, norm, copying)


def images(count=3):
    return torch.randn(count, 36, 31, 17)


@each_norm
@pytest.mark.parametrize("mean", [0, 100])
@pytest.mark.parametrize("count", [3, 9], ids=["threads share an image", "threads take images"])
def test_it_is_about_as_exact_as_torchs_and_copies_nothing(norm, mean, count, restored):
    (fused, plain), x = twins(around(norm())), images(count) + mean
    with threads(2):
        got = results(fused, x)
    usual, exact = results(plain, x), results(plain.double(), x.double())
    assert len(restored) == 1  # the model's output
    for name, want in exact.items():
        assert (got[name] - want).norm() <= 2 * (usual[name] - want).norm()


@pytest.mark.parametrize("name", supported_instruction_sets())
def test_a_weight_of_zero_still_learns_with_each_instruction_set(name):
    model = around(nn.GroupNorm(4, 36))
    model[1].weight.data[:12] = 0
    with cdkernels.instruction_set(name):
        assert_same_function(*twins(model), images())


def test_an_instance_norm_with_running_statistics_keeps_them():
    assert_same_function(*twins(around(nn.InstanceNorm2d(36, track_running_stats=True))), images())


@each_norm
def test_saving_memory_changes_no_bit(norm):
    layers = nn.Conv2d(36, 36, 1), norm(), nn.ReLU(), nn.Conv2d(36, 36, 1)
    (saving, plain), x = twins(nn.Sequential(*layers), save_memory=True), images()
    assert_identical(results(saving, x), results(twins(plain)[0], x))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_map_is_rounded_once(dtype):
    x, weight, bias = images().to(dtype), torch.randn(36), torch.randn(36)
    got = per_image.group_norm(x, 4, weight, bias, 1e-5)
    want = nn.functional.group_norm(x.double(), 4, weight.double(), bias.double())
    assert got.dtype is dtype
    assert_near(got, want, torch.finfo(dtype).eps / 2 + 2e-5)


@each_norm
def test_autocast_gives_torchs_dtype(norm):
    pair = twins(nn.Sequential(nn.Conv2d(36, 36, 3, padding=1), norm()))
    with torch.autocast("cpu"):
        got, want = (model(torch.ones(2, 36, 8, 8).cumsum(2)) for model in pair)
    assert got.dtype is want.dtype


def test_a_nan_spoils_its_group_alone():
    x = images()
    x[1, 10, 5, 5] = torch.nan
    got = per_image.group_norm(x, 4, None, None, 1e-5)
    assert torch.equal(got.isnan(), nn.functional.group_norm(x, 4).isnan())


def test_a_gradient_may_be_batched_or_differentiated_again():
    operands = [tensor.requires_grad_() for tensor in (images(), torch.randn(36), torch.randn(36))]
    upstream = torch.randn(2, *operands[0].shape)

    def derivatives(norm):
        out = norm(operands[0], 4, *operands[1:], 1e-5)
        batched = torch.autograd.grad(
            out, operands, upstream, is_grads_batched=True, retain_graph=True
        )
        first = torch.autograd.grad(out.tanh(), operands, upstream[0], create_graph=True)
        second = torch.autograd.grad(sum(each.square().sum() for each in first), operands)
        return dict(enumerate(batched + second))

    assert_all_near(derivatives(per_image.group_norm), derivatives(nn.functional.group_norm), 1e-4)


def test_it_learns_behind_frozen_layers():
    pair, x = twins(around(nn.GroupNorm(4, 36))), images()
    for model in pair:
        model(x).tanh().sum().backward()
    assert_all_near(*(gradients(model[1]) for model in pair), 1e-4)


def test_a_weight_of_a_tensor_subclass_sees_the_call():
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    fused, _ = twins(around(nn.GroupNorm(4, 36)))
    fused[1].weight = nn.Parameter(torch.ones(36).as_subclass(Watched))
    fused(images())
    assert nn.functional.group_norm in seen


def test_it_refuses_what_torch_refuses():
    fused, _ = twins(around(nn.GroupNorm(4, 36)))
    fused[1].num_groups = 5
    with pytest.raises(RuntimeError, match="divisible by num_groups"):
        fused(images())
    fused, _ = twins(around(nn.InstanceNorm2d(36)))
    with pytest.raises(ValueError, match="more than 1 spatial element"):
        fused(torch.randn(3, 36, 1, 1))
