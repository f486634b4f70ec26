"""A re-identification network around a model of timm, with IDM after a named layer."""

from typing import Any

import torch
from torch import Tensor, nn

from cdkernels._errors import InputError
from cdkernels.models.reid import ReidNetwork
from cdkernels.models.trunks.timm_models import Probe, run_on_blank_images
from cdkernels.nn.dsbn.convert import convert_dsbn, convert_dsbn_idm
from cdkernels.nn.idm import IDM


def _check_can_mix_after(layer: str, trunk: nn.Module, probe: Probe) -> None:
    """IDM adds rows to the layer's output. A trial with one more row finds a shortcut around it."""
    if not probe.gives_features(layer):
        offered = ", ".join(filter(probe.gives_features, probe.stages)) or "a stage"
        raise InputError(
            f"`layer`: expected a layer that gives a feature map or tokens, such as {offered}, "
            f"got {layer!r}"
        )
    mixing = trunk.get_submodule(layer)
    with mixing.register_forward_hook(lambda _, __, out: torch.cat([out, out[:1]])):
        try:
            run_on_blank_images(trunk, probe.size)
        except RuntimeError as error:
            raise InputError(
                f"`layer` {layer}: a shortcut passes around it, so the mixed rows have no partner; "
                "name a whole block"
            ) from error


class TimmNetwork(ReidNetwork):
    """`channel_dim` is that of the layer's output, or 0 to find it."""

    trunk: nn.Module
    idm1: IDM

    def __init__(
        self, trunk: nn.Module, probe: Probe, layer: str | None, channel_dim: int, **head: Any
    ) -> None:
        channels = []
        if layer is not None:
            _check_can_mix_after(layer, trunk, probe)
            channel_dim = channel_dim or probe.channel_dim(layer)
            channels = [probe.shapes[layer][channel_dim]]
        super().__init__(
            {"trunk": trunk}, nn.Identity(), probe.width, idm_channels=channels, **head
        )
        if layer is not None:
            self.idm1.channel_dim = channel_dim
        self.layer, self.order = layer, list(probe.shapes)
        self.lam: Tensor | None = None

    def _mix(self, _: nn.Module, __: Any, output: Tensor) -> Tensor:
        if self.training:
            output, self.lam = self.idm1(output)
        return output

    def split_domains(self, mix_at: int | None) -> None:
        if mix_at is None or self.layer is None:
            convert_dsbn(self)
            return
        self.mix_at = 0  # the trunk is the only stage
        self.trunk.get_submodule(self.layer).register_forward_hook(self._mix)
        for name in self.order[self.order.index(self.layer) + 1 : -1]:
            if isinstance(norm := self.trunk.get_submodule(name), nn.BatchNorm1d | nn.BatchNorm2d):
                holder = nn.Sequential(norm)
                convert_dsbn_idm(holder, [], idm=True)
                self.trunk.set_submodule(name, holder[0])
        convert_dsbn_idm(self, ["feat_bn"])

    def trunk_output(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        features = self.trunk(x)
        lam, self.lam = self.lam, None
        return features, lam
