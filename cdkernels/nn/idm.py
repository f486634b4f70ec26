from torch import Tensor, nn

from cdkernels._internals import child_of, weights_and_biases
from cdkernels.ops.idm import check_channel_dim, idm_mix


class IDM(nn.Module):
    """The intermediate domain module of Dai et al. (ICCV 2021).

    In training it takes [source; target], [2B, C, H, W], and returns `(out, lam)`: the rows
    [source; target; mixed] and the mixing weights [B, 2]. In eval mode it returns its input.

    With `channel_dim=-1` it takes [2B, H, W, C] maps or [2B, tokens, C], as transformers have them.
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
