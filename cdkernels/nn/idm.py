from torch import Tensor, nn

from cdkernels._internals import child_of, weights_and_biases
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
        return idm_mix(x, *weights_and_biases(layers), channel_dim=self.channel_dim)
