"""Seeds of the random ops, and their draws in NumPy. See Note [Philox draws], csrc/common/philox.h."""

import numpy as np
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


def philox_words(seed: int, counter: list[np.ndarray]) -> list[np.ndarray]:
    """Philox4x32-10, with each 32-bit word held in a uint64."""
    low = np.uint64(2**32 - 1)
    for step in range(10):
        first, second = counter[0] * np.uint64(0xD2511F53), counter[2] * np.uint64(0xCD9E8D57)
        key0 = np.uint64((seed + step * 0x9E3779B9) % 2**32)
        key1 = np.uint64(((seed >> 32) + step * 0xBB67AE85) % 2**32)
        counter = [
            second >> 32 ^ counter[1] ^ key0,
            second & low,
            first >> 32 ^ counter[3] ^ key1,
            first & low,
        ]
    return counter


def philox_uniform(seed: Tensor, rows: int, units: int) -> Tensor:
    """The draws that every fused back end makes from `seed`: what their tests are held to."""
    row, block = np.indices((rows, -(-units // 4)), dtype=np.uint64)
    words = np.stack(philox_words(int(seed), [block, row, 0 * row, 0 * row]), axis=-1)
    return torch.from_numpy(((words >> 9) + 0.5) / 2**23).flatten(1)[:, :units]
