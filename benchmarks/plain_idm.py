"""IDM in plain PyTorch, built as its authors build it: the baseline of the step and the epoch.

The network is torchvision's ResNet with split-and-concatenate batch norm, under our state-dict keys.
"""

import copy
from collections import OrderedDict

import torch
import torchvision
from torch import nn
from torch.nn.functional import cross_entropy, normalize, one_hot


class SplitNorm(nn.Module):
    def __init__(self, norm, ways):
        super().__init__()
        for name in ("BN_S", "BN_T", "BN_mix")[:ways]:
            self.add_module(name, copy.deepcopy(norm))

    def forward(self, x):
        if not self.training:
            return self.BN_T(x)
        branches = list(self.children())
        parts = zip(branches, x.chunk(len(branches)), strict=True)
        return torch.cat([branch(rows) for branch, rows in parts])


def with_split_norms(module, ways):
    if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
        return SplitNorm(module, ways)
    for name, child in module.named_children():
        setattr(module, name, with_split_norms(child, ways))
    return module


def mix(module, x, from_halves=True):
    """The maps keep their dtype throughout. `module` holds the three linear layers."""
    pooled = torch.cat([x.detach().mean((2, 3)), x.detach().amax((2, 3))], 1)
    first, second = module.adaptiveFC1(pooled.to(module.adaptiveFC1.weight.dtype)).chunk(2)
    lam = module.adaptiveFC3(module.adaptiveFC2(first + second)).float().softmax(1)
    (source, target), weights = x.chunk(2), lam.to(x.dtype)[..., None, None, None]
    mixed = weights[:, 0] * source + weights[:, 1] * target
    return torch.cat([source, target, mixed] if from_halves else [x, mixed]), lam


class Network(nn.Module):
    """Mixes after the stem, as the paper does. `weights` is a file of torchvision's state dict."""

    def __init__(self, arch, classes, weights=None):
        super().__init__()
        resnet = torchvision.models.get_model(arch)
        if weights is not None:
            resnet.load_state_dict(torch.load(weights))
        last, width = resnet.layer4[0], resnet.fc.in_features
        (last.conv2 if hasattr(last, "conv3") else last.conv1).stride = (1, 1)
        last.downsample[0].stride = (1, 1)
        parts = list(resnet.named_children())
        self.conv = with_split_norms(nn.Sequential(OrderedDict(parts[:4])), 2)
        for name, layer in parts[4:8]:
            self.add_module(name, with_split_norms(layer, 3))
        sizes = {"adaptiveFC1": (128, 64), "adaptiveFC2": (64, 32), "adaptiveFC3": (32, 2)}
        self.idm1 = nn.ModuleDict({name: nn.Linear(*size) for name, size in sizes.items()})
        self.feat_bn = SplitNorm(nn.BatchNorm1d(width), 3)
        self.classifier = nn.Linear(width, classes, bias=False)

    def forward(self, x):
        x = self.conv(x)
        if self.training:
            x, lam = mix(self.idm1, x)
        pooled = self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3))
        if not self.training:
            return normalize(self.feat_bn(pooled))
        return self.classifier(self.feat_bn(pooled)), pooled, lam


def batch_hard(anchors, labels, candidates, candidate_labels, margin=0.3):
    """One matrix product chooses the pairs. Only their distances are differentiated."""
    with torch.no_grad(), torch.autocast(anchors.device.type, enabled=False):
        norms = torch.linalg.vector_norm(candidates, dim=1).square()
        ranking = torch.addmm(norms, anchors, candidates.T, alpha=-2)
        same = labels[:, None] == candidate_labels
        farthest = ranking.where(same, -torch.inf).argmax(1)
        nearest = ranking.where(~same, torch.inf).argmin(1)
    positive, negative = (
        (anchors - candidates[rows]).square().sum(1).clamp(min=1e-12).sqrt()
        for rows in (farthest, nearest)
    )
    return (positive - negative + margin).relu().mean()


def step_loss(outputs, labels, classes, memory):
    """The paper's loss. `memory` is an XBM, which is plain PyTorch in any case."""
    logits, features, lam = (output.float() for output in outputs)
    logits, real = logits[:, :classes], features[: len(labels)]
    memory.enqueue_dequeue(real, labels)
    triplets = batch_hard(real, labels, real, labels) + batch_hard(real, labels, *memory.get())

    weight, (of_source, of_target) = lam[:, :1].detach(), one_hot(labels, classes).chunk(2)
    mixed_labels = weight * of_source + (1 - weight) * of_target
    original = cross_entropy(logits[: len(labels)], labels, label_smoothing=0.1)
    bridge = cross_entropy(logits[len(labels) :], mixed_labels, label_smoothing=0.1)

    source, target, mixed = features.chunk(3)
    gaps = torch.stack([(mixed - source).norm(dim=1), (mixed - target).norm(dim=1)], 1)
    diversity = -lam.std(0, correction=0).sum()
    return 0.3 * original + 0.7 * bridge + triplets + 0.1 * (lam * gaps).sum(1).mean() + diversity
