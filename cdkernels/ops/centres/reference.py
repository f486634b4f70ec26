import torch
from torch import Tensor
from torch.nn.functional import normalize

from cdkernels.ops._tensors import accumulation_dtype


def moved_centres(
    inputs: Tensor, targets: Tensor, centres: Tensor, momentum: float, hard: bool
) -> Tensor:
    """Cluster Contrast's update (Dai et al., ACCV 2022): each sample's cluster row afterwards, [B, D].

    One step is row <- unit(momentum row + (1 - momentum) unit(sample)). A cluster takes a step for
    each of its samples, in their order. With `hard` it takes one, for the sample that is least like
    its old row, the first on ties. A sample that is not finite, or whose target is out of range, takes
    none; the latter gets the row of the nearest target in range.
    """
    dtype = accumulation_dtype(inputs, centres)
    order = torch.arange(len(inputs), device=inputs.device)
    units, known = normalize(inputs.to(dtype)), targets.clamp(0, len(centres) - 1)
    is_usable = inputs.to(dtype).square().sum(1).isfinite() & (known == targets)
    rows = centres[known].to(dtype)
    is_waiting = (known[:, None] == known) & is_usable  # [row, sample]
    if hard and len(inputs):
        hardest = (units * rows).sum(1).where(is_waiting, torch.inf).argmin(1)
        is_waiting &= order == hardest[:, None]
    while is_waiting.any():
        sample = is_waiting.byte().argmax(1)
        stepped = normalize(momentum * rows + (1 - momentum) * units[sample])
        rows = stepped.where(is_waiting.any(1, keepdim=True), rows)
        is_waiting &= order != sample[:, None]
    return rows
