"""Builds a re-identification network by name."""

from collections.abc import Mapping

from torch import Tensor, nn

import cdkernels
from cdkernels._errors import InputError
from cdkernels.models import small
from cdkernels.models.reid import ReidNetwork


def create(
    arch: str,
    num_classes: int,
    *,
    idm: bool = True,
    height: int = 32,
    width: int = 32,
    num_features: int = 0,
    dropout: float = 0.0,
    group_size: int | None = None,
    weights: Mapping[str, Tensor] | None = None,
) -> ReidNetwork:
    """A network with one batch norm for all domains; see `ReidNetwork.split_domains`.

    `arch` may carry the authors' `_idm` suffix. `weights` are the trunk's ImageNet weights.
    """
    arch = arch.removesuffix("_idm")
    pool: nn.Module = nn.AdaptiveAvgPool2d(1)
    if arch == "small":
        stages, widths = small.small_stages(), list(small.CHANNELS)
        pool = small.small_embedding(height, width)
    else:
        from cdkernels.models.resnet import RESNETS, resnet_stages  # torchvision is slow to import

        if arch not in RESNETS:
            raise InputError(f"--arch: expected small or one of {', '.join(RESNETS)}, got {arch!r}")
        stages, widths = resnet_stages(arch, weights)
    network = ReidNetwork(
        stages, pool, widths[-1], num_classes, widths if idm else (), num_features, dropout
    )
    for module in network.modules():
        if isinstance(module, cdkernels.FusedBatchNorm1d | cdkernels.FusedBatchNorm2d):
            module.group_size = group_size
        elif isinstance(module, nn.Linear) and arch != "small" and weights is None:
            nn.init.normal_(module.weight, std=0.001)
            if module.bias is not None:
                nn.init.zeros_(module.bias)
    return network
