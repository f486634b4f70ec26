"""Holds a fused model to its unfused twin."""

import copy
import random
import warnings

import torch
from torch import nn

import cdkernels
from support import assert_all_near, assert_near, gradients


def randomised(model):
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            for tensor in filter(torch.is_floating_point, module.state_dict().values()):
                tensor.uniform_(0.5, 1.5)
            if module.bias is not None:
                module.bias.data -= 1
    return model


def twins(model, **options):
    """The fused model, then an unfused copy."""
    plain = copy.deepcopy(randomised(model))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "cdkernels.fuse fused nothing")
        return cdkernels.fuse(model, **options), plain


def results(model, x, call=None, seed=0):
    """The output, every gradient and every buffer of one step."""
    random.seed(seed)
    torch.manual_seed(seed)
    model.zero_grad()
    x = x.clone().requires_grad_()
    out = (call or model)(x)
    if out.requires_grad:
        out.backward(torch.linspace(-1, 2, out.numel()).view(out.shape).to(out))
    grads = [grad.flatten() for grad in (x.grad, *gradients(model).values()) if grad is not None]
    joined = {"gradients": torch.cat(grads)} if grads else {}
    return {"out": out.detach(), **joined, **copy.deepcopy(dict(model.named_buffers()))}


def assert_same_function(fused, plain, x, tolerance=1e-4, seed=0):
    for training in (True, False):
        got, want = (results(model.train(training), x, seed=seed) for model in (fused, plain))
        assert got["out"].dtype == want["out"].dtype
        assert_all_near(got, want, tolerance)
    outputs = []
    for model in (fused, plain):
        random.seed(seed)
        with torch.no_grad():
            outputs.append(model(x.clone()))
    assert_near(*outputs, tolerance)
    assert outputs[0].is_contiguous() == outputs[1].is_contiguous()
    fused.train(), plain.train()


def nodes_behind(out):
    """Each node of the graph once, starting from the output's own."""
    nodes, waiting = {}, [out.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes[node] = None
            waiting += [following for following, _ in node.next_functions]
    return list(nodes)


def count_fused_calls(model, x):
    """The fused norms in the graph of one forward pass."""
    out = model(x)  # in torch 2.11, a Python node dies with its output
    return sum(node.name().lstrip("_").startswith("Normalize") for node in nodes_behind(out))
