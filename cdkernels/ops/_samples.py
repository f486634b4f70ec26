"""Holds a back end to the float64 reference on the samples that each op's folder lists."""

import importlib
import pkgutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cdkernels import _backends, ops

Arguments = dict[str, Any]

LAYOUTS = ("contiguous", "channels_last", "strided")

# Largest error over largest magnitude. For the 16-bit types it is one rounding of the result.
TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 2**-8 + 2e-5, torch.float16: 2**-11 + 2e-5}


@dataclass(frozen=True)
class Sample:
    """One call of an op.

    `build` makes its keyword arguments, in float32 on the CPU. Those in `activations` take the
    dtype and layout under test. `oracle` stands in for the op in float64 where the reference alone
    cannot give the expected values, as with random draws. `model_sized` marks a shape from a real
    network: too large for the interpreter, but compiled ahead of time. `variant` is the value of the
    argument by which the op's GPU kernels are compiled apart; see `fused_op`.
    """

    name: str
    op: Callable[..., Any]
    build: Callable[[], Arguments]
    activations: tuple[str, ...]
    differentiable: tuple[str, ...] = ()
    oracle: Callable[..., Any] | None = None
    model_sized: bool = False
    variant: int = 0
    cpu_only: bool = False  # on the GPU back ends the op calls torch

    def arguments(self, device: str, dtype: torch.dtype, layout: str = "contiguous") -> Arguments:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            built = self.build()
        for name, value in built.items():
            if isinstance(value, Tensor):
                value = value.to(device, dtype if name in self.activations else None)
                built[name] = with_layout(value, layout)
        return built

    def layouts(self) -> list[str]:
        """Those that differ for this sample. "strided" is the last."""
        arguments = self.arguments("cpu", torch.float32)
        has_maps = any(arguments[name].dim() == 4 for name in self.activations)
        return [layout for layout in LAYOUTS if has_maps or layout != "channels_last"]


def all_samples() -> Iterator[Sample]:
    for module in pkgutil.iter_modules(ops.__path__):
        if module.ispkg and not module.name.startswith("_"):
            yield from importlib.import_module(f"cdkernels.ops.{module.name}.samples").SAMPLES


def with_layout(x: Tensor, layout: str) -> Tensor:
    if layout == "channels_last" and x.dim() == 4:
        return x.to(memory_format=torch.channels_last)
    if layout == "strided" and x.dim() > 0:
        return torch.stack([torch.zeros_like(x), x], dim=-1)[..., 1]
    return x


def upstream_gradient(output: Tensor, layout: str) -> Tensor:
    """Fixed values that every dtype holds exactly, so both sides get the same gradient."""
    generator = torch.Generator().manual_seed(output.numel())
    values = torch.randint(-48, 80, output.shape, generator=generator) / 64
    return with_layout(values.to(output), layout)


def evaluate(
    op: Callable[..., Any],
    arguments: Arguments,
    differentiable: tuple[str, ...],
    layout: str = "contiguous",
) -> dict[str, Tensor]:
    """Every output and gradient of one call, by name."""
    leaves = {name: arguments[name].detach().requires_grad_() for name in differentiable}
    outputs = op(**arguments | leaves)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    results = {f"output {i}": output.detach() for i, output in enumerate(outputs)}
    if leaves:
        tracked = [output for output in outputs if output.requires_grad]
        upstream = [upstream_gradient(output, layout) for output in tracked]
        grads = torch.autograd.grad(
            tracked, list(leaves.values()), upstream, materialize_grads=True
        )
        results |= {f"gradient of {name}": grad for name, grad in zip(leaves, grads, strict=True)}
    return results


def expected_results(sample: Sample, arguments: Arguments) -> dict[str, Tensor]:
    def widen(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return value.to("cpu", torch.float64 if value.is_floating_point() else None)

    wide = {name: widen(value) for name, value in arguments.items()}
    with _backends.backend("reference"):
        return evaluate(sample.oracle or sample.op, wide, sample.differentiable)


def _non_finite(x: Tensor) -> Tensor:
    return torch.stack([x.isnan(), x.isposinf(), x.isneginf()])


def mismatches(
    got: dict[str, Tensor], want: dict[str, Tensor], truncates: bool = False
) -> list[str]:
    """Names each result outside its tolerance. NaN, inf and -inf must each sit in the same places.

    `truncates` is for Triton's interpreter, which cuts float32 to bfloat16 instead of rounding.
    """
    problems = []
    for name, expected in want.items():
        actual = got[name].cpu()
        if actual.shape != expected.shape:
            problems.append(f"{name}: shape {list(actual.shape)}, not {list(expected.shape)}")
        elif not actual.is_floating_point():
            if not torch.equal(actual, expected):
                problems.append(f"{name}: {int((actual != expected).sum())} entries differ")
        elif not torch.equal(_non_finite(actual), _non_finite(expected)):
            problems.append(f"{name}: NaN, inf or -inf in other places than the reference's")
        elif (finite := expected.isfinite()).any():
            tolerance = TOLERANCES[actual.dtype]
            tolerance *= 2 if truncates and actual.dtype == torch.bfloat16 else 1
            limit = tolerance * expected[finite].abs().max() + 1e-7
            error = (actual.double() - expected)[finite].abs().max()
            if error > limit:
                problems.append(f"{name}: error {error:.3g} is above {limit:.3g}")
    return problems


def check_sample(
    sample: Sample, backend: str, device: str, dtype: torch.dtype, layout: str
) -> list[str]:
    arguments = sample.arguments(device, dtype, layout)
    with _backends.backend(backend):
        got = evaluate(sample.op, arguments, sample.differentiable, layout)
    truncates = backend == "triton" and _backends.INTERPRETED
    return mismatches(got, expected_results(sample, arguments), truncates)
