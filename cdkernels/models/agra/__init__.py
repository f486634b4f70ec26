"""AGRA's network (Xie et al., ACM MM 2020), under the authors' state-dict keys."""

from typing import Any

import torch
from torch import Tensor, nn

from cdkernels.models.agra.backbones import face_trunk
from cdkernels.models.agra.trunks import LANDMARKS, NODE_WIDTH, tail
from cdkernels.models.backbones import Weights
from cdkernels.nn.banks import ClusterBank, GaussianBank, MeanBank
from cdkernels.nn.dsbn import FusedBatchNorm2d
from cdkernels.nn.gather import GatherRows
from cdkernels.nn.graph import GraphStack, xavier_linear
from cdkernels.ops.crop import crop_landmarks

WIDTH = (1 + LANDMARKS) * NODE_WIDTH


def _bank(kind: str, clusters: int, scalar_update: bool) -> nn.Module:
    if kind == "cluster":
        return ClusterBank(WIDTH, clusters, scalar_update=scalar_update)
    return {"mean": MeanBank, "gaussian": GaussianBank}[kind](WIDTH)


class AgraNetwork(nn.Module):
    """Called with images, landmark cells and their `domain`, it returns (feature, pred, loc_pred).

    `domain` is "source", "target", or "both" for [source; target]. Without `local` there are no
    landmarks, banks or graph, and loc_pred is None. For "both", prototypes are looked up with
    batch-normalised features, as the authors do, unless `raw_lookup` is set. `graph` holds the
    options of `GraphStack`. `size` and `weights` are for a ResNet or a model of timm.
    """

    SourceMean: Any
    TargetMean: Any
    landmark_stage = "layer2"  # a pickle of format 1 has none of its own

    def __init__(
        self,
        arch: str,
        num_classes: int = 7,
        *,
        local: bool = True,
        bank: str = "cluster",
        raw_lookup: bool = False,
        scalar_update: bool = False,
        size: int = 112,
        weights: Weights = None,
        last_stride: int = 1,
        **graph: Any,
    ) -> None:
        super().__init__()
        trunk = face_trunk(arch, size, weights, local, last_stride)
        self.landmark_stage = trunk.landmark_stage
        self.stage_names, self.local, self.raw_lookup = list(trunk.stages), local, raw_lookup
        self.width = WIDTH if local else NODE_WIDTH
        self.alternate = False
        for name, stage in trunk.stages.items():
            self.add_module(name, stage)
        self.output_layer = nn.Sequential(*tail(trunk.width), nn.AdaptiveAvgPool2d(1))
        self.gather = GatherRows()
        linear = xavier_linear if arch.startswith("ir") else nn.Linear
        if local:
            self.Crop_Net = nn.ModuleList(trunk.landmark_networks())
        self.fc = linear(self.width, num_classes)
        if local:
            self.loc_fc = linear(WIDTH - NODE_WIDTH, num_classes)
            self.GCN = GraphStack(NODE_WIDTH, 128, NODE_WIDTH, **graph)
            self.SourceMean, self.TargetMean = (
                _bank(bank, num_classes, scalar_update) for _ in "st"
            )
            self.SourceBN, self.TargetBN = nn.BatchNorm1d(WIDTH), nn.BatchNorm1d(WIDTH)

    def set_group_size(self, rows: int) -> None:
        """Normalises the convolutions in groups. Domains then alternate, so that each has both."""
        self.alternate = True
        for module in self.modules():
            if isinstance(module, FusedBatchNorm2d):
                module.group_size = rows

    def local_features(self, feature_map: Tensor, locations: Tensor) -> Tensor:
        patches = crop_landmarks(feature_map, locations).unbind(1)
        return torch.cat(
            [net(p).mean((2, 3)) for net, p in zip(self.Crop_Net, patches, strict=True)], 1
        )

    def features(self, x: Tensor, locations: Tensor) -> Tensor:
        """f: the whole face's 64 values, then each landmark's."""
        parts = []
        for name in self.stage_names:
            x = early = getattr(self, name)(x)
            if isinstance(early, tuple):  # a model of timm also gives one of its inner maps
                x, early = early[0], early[-1]
            if name == self.landmark_stage and self.local:
                parts.append(self.local_features(early, locations))
        return torch.cat([self.output_layer(x).flatten(1), *parts], 1).to(self.fc.weight.dtype)

    def _graph(self, source: Tensor, target: Tensor) -> tuple[Tensor, ...]:
        nodes = torch.cat([source, target], 1).unflatten(1, (-1, NODE_WIDTH))
        return self.GCN(nodes).flatten(1).chunk(2, 1)

    def _adapt(self, f: Tensor, domain: str) -> Tensor:
        if domain == "source":
            own = self.SourceBN(self.SourceMean(f) if self.training else f)
            return self._graph(own, self.TargetBN(self.TargetMean.sample(f)))[0]
        if domain == "target":
            return self._graph(self.SourceBN(self.SourceMean.sample(f)), self.TargetBN(f))[1]
        raw_s, raw_t = f.chunk(2)
        if self.training:
            self.SourceMean(raw_s)
            self.TargetMean(raw_t)
        s, t = self.SourceBN(raw_s), self.TargetBN(raw_t)
        # Prototypes pass through batch norm too, and so enter its running statistics.
        for_t = self.SourceBN(self.SourceMean.sample(raw_t if self.raw_lookup else t))
        for_s = self.TargetBN(self.TargetMean.sample(raw_s if self.raw_lookup else s))
        source, target = self._graph(torch.cat([s, for_t]), torch.cat([for_s, t]))
        return torch.cat([source[: len(s)], target[len(s) :]])

    def head(self, f: Tensor, domain: str) -> tuple[Tensor, Tensor, Tensor | None]:
        if not self.local:
            return f, self.fc(f), None
        feature = self._adapt(f, domain).contiguous()
        return feature, self.fc(feature), self.loc_fc(feature[:, NODE_WIDTH:])

    def forward(
        self, images: Tensor, locations: Tensor, domain: str = "target"
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        if domain not in ("source", "target", "both"):
            raise ValueError(f'domain: expected "source", "target" or "both", got {domain!r}')
        rows, parts = images.shape[0], 2 if domain == "both" else 1
        if rows % parts:
            raise ValueError(f"expected an even number of images, [source; target], got {rows}")
        if parts == 2 and self.alternate:
            order = torch.arange(rows, device=images.device).view(2, -1).T.flatten()
            f = self.features(images[order], locations[order]).unflatten(0, (-1, 2))
            f = f.transpose(0, 1).flatten(0, 1)
        else:
            f = self.features(images, locations)
        return self.head(self.gather(f, parts), domain)

    def unused_parameters(self) -> list[nn.Parameter]:
        """Those of the graph stages that are switched off."""
        if not self.local:
            return []
        skipped = ("Intra",) * (not self.GCN.intra) + ("Inter",) * (not self.GCN.inter)
        return [value for name, value in self.GCN.named_parameters() if name.startswith(skipped)]

    def rate_groups(self, head_factor: float = 10) -> list[tuple[nn.Module, Any]]:
        """The authors' parameter groups, each with the multiple of the base learning rate."""
        new = "output_layer", "fc", "loc_fc", "Crop_Net", "GCN", "SourceBN", "TargetBN"
        groups = dict.fromkeys(self.stage_names, 1) | dict.fromkeys(new, head_factor)
        return [(getattr(self, name), rate) for name, rate in groups.items() if hasattr(self, name)]


class OneDomain(nn.Module):
    """(features, logits) for faces of one domain."""

    def __init__(self, network: nn.Module, domain: str) -> None:
        super().__init__()
        self.network, self.domain = network, domain

    def forward(self, images: Tensor, landmarks: Tensor) -> tuple[Tensor, Tensor]:
        return self.network(images, landmarks, self.domain)[:2]
