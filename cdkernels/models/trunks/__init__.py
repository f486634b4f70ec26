"""The one dispatcher from the name of an architecture to its trunk."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from torch import nn

from cdkernels._errors import InputError, suggestion
from cdkernels.models.backbones import BACKBONES, RESNETS, Weights

if TYPE_CHECKING:
    from cdkernels.models.trunks.timm_models import Probe


class Trunk(NamedTuple):
    """A model of timm is one stage that also pools, and its `probe` describes its layers."""

    stages: dict[str, nn.Module]
    widths: list[int]  # the channels after each stage, or after the last alone
    probe: "Probe | None" = None


def build_trunk(
    arch: str,
    size: tuple[int, int],
    weights: Weights,
    own: Mapping[str, Callable[[], Trunk]],
    fit_size: bool = True,
    last_stride: int = 1,
) -> Trunk:
    """`own` has a method's own trunks. torchvision and timm are slow to import, so they wait."""
    if arch in own:
        return own[arch]()
    if arch in RESNETS:
        from cdkernels.models.trunks.resnet import resnet_stages

        return Trunk(*resnet_stages(arch, weights, last_stride))
    if arch.startswith("timm/"):
        from cdkernels.models.trunks.timm_models import probed_trunk

        model, probe = probed_trunk(arch.removeprefix("timm/"), size, weights, fit_size)
        return Trunk({"trunk": model}, [probe.width], probe)
    raise InputError(
        f"`arch`: expected {', '.join(own)}, {BACKBONES}, got {arch!r}"
        + suggestion(arch, [*own, *RESNETS])
    )
