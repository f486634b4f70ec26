"""Any trunk as AGRA's. A backbone's landmarks come from a map of a quarter of the image's size."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor, nn

from cdkernels._errors import InputError
from cdkernels.models.agra.trunks import TRUNKS, light_landmark_networks, own_landmark_networks
from cdkernels.models.backbones import Weights
from cdkernels.models.trunks import build_trunk

if TYPE_CHECKING:
    from cdkernels.models.trunks.timm_models import Probe

LANDMARK_WIDTH = 128


class PooledAndEarly(nn.Module):
    """A model's pooled features as a 1 x 1 map, and one of its layers' maps as [N, C, side, side]."""

    def __init__(self, model: nn.Module, layer: str | None, channel_dim: int, side: int) -> None:
        super().__init__()
        self.model, self.channel_dim, self.side = model, channel_dim, side
        self._kept: list[Tensor] = []
        if layer is not None:
            model.get_submodule(layer).register_forward_hook(self._keep)

    def _keep(self, _: nn.Module, __: Any, output: Tensor) -> None:
        self._kept.append(output.clone())  # a later layer may work in place

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        pooled = self.model(x)[..., None, None]
        if not self._kept:
            return (pooled,)
        early = self._kept.pop().movedim(self.channel_dim, 1)
        if early.shape[2:] != (self.side, self.side):  # convolutions without padding
            early = nn.functional.interpolate(early, (self.side, self.side), mode="bilinear")
        return pooled, early


def _landmark_layer(arch: str, probe: "Probe", side: int) -> str:
    def side_of(layer: str) -> int:
        return probe.shapes[layer][2]  # a side in either layout, since the image is square

    maps = [
        name for name in probe.stages if probe.gives_features(name) and len(probe.shapes[name]) == 4
    ]
    if near := [name for name in maps if 0.7 * side <= side_of(name) <= 1.3 * side]:
        return near[-1]
    raise InputError(
        f"{arch} has no feature map of a quarter of the image's size to crop landmarks from, as with "
        "any model of tokens; set `local=False`"
    )


class FaceTrunk(NamedTuple):
    """Landmarks are cropped from the output of `landmark_stage`, or from the last of its outputs."""

    stages: dict[str, nn.Module]
    width: int
    landmark_stage: str
    landmark_networks: Callable[[], list[nn.Module]]


def face_trunk(arch: str, size: int, weights: Weights, local: bool, last_stride: int) -> FaceTrunk:
    stages, widths, probe = build_trunk(
        arch, (size, size), weights, TRUNKS, last_stride=last_stride
    )
    if arch in TRUNKS:
        return FaceTrunk(stages, widths[-1], "layer2", partial(own_landmark_networks, arch))
    if probe is None:
        networks = partial(light_landmark_networks, widths[1], LANDMARK_WIDTH)
        return FaceTrunk(stages, widths[-1], "layer1", networks)
    side = -(-size // 4)
    layer = _landmark_layer(arch, probe, side) if local else ""
    channel_dim = probe.channel_dim(layer) if local else 1
    networks = partial(light_landmark_networks, probe.shapes[layer][channel_dim], LANDMARK_WIDTH)
    model = PooledAndEarly(stages["trunk"], layer or None, channel_dim, side)
    return FaceTrunk({"trunk": model}, probe.width, "trunk", networks)
