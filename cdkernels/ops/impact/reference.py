"""How much each sample's loss rises when one neuron is zeroed (Xiao et al., CVPR 2016).

Features g are [N, d], the classifier's weight W is [M, d], and the result is [N, d]: exactly 0
where g is 0.
"""

import torch
from torch import Tensor
from torch.nn.functional import softplus

_BLOCK_ELEMENTS = 1 << 22


def exact(features: Tensor, weight: Tensor, bias: Tensor, labels: Tensor) -> Tensor:
    """softplus(LSE(t_c - g_i (W_ci - W_yi))) - softplus(LSE(t_c)), over c != y, t_c = z_c - z_y."""
    step, columns = max(1, _BLOCK_ELEMENTS // max(weight.numel(), 1)), weight.T.contiguous()
    blocks = []
    for g, y in zip(features.split(step), labels.split(step), strict=True):
        logits = torch.addmm(bias, g, columns)
        own = logits.gather(1, y[:, None])
        margins = (logits - own).scatter(1, y[:, None], -torch.inf)
        moved = torch.addcmul(margins[:, None], g[..., None], weight[y][..., None] - columns)
        before = softplus(margins.logsumexp(1, keepdim=True), threshold=40)
        before = before + 0 * own  # the margins leave the label out, and with it its NaN
        blocks.append(softplus(moved.logsumexp(2), threshold=40) - before)
    return torch.cat(blocks).where(features != 0, 0)


def taylor(features: Tensor, weight: Tensor, bias: Tensor, labels: Tensor) -> Tensor:
    """-g G + g^2 H / 2, with G and H the loss's first and second derivative in each neuron.

    Both are taken about the likeliest class's weights, since they cancel on confident samples.
    """
    probabilities = torch.addmm(bias, features, weight.T).softmax(1)
    likeliest = probabilities.argmax(1)
    others, top = probabilities.scatter(1, likeliest[:, None], 0), weight[likeliest]
    mass, first, second = others.sum(1, keepdim=True), others @ weight, others @ weight.square()
    shift = first - mass * top
    gradient = shift + (top - weight[labels])
    curvature = (second - 2 * top * first + mass * top.square() - shift.square()).clamp(min=0)
    return (features * (features * curvature / 2 - gradient)).where(features != 0, 0)
