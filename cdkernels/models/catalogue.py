"""Builds a re-identification network by name, or from the description in a checkpoint."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from cdkernels._errors import InputError
from cdkernels.models.backbones import RESNETS, Weights
from cdkernels.models.reid import ReidNetwork
from cdkernels.models.trunks import build_trunk, small
from cdkernels.nn.dsbn import FusedBatchNorm1d, FusedBatchNorm2d
from cdkernels.nn.pooling import GeneralizedMeanPooling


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
    last_stride: int = 1,
    weights: Mapping[str, Tensor] | None = None,
) -> ReidNetwork:
    """A network with one batch norm for all domains; see `ReidNetwork.split_domains`.

    `arch` is small, a ResNet with or without the authors' `_idm` suffix, or timm/NAME, which mixes
    after `layer`. `weights` are the trunk's ImageNet weights.
    """
    arch = arch.removesuffix("_idm")
    if layer and not arch.startswith("timm/"):
        raise InputError(f"`layer` is for timm/ networks; {arch} takes `stage`")
    is_small = arch == "small"
    pool = small.small_embedding(height, width) if is_small else nn.AdaptiveAvgPool2d(1)
    trunk = build_trunk(
        arch, (height, width), weights, {"small": small.small_trunk}, fit_size, last_stride
    )
    head: dict[str, Any] = {
        "num_classes": num_classes,
        "num_features": num_features,
        "dropout": dropout,
    }
    if trunk.probe is None:
        network = ReidNetwork(
            trunk.stages, pool, trunk.widths[-1], idm_channels=trunk.widths * idm, **head
        )
    else:
        from cdkernels.models.timm_reid import TimmNetwork

        mixing_layer = layer if idm else None
        network = TimmNetwork(trunk.stages["trunk"], trunk.probe, mixing_layer, channel_dim, **head)
    for module in network.modules():
        if isinstance(module, FusedBatchNorm1d | FusedBatchNorm2d):
            module.group_size = group_size
        elif isinstance(module, nn.Linear) and arch.startswith("resnet") and weights is None:
            nn.init.normal_(module.weight, std=0.001)
            if module.bias is not None:
                nn.init.zeros_(module.bias)
    return network


def idm_network(architecture: dict[str, Any]) -> ReidNetwork:
    """The untrained network that a checkpoint's `architecture` describes."""
    network = create(**architecture["create"])
    if architecture["dsbn"]:
        network.split_domains(architecture["mix_at"])
    return network


def contrast_network(architecture: dict[str, Any], weights: Weights = None) -> ReidNetwork:
    network = create(**architecture["create"], num_classes=None, idm=False, weights=weights)
    if architecture["pooling"] == "gem" and architecture["create"]["arch"] in RESNETS:
        network.gap = GeneralizedMeanPooling()
    network.feat_bn.bias.requires_grad_(False)
    return network


def supervised_network(architecture: dict[str, Any], weights: Weights = None) -> ReidNetwork:
    network = create(**architecture["create"], idm=False, weights=weights)
    network.domains, network.gives_logits = 1, "classes" in architecture
    network.feat_bn.bias.requires_grad_(False)
    return network
