"""What every op promises, checked on the samples in each op's folder."""

import pytest
import torch
from support import FIRST_SAMPLES as FIRST
from support import TARGETS, assert_identical, sweep
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import cdkernels
from cdkernels._backends import FUSED_DTYPES
from cdkernels.ops._samples import (
    all_samples,
    check_sample,
    evaluate,
    expected_results,
    mismatches,
)

SAMPLES = list(all_samples())
DIFFERENTIABLE = [sample for sample in FIRST if sample.differentiable]

SLOW_TO_INTERPRET = "augment-one-line", "dsbn-several-spans", "idm-wide"


def over(samples):
    return pytest.mark.parametrize("sample", samples, ids=lambda sample: sample.name)


@pytest.fixture(autouse=True)
def only_where_there_is_a_kernel(request):
    values = request.node.callspec.params if hasattr(request.node, "callspec") else {}
    target = values.get("fused") or values.get("each_backend")
    if target and target.backend in ("triton", "cuda") and values["sample"].cpu_only:
        pytest.skip("the GPU back ends call torch's op")


def is_quick(sample, target, dtype):
    """Every op meets every back end in every dtype. The long cross products wait for the slow suite."""
    if target.interpreted:
        return sample in FIRST or (dtype == torch.float32 and sample.name not in SLOW_TO_INTERPRET)
    return not sample.model_sized or target.device == "cuda"


def value_cases():
    for sample in SAMPLES:
        for target in TARGETS:
            # The reference of a random op draws from torch's generator, not from the seed.
            if target.backend == "reference" and sample.oracle:
                continue
            if sample.cpu_only and target.backend in ("triton", "cuda"):
                continue
            if sample.model_sized and (target.interpreted or target.backend == "reference"):
                continue
            # In 16 bits the reference rounds between its steps, as eager PyTorch does.
            dtypes = 1 if target.backend == "reference" else 2 if sample.model_sized else 3
            for dtype in FUSED_DTYPES[:dtypes]:
                name = f"{sample.name}-{target}-{str(dtype).removeprefix('torch.')}"
                case = pytest.param if is_quick(sample, target, dtype) else sweep
                yield case(sample, target, dtype, id=name)


@pytest.mark.parametrize(("sample", "where", "dtype"), list(value_cases()))
def test_values_and_gradients_match_float64(sample, where, dtype, poisoned_outputs):
    layouts = sample.layouts()
    if sample.model_sized or (where.interpreted and sample not in FIRST):
        layouts.remove("strided")
    with where.active():
        for layout in layouts:
            assert check_sample(sample, where.backend, where.device, dtype, layout) == [], layout


def test_the_poison_reaches_fresh_tensors(poisoned_outputs):
    assert torch.empty(3).isnan().all()
    assert torch.ones(1).new_empty(3, dtype=torch.bfloat16).isnan().all()


class FusedCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "cdkernels":
            self.calls.append((op, args))
        return op(*args, **kwargs or {})


@over(FIRST)
@pytest.mark.parametrize("layout", [sweep("contiguous"), "channels_last"])
def test_opcheck(sample, fused, layout):
    arguments = sample.arguments(fused.device, torch.float32, layout)
    with FusedCalls() as record:
        evaluate(sample.op, arguments, sample.differentiable, layout)
    assert record.calls
    for op, args in record.calls:
        torch.library.opcheck(op, tree_map_only(torch.Tensor, torch.Tensor.detach, args))


@over(FIRST)
def test_inputs_are_unchanged_and_results_repeat(sample, fused):
    arguments = sample.arguments(fused.device, torch.float32)
    first = evaluate(sample.op, arguments, sample.differentiable)
    assert_identical(evaluate(sample.op, arguments, sample.differentiable), first)
    for name, fresh in sample.arguments(fused.device, torch.float32).items():
        if isinstance(fresh, torch.Tensor):
            assert_identical(arguments[name], fresh)


@over(FIRST)
def test_memory_format_is_kept(sample, each_backend):
    arguments = sample.arguments(each_backend.device, torch.float32, "channels_last")
    x = arguments[sample.activations[0]]
    results = evaluate(sample.op, arguments, sample.differentiable, "channels_last")
    maps = [result for result in results.values() if result.dim() == 4]
    assert bool(maps) == (x.dim() == 4)
    assert all(result.is_contiguous(memory_format=torch.channels_last) for result in maps)


@over(FIRST)
@pytest.mark.parametrize("dtype", [torch.float32, sweep(torch.bfloat16)], ids=str)
def test_autocast_changes_nothing(sample, each_backend, dtype):
    arguments = sample.arguments(each_backend.device, dtype)
    results = []
    for enabled in (False, True):
        torch.manual_seed(0)
        op = torch.autocast(each_backend.device, torch.bfloat16, enabled)(sample.op)
        results.append(evaluate(op, arguments, sample.differentiable))
    assert_identical(*results)


def summed_call(sample, device, op=None):
    arguments = sample.arguments(device, torch.float32)
    leaves = [arguments[name].requires_grad_() for name in sample.differentiable]
    outputs = (op or sample.op)(**arguments)
    return (outputs[0] if isinstance(outputs, tuple) else outputs), leaves


@over(DIFFERENTIABLE)
def test_stride_zero_gradient_and_second_backward(sample, fused):
    output, leaves = summed_call(sample, fused.device)
    broadcast = torch.autograd.grad(output.sum(), leaves, retain_graph=True)
    assert_identical(torch.autograd.grad(output, leaves, torch.ones_like(output)), broadcast)


@over(DIFFERENTIABLE)
def test_backward_keeps_the_back_end_of_forward(sample, fused):
    output, leaves = summed_call(sample, fused.device)
    with cdkernels.backend("reference"), FusedCalls() as record:
        torch.autograd.grad(output.sum(), leaves)
    assert record.calls
    assert all(args[0] in (fused.backend, "triton") for _, args in record.calls)


@over(DIFFERENTIABLE)
def test_double_backward_works_or_raises(sample, fused):
    output, leaves = summed_call(sample, fused.device)
    if sample.name.startswith("conv"):
        assert torch.autograd.grad(output.sum(), leaves, create_graph=True)[0].requires_grad
        return
    with pytest.raises(RuntimeError, match="no double backward"):
        torch.autograd.grad(output.sum(), leaves, create_graph=True)


@over(DIFFERENTIABLE)
def test_activation_checkpointing(sample, fused):
    def recomputed(**arguments):
        return checkpoint(sample.op, **arguments, use_reentrant=False)

    arguments = sample.arguments(fused.device, torch.float32)
    plain = evaluate(sample.op, arguments, sample.differentiable)
    assert_identical(evaluate(recomputed, arguments, sample.differentiable), plain)


@over(FIRST)
def test_compiles_as_one_graph(sample, fused):
    torch.compiler.reset()
    compiled = torch.compile(sample.op, fullgraph=True, backend="aot_eager")
    arguments = sample.arguments(fused.device, torch.float32, "channels_last")
    plain = evaluate(sample.op, arguments, sample.differentiable)
    assert_identical(evaluate(compiled, arguments, sample.differentiable), plain)


@over([sample for sample in FIRST if not sample.name.startswith("augment")])  # it reads integers
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, under the interpreter
def test_non_finite_input_spreads_as_in_the_reference(sample, fused, value):
    arguments = sample.arguments(fused.device, torch.float32)
    x = arguments[sample.activations[0]]
    x.view(-1)[x.numel() // 3] = value
    got = evaluate(sample.op, arguments, sample.differentiable)
    want = expected_results(sample, arguments)
    if sample.name.startswith("conv"):  # Winograd's transform spreads it over a whole tile
        assert all((got[name].isfinite() <= want[name].isfinite()).all() for name in want)
    else:
        assert mismatches(got, want) == []


@pytest.mark.parametrize(
    ("got", "want"),
    [(torch.nan, torch.inf), (torch.inf, torch.nan), (torch.inf, -torch.inf), (1, torch.nan)],
)
def test_the_comparison_tells_non_finite_values_apart(got, want):
    got, want = ({"out": torch.tensor([1.0, value])} for value in (got, want))
    assert (len(mismatches(got, want)), mismatches(want, want)) == (1, [])


@over(DIFFERENTIABLE)
def test_torch_func_gets_the_reference_unless_a_back_end_is_forced(sample):
    arguments, name = sample.arguments("cpu", torch.float32), sample.differentiable[0]

    def total(x):
        torch.manual_seed(0)
        outputs = sample.op(**arguments | {name: x})
        return (
            (outputs[0] if isinstance(outputs, tuple) else outputs).nan_to_num(0, 0, 0).sin().sum()
        )

    x = arguments[name]
    with cdkernels.backend("reference"):
        want = torch.autograd.functional.vjp(total, x)[1]
    torch.testing.assert_close(torch.func.grad(total)(x), want)
    torch.testing.assert_close(
        torch.func.jvp(total, (x,), (want,))[1], want.square().sum(), rtol=1e-4, atol=1e-6
    )
    with (
        cdkernels.backend("cpu"),
        pytest.raises(RuntimeError, match=r"only the reference.*torch\.func"),
    ):
        torch.func.grad(total)(x)
