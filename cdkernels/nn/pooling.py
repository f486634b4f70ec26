from typing import Any

import torch
from torch import Tensor, nn

from cdkernels.ops._tensors import check_shape, widened


class GeneralizedMeanPooling(nn.Module):
    """Generalised-mean pooling (Radenović et al., TPAMI 2019), from [B, C, H, W] to [B, C, 1, 1].

        out = (mean over H and W of max(x, eps)^p)^(1 / p)

    It works in float32, whose range the powers need, and returns that for 16-bit maps too.

    Args:
        p: The first value of the exponent, which is learned. 1 is the mean; a large one nears the max.
        output_size: The height and width of the output, as in `nn.AdaptiveAvgPool2d`.
        eps: The least value of an entry. Smaller ones get no gradient.

    Example:
        >>> import torch, cdkernels
        >>> cdkernels.GeneralizedMeanPooling()(torch.rand(2, 8, 4, 4)).shape
        torch.Size([2, 8, 1, 1])
    """

    output_size: Any = 1  # for pickles of version 0.2

    def __init__(
        self,
        p: float = 3.0,
        output_size: int | tuple[int | None, int | None] = 1,
        *,
        eps: float = 1e-6,
    ) -> None:
        super().__init__()
        if not (p > 0 and eps > 0):
            raise ValueError(f"expected a positive p and eps, got {p} and {eps}")
        if isinstance(output_size, float):
            raise TypeError(
                f"output_size: expected whole numbers, got {output_size}; give eps by name"
            )
        self.p, self.output_size, self.eps = (
            nn.Parameter(torch.full((1,), float(p))),
            output_size,
            eps,
        )

    def forward(self, x: Tensor) -> Tensor:
        check_shape("x", x, "B", "C", "H", "W")
        x, p = widened(x).clamp(min=self.eps), widened(self.p)
        peak: Any = 1
        if self.output_size in (1, (1, 1)):  # powers of x over its peak stay in range for any p
            peak = x.detach().amax((2, 3), keepdim=True).clamp(max=torch.finfo(x.dtype).max)
        # One logarithm serves the power and both of its gradients; `pow` would take three.
        powers = ((x / peak).log() * p).exp()
        means = nn.functional.adaptive_avg_pool2d(powers, self.output_size)
        # Without a peak, a dead window's powers underflow from p = 6.4 on, and their root has no gradient.
        least = torch.finfo(means.dtype).tiny
        return (means.clamp(min=least).pow(1 / p) * peak).masked_fill(means < least, self.eps)
