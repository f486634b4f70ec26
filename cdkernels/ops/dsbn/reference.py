from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import batch_norm

from cdkernels.ops._tensors import accumulation_dtype


def domain_batch_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    residual: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    frozen: Sequence[bool],
    groups: int,
    eps: float,
    relu: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Domain-specific batch norm (Chang et al., CVPR 2019) of x, [N, C, ...].

    The rows form D equal domains, each with its own row of `weight` and `bias`, [D, C], and each
    domain forms `groups` equal groups. A group is normalised by its own mean and biased variance,
    or by the running statistics where its domain is `frozen`:

        out = relu(weight (x - mean) / sqrt(var + eps) + bias + residual)

    Also returns each domain's mean and unbiased variance, averaged over its groups, [D, C]. For a
    frozen domain those are the running statistics.
    """
    dtype = accumulation_dtype(x)
    weights, biases = weight.to(dtype).unbind(), bias.to(dtype).unbind()
    outputs, means, variances = [], [], []
    parts = len(frozen) * groups
    for index, rows in enumerate(x.split([x.shape[0] // parts] * parts) if parts > 1 else [x]):
        domain = index // groups
        if frozen[domain]:
            assert running_mean is not None and running_var is not None
            mean, var = running_mean[domain].to(dtype), running_var[domain].to(dtype)
        else:
            mean, var = torch.zeros_like(weights[domain]), torch.zeros_like(weights[domain])
        # With momentum 1 the "running" statistics become those of the batch.
        outputs.append(
            batch_norm(rows, mean, var, weights[domain], biases[domain], not frozen[domain], 1, eps)
        )
        means.append(mean)
        variances.append(var)
    out = torch.cat(outputs) if parts > 1 else outputs[0]
    if residual is not None:
        out = out + residual
    mean, var = (torch.stack(s).unflatten(0, (-1, groups)).mean(1) for s in (means, variances))
    return out.relu_() if relu else out, mean, var
