"""Graph convolution over the regions of a face, with the state-dict keys of AGRA's authors."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from cdkernels._internals import (
    are_plain,
    buffer_of,
    child_of,
    copy_to_each,
    is_exporting,
    is_transformed,
    parameter_of,
    weights_and_biases,
)
from cdkernels.ops.graph import graph_convolution, graph_stack
from cdkernels.ops.graph.reference import project

REGIONS = 6  # the whole face, then five landmarks


def xavier_linear(before: int, after: int) -> nn.Linear:
    layer = nn.Linear(before, after)
    nn.init.xavier_normal_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class GraphConvolution(nn.Module):
    """A graph convolution, dropout(relu(A (x Wᵀ + b))), in one kernel for up to 32 nodes.

    Called with x [B, N, in_features] and one adjacency A [N, N], it returns [B, N, out_features].

    Args:
        in_features, out_features: The widths.
        relu: Whether the ReLU follows.
        dropout: Its rate, in training.

    Example:
        >>> import torch, cdkernels
        >>> cdkernels.GraphConvolution(16, 8)(torch.randn(4, 6, 16), torch.eye(6)).shape
        torch.Size([4, 6, 8])
    """

    def __init__(
        self, in_features: int, out_features: int, *, relu: bool = False, dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.relu, self.dropout = relu, dropout
        self.FC = xavier_linear(in_features, out_features)

    def forward(self, input: Tensor, adj: Tensor) -> Tensor:
        rate = self.dropout if self.training else 0.0
        if not are_plain(nn.Linear, [self.FC]):
            support = self.FC(input.to(next(self.parameters()).dtype))
            mixed = (adj.to(support.dtype) @ support).to(input.dtype)
            return nn.functional.dropout(mixed.relu() if self.relu else mixed, rate)
        return graph_convolution(
            input, adj, self.FC.weight, self.FC.bias, relu=self.relu, dropout=rate
        )


def _region_links(same: float, face_part: float, part_part: float) -> Tensor:
    links = torch.full((REGIONS, REGIONS), float(part_part))
    links[0] = links[:, 0] = face_part
    return links.fill_diagonal_(same)


def _across_domains(links: Tensor) -> Tensor:
    identity = torch.eye(REGIONS)
    return torch.cat([torch.cat([identity, links], 1), torch.cat([links, identity], 1)])


class GraphStack(nn.Module):
    """AGRA's graph module (Xie et al., ACM MM 2020), from [B, 12, dim_in] to [B, 12, dim_out].

    The nodes are six regions of a source face, then six of a target face. Two intra-domain layers, with
    ReLU and dropout between them, run over each half. One inter-domain layer then runs over all nodes.
    Every call first projects the stored adjacency matrices: masked, clamped at 0, rows summing to 1.

    Args:
        dim_in, dim_hid, dim_out: The widths.
        intra, inter: Whether each stage runs.
        dropout: Its rate, in training.
        adjacency: How the matrices start: from "links", or as "random" or "ones".
        links: The weights of face-part and part-part edges within a domain, then of same-region,
            face-part and part-part edges across domains.

    Example:
        >>> import torch, cdkernels
        >>> cdkernels.GraphStack()(torch.randn(4, 12, 64)).shape
        torch.Size([4, 12, 64])
    """

    InterMaskMatrix: Tensor

    def __init__(
        self,
        dim_in: int = 64,
        dim_hid: int = 128,
        dim_out: int = 64,
        *,
        intra: bool = True,
        inter: bool = True,
        dropout: float = 0.5,
        adjacency: str = "links",
        links: Sequence[float] = (0.8, 0.5, 0.9, 0.4, 0.25),
    ) -> None:
        super().__init__()
        fills: dict[str, Callable[[Tensor], Tensor]] = {
            "links": torch.clone,
            "random": torch.rand_like,
            "ones": torch.ones_like,
        }
        if adjacency not in fills or len(links) != 5:
            raise ValueError(
                f"expected an adjacency among {list(fills)} and five links, got {adjacency!r} and {links}"
            )
        self.intra, self.inter, fill = intra, inter, fills[adjacency]
        self.IntraAdjMatrix = nn.Parameter(fill(_region_links(1, *links[:2])))
        self.InterAdjMatrix = nn.Parameter(fill(_across_domains(_region_links(*links[2:]))))
        self.register_buffer("InterMaskMatrix", _across_domains(torch.ones(REGIONS, REGIONS)))
        self.IntraGCN_1 = GraphConvolution(dim_in, dim_hid)
        self.IntraGCN_2 = GraphConvolution(dim_hid, dim_out)
        self.InterGCN = GraphConvolution(dim_out, dim_out)
        self.Dropout: nn.Module = nn.Dropout(dropout)

    def forward(self, feature: Tensor) -> Tensor:
        p, q = parameter_of(self, "IntraAdjMatrix"), parameter_of(self, "InterAdjMatrix")
        mask, dropout = buffer_of(self, "InterMaskMatrix"), child_of(self, "Dropout")
        convolutions = [child_of(self, name) for name in ("IntraGCN_1", "IntraGCN_2", "InterGCN")]
        is_usual = type(dropout) is nn.Dropout and are_plain(GraphConvolution, convolutions)
        linear = [child_of(layer, "FC") for layer in convolutions] if is_usual else []
        if is_usual and are_plain(nn.Linear, linear):
            layers, rate = weights_and_biases(linear), dropout.p if dropout.training else 0.0
            intra, inter = layers[:4] if self.intra else [], layers[4:] if self.inter else []
            out, new_p, new_q = graph_stack(feature, p, q, mask, intra, inter, dropout=rate)
        else:
            new_p, new_q = project(p), project(q * mask)
            out = self._layer_by_layer(feature, new_p + (p - p.detach()), new_q + (q - q.detach()))
        # Neither torch.func nor an exported program lets a function change a parameter.
        if not (is_transformed() or is_exporting()):
            with torch.no_grad():
                copy_to_each([p, q], [new_p, new_q])
        return out

    def _layer_by_layer(self, x: Tensor, p: Tensor, q: Tensor) -> Tensor:
        """For layers that have hooks, as after pruning, or that were replaced, as by an adapter."""
        if self.intra:
            hidden = [self.Dropout(self.IntraGCN_1(half, p).relu()) for half in x.chunk(2, 1)]
            x = torch.cat([self.IntraGCN_2(half, p) for half in hidden], 1)
        return self.InterGCN(x, q) if self.inter else x
