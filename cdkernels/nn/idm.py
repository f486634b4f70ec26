import torch
from torch import Tensor, nn

from cdkernels._internals import are_plain, child_of, weights_and_biases
from cdkernels.ops._tensors import widened
from cdkernels.ops.idm import check_channel_dim, idm_mix


class IDM(nn.Module):
    """The intermediate domain module (Dai et al., ICCV 2021), which mixes source and target maps.

    Row i of the source and row i of the target are a pair. With p(x) a map's means and maxima:

        lam = softmax(FC3(FC2(FC1(p(source)) + FC1(p(target)))))
        mixed = lam[:, 0] source + lam[:, 1] target

    In training it takes [source; target], [2B, C, H, W], and returns `(out, lam)`: the rows
    [source; target; mixed], [3B, C, H, W], and the weights [B, 2]. In eval mode it returns its input.

    Args:
        channel: C.
        channel_dim: 1, or -1 for the [2B, H, W, C] maps and [2B, tokens, C] of transformers.

    Raises:
        ValueError: A call has an odd number of rows, or other channels.

    Example:
        >>> import torch, cdkernels
        >>> out, lam = cdkernels.IDM(16)(torch.randn(8, 16, 6, 4))
        >>> out.shape, lam.shape
        (torch.Size([12, 16, 6, 4]), torch.Size([4, 2]))
    """

    channel_dim = 1  # for modules that were pickled without it

    def __init__(self, channel: int = 64, *, channel_dim: int = 1) -> None:
        super().__init__()
        check_channel_dim(channel_dim)
        self.channel, self.channel_dim = channel, channel_dim
        self.adaptiveFC1 = nn.Linear(2 * channel, channel)
        self.adaptiveFC2 = nn.Linear(channel, channel // 2)
        self.adaptiveFC3 = nn.Linear(channel // 2, 2)

    def forward(self, x: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        if not self.training:
            return x
        layers = [child_of(self, name) for name in ("adaptiveFC1", "adaptiveFC2", "adaptiveFC3")]
        if not are_plain(nn.Linear, layers):
            return self._layer_by_layer(x)
        return idm_mix(x, *weights_and_biases(layers), channel_dim=self.channel_dim)

    def _layer_by_layer(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """For layers that have hooks, as after pruning, or that were replaced, as by an adapter."""
        if len(x) % 2:
            raise ValueError(f"x: expected an even number of rows, [source; target], got {len(x)}")
        planes = x.detach().movedim(self.channel_dim, 1).flatten(2)
        pooled = torch.cat([planes.mean(2), planes.amax(2)], 1).to(next(self.parameters()).dtype)
        of_source, of_target = map(self.adaptiveFC1, pooled.chunk(2))
        lam = widened(self.adaptiveFC3(self.adaptiveFC2(of_source + of_target))).softmax(1)
        (source, target), shares = x.chunk(2), lam.T.reshape(2, -1, *[1] * (x.ndim - 1))
        return torch.cat([x, (shares[0] * source + shares[1] * target).to(x.dtype)]), lam
