from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear

from cdkernels.ops._tensors import accumulation_dtype, without_autocast


def project(adjacency: Tensor) -> Tensor:
    """Clamps at 0 and scales each row to sum to 1. A row with nothing left becomes the identity's."""
    clamped = adjacency.detach().clamp(min=0)
    sums = clamped.sum(1, keepdim=True)
    identity = torch.eye(len(clamped), dtype=clamped.dtype, device=clamped.device)
    return torch.where(sums == 0, identity, clamped / sums)


def graph_chain(
    x: Tensor,
    graphs: Sequence[Tensor],
    mask: Tensor | None,
    parameters: Sequence[Tensor],
    first_layers: int,
    relu: bool,
    dropout: float,
    uniform: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Layers Y = A (X Wᵀ + b) on x, [B, N, C], with parameters [W, b, W, b, ...] (Xie et al., 2020).

    The first `first_layers` layers use the first of two graphs. An adjacency of n nodes mixes each
    run of n rows. ReLU and dropout may follow the first layer; a unit is dropped where its draw,
    from torch's generator unless given, is below `dropout`. With a `mask` for the second graph both
    are projected, and the gradient passes the projection unchanged. Returns the output and the two
    adjacency matrices as used.
    """
    dtype = accumulation_dtype(x)
    used = graphs = [adjacency.to(dtype) for adjacency in graphs]
    if mask is not None:
        used = [project(graphs[0]), project(graphs[1] * mask)]
        graphs = [new + (old - old.detach()) for new, old in zip(used, graphs, strict=True)]
    h = x.to(dtype)
    with without_autocast(x):
        for layer in range(len(parameters) // 2):
            adjacency = graphs[int(layer >= first_layers)]
            support = linear(
                h, parameters[2 * layer].to(dtype), parameters[2 * layer + 1].to(dtype)
            )
            h = (adjacency @ support.unflatten(1, (-1, len(adjacency)))).flatten(1, 2)
            if layer == 0 and relu:
                h = h.relu()
            if layer == 0 and dropout > 0:
                draws = torch.rand_like(h) if uniform is None else uniform
                h = h * ((draws >= dropout) * (1 / (1 - dropout) if dropout < 1 else 0.0))
    return h.to(x.dtype), used[0].detach(), used[1].detach()
