import torch
from torch import Tensor

from cdkernels.ops._tensors import accumulation_dtype, is_readable

# What multiplies a unit. In the order of Mask in csrc/dropout/params.h.
SIGN, DRAW, EXPECTATION, NONE = range(4)


def guided_dropout(
    x: Tensor,
    scores: Tensor,
    domains: Tensor | int,
    mask: int,
    temperature: float,
    rescale: bool,
    uniform: Tensor | None = None,
) -> Tensor:
    """Domain Guided Dropout (Xiao et al., CVPR 2016) of x, [N, C, ...], with scores [domains, C].

    With s the score of a unit in its row's domain, p = sigmoid(s / temperature) and u uniform, the
    unit is multiplied by s > 0, by u <= p, by p or by 1, as `mask` says. `rescale` adds the factor
    C / (the domain's expected number of kept units), or 1 where that number is 0. The draws,
    [N, C], come from torch's generator unless given.
    """
    scores = scores.to(accumulation_dtype(x))
    if mask in (DRAW, EXPECTATION):
        keep = torch.sigmoid(scores / temperature)
    else:
        keep = (scores > 0).to(scores.dtype) if mask == SIGN else torch.ones_like(scores)
    if isinstance(domains, int):
        domains = torch.full((x.shape[0],), domains, device=x.device)
    known = domains.clamp(0, len(scores) - 1)
    multiplier = keep.index_select(0, known)
    if mask == DRAW:
        draws = torch.rand_like(multiplier) if uniform is None else uniform
        multiplier = ((draws <= multiplier) & (multiplier > 0)).to(scores.dtype)
    if rescale:
        kept = keep.sum(1, keepdim=True)
        multiplier = multiplier * torch.where(kept > 0, keep.shape[1] / kept, 1)[known]
    if not is_readable(domains):  # elsewhere a bad id has raised
        multiplier = multiplier.where((known == domains)[:, None], torch.nan)
    return (x * multiplier.view(*multiplier.shape, *[1] * (x.dim() - 2))).to(x.dtype)
