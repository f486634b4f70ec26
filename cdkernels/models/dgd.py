"""The network of Xiao et al. (CVPR 2016), and its head on any other trunk."""

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from cdkernels._errors import InputError
from cdkernels.models.backbones import Weights
from cdkernels.models.trunks import Trunk, build_trunk, small
from cdkernels.nn.dropout import DomainGuidedDropout
from cdkernels.nn.dsbn import FusedBatchNorm1d, FusedBatchNorm2d
from cdkernels.nn.gather import GatherRows

EMBEDDING = 256


class Branches(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([branch(x) for branch in self], dim=1)


def _convolutions(before: int, width: int, *kernels: int, stride: int = 1) -> nn.Sequential:
    """Convolution, batch norm and ReLU for each kernel size. The last one has the stride.

    Stored keys number the convolutions and norms alone.
    """
    layers: dict[str, nn.Module] = {}
    for index, kernel in enumerate(kernels):
        step = stride if index == len(kernels) - 1 else 1
        inputs = width if index else before
        layers[str(2 * index)] = nn.Conv2d(inputs, width, kernel, step, kernel // 2)
        layers[str(2 * index + 1)] = FusedBatchNorm2d(width)
        layers[f"relu{index}"] = nn.ReLU()
    return nn.Sequential(OrderedDict(layers))


def _inception_trunk() -> Trunk:
    layers, channels = [_convolutions(3, 32, 3, 3, 3), nn.MaxPool2d(2, ceil_mode=True)], 32
    for width, padding in ((64, 0), (128, 0), (256, (0, 1))):
        deep = [_convolutions(channels, width, *kernels) for kernels in ((1,), (1, 3), (1, 3, 3))]
        pooled = nn.Sequential(nn.AvgPool2d(3, 1, 1), _convolutions(channels, width, 1))
        halving = [_convolutions(4 * width, width, *k, stride=2) for k in ((1, 3), (1, 3, 3))]
        layers += [
            Branches([*deep, pooled]),
            Branches([*halving, nn.MaxPool2d(3, 2, padding, ceil_mode=True)]),
        ]
        channels = 6 * width
    return Trunk({str(index): layer for index, layer in enumerate(layers)}, [channels])


OWN_TRUNKS = {"small": small.small_trunk, "inception": _inception_trunk}


def _flat_trunk(
    arch: str, size: tuple[int, int], weights: Weights, last_stride: int
) -> tuple[nn.Module, int]:
    """A module from images to [N, width], and that width."""
    stages, widths, probe = build_trunk(arch, size, weights, OWN_TRUNKS, last_stride=last_stride)
    if probe is not None:
        return stages["trunk"], widths[-1]
    if arch == "small":
        return nn.Sequential(*stages.values(), nn.Flatten()), small.flat_width(*size)
    pooling = {"gap": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten()}
    return nn.Sequential(OrderedDict(stages | pooling)), widths[-1]


class DgdNetwork(nn.Module):
    """Trunk, fc7, batch norm, ReLU, dropout and the classifier fc8.

    In training it takes images and their domains and returns logits. In eval mode it returns the
    retrieval feature: fc7's normalised output, before the ReLU.
    """

    def __init__(
        self,
        arch: str,
        num_classes: int,
        height: int,
        width: int,
        unit_features: bool,
        weights: Weights = None,
        last_stride: int = 1,
    ) -> None:
        super().__init__()
        self.unit_features = unit_features
        self.trunk, channels = _flat_trunk(arch, (height, width), weights, last_stride)
        self.gather = GatherRows()
        self.fc7 = nn.Linear(channels, EMBEDDING, bias=arch == "inception")
        self.fc7_bn = FusedBatchNorm1d(EMBEDDING)
        self.dropout: nn.Module = nn.Dropout(0.5)
        for module in self.modules():
            if isinstance(module, nn.Conv2d | nn.Linear) and arch == "inception":
                nn.init.kaiming_uniform_(module.weight, nonlinearity="linear")
                assert module.bias is not None
                nn.init.constant_(module.bias, 0.2 if isinstance(module, nn.Conv2d) else 0)
        self.fc8 = new_classifier(num_classes)

    def set_group_sizes(self, convolutions: int | None, embedding: int | None) -> None:
        for module in self.trunk.modules():
            if isinstance(module, FusedBatchNorm2d):
                module.group_size = convolutions
        self.fc7_bn.group_size = embedding

    def embed(self, images: Tensor) -> Tensor:
        return self.fc7_bn(self.fc7(self.gather(self.trunk(images))))

    def drop(self, g: Tensor, domains: Tensor | int | None) -> Tensor:
        guided = isinstance(self.dropout, DomainGuidedDropout)
        return self.dropout(g, domains) if guided else self.dropout(g)

    def forward(self, images: Tensor, domains: Tensor | int | None = None) -> Tensor:
        """In eval mode, `domains` asks for the paper's masked feature instead."""
        feature = self.embed(images)
        if self.training:
            return self.fc8(self.drop(feature.relu(), domains))
        feature = (feature if domains is None else self.drop(feature.relu(), domains)).float()
        return nn.functional.normalize(feature) if self.unit_features else feature


def new_classifier(num_classes: int) -> nn.Linear:
    classifier = nn.Linear(EMBEDDING, num_classes)
    nn.init.normal_(classifier.weight, std=0.001)
    nn.init.zeros_(classifier.bias)
    return classifier


def dgd_network(architecture: dict[str, Any]) -> DgdNetwork:
    """The untrained network that a checkpoint's `architecture` describes."""
    if not architecture:
        raise InputError(
            "this checkpoint holds a classifier for impact scores, not a whole network"
        )
    network = DgdNetwork(**architecture["create"])
    if guided := architecture["guided"]:
        scores = torch.zeros(guided["domains"], network.fc7.out_features)
        network.dropout = DomainGuidedDropout(
            scores, guided["mode"], convention=guided["convention"]
        )
    return network
