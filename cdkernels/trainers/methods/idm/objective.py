import torch
from torch import Tensor

from cdkernels.nn.bridge import BridgeFeatLoss, BridgeProbLoss, CrossEntropyLabelSmooth, DivLoss
from cdkernels.nn.triplet import TripletLoss, TripletLossXBM
from cdkernels.nn.xbm import XBM


def step_losses(
    outputs: tuple[Tensor, ...],
    labels: Tensor,
    num_classes: int,
    margin: float,
    mu: tuple[float, float, float],
    memory: XBM | None,
) -> dict[str, Tensor]:
    """IDM's loss terms from (logits, features, lam), or a baseline's from (logits, features).

    Rows are [source; target; mixed]. Logit columns from `num_classes` on belong to no cluster in
    this epoch. The batch joins the memory before it is mined, so each anchor has a positive.
    """
    logits, features = outputs[0][:, :num_classes], outputs[1]
    real = features[: len(labels)]
    terms = {"triplet": TripletLoss(margin)(real, labels)}
    if memory is not None:
        memory.enqueue_dequeue(real, labels)
        terms["xbm"] = TripletLossXBM(margin)(real, labels, *memory.get())
    total = torch.stack(list(terms.values())).sum()
    if len(outputs) == 2:
        terms["ce"] = CrossEntropyLabelSmooth(num_classes)(logits, labels)
        return {"loss": total + terms["ce"], **terms}

    lam = outputs[2]
    source_weight = lam[:, 0].detach()
    bridge = BridgeProbLoss(num_classes, groups=1)
    terms["ce"], terms["bridge_prob"] = bridge(logits, labels, source_weight)
    terms["bridge_feat"] = BridgeFeatLoss()(*features.chunk(3), lam)
    terms["diversity"] = DivLoss()(lam)
    total = total + (1 - mu[0]) * terms["ce"] + mu[0] * terms["bridge_prob"]
    total = total + mu[1] * terms["bridge_feat"] + mu[2] * terms["diversity"]
    spread = source_weight.std(correction=0)
    return {"loss": total, **terms, "lam_mean": source_weight.mean(), "lam_std": spread}
