import torch
from torch import Tensor
from torch.nn.functional import embedding


def crop_landmarks(feature_map: Tensor, locations: Tensor, size: int) -> Tensor:
    """patch[b, i, c, u, v] = map[b, c, y - size // 2 + u, x - size // 2 + v], and 0 outside the map.

    `locations` is [B, L, 2], holding (x, y). The gather is an embedding, because its backward adds
    in a fixed order.
    """
    batch, channels, height, width = feature_map.shape
    offsets = torch.arange(size, device=locations.device) - size // 2
    near = locations.clamp(-size, height + width + size)
    x, y = near[..., 0, None, None] + offsets, near[..., 1, None, None] + offsets[:, None]
    inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
    images = torch.arange(batch, device=locations.device).view(-1, 1, 1, 1)
    cells = ((images * height + y) * width + x) * inside
    patches = embedding(cells, feature_map.permute(0, 2, 3, 1).reshape(-1, channels))
    patches = patches.where(inside[..., None], 0).permute(0, 1, 4, 2, 3)
    return patches.contiguous() if feature_map.is_contiguous() else patches
