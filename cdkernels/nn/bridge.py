"""IDM's classification, bridge and diversity losses. No dense one-hot target is built."""

import torch
from torch import Tensor, nn

from cdkernels.ops._tensors import (
    accumulation_dtype,
    check_id_range,
    check_ids,
    check_shape,
    root,
    widened,
)


def _smoothed_losses(logits: Tensor, labels: Tensor, num_classes: int, epsilon: float) -> Tensor:
    """The smoothed cross-entropy of each row of logits [N, K] against each of its labels [N, L]."""
    classes = logits.shape[1]
    check_id_range("targets", labels, classes)
    log_probs = logits.log_softmax(1, dtype=accumulation_dtype(logits))
    labels = labels.long()
    safe = labels.clamp(0, classes - 1)
    picked = log_probs.gather(1, safe) * torch.where(safe == labels, 1, torch.nan)
    return -(1 - epsilon) * picked - epsilon / num_classes * log_probs.sum(1, keepdim=True)


class CrossEntropyLabelSmooth(nn.Module):
    """Cross-entropy with label smoothing, called with logits [N, K] and labels [N].

        loss = mean over rows of -sum over k of ((1 - epsilon) onehot[k] + epsilon / num_classes) log p[k]

    Args:
        num_classes: The divisor of the smoothing, usually K.
        epsilon: The smoothing.

    Raises:
        IndexError: A label is out of range. On a GPU the loss is NaN instead.

    Example:
        >>> import torch, cdkernels
        >>> cdkernels.CrossEntropyLabelSmooth(2)(torch.zeros(1, 2), torch.tensor([0]))
        tensor(0.6931)
    """

    def __init__(self, num_classes: int, epsilon: float = 0.1) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.epsilon = epsilon

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        check_shape("inputs", inputs, "N", "classes")
        check_ids("targets", targets, inputs.shape[0])
        return _smoothed_losses(inputs, targets[:, None], self.num_classes, self.epsilon).mean()


def _may_be_data_parallel(x: Tensor) -> bool:
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return x.is_cuda and torch.cuda.device_count() > 1 and not is_distributed


class BridgeProbLoss(nn.Module):
    """IDM's smoothed cross-entropy of the source and target rows, and of the mixed rows.

    Called with logits [3B, K], labels [2B] and the source's weights `lam` [B], it returns `(loss_ori,
    loss_bridge)`. A mixed row's label is lam onehot(source) + (1 - lam) onehot(target).

    Args:
        num_classes, epsilon: As in `CrossEntropyLabelSmooth`.
        groups: The number of DataParallel replicas, each of which adds its own [source; target; mixed].
            None is 1, unless the logits are on one of several GPUs outside `torch.distributed`.

    Raises:
        ValueError: The rows do not divide into groups and thirds, or `groups` is needed.

    Example:
        >>> import torch, cdkernels
        >>> criterion = cdkernels.BridgeProbLoss(2, groups=1)
        >>> criterion(torch.zeros(3, 2), torch.tensor([0, 1]), torch.tensor([0.5]))
        (tensor(0.6931), tensor(0.6931))
    """

    _knows_groups = True  # for pickles of version 0.2

    def __init__(self, num_classes: int, epsilon: float = 0.1, groups: int | None = None) -> None:
        super().__init__()
        if groups is not None and groups < 1:
            raise ValueError(f"groups: expected at least 1, got {groups}")
        self.num_classes = num_classes
        self.epsilon = epsilon
        self.groups, self._knows_groups = groups or 1, groups is not None

    def forward(self, inputs: Tensor, targets: Tensor, lam: Tensor) -> tuple[Tensor, Tensor]:
        if not self._knows_groups and _may_be_data_parallel(inputs):
            raise ValueError(
                "groups: several GPUs are visible, so the rows may be in DataParallel's order. Give the "
                "number of its devices as groups, or groups=1 for one [source; target; mixed] batch"
            )
        check_shape("inputs", inputs, "3B", "classes")
        if inputs.shape[0] % (3 * self.groups):
            raise ValueError(
                f"inputs: expected {self.groups} x [source; target; mixed] in equal parts, so a "
                f"multiple of {3 * self.groups} rows, got {inputs.shape[0]}"
            )
        pairs = inputs.shape[0] // 3
        check_ids("targets", targets, 2 * pairs)
        lam = lam.squeeze(1) if lam.dim() == 2 else lam
        check_shape("lam", lam, pairs)
        # Every row is scored against both labels of its pair: [group, domain, pair, label].
        both = targets.reshape(self.groups, 1, 2, -1).mT.expand(-1, 3, -1, -1).reshape(-1, 2)
        losses = _smoothed_losses(inputs, both, self.num_classes, self.epsilon)
        source, target, mixed = losses.view(self.groups, 3, -1, 2).unbind(1)
        original = (source[..., 0] + target[..., 1]).mean() / 2
        lam = lam.to(losses.dtype).reshape(self.groups, -1)
        return original, (lam * mixed[..., 0] + (1 - lam) * mixed[..., 1]).mean()


class BridgeFeatLoss(nn.Module):
    """IDM's loss on features, called with source, target and mixed features [B, D] and `lam` [B, 2].

        loss = mean over pairs of lam[0] |mixed - source| + lam[1] |mixed - target|

    It is 0 where nothing is mixed, so a large weight on it drives `lam` to 0 or 1.

    Example:
        >>> import torch, cdkernels
        >>> source, target, mixed = torch.tensor([[[0.0]], [[4.0]], [[1.0]]])
        >>> cdkernels.BridgeFeatLoss()(source, target, mixed, torch.tensor([[0.75, 0.25]]))
        tensor(1.5000)
    """

    def forward(self, feats_s: Tensor, feats_t: Tensor, feats_mixed: Tensor, lam: Tensor) -> Tensor:
        check_shape("feats_mixed", feats_mixed, "B", "D")
        check_shape("feats_s", feats_s, *feats_mixed.shape)
        check_shape("feats_t", feats_t, *feats_mixed.shape)
        check_shape("lam", lam, feats_mixed.shape[0], 2)
        difference = widened(feats_mixed)[:, None] - torch.stack([feats_s, feats_t], dim=1)
        return (lam * root(difference.square().sum(2))).sum(1).mean()


class DivLoss(nn.Module):
    """IDM's diversity loss, called with the mixing weights `lam` [B, 2].

        loss = -(std(lam[:, 0]) + std(lam[:, 1])),  with B as the variance's divisor

    Example:
        >>> import torch, cdkernels
        >>> cdkernels.DivLoss()(torch.tensor([[0.25, 0.75], [0.75, 0.25]]))
        tensor(-0.5000)
    """

    def forward(self, scores: Tensor) -> Tensor:
        check_shape("scores", scores, "B", 2)
        return -root(widened(scores).var(0, correction=0)).sum()
