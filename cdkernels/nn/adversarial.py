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

from cdkernels._internals import is_recomputed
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
    """Passes x on, and multiplies its gradient by -strength.

    Args:
        x: Any tensor.
        strength: A number, or a 0-dim tensor, which compiled code can change without compiling again.

    Returns:
        A view of x.

    Example:
        >>> import torch, cdkernels
        >>> x = torch.ones(2, requires_grad=True)
        >>> cdkernels.reverse_gradient(x, 0.5).sum().backward()
        >>> x.grad
        tensor([-0.5000, -0.5000])
    """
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
    """The schedule of gradient reversal: low + (high - low) tanh(alpha iter_num / (2 max_iter)).

    Args:
        iter_num: The step.
        high, low: The limit, and the value at step 0.
        alpha, max_iter: They set the pace.

    Returns:
        The strength.

    Example:
        >>> import cdkernels
        >>> round(cdkernels.reversal_strength(2000), 3)
        0.762
    """
    return (high - low) * math.tanh(alpha * iter_num / max_iter / 2) + low


class DomainDiscriminator(nn.Module):
    """Three linear layers behind a gradient reversal, which tell the source from the target.

    Called `(x, strength=None)` with x [N, in_feature], it returns each row's probability of the source,
    [N, 1]. Without a `strength`, a call in training mode adds 1 to `iter_num` and takes
    `reversal_strength` of that. Under `torch.compile`, give `strength` as a tensor, since each count
    would be a new graph.

    Args:
        in_feature, hidden_size: The widths.
        dropout: After each hidden layer.

    Example:
        >>> import torch, cdkernels
        >>> cdkernels.DomainDiscriminator(16, 32)(torch.randn(8, 16)).shape
        torch.Size([8, 1])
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
            self.iter_num += self.training and not is_recomputed()
            strength = reversal_strength(
                self.iter_num, self.high, self.low, self.alpha, self.max_iter
            )
        x = self.dropout1(leaky_relu(self.ad_layer1(reverse_gradient(x, strength)), 0.2))
        x = self.dropout2(leaky_relu(self.ad_layer2(x), 0.2))
        return widened(self.ad_layer3(x)).sigmoid()


def random_product(inputs: Sequence[Tensor], matrices: Sequence[Tensor]) -> Tensor:
    projected = [widened(x @ matrix) for x, matrix in zip(inputs, matrices, strict=True)]
    product = functools.reduce(torch.mul, projected) / matrices[0].shape[1] ** (1 / len(matrices))
    return product.to(matrices[0].dtype)


class RandomProjection(nn.Module):
    """CDAN's stand-in for a large outer product: the product of fixed Gaussian projections.

    Called with a list of n tensors [N, width], it returns prod(x R) / output_dim^(1 / n), [N, output_dim].

    Args:
        input_dim_list: Each input's width.
        output_dim: The result's.

    Example:
        >>> import torch, cdkernels
        >>> cdkernels.RandomProjection([16, 7], 32)([torch.randn(8, 16), torch.rand(8, 7)]).shape
        torch.Size([8, 32])
    """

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
    """A discriminator's mean binary cross-entropy (Ganin and Lempitsky, ICML 2015).

    Args:
        features: [source; target] in equal halves, [N, D].
        discriminator: Gives each row's probability of the source, as `DomainDiscriminator` does.

    Returns:
        A scalar.

    Raises:
        ValueError: N is odd or 0.

    Example:
        >>> import torch, cdkernels
        >>> cdkernels.dann_loss(torch.zeros(8, 1), torch.sigmoid)
        tensor(0.6931)
    """
    check_shape("features", features, "N", "D")
    return _domain_losses(features, discriminator).mean()


def prediction_entropy(probabilities: Tensor) -> Tensor:
    """Each row's entropy, -sum of p log(p + 1e-5).

    Args:
        probabilities: [N, classes].

    Returns:
        [N].

    Example:
        >>> import torch, cdkernels
        >>> cdkernels.prediction_entropy(torch.tensor([[0.5, 0.5]]))
        tensor([0.6931])
    """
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
    """`dann_loss` on the outer product of class probabilities and features (Long et al., NeurIPS 2018).

    Args:
        features: [source; target] in equal halves, [N, D].
        probabilities: [N, classes]. No gradient reaches them through the product.
        discriminator: Takes [N, classes * D], or the projection's width.
        entropy: From `prediction_entropy`, for CDAN-E: a row weighs 1 + exp(-entropy) within its domain.
        entropy_strength: Of the reversal of the entropy's gradient.
        projection: A `RandomProjection`, in the outer product's place.

    Returns:
        A scalar.

    Raises:
        ValueError: N is odd or 0, or a shape does not fit.

    Example:
        >>> import torch, cdkernels
        >>> features, p = torch.randn(8, 16), torch.randn(8, 7).softmax(1)
        >>> judge = cdkernels.DomainDiscriminator(7 * 16, 32)
        >>> cdkernels.cdan_loss(features, p, judge, entropy=cdkernels.prediction_entropy(p)).shape
        torch.Size([])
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
    """Pulls the mean feature norm to a radius (Xu et al., ICCV 2019): weight (mean |x| - radius)^2.

    Args:
        features: [N, D].
        weight, radius: As in the formula.

    Returns:
        A scalar.

    Example:
        >>> import torch, cdkernels
        >>> cdkernels.hafn_loss(torch.tensor([[3.0, 4.0]]), weight=1.0, radius=7.0)
        tensor(4.)
    """
    return weight * (_norms(features).mean() - radius).square()


def safn_loss(features: Tensor, weight: float = 0.05, delta_radius: float = 1.0) -> Tensor:
    """Pushes each feature norm outwards (Xu et al., ICCV 2019). Only its gradient matters.

        loss = weight mean (|x| - detached |x| - delta_radius)^2

    Args:
        features: [N, D].
        weight, delta_radius: As in the formula.

    Returns:
        A scalar, whose value is always weight delta_radius^2.

    Example:
        >>> import torch, cdkernels
        >>> cdkernels.safn_loss(torch.randn(8, 16))
        tensor(0.0500)
    """
    norms = _norms(features)
    return weight * (norms - norms.detach() - delta_radius).square().mean()
