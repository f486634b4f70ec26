from typing import Any

import torch
from torch import Tensor

from cdkernels.ops._samples import Arguments, Sample
from cdkernels.ops._seeds import philox_uniform
from cdkernels.ops.dropout import MASKS, domain_guided_dropout, reference


def _oracle(
    x: Tensor,
    scores: Tensor,
    domains: Tensor | int,
    mode: str,
    temperature: float,
    convention: str,
    training: bool,
    seed: Tensor,
) -> Tensor:
    mask, rescale = MASKS[mode, convention, training]
    draws = philox_uniform(seed, *x.shape[:2])
    return reference.guided_dropout(x, scores, domains, mask, temperature, rescale, draws)


def _sample(name: str, *shape: int, model_sized: bool = False, **options: Any) -> Sample:
    options = {
        "mode": "stochastic",
        "temperature": 0.75,
        "convention": "paper",
        "training": True,
    } | options

    def build() -> Arguments:
        scores = torch.randn(3, shape[1])
        scores[2], scores[0, 0] = -scores[2].abs(), 0
        domains, seed = torch.arange(shape[0]) % 3, torch.tensor(-0x1234_5678_9ABC_DEF1)
        return {
            "x": torch.randn(shape),
            "scores": scores,
            "domains": domains,
            "seed": seed,
        } | options

    draws = options["mode"] == "stochastic" and options["training"]
    return Sample(
        f"dropout-{name}",
        domain_guided_dropout,
        build,
        ("x",),
        ("x",),
        _oracle if draws else None,
        model_sized,
    )


SAMPLES = [
    _sample("maps", 5, 19, 3, 7, convention="code"),
    _sample("vectors", 7, 83),
    _sample("several-tiles", 3, 1100, convention="code"),
    _sample("large-maps", 2, 5, 23, 29, domains=1),
    _sample("sequences", 4, 6, 5),
    _sample("deterministic", 6, 37, mode="deterministic"),
    _sample(
        "deterministic-code", 6, 18, 2, 2, mode="deterministic", convention="code", training=False
    ),
    _sample("expectation", 6, 37, training=False),
    _sample("identity", 3, 9, training=False, convention="code"),
    _sample("empty", 0, 8),
    _sample("embedding", 64, 256, convention="code", model_sized=True),
    _sample("wide", 512, 2048, model_sized=True),
    _sample(
        "wide-deterministic",
        64,
        2048,
        mode="deterministic",
        convention="code",
        domains=1,
        model_sized=True,
    ),
    _sample("wide-expectation", 8, 512, 16, 8, training=False, model_sized=True),
]
