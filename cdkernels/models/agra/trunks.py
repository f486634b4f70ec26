"""AGRA's convolutional trunks and landmark networks, under the authors' state-dict keys."""

import copy
import itertools
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor, nn

from cdkernels.models.trunks import Trunk
from cdkernels.nn.dsbn import FusedBatchNorm2d

LANDMARKS, NODE_WIDTH = 5, 64


def tail(width: int) -> list[nn.Module]:
    return [nn.Conv2d(width, NODE_WIDTH, 3, padding=1), nn.ReLU()]


def _layers(stages: Sequence[Sequence[nn.Module]]) -> dict[str, nn.Module]:
    return {f"layer{k}": nn.Sequential(*stage) for k, stage in enumerate(stages, start=1)}


def _conv(before: int, after: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    return nn.Conv2d(before, after, kernel, stride, kernel // 2, groups=groups, bias=False)


class IrUnit(nn.Module):
    def __init__(self, before: int, after: int, stride: int) -> None:
        super().__init__()
        self.stride, self.shortcut_layer = stride, None
        if before != after:
            self.shortcut_layer = nn.Sequential(
                _conv(before, after, 1, stride), FusedBatchNorm2d(after)
            )
        self.res_layer = nn.Sequential(
            FusedBatchNorm2d(before),
            _conv(before, after, 3),
            nn.PReLU(after),
            _conv(after, after, 3, stride),
            FusedBatchNorm2d(after),
        )

    def forward(self, x: Tensor) -> Tensor:
        if self.shortcut_layer is None:
            shortcut = x[..., :: self.stride, :: self.stride]
        else:
            shortcut = self.shortcut_layer(x)
        return self.res_layer(x) + shortcut


def _ir_units(before: int, after: int, count: int) -> list[nn.Module]:
    return [IrUnit(before, after, 2), *(IrUnit(after, after, 1) for _ in range(count - 1))]


def _ir(*counts: int) -> Trunk:
    stem = nn.Sequential(_conv(3, 64, 3), FusedBatchNorm2d(64), nn.PReLU(64))
    stages = list(map(_ir_units, (64, 64, 128, 256), (64, 128, 256, 512), counts))
    return Trunk({"input_layer": stem, **_layers(stages)}, [512])


class InvertedResidual(nn.Module):
    def __init__(self, before: int, after: int, stride: int, expansion: int) -> None:
        super().__init__()
        wide, self.adds = before * expansion, stride == 1 and before == after
        convolutions = [_conv(before, wide, 1)] if expansion > 1 else []
        convolutions.append(_conv(wide, wide, 3, stride, groups=wide))
        self.conv = nn.Sequential(
            *(nn.Sequential(conv, FusedBatchNorm2d(wide), nn.ReLU6()) for conv in convolutions),
            _conv(wide, after, 1),
            FusedBatchNorm2d(after),
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(x) + x if self.adds else self.conv(x)


def _inverted(before: int, *groups: tuple[int, int, int, int]) -> list[nn.Module]:
    """Each group is (expansion, width, blocks, the first block's stride)."""
    blocks: list[nn.Module] = []
    for expansion, after, count, stride in groups:
        for index in range(count):
            blocks.append(InvertedResidual(before, after, 1 if index else stride, expansion))
            before = after
    return blocks


def _mobilenet() -> Trunk:
    stages = [
        _inverted(3, (1, 64, 1, 1), (6, 64, 2, 2)),
        _inverted(64, (6, 128, 3, 2)),
        _inverted(128, (6, 256, 4, 2), (6, 256, 3, 1)),
        _inverted(256, (6, 512, 3, 2), (6, 512, 1, 1)),
    ]
    return Trunk(_layers(stages), [512])


def _plain(*widths: int, bias: bool = True) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for before, after in itertools.pairwise(widths):
        conv = nn.Conv2d(before, after, 3, padding=1, bias=bias)
        layers += [conv, FusedBatchNorm2d(after), nn.ReLU()]
    return layers


def _vgg() -> Trunk:
    widths = (3, 64, 64), (64, 128, 128), (128, 256, 256, 256), (256, *[512] * 6)
    return Trunk(_layers([[*_plain(*w), nn.MaxPool2d(2)] for w in widths]), [512])


def light_landmark_networks(before: int, width: int) -> list[nn.Module]:
    def network() -> nn.Module:
        layers = [_conv(before, width, 3, 2), FusedBatchNorm2d(width), nn.ReLU(), *tail(width)]
        names = ["0", "1", "relu", "2", "3"]  # stored keys do not count the first ReLU
        return nn.Sequential(OrderedDict(zip(names, layers, strict=True)))

    return [network() for _ in range(LANDMARKS)]


def _small() -> Trunk:
    """For images of about 32 x 32. Landmarks are cropped at half that size."""

    pool, block = partial(nn.MaxPool2d, 2, ceil_mode=True), partial(_plain, bias=False)
    stages = [
        block(3, 16),
        [pool(), *block(16, 32)],
        [pool(), *block(32, 64)],
        [pool(), *block(64, 128)],
    ]
    return Trunk(_layers(stages), [128])


TRUNKS: dict[str, Callable[[], Trunk]] = {
    "ir18": partial(_ir, 2, 2, 2, 2),
    "ir50": partial(_ir, 3, 4, 14, 3),
    "ir100": partial(_ir, 3, 13, 30, 3),
    "ir152": partial(_ir, 3, 8, 36, 3),
    "mobilenet": _mobilenet,
    "vgg": _vgg,
    "small": _small,
}


def own_landmark_networks(arch: str) -> list[nn.Module]:
    """For one of TRUNKS. They take patches of layer2's output."""
    if arch == "small":
        return light_landmark_networks(32, 32)
    if arch == "vgg":
        return [
            nn.Sequential(*_plain(128, 256, 256, 512, 512), *tail(512)) for _ in range(LANDMARKS)
        ]
    if arch == "mobilenet":
        shared = _inverted(128, (6, 256, 4, 2), (6, 512, 3, 2))
        return [nn.Sequential(*shared, *tail(512)) for _ in range(LANDMARKS)]
    first = nn.Sequential(*_ir_units(128, 256, 2), *_ir_units(256, 512, 2), *tail(512))
    return [copy.deepcopy(first) for _ in range(LANDMARKS)]
