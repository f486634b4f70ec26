import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import batch_norm

from cdkernels._internals import is_transformed
from cdkernels.ops._activations import activated
from cdkernels.ops._tensors import accumulation_dtype, dense_map, memory_format


def _batch_norm(x: Tensor, *arguments: Any) -> Tensor:
    """torch's batch norm, kept from its CPU path for channels-last input, [N, C] included.

    That path sums in the input's dtype, so a large mean ruins the variance. Its backward also misreads
    a dimension of size 1 that has an unusual stride (torch 2.14).
    """
    is_training = arguments[4]
    has_odd_strides = torch.is_grad_enabled() and 1 in x.shape
    if not (x.is_cpu and x.numel() and (is_training or has_odd_strides)):
        return batch_norm(x, *arguments)
    if x.requires_grad and not (
        x.is_contiguous() or is_transformed() or torch.compiler.is_compiling()
    ):
        x = dense_map(x)
        x = x.as_strided(x.shape, x.stride())  # its gradient then has these strides too
    if math.prod(x.shape[2:]) == 1:
        by_channel = x.transpose(0, 1)
        out = batch_norm(by_channel.reshape(1, x.shape[1], -1).contiguous(), *arguments)
        out = out.view(by_channel.shape).transpose(0, 1)
    else:
        out = batch_norm(x.flatten(2).contiguous(), *arguments).view(x.shape)
    return out.contiguous() if is_transformed() else out.contiguous(memory_format=memory_format(x))


def normalize_domains(
    x: Tensor,
    affine: Sequence[Tensor],
    running: Sequence[Tensor],
    frozen: Sequence[bool],
    residual: Tensor | None,
    activation: int,
    groups: int,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """Domain-specific batch norm (Chang et al., CVPR 2019) of x, [N, C, ...].

    The rows form D equal domains, and each domain forms `groups` equal groups. `affine` has D
    weights, then D biases, then any slopes, each [C]. A group is normalised by its own mean and
    biased variance, or, where its domain is `frozen`, by the `running` statistics: D means, then D
    variances.

        out = activation(weight (x - mean) / sqrt(var + eps) + bias + residual)

    Also returns the domains' means, then their unbiased variances, each averaged over the groups,
    [2D, C]. For a frozen domain those are the running statistics.
    """
    dtype, domains = accumulation_dtype(x), len(frozen)
    outputs, means, variances = [], [], []
    parts = domains * groups
    for index, rows in enumerate(x.split([x.shape[0] // parts] * parts) if parts > 1 else [x]):
        domain = index // groups
        weight, bias = affine[domain].to(dtype), affine[domains + domain].to(dtype)
        if frozen[domain]:
            mean, var = running[domain].to(dtype), running[domains + domain].to(dtype)
        else:
            mean, var = (x.new_zeros(weight.shape, dtype=dtype) for _ in range(2))
        # With momentum 1 the "running" statistics become those of the batch.
        outputs.append(_batch_norm(rows, mean, var, weight, bias, not frozen[domain], 1, eps))
        means.append(mean)
        variances.append(var)
    out = torch.cat(outputs) if parts > 1 else outputs[0]
    if residual is not None:
        out = out + residual
    statistics = torch.stack(means + variances).unflatten(0, (-1, groups)).mean(1)
    return activated(out, activation, affine[-1]), statistics.detach()


def track(
    running: Sequence[Tensor | None], count: Any, statistics: Tensor, momentum: float | None
) -> None:
    """Counts a batch, and moves one domain's running mean and variance toward its `statistics`.

    Without a momentum they become the average over all batches. torch's batch norm saves these
    buffers for backward, so an update that autograd could see would make that backward raise.
    """
    if count is not None:
        count.add_(1)
    elif momentum is None:
        return
    for buffer, batch in zip(running, statistics.unbind(), strict=True):
        if buffer is None:
            continue
        unseen = buffer if torch.compiler.is_compiling() else buffer.data
        if momentum is None:
            unseen.add_((batch - unseen) / count)
        else:
            unseen.lerp_(batch.to(unseen.dtype), momentum)
