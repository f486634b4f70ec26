from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear

from cdkernels.ops._tensors import accumulation_dtype, without_autocast


def idm_mix(x: Tensor, gate: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Intermediate-domain mixing (Dai et al., ICCV 2021) of x = [source; target], [2B, C, H, W].

        p   = [mean over H, W; max over H, W], with no gradient
        lam = softmax(FC3(FC2(FC1(p_source) + FC1(p_target))))          [B, 2]
        out = [source; target; lam_0 source + lam_1 target]             [3B, C, H, W]

    `gate` holds the weight and bias of FC1, FC2 and FC3. Sums are float32 or wider; `out` has the
    dtype of x.
    """
    dtype = accumulation_dtype(x)
    w1, b1, w2, b2, w3, b3 = (parameter.to(dtype) for parameter in gate)
    pairs = x.shape[0] // 2
    with without_autocast(x):
        wide = x.to(dtype)
        pooled = torch.cat([wide.detach().mean((2, 3)), wide.detach().amax((2, 3))], dim=1)
        embedded = linear(pooled, w1, b1)
        lam = linear(linear(embedded[:pairs] + embedded[pairs:], w2, b2), w3, b3).softmax(1)
        source, target = wide.split([pairs, pairs])
        mixed = lam[:, 0, None, None, None] * source + lam[:, 1, None, None, None] * target
        return torch.cat([wide, mixed]).to(x.dtype), lam
