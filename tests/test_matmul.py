"""The CPU's product of a batch and a large matrix."""

import pytest
import torch
from support import MATMUL_SAMPLE, TARGETS, assert_identical, assert_near, threads

import cdkernels
from cdkernels import _backends
from cdkernels.ops import _matmul

BUILDS = [target for target in TARGETS if target.isa]
# rows, depth, width
SHAPES = [(1, 1, 1), (6, 64, 64), (17, 131, 65), (40, 63, 200), (515, 70, 33)]


@pytest.mark.parametrize("build", BUILDS, ids=str)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_matches_float64_on_any_number_of_threads(build, is_transposed, poisoned_outputs):
    for rows, depth, width in SHAPES:
        left, right = torch.randn(rows, depth), torch.randn(depth, width)
        operands = "cpu", left, right.T if is_transposed else right, is_transposed
        with build.active():
            with threads(1):
                alone = _matmul.wide_matmul(*operands)
            with threads(3):
                assert_identical(_matmul.wide_matmul(*operands), alone)
        assert_near(alone, left.double() @ right.double(), 2e-6)


def test_a_non_finite_value_stays_in_its_row_or_column():
    left, right = torch.randn(7, 70), torch.randn(70, 67)
    left[2, 69], right[3, 66] = torch.inf, torch.nan
    got = _matmul.wide_matmul("cpu", left, right, False)
    assert_identical(got.isfinite(), (left @ right).isfinite())


def test_opcheck():
    left, right = MATMUL_SAMPLE.arguments("cpu", torch.float32).values()
    torch.library.opcheck(torch.ops.cdkernels.wide_matmul, ("cpu", left, right, True))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_the_cluster_memory_uses_it_on_the_cpu_back_end(backend, monkeypatch):
    seen, multiply = [], _matmul.wide_matmul
    monkeypatch.setattr(_matmul, "wide_matmul", lambda *args: seen.append(1) or multiply(*args))
    with cdkernels.backend(backend):
        inputs = torch.randn(64, 512, requires_grad=True)
        cdkernels.ClusterMemory(512, 512)(inputs, torch.arange(64))
    is_served = backend == "cpu" and _backends.active_instruction_set() != "portable"
    assert len(seen) == 2 * is_served
