"""Builds a re-identification network by name."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

import cdkernels
from cdkernels._errors import InputError
from cdkernels.models import small
from cdkernels.models.backbones import check_arch
from cdkernels.models.reid import ReidNetwork


def create(
    arch: str,
    num_classes: int | None,
    *,
    idm: bool = True,
    height: int = 32,
    width: int = 32,
    num_features: int = 0,
    dropout: float = 0.0,
    group_size: int | None = None,
    layer: str = "",
    channel_dim: int = 0,
    fit_size: bool = True,
    weights: Mapping[str, Tensor] | None = None,
) -> ReidNetwork:
    """A network with one batch norm for all domains; see `ReidNetwork.split_domains`.

    `arch` is small, a ResNet with or without the authors' `_idm` suffix, or timm/NAME, which mixes
    after `layer`. `weights` are the trunk's ImageNet weights.
    """
    arch = arch.removesuffix("_idm")
    check_arch(arch, ["small"])
    head: dict[str, Any] = {
        "num_classes": num_classes,
        "num_features": num_features,
        "dropout": dropout,
    }
    if layer and not arch.startswith("timm/"):
        raise InputError(f"`layer` is for timm/ networks; {arch} takes `stage`")
    # torchvision and timm are slow to import.
    if arch == "small":
        pool, mixable = small.small_embedding(height, width), small.CHANNELS * idm
        network = ReidNetwork(small.small_stages(), pool, small.WIDTH, idm_channels=mixable, **head)
    elif arch.startswith("timm/"):
        from cdkernels.models.timm_reid import TimmNetwork
        from cdkernels.models.timm_trunk import probed_trunk

        trunk, probe = probed_trunk(arch.removeprefix("timm/"), (height, width), weights, fit_size)
        network = TimmNetwork(trunk, probe, layer if idm else None, channel_dim, **head)
    else:
        from cdkernels.models.resnet import resnet_stages

        stages, widths = resnet_stages(arch, weights)
        network = ReidNetwork(
            stages, nn.AdaptiveAvgPool2d(1), widths[-1], idm_channels=widths * idm, **head
        )
    for module in network.modules():
        if isinstance(module, cdkernels.FusedBatchNorm1d | cdkernels.FusedBatchNorm2d):
            module.group_size = group_size
        elif isinstance(module, nn.Linear) and arch.startswith("resnet") and weights is None:
            nn.init.normal_(module.weight, std=0.001)
            if module.bias is not None:
                nn.init.zeros_(module.bias)
    return network
