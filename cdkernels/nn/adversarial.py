"""Adversarial adaptation (DANN, CDAN, CDAN-E) and the feature-norm losses (HAFN, SAFN).

The adversarial losses take [source; target] in equal halves.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy, leaky_relu

from cdkernels.nn.graph import xavier_linear
from cdkernels.ops._tensors import check_shape, widened, without_autocast


class _Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, strength: Tensor) -> Tensor:
        ctx.save_for_backward(strength)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * -ctx.saved_tensors[0], None


def reverse_gradient(x: Tensor, strength: float | Tensor = 1.0) -> Tensor:
    """x itself, whose gradient is multiplied by -strength."""
    if not isinstance(strength, Tensor):
        # A 0-dim host tensor suits any device.
        strength = torch.ones((), dtype=torch.float64) * strength
    return _Reverse.apply(x, strength)


def reversal_strength(
    iter_num: float,
    high: float = 1.0,
    low: float = 0.0,
    alpha: float = 10.0,
    max_iter: float = 10000.0,
) -> float:
    """Rises from `low` at step 0 towards `high`. By default it is tanh(iter_num / 2000)."""
    return (high - low) * math.tanh(alpha * iter_num / max_iter / 2) + low


class DomainDiscriminator(nn.Module):
    """The probability, [N, 1], that each row comes from the source.

    A call in training mode first adds 1 to `iter_num`. The gradient that leaves through the input is
    reversed, with `reversal_strength` of that counter unless the call gives a `strength`.
    """

    def __init__(self, in_feature: int, hidden_size: int, *, dropout: float = 0.5) -> None:
        super().__init__()
        self.ad_layer1 = xavier_linear(in_feature, hidden_size)
        self.ad_layer2 = xavier_linear(hidden_size, hidden_size)
        self.ad_layer3 = xavier_linear(hidden_size, 1)
        self.dropout1, self.dropout2 = nn.Dropout(dropout), nn.Dropout(dropout)
        self.iter_num, self.alpha, self.low, self.high, self.max_iter = 0, 10.0, 0.0, 1.0, 10000.0

    def forward(self, x: Tensor, strength: float | Tensor | None = None) -> Tensor:
        if strength is None:
            self.iter_num += self.training
            strength = reversal_strength(
                self.iter_num, self.high, self.low, self.alpha, self.max_iter
            )
        x = self.dropout1(leaky_relu(self.ad_layer1(reverse_gradient(x, strength)), 0.2))
        x = self.dropout2(leaky_relu(self.ad_layer2(x), 0.2))
        return widened(self.ad_layer3(x)).sigmoid()


def random_product(inputs: Sequence[Tensor], matrices: Sequence[Tensor]) -> Tensor:
    projected = [widened(x @ matrix) for x, matrix in zip(inputs, matrices, strict=True)]
    return functools.reduce(torch.mul, projected) / matrices[0].shape[1] ** (1 / len(matrices))


class RandomProjection(nn.Module):
    """CDAN's stand-in for a large outer product: the product of fixed Gaussian projections."""

    def __init__(self, input_dim_list: Sequence[int], output_dim: int = 1024) -> None:
        super().__init__()
        for index, width in enumerate(input_dim_list):
            self.register_buffer(f"matrix{index}", torch.randn(width, output_dim))

    def forward(self, input_list: Sequence[Tensor]) -> Tensor:
        return random_product(input_list, list(self.buffers()))


def _domain_losses(inputs: Tensor, discriminator: Callable[[Tensor], Tensor]) -> Tensor:
    """Each row's binary cross-entropy, as [2, N / 2]."""
    rows = inputs.shape[0]
    if rows % 2 or rows == 0:
        raise ValueError(f"expected an even, positive number of rows, [source; target], got {rows}")
    source = widened(discriminator(inputs)).reshape(2, rows // 2)
    labels = (
        (torch.arange(2, device=source.device) == 0).to(source.dtype)[:, None].expand_as(source)
    )
    with without_autocast(source):
        # torch's loss raises on NaN, which a loss scaler needs to see instead.
        return binary_cross_entropy(source.nan_to_num(), labels, reduction="none") + 0 * source


def dann_loss(features: Tensor, discriminator: Callable[[Tensor], Tensor]) -> Tensor:
    """The discriminator's mean cross-entropy (Ganin and Lempitsky, ICML 2015)."""
    check_shape("features", features, "N", "D")
    return _domain_losses(features, discriminator).mean()


def prediction_entropy(probabilities: Tensor) -> Tensor:
    p = widened(probabilities)
    return -(p * (p + 1e-5).log()).sum(1)


def cdan_loss(
    features: Tensor,
    probabilities: Tensor,
    discriminator: Callable[[Tensor], Tensor],
    *,
    entropy: Tensor | None = None,
    entropy_strength: float | Tensor = 1.0,
    projection: Callable[[Sequence[Tensor]], Tensor] | None = None,
) -> Tensor:
    """DANN on the outer product of class probabilities and features (Long et al., NeurIPS 2018).

    With `entropy`, from `prediction_entropy`, it is CDAN-E: a row weighs 1 + exp(-entropy) within its
    domain, and the entropy's gradient is reversed with `entropy_strength`.
    """
    check_shape("features", features, "N", "D")
    check_shape("probabilities", probabilities, features.shape[0], "classes")
    p = probabilities.detach().to(features.dtype)
    joint = (
        (p[:, :, None] * features[:, None]).flatten(1)
        if projection is None
        else projection([features, p])
    )
    losses = _domain_losses(joint, discriminator)
    if entropy is None:
        return losses.mean()
    check_shape("entropy", entropy, features.shape[0])
    weights = 1 + (-reverse_gradient(entropy, entropy_strength)).exp().reshape(2, -1)
    return (weights / weights.detach().sum(1, keepdim=True) * losses).sum() / 2


def _norms(features: Tensor) -> Tensor:
    check_shape("features", features, "N", "D")
    return torch.linalg.vector_norm(widened(features), dim=1)


def hafn_loss(features: Tensor, weight: float = 0.05, radius: float = 25.0) -> Tensor:
    """Pulls the mean feature norm to `radius` (Xu et al., ICCV 2019)."""
    return weight * (_norms(features).mean() - radius).square()


def safn_loss(features: Tensor, weight: float = 0.05, delta_radius: float = 1.0) -> Tensor:
    """Pushes each feature norm `delta_radius` outwards. Its value is constant; its gradient is not."""
    norms = _norms(features)
    return weight * (norms - norms.detach() - delta_radius).square().mean()
