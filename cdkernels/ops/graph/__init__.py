"""Small-graph convolution, and AGRA's stack of it. See Note [Graph chain], csrc/graph/params.h."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cdkernels._backends import select
from cdkernels._internals import mark_without_gradient
from cdkernels.ops._fused import (
    Launch,
    apply,
    fused_op,
    refuse_double_backward,
)
from cdkernels.ops._seeds import check_seed, draw_seed
from cdkernels.ops._tensors import (
    check_floating,
    check_same_device,
    check_shape,
    dense,
    dense_float,
)
from cdkernels.ops.graph import reference

MAX_NODES = 32


@fused_op
def graph_forward(
    launch: Launch,
    x: Tensor,
    first: Tensor,
    second: Tensor,
    mask: Tensor | None,
    parameters: Sequence[Tensor],
    first_layers: int,
    relu: bool,
    dropout: float,
    seed: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Expects dense tensors."""
    batch, nodes, _ = x.shape
    widths = [bias.shape[0] for bias in parameters[1::2]]
    outputs = (
        x.new_empty(batch, nodes, widths[-1]),
        first.new_empty(batch * nodes * sum(widths[:-1])),
        torch.empty_like(first),
        torch.empty_like(second),
    )
    launch(x, first, second, mask, parameters, first_layers, relu, dropout, seed, *outputs)
    return outputs


@fused_op
def graph_backward(
    launch: Launch,
    grad_out: Tensor,
    x: Tensor,
    first: Tensor,
    second: Tensor,
    parameters: Sequence[Tensor],
    first_layers: int,
    relu: bool,
    dropout: float,
    seed: Tensor | None,
    out: Tensor | None,
    hidden: Tensor,
) -> tuple[Tensor, Tensor]:
    grads = (
        torch.empty_like(x),
        first.new_empty(sum([t.numel() for t in (*parameters, first, second)])),
    )
    launch(
        dense(grad_out), x, first, second, parameters,
        first_layers, relu, dropout, seed, out, hidden, *grads,
    )  # fmt: skip
    return grads


class _Chain(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        options: tuple[str, int, bool, float],
        mask: Tensor | None,
        seed: Tensor | None,
        x: Tensor,
        first: Tensor,
        second: Tensor,
        *parameters: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        backend, first_layers, relu, dropout = ctx.options = options
        out, hidden, first, second = graph_forward(
            backend, x, first, second, mask, parameters, first_layers, relu, dropout, seed
        )
        gate = out if relu and len(parameters) == 2 else None
        ctx.save_for_backward(seed, gate, hidden, x, first, second, *parameters)
        mark_without_gradient(ctx, first, second)
        return out, first, second

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
        refuse_double_backward("graph convolution")
        seed, out, hidden, x, first, second, *parameters = ctx.saved_tensors
        backend, first_layers, relu, dropout = ctx.options
        grad_x, flat = graph_backward(
            backend, grad_out, x, first, second, parameters,
            first_layers, relu, dropout, seed, out, hidden,
        )  # fmt: skip
        grads, start = [], 0
        for like in (*parameters, first, second):
            grads.append(flat.as_strided(like.shape, like.stride(), start))
            start += like.numel()
        return None, None, None, grad_x, *grads[-2:], *grads[:-2]


def _chain(
    x: Tensor,
    first: Tensor,
    second: Tensor,
    mask: Tensor | None,
    parameters: Sequence[Tensor],
    first_layers: int,
    relu: bool,
    dropout: float,
    seed: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    check_floating("x", x)
    if not 0 <= dropout <= 1:
        raise ValueError(f"dropout: expected a probability, got {dropout}")
    width = x.shape[2]
    for weight, bias in zip(parameters[::2], parameters[1::2], strict=True):
        if bias.dim() != 1 or weight.shape != (bias.shape[0], width) or weight.numel() == 0:
            raise ValueError(
                f"expected a non-empty weight [out, {width}] and a bias [out] for features of width "
                f"{width}, got {list(weight.shape)} and {list(bias.shape)}"
            )
        width = bias.shape[0]
    check_same_device(x, first, second, mask, seed, *parameters)
    backend = select(x, has_cuda=True)
    if backend == "reference" or not 0 < x.shape[1] <= MAX_NODES or not parameters:
        return reference.graph_chain(
            x, (first, second), mask, parameters, first_layers, relu, dropout
        )
    if seed is not None:
        check_seed(seed)
    elif dropout > 0:
        seed = draw_seed(x.device)
    return apply(
        _Chain,
        (backend, first_layers, relu, float(dropout)),
        None if mask is None else dense_float(mask),
        seed,
        x.contiguous(),
        *[dense_float(t) for t in (first, second, *parameters)],
    )


def graph_convolution(
    x: Tensor,
    adjacency: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    relu: bool = False,
    dropout: float = 0.0,
    seed: Tensor | None = None,
) -> Tensor:
    """dropout(relu(A (x Wᵀ + b))). Graphs of more than 32 nodes use plain matrix products.

    Args:
        x: [B, N, C].
        adjacency: A, [N, N].
        weight, bias: [out, C] and [out].
        relu: Whether the ReLU follows.
        dropout: Its rate.
        seed: A 0-dim int64 tensor beside x, by default drawn from torch's generator. Equal seeds give
            equal masks on every fused back end; the reference ignores it.

    Returns:
        [B, N, out].

    Raises:
        ValueError: A shape does not fit.

    Example:
        >>> import torch, cdkernels
        >>> x, weight = torch.randn(4, 6, 16), torch.randn(8, 16)
        >>> cdkernels.functional.graph_convolution(x, torch.eye(6), weight).shape
        torch.Size([4, 6, 8])
    """
    check_shape("x", x, "B", "N", "C")
    check_shape("adjacency", adjacency, x.shape[1], x.shape[1])
    parameters = weight, weight.new_zeros(weight.shape[:1]) if bias is None else bias
    absent = x.new_empty(0, 0, dtype=torch.float32)
    return _chain(x, adjacency, absent, None, parameters, 1, relu, dropout, seed)[0]


def graph_stack(
    x: Tensor,
    intra_adjacency: Tensor,
    inter_adjacency: Tensor,
    inter_mask: Tensor,
    intra: Sequence[Tensor] = (),
    inter: Sequence[Tensor] = (),
    *,
    dropout: float = 0.0,
    seed: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The function behind `GraphStack`.

    Args:
        x: [B, 2n, C].
        intra_adjacency, inter_adjacency, inter_mask: [n, n], [2n, 2n] and [2n, 2n].
        intra, inter: (W1, b1, W2, b2) and (W3, b3). An empty one skips its stage.
        dropout: Its rate.
        seed: A 0-dim int64 tensor beside x, by default drawn from torch's generator. Equal seeds give
            equal masks on every fused back end; the reference ignores it.

    Returns:
        The output and both adjacency matrices as projected. Gradients pass the projection unchanged.

    Raises:
        ValueError: A shape does not fit.

    Example:
        >>> import torch, cdkernels
        >>> graphs, layer = (torch.ones(2, 2), torch.ones(4, 4), torch.ones(4, 4)), torch.nn.Linear(8, 8)
        >>> x, inter = torch.randn(3, 4, 8), (layer.weight, layer.bias)
        >>> out, intra_adjacency, _ = cdkernels.functional.graph_stack(x, *graphs, inter=inter)
        >>> intra_adjacency.tolist()
        [[0.5, 0.5], [0.5, 0.5]]
    """
    check_shape("intra_adjacency", intra_adjacency, "n", "n")
    n = intra_adjacency.shape[0]
    for name, graph, nodes in (
        ("intra_adjacency", intra_adjacency, n),
        ("inter_adjacency", inter_adjacency, 2 * n),
        ("inter_mask", inter_mask, 2 * n),
    ):
        if graph.shape != (nodes, nodes):
            check_shape(name, graph, nodes, nodes)
    check_shape("x", x, "B", 2 * n, "C")
    if len(intra) not in (0, 4) or len(inter) not in (0, 2):
        raise ValueError(
            f"expected 4 or 0 intra tensors and 2 or 0 inter ones, got {len(intra)} and {len(inter)}"
        )
    first = intra_adjacency if intra else intra_adjacency.detach()
    second = inter_adjacency if inter else inter_adjacency.detach()
    rate = dropout if intra else 0.0
    layers = len(intra) // 2
    return _chain(x, first, second, inter_mask, (*intra, *inter), layers, layers > 0, rate, seed)
