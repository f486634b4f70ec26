import torch

from cdkernels.ops._samples import Arguments, Sample
from cdkernels.ops.idm import idm_mix

# Channels, height and width where ResNet-50 can mix a 256 x 128 image.
RESNET_STAGES = [(64, 64, 32), (256, 64, 32), (512, 32, 16), (1024, 16, 8), (2048, 16, 8)]
GATE = ("w1", "b1", "w2", "b2", "w3", "b3")


def _sample(
    name: str,
    *shape: int,
    shift: float = 0.0,
    differentiable: tuple[str, ...] = ("x", *GATE),
    model_sized: bool = False,
) -> Sample:
    def build() -> Arguments:
        c = shape[1]
        arguments = {"x": torch.randn(shape) + shift}
        for layer, (rows, columns) in enumerate([(c, 2 * c), (c // 2, c), (2, c // 2)], start=1):
            arguments[f"w{layer}"] = torch.randn(rows, columns) / (4 * max(columns, 1)) ** 0.5
            arguments[f"b{layer}"] = torch.randn(rows) / 4
        return arguments

    return Sample(f"idm-{name}", idm_mix, build, ("x",), differentiable, model_sized=model_sized)


SAMPLES = [
    _sample("odd", 6, 19, 7, 5),
    _sample("one-pair", 2, 16, 4, 4),
    _sample("one-position", 10, 7, 1, 1),
    _sample("one-channel", 4, 1, 3, 3),
    _sample("negative", 4, 5, 3, 3, shift=-6.0),
    _sample("several-tiles", 4, 21, 37, 31),
    _sample("wide", 2, 150, 2, 3),
    _sample("frozen-input", 4, 8, 3, 6, differentiable=GATE),
    _sample("empty", 0, 8, 3, 3),
    *(_sample(f"stage{i}", 4, *shape, model_sized=True) for i, shape in enumerate(RESNET_STAGES)),
]
