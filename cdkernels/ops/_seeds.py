"""Seeds of the random ops, and their draws in torch. See Note [Philox draws], csrc/common/philox.h."""

import torch
from torch import Tensor


def draw_seed(device: torch.device) -> Tensor:
    """A seed from torch's generator on that device. It stays there, so nothing waits for it."""
    return torch.randint(2**63 - 1, (), device=device)


def check_seed(seed: Tensor) -> None:
    if seed.dtype != torch.int64 or seed.dim() != 0:
        raise ValueError(
            f"seed: expected a 0-dim int64 tensor, got {seed.dtype} {list(seed.shape)}"
        )


def philox_words(seed: Tensor, counter: list[Tensor]) -> list[Tensor]:
    """Philox4x32-10, with each 32-bit word held in an int64, whose products wrap around."""
    low = 2**32 - 1
    for step in range(10):
        first, second = counter[0] * 0xD2511F53, counter[2] * 0xCD9E8D57
        key0, key1 = seed + step * 0x9E3779B9, (seed >> 32) + step * 0xBB67AE85
        counter = [
            (second >> 32 ^ counter[1] ^ key0) & low,
            second & low,
            (first >> 32 ^ counter[3] ^ key1) & low,
            first & low,
        ]
    return counter


def philox_draws(seeds: Tensor, rows: Tensor, blocks: int) -> Tensor:
    """Float64 draws [N, blocks, 4], for rows [N, 1] and one seed or a column of them."""
    block, row = torch.broadcast_tensors(torch.arange(blocks, device=rows.device), rows)
    words = torch.stack(philox_words(seeds, [block, row, 0 * row, 0 * row]), dim=-1)
    return ((words >> 9).double() + 0.5) / 2**23


def philox_uniform(seed: Tensor, rows: int, units: int) -> Tensor:
    """The draws that every fused back end makes from `seed`: what their tests are held to."""
    return philox_draws(seed.cpu(), torch.arange(rows)[:, None], -(-units // 4)).flatten(1)[
        :, :units
    ]
