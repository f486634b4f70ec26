"""One small call of each layer, as users make it. Shapes are tiny, so the host's work is all of it."""

import torch

import cdkernels


def _step(layer, *inputs):
    """Forward and backward, down to fresh `.grad` attributes."""
    leaves = [x for x in (*inputs, *layer.parameters()) if x.requires_grad]
    outputs = layer(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    upstream = [torch.ones_like(output) for output in outputs]

    def call():
        for leaf in leaves:
            leaf.grad = None
        torch.autograd.backward(layer(*inputs), upstream)

    return call


def _inference(layer, x):
    layer.eval()
    return torch.no_grad()(lambda: layer(x))


def _maps(rows=6):
    return torch.randn(rows, 8, 2, 2, requires_grad=True)


def _vectors(rows):
    return torch.randn(rows, 32, requires_grad=True)


def _ids(rows):
    return torch.arange(rows) % 2


class _Crop(torch.nn.Module):
    forward = staticmethod(cdkernels.crop_landmarks)


def _impact():
    weight = torch.randn(4, 32)
    arguments = torch.randn(8, 32), weight, torch.randn(4), _ids(8)
    return lambda: cdkernels.functional.sample_impact_scores(*arguments)


BUILDERS = {
    "DSBN": lambda: _step(cdkernels.DSBN2d_idm(8, relu=True), _maps(), _maps()),
    "FusedBatchNorm": lambda: _step(cdkernels.FusedBatchNorm2d(8, relu=True), _maps()),
    "FusedBatchNorm, large": lambda: _step(cdkernels.FusedBatchNorm2d(8, relu=True), _maps(600)),
    "FusedBatchNorm, eval": lambda: _inference(cdkernels.FusedBatchNorm2d(8, relu=True), _maps()),
    "dropout": lambda: _step(
        cdkernels.DomainGuidedDropout(torch.randn(2, 32), "stochastic"), _vectors(8), _ids(8)
    ),
    "IDM": lambda: _step(cdkernels.IDM(8), _maps(4)),
    "mining": lambda: _step(
        cdkernels.TripletLossXBM(), _vectors(8), _ids(8), torch.randn(16, 32), _ids(16)
    ),
    "graph": lambda: _step(cdkernels.GraphStack(), torch.randn(2, 12, 64, requires_grad=True)),
    "crop": lambda: _step(_Crop(), _maps(), torch.ones(6, 5, 2, dtype=torch.int64)),
    "impact": _impact,
}
