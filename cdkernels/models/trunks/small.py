"""The trunk of the `small` recipes: four convolutions, for images of about 32 x 32."""

from torch import nn

from cdkernels.models.trunks import Trunk
from cdkernels.nn.dsbn import FusedBatchNorm2d

CHANNELS = (16, 32, 64, 128)
WIDTH = 128


def small_trunk() -> Trunk:
    names = "conv", "layer1", "layer2", "layer3"
    stages: dict[str, nn.Module] = {
        name: nn.Sequential(
            nn.Conv2d(before, after, 3, padding=1, bias=False),
            FusedBatchNorm2d(after),
            nn.ReLU(),
            nn.MaxPool2d(2, ceil_mode=True),
        )
        for name, before, after in zip(names, (3, *CHANNELS[:-1]), CHANNELS, strict=True)
    }
    return Trunk(stages, list(CHANNELS))


def small_embedding(height: int, width: int) -> nn.Module:
    """Keeps the layout of the last map, which tells characters apart, instead of averaging it."""
    return nn.Sequential(nn.Flatten(), nn.Linear(flat_width(height, width), WIDTH, bias=False))


def flat_width(height: int, width: int) -> int:
    return CHANNELS[-1] * -(-height // 16) * -(-width // 16)
