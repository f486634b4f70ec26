import torch

from cdkernels.ops._samples import Arguments, Sample
from cdkernels.ops.mining import batch_hard_loss, hardest_pairs

BOTH = ("anchors", "candidates")


def _sample(
    name: str,
    n: int,
    m: int,
    width: int,
    classes: int = 5,
    label_step: int = 1,
    differentiable: tuple[str, ...] = BOTH,
    model_sized: bool = False,
    **loss: float,
) -> Sample:
    def build() -> Arguments:
        return {
            "anchors": torch.randn(n, width),
            "labels": torch.randint(classes, (n,)) * label_step,
            "candidates": torch.randn(m, width),
            "candidate_labels": torch.randint(classes, (m,)) * label_step,
        } | loss

    op = batch_hard_loss if loss else hardest_pairs
    return Sample(f"mining-{name}", op, build, BOTH, differentiable, model_sized=model_sized)


SAMPLES = [
    _sample("odd", 7, 139, 37),
    _sample("several-panels", 70, 67, 16, differentiable=("anchors",)),
    _sample("narrower-than-a-block", 40, 200, 32),
    _sample("one-wide", 3, 9, 1),
    _sample("missing-positives", 9, 6, 8, classes=12),
    _sample("no-negatives", 4, 10, 8, classes=1),
    _sample("labels-past-32-bits", 6, 30, 8, label_step=-(2**32)),
    _sample("empty-memory", 3, 0, 8),
    _sample("no-anchors", 0, 5, 8),
    _sample("memory", 128, 2000, 2048, classes=100, model_sized=True),
    _sample("loss", 9, 14, 8, classes=6, margin=0.25),
    _sample("loss-of-a-batch", 300, 300, 32, classes=30, model_sized=True, margin=-2.0),
]
