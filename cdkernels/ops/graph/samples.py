import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from cdkernels.ops._samples import Arguments, Sample
from cdkernels.ops._seeds import philox_uniform
from cdkernels.ops.graph import graph_convolution, graph_stack, reference


def _with_fused_draws(op: Callable[..., Any], **arguments: Any) -> Any:
    batch, nodes, _ = arguments["x"].shape
    width = len(arguments["weight" if op is graph_convolution else "w1"])
    draws = philox_uniform(arguments["seed"], batch * nodes, width).reshape(batch, nodes, width)
    with mock.patch.object(
        reference, "graph_chain", functools.partial(reference.graph_chain, uniform=draws)
    ):
        return op(**arguments)


def _sample(
    name: str,
    op: Callable[..., Any],
    tensors: Callable[[], Arguments],
    differentiable: tuple[str, ...],
    model_sized: bool = False,
    **options: Any,
) -> Sample:
    def build() -> Arguments:
        return tensors() | {"seed": torch.tensor(0x0FED_CBA9_8765_4321)} | options

    oracle = functools.partial(_with_fused_draws, op) if options.get("dropout") else None
    return Sample(f"graph-{name}", op, build, ("x",), differentiable, oracle, model_sized)


def _layer(name: str, batch: int, nodes: int, before: int, after: int, **options: Any) -> Sample:
    def tensors() -> Arguments:
        return {
            "x": torch.randn(batch, nodes, before),
            "adjacency": torch.randn(nodes, nodes),
            "weight": torch.randn(after, before),
            "bias": torch.randn(after),
        }

    return _sample(
        name, graph_convolution, tensors, ("x", "adjacency", "weight", "bias"), **options
    )


def _stack_by_name(
    x: Tensor,
    p: Tensor,
    q: Tensor,
    mask: Tensor,
    seed: Tensor,
    dropout: float = 0.0,
    **layers: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    intra = [layers[name] for name in ("w1", "b1", "w2", "b2") if name in layers]
    inter = [layers[name] for name in ("w3", "b3") if name in layers]
    return graph_stack(x, p, q, mask, intra, inter, dropout=dropout, seed=seed)


def _stack(
    name: str, batch: int, n: int, widths: tuple[int, ...], layers: str = "123", **options: Any
) -> Sample:
    def tensors() -> Arguments:
        p, q = torch.rand(n, n) - 0.2, torch.rand(2 * n, 2 * n) - 0.2
        p[1] = -p[1].abs()
        built = {"x": torch.randn(batch, 2 * n, widths[0]), "p": p, "q": q}
        for k, before, after in zip(layers, widths, widths[1:], strict=False):
            built |= {
                f"w{k}": torch.randn(after, before) / before**0.5,
                f"b{k}": torch.randn(after),
            }
        return built | {"mask": (torch.rand_like(q) < 0.7).float()}

    leaves = "x", "p", "q", *(kind + k for k in layers for kind in "wb")
    return _sample(name, _stack_by_name, tensors, leaves, **options)


SAMPLES = [
    _stack("stack", 3, 6, (19, 37, 9, 11), dropout=0.25),
    _layer("layer", 3, 7, 13, 35, relu=True, dropout=0.5),
    _stack("intra", 7, 5, (8, 16, 70), "12"),
    _stack("inter", 2, 6, (5, 4), "3"),
    _stack("empty", 0, 6, (8, 8, 8, 8), dropout=0.5),
    _layer("plain", 70, 1, 3, 2),
    _layer("largest", 3, 32, 70, 5, dropout=0.125),
    _layer("all-dropped", 2, 3, 4, 4, dropout=1.0),
    _layer("beyond-the-kernel", 2, 33, 4, 4, relu=True),
    _stack("agra", 64, 6, (64, 128, 64, 64), dropout=0.5, model_sized=True),
    _layer("wide", 40, 25, 300, 200, relu=True, model_sized=True),
]
