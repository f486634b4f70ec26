import torch

from cdkernels.ops._samples import Arguments, Sample
from cdkernels.ops.impact import sample_impact_scores


def _sample(
    name: str, n: int, width: int, classes: int, gain: float = 1.0, model_sized: bool = False
) -> Sample:
    def build() -> Arguments:
        # Columns of many sizes reach every length of series, and the log-sum-exp beyond them.
        weight = torch.randn(classes, width) * torch.logspace(-3, 0, width) * gain
        features, labels = (torch.randn(n, width) + 0.5).relu(), torch.randint(classes, (n,))
        return {
            "features": features,
            "weight": weight,
            "bias": torch.randn(classes),
            "labels": labels,
        }

    return Sample(
        f"impact-{name}", sample_impact_scores, build, ("features",), model_sized=model_sized
    )


SAMPLES = [
    _sample("odd", 5, 19, 37),
    _sample("several-tiles", 13, 67, 70),
    _sample("large-logits", 4, 16, 9, gain=30),
    _sample("one-class", 3, 5, 1),
    _sample("empty", 0, 4, 3),
    _sample("paper", 24, 256, 2629, gain=0.3, model_sized=True),
]
