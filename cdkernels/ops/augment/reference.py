"""See Note [Augmentation draws], csrc/augment/params.h."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cdkernels.ops._seeds import philox_draws

ERASE_TRIES = 100


def _one_of(places: Tensor | int, u: Tensor) -> Tensor:
    return (places * u).long()


def _erased_cells(tries: Tensor, erases: Tensor, height: int, width: int) -> Tensor:
    """[outputs, H, W], from each output's draws, [outputs, tries, 4]."""
    area = (0.02 + 0.38 * tries[..., 0]) * (height * width)
    ratio = 0.3 + (1 / 0.3 - 0.3) * tries[..., 1]
    h, w = ((area * ratio).sqrt() + 0.5).long(), ((area / ratio).sqrt() + 0.5).long()
    fits, first = ((h < height) & (w < width) & erases[:, None]).max(1, keepdim=True)

    def covered(sides: Tensor, size: int, u: Tensor) -> Tensor:
        side = sides.gather(1, first) * fits
        offsets = torch.arange(size, device=u.device) - _one_of(size - side + 1, u.gather(1, first))
        return (offsets >= 0) & (offsets < side)

    return covered(h, height, tries[..., 2])[:, :, None] & covered(w, width, tries[..., 3])[:, None]


def augment(
    images: Tensor,
    rows: Tensor,
    seeds: Tensor | None,
    levels: Sequence[float],
    bgr: bool,
    pad: int,
    flip: float,
    erase: float,
    height: int,
    width: int,
    dtype: torch.dtype,
) -> Tensor:
    """Windows of height x width from `images[rows]`, uint8 [N, H, W, 3], as [len(rows), 3, ...].

    A window lies anywhere in its image with `pad` black pixels on each side, and may be mirrored.
    Channel c becomes pixel * levels[c] + levels[3 + c], and levels[6 + c] in an erased box
    (Zhong et al., AAAI 2020, with a uniform ratio). Without seeds the window is the central one.
    """
    count, source_height, source_width, _ = images.shape
    spare_rows, spare_columns = source_height - height, source_width - width
    y, x = (torch.arange(size, device=images.device)[None] for size in (height, width))
    if seeds is None:
        y, x = y + spare_rows // 2, x + spare_columns // 2
    else:
        draws = philox_draws(seeds[:, None], torch.zeros_like(seeds[:, None]), 1 + ERASE_TRIES)
        u = draws[:, 0, :, None]
        y = y + _one_of(spare_rows + 2 * pad + 1, u[:, 2]) - pad
        x = (
            x.where(u[:, 0] >= flip, width - 1 - x)
            + _one_of(spare_columns + 2 * pad + 1, u[:, 1])
            - pad
        )

    known = rows.clamp(0, count - 1)
    near_y, near_x = y.clamp(0, source_height - 1), x.clamp(0, source_width - 1)
    pixels = images[known[:, None, None], near_y[:, :, None], near_x[:, None]]
    pixels = pixels * ((near_y == y)[:, :, None] & (near_x == x)[:, None])[..., None]
    wide = torch.promote_types(dtype, torch.float32)
    channels = [
        pixels[..., 2 - c if bgr else c].to(wide) * levels[c] + levels[3 + c] for c in range(3)
    ]
    if seeds is not None:
        erased = _erased_cells(draws[:, 1:], u[:, 3, 0] < erase, height, width)
        channels = [plane.masked_fill(erased, levels[6 + c]) for c, plane in enumerate(channels)]
    return torch.stack(channels, 1).where((known == rows)[:, None, None, None], torch.nan).to(dtype)
