"""Per-sample impact scores. The mathematics is in Note [Impact scores], csrc/impact/params.h."""

import torch
from torch import Tensor

from cdkernels._backends import select
from cdkernels.ops._fused import Launch, fused_op
from cdkernels.ops._tensors import (
    accumulation_dtype,
    check_floating,
    check_id_range,
    check_ids,
    check_same_device,
    check_shape,
    dense,
    without_autocast,
)
from cdkernels.ops.impact import reference

METHODS = ("exact", "taylor")


@fused_op
def impact_exact(
    launch: Launch, features: Tensor, weight: Tensor, bias: Tensor, labels: Tensor
) -> Tensor:
    scores, spread = features.new_empty(features.shape), weight.amax(0) - weight.amin(0)
    launch(dense(features), dense(weight), dense(bias), spread, dense(labels), scores)
    return scores


def sample_impact_scores(
    features: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, *, method: str = "exact"
) -> Tensor:
    """The rise of each sample's cross-entropy when one neuron is zeroed.

    Args:
        features, weight, bias, labels, method: As in `impact_scores`.

    Returns:
        [N, d] in float32 (float64 for float64 features), without a gradient.

    Raises:
        IndexError: A label is out of range. On a GPU its row is NaN instead.

    Example:
        >>> import torch, cdkernels
        >>> x, weight = torch.rand(8, 16), torch.randn(5, 16)
        >>> cdkernels.functional.sample_impact_scores(x, weight, None, torch.arange(8) % 5).shape
        torch.Size([8, 16])
    """
    if method not in METHODS:
        raise ValueError(f"method: expected one of {METHODS}, got {method!r}")
    check_floating("features", features)
    check_shape("features", features, "N", "d")
    check_shape("weight", weight, "classes", features.shape[1])
    classes = weight.shape[0]
    if classes == 0:
        raise ValueError("weight: expected at least one class, got none")
    bias = weight.new_zeros(classes) if bias is None else bias
    check_shape("bias", bias, classes)
    check_ids("labels", labels, features.shape[0])
    check_id_range("labels", labels, classes)
    check_same_device(features, weight, bias, labels)

    dtype, labels = accumulation_dtype(features), labels.long()
    operands = features.detach(), weight.detach(), bias.detach()
    if method == "exact" and (backend := select(features)) != "reference":
        return impact_exact(backend, *(t.float() for t in operands), labels)
    # On a GPU, float32 products may be TF32 by a global setting.
    g, w, b = (t.to(torch.float64 if features.is_cuda else dtype) for t in operands)
    known = labels.clamp(0, classes - 1)
    with without_autocast(features):
        scores = (reference.exact if method == "exact" else reference.taylor)(g, w, b, known)
    return scores.where((known == labels)[:, None], torch.nan).to(dtype)
