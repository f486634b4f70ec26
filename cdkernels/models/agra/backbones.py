"""ResNets and the models of timm as AGRA's trunk. Landmarks come from a map of a quarter the size."""

from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from cdkernels._errors import InputError
from cdkernels.models.agra.trunks import Trunk, light_landmark_networks
from cdkernels.models.backbones import Weights

if TYPE_CHECKING:
    from cdkernels.models.timm_trunk import Probe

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


def backbone_trunk(arch: str, size: int, weights: Weights, local: bool) -> Trunk:
    if not arch.startswith("timm/"):
        from cdkernels.models.resnet import resnet_stages

        stages, widths = resnet_stages(arch, weights)
        networks = partial(light_landmark_networks, widths[1], LANDMARK_WIDTH)
        return Trunk(stages, widths[-1], networks, "layer1")
    from cdkernels.models.timm_trunk import probed_trunk

    model, probe = probed_trunk(arch.removeprefix("timm/"), (size, size), weights)
    side = -(-size // 4)
    if not local:
        return Trunk({"trunk": PooledAndEarly(model, None, 1, side)}, probe.width, list, "trunk")
    layer = _landmark_layer(arch, probe, side)
    channel_dim = probe.channel_dim(layer)
    networks = partial(light_landmark_networks, probe.shapes[layer][channel_dim], LANDMARK_WIDTH)
    return Trunk(
        {"trunk": PooledAndEarly(model, layer, channel_dim, side)}, probe.width, networks, "trunk"
    )
