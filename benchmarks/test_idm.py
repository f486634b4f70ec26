import pytest
import torch
from harness import LAYOUTS, assert_same_results, copy_of, rivals
from plain_idm import mix

from cdkernels import IDM
from cdkernels.ops.idm.samples import RESNET_STAGES

CASES = [(stage, "float32", layout) for stage in range(5) for layout in LAYOUTS]
CASES += [(0, "bfloat16", layout) for layout in LAYOUTS]


def case(stage, dtype, layout):
    name = f"128x{'x'.join(map(str, RESNET_STAGES[stage]))}-{dtype}-{layout}"
    marks = [pytest.mark.headline(1)] * (stage == 0 and dtype == "float32")
    return pytest.param(RESNET_STAGES[stage], getattr(torch, dtype), layout, id=name, marks=marks)


@pytest.mark.parametrize(("shape", "dtype", "layout"), [case(*values) for values in CASES])
def test_idm(compare, device, shape, dtype, layout):
    module = IDM(shape[0]).to(device)
    x, grad = (
        torch.randn(rows, *shape).to(device, dtype, memory_format=LAYOUTS[layout])
        for rows in (128, 192)
    )
    leaves = [x.requires_grad_(), *module.parameters()]
    upstream = [grad, torch.randn(64, 2, device=device)]
    contenders = rivals(
        lambda: module(x),
        leaves,
        upstream,
        lambda: mix(module, x),
        uncut=lambda: mix(module, x, from_halves=False),
    )
    # In bfloat16 the baseline rounds its pooled maps, mixing weights and products; we round once.
    assert_same_results(contenders, 1e-4 if dtype == torch.float32 else 5e-2)
    half_batches = 12 if device == "cpu" else 14
    compare(contenders | {"floor": copy_of(half_batches * x.nbytes // 2, device)}, device)
