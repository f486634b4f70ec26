import math
import warnings
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from cdkernels._internals import buffer_of
from cdkernels.ops._tensors import check_shape, widened
from cdkernels.ops.dropout import check_options, domain_guided_dropout


def _check_finite(scores: Tensor) -> None:
    if not scores.is_meta and not scores.isfinite().all():
        domain, neuron = (~scores.isfinite()).nonzero()[0].tolist()
        raise ValueError(
            f"scores: expected finite values, got {scores[domain, neuron]} (NaN or infinity) at "
            f"domain {domain}, neuron {neuron}"
        )


def _normalized(scores: Tensor) -> Tensor:
    best = scores.amax(1, keepdim=True)
    if unscaled := (best[:, 0] <= 0).nonzero()[:, 0].tolist():
        warnings.warn(f"domains {unscaled} have no positive score, and stay unscaled", stacklevel=3)
    return torch.where(best > 0, scores / best * math.log(9), scores)


class DomainGuidedDropout(nn.Module):
    """Domain Guided Dropout (Xiao et al., CVPR 2016), called `(x, domains)`.

    x is [N, C] or a map [N, C, ...] masked per channel; `domains` is one id per row, or one int.
    `scores` is [domains, C], from `impact_scores`. The deterministic mode keeps the neurons with a
    positive score. The stochastic mode keeps each with probability p = sigmoid(score /
    temperature) in training, and multiplies by p in eval mode.

    `normalize` scales each domain's scores so that its best neuron has p = 0.9 at temperature 1.
    `convention="code"` is the authors' Caffe layer: it scales by C over the expected number of
    kept neurons, and its stochastic mode is the identity in eval mode.
    """

    scores: Tensor

    def __init__(
        self,
        scores: Any,
        mode: str = "deterministic",
        temperature: float = 1.0,
        *,
        normalize: bool = False,
        convention: str = "paper",
    ) -> None:
        super().__init__()
        check_options(mode, temperature, convention)
        table = widened(torch.as_tensor(scores).detach()).clone()
        check_shape("scores", table, "domains", "C")
        _check_finite(table)
        self.register_buffer("scores", _normalized(table) if normalize else table)
        self.mode, self.temperature, self.convention = mode, float(temperature), convention

    def forward(self, x: Tensor, domains: Tensor | int) -> Tensor:
        return domain_guided_dropout(
            x,
            buffer_of(self, "scores"),
            domains,
            self.mode,
            self.temperature,
            convention=self.convention,
            training=self.training,
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # In 16 bits a small positive score would round to 0 and change the mask.
        before = self.scores
        super()._apply(fn, recurse)
        if self.scores.itemsize < 4:
            self.scores = before.to(self.scores.device)
        return self

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        if prefix + "scores" in state:
            _check_finite(state[prefix + "scores"])
        super()._load_from_state_dict(state, prefix, *args)

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.temperature, dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        self.temperature = float(state)

    def extra_repr(self) -> str:
        return f"{list(self.scores.shape)}, {self.mode}, T={self.temperature}, {self.convention}"
