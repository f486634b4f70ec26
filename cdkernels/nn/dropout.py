import math
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from cdkernels._internals import KeepsWideBuffers, buffer_of
from cdkernels.ops._tensors import check_shape, widened
from cdkernels.ops.dropout import check_options, domain_guided_dropout


def _check_finite(scores: Tensor) -> None:
    if not scores.is_meta and not scores.isfinite().all():
        domain, neuron = (~scores.isfinite()).nonzero()[0].tolist()
        raise ValueError(
            f"scores: expected finite values, got {scores[domain, neuron]} (NaN or infinity) at "
            f"domain {domain}, neuron {neuron}"
        )


def _check_loaded_scores(_: nn.Module, state: dict[str, Any], prefix: str, *__: Any) -> None:
    if prefix + "scores" in state:
        _check_finite(state[prefix + "scores"])


def _normalized(scores: Tensor) -> Tensor:
    best = scores.amax(1, keepdim=True)
    if unscaled := (best[:, 0] <= 0).nonzero()[:, 0].tolist():
        warnings.warn(f"domains {unscaled} have no positive score, and stay unscaled", stacklevel=3)
    return torch.where(best > 0, scores / best * math.log(9), scores)


class DomainGuidedDropout(KeepsWideBuffers):
    """Domain Guided Dropout (Xiao et al., CVPR 2016), which keeps the neurons that serve each domain.

    It is called `(x, domains)`. x is [N, C], or a map [N, C, ...] that is masked per channel. `domains`
    is one id per row, or one int.

    Args:
        scores: [domains, C], from `impact_scores`.
        mode: "deterministic" keeps the neurons with a positive score. "stochastic" keeps each with
            probability p = sigmoid(score / temperature) in training, and multiplies by p in eval mode.
        temperature: As in that formula.
        normalize: Scale each domain's scores so that its best neuron has p = 0.9 at temperature 1.
        convention: "paper", or "code" for the authors' Caffe layer. That scales by C over the expected
            number of kept neurons, and its stochastic mode is the identity in eval mode.

    Raises:
        ValueError: A score is not finite, or an option is unknown.
        IndexError: A domain is out of range. On a GPU its row is NaN instead.

    Example:
        >>> import torch, cdkernels
        >>> dropout = cdkernels.DomainGuidedDropout([[1.0, -1.0], [-1.0, 1.0]])
        >>> dropout(torch.ones(2, 2), torch.tensor([0, 1])).tolist()
        [[1.0, 0.0], [0.0, 1.0]]
    """

    scores: Tensor  # in 16 bits, a small positive score would round to 0 and change the mask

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
        self.register_load_state_dict_pre_hook(_check_loaded_scores)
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

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.temperature, dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        self.temperature = float(state)

    def extra_repr(self) -> str:
        return f"{list(self.scores.shape)}, {self.mode}, T={self.temperature}, {self.convention}"
