"""A re-identification network around any trunk, with IDM after one of the trunk's stages."""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn
from torch.nn.functional import normalize

from cdkernels._errors import InputError
from cdkernels.nn.dsbn import FusedBatchNorm1d
from cdkernels.nn.dsbn.convert import convert_dsbn_idm
from cdkernels.nn.gather import GatherRows
from cdkernels.nn.idm import IDM


class ReidNetwork(nn.Module):
    """Trunk stages, pooling, a batch-norm neck and a classifier, under the authors' names.

    In training it returns (logits, pooled features), and with `mix_at` also lam; the first two then
    have [source; target; mixed] rows. In eval mode it returns the neck's output at unit length.
    Without `num_classes` there is no classifier, and training returns that too.
    `idm_channels` gives each stage's width where the network should hold IDM modules.
    """

    domains = 2  # in a training batch, where there is a classifier
    gives_logits = False  # whether eval mode returns (features, logits)

    def __init__(
        self,
        stages: Mapping[str, nn.Module],
        pool: nn.Module,
        width: int,
        num_classes: int | None,
        idm_channels: Sequence[int] = (),
        num_features: int = 0,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.stage_names = list(stages)
        self.mix_at: int | None = None
        for name, stage in stages.items():
            self.add_module(name, stage)
        self.gap, self.gather = pool, GatherRows()
        for index, channels in enumerate(idm_channels, start=1):
            self.add_module(f"idm{index}", IDM(channels))
        self.pooled_width, self.width = width, num_features or width
        self.feat = nn.Linear(width, num_features) if num_features else None
        self.feat_bn = FusedBatchNorm1d(self.width)
        self.drop = nn.Dropout(dropout)
        self.classifier = None
        if num_classes is not None:
            self.classifier = nn.Linear(self.width, num_classes, bias=False)
            nn.init.normal_(self.classifier.weight, std=0.001)
        if self.feat is not None:
            nn.init.kaiming_normal_(self.feat.weight, mode="fan_out")
            nn.init.zeros_(self.feat.bias)

    def check_stage(self, stage: int) -> None:
        if not 0 <= stage < len(self.stage_names):
            raise InputError(f"`stage`: expected 0..{len(self.stage_names) - 1}, got {stage}")

    def split_domains(self, mix_at: int | None) -> None:
        """Gives each domain its own batch norm, and the mixed rows theirs after stage `mix_at`."""
        self.mix_at = mix_at
        later = [] if mix_at is None else [*self.stage_names[mix_at + 1 :], "feat_bn"]
        convert_dsbn_idm(self, later)

    def unused_parameters(self) -> list[nn.Parameter]:
        """The authors' keys have an IDM module for every stage, of which at most one mixes."""
        used = None if self.mix_at is None else f"idm{self.mix_at + 1}"
        return [
            parameter
            for name, module in self.named_children()
            if isinstance(module, IDM) and name != used
            for parameter in module.parameters()
        ]

    def trunk_output(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        lam = None
        for index, name in enumerate(self.stage_names):
            x = getattr(self, name)(x)
            if self.training and index == self.mix_at:
                x, lam = getattr(self, f"idm{index + 1}")(x)
        return x, lam

    def forward(self, x: Tensor) -> Tensor | tuple[Tensor, ...]:
        x, lam = self.trunk_output(x)
        domains = 1 if self.classifier is None else self.domains + (lam is not None)
        pooled = self.gather(self.gap(x).flatten(1), domains)
        neck = self.feat_bn(pooled if self.feat is None else self.feat(pooled))
        if self.classifier is None or not (self.training or self.gives_logits):
            return normalize(neck.float())
        logits = self.classifier(self.drop(neck if self.feat is None else neck.relu()))
        if not self.training:
            return normalize(neck.float()), logits
        return (logits, pooled) if lam is None else (logits, pooled, self.gather(lam))
