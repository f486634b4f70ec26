"""The modules that are recognised instead of traced."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from cdkernels.nn.dsbn import DOMAIN_NAMES, is_plain_norm_class, timm_activation
from cdkernels.nn.fusion import runtime
from cdkernels.nn.fusion.report import BARE, Outcome, pattern_name

# A forward that names anything else might do what a probe does not show.
_SPLITTING_WORDS = {"training", "size", "shape", "len", "int", "AssertionError", "contiguous"}
_SPLITTING_WORDS |= {"torch", "split", "chunk", "cat", *DOMAIN_NAMES}


def has_domain_branches(module: nn.Module) -> bool:
    names = tuple(name for name, _ in module.named_children())
    return sorted(names) in (sorted(DOMAIN_NAMES[:2]), sorted(DOMAIN_NAMES))


def sequence(module: Any) -> Outcome:
    outcome, layers = Outcome(reason=BARE), list(module)
    for index, layer in enumerate(layers):
        if not runtime.is_norm_class(type(layer)):
            continue
        later = [type(other) for other in layers[index + 1 :] if type(other) is not nn.Identity]
        if later[:1] == [nn.ReLU]:
            outcome.forward = runtime.sequence_forward
            outcome.fused[layer] = pattern_name(relu=True)
            if runtime.relu_after(layers, index) is None:
                outcome.suspend(layer)
    return outcome


def timm_norm(module: Any) -> Outcome:
    if (type(module.drop), type(module.act)) != (nn.Identity, nn.ReLU):
        return Outcome(skipped={module: "it has a dropout, or its activation is no ReLU"})
    outcome = Outcome(runtime.timm_forward, {module: pattern_name(relu=True)})
    return outcome if timm_activation(module) is nn.ReLU else outcome.suspended()


def _probe(module: nn.Module, base: Any, training: bool, rows: int) -> bool:
    """Runs the class's forward on fresh float64 branches, beside what a DSBN should do."""
    generator, probe = torch.Generator().manual_seed(0), base.__new__(base)
    nn.Module.__init__(probe)
    is_1d = isinstance(module.BN_T, nn.BatchNorm1d)
    for name in filter(module.__dir__().__contains__, DOMAIN_NAMES):
        branch = (nn.BatchNorm1d if is_1d else nn.BatchNorm2d)(3, device="cpu", dtype=torch.float64)
        for tensor in filter(Tensor.is_floating_point, branch.state_dict().values()):
            tensor.uniform_(0.5, 2, generator=generator)
        probe.add_module(name, branch)
    twin = copy.deepcopy(nn.ModuleDict(probe.train(training).named_children()))
    shape = (rows, 3) if is_1d else (rows, 3, 2, 2)
    x = torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")
    branches = list(twin.values()) if training else [twin["BN_T"]]
    want = torch.cat(
        [norm(part) for norm, part in zip(branches, x.chunk(len(branches)), strict=True)]
    )
    try:
        got = base.forward(probe, x)
        torch.testing.assert_close((got, probe.state_dict()), (want, twin.state_dict()))
    except (AssertionError, RuntimeError, TypeError, ValueError):
        return False
    return True


def authors_dsbn(module: nn.Module, base: Any) -> Outcome:
    """It splits its batch by arithmetic on the size, which the tracer does not follow."""
    code = getattr(base.forward, "__code__", None)
    # pytest rewrites the authors' `assert`, with names of its own.
    words = {word for word in getattr(code, "co_names", ()) if word[0] not in "@_"}
    is_simple = code is not None and code.co_argcount == 2 and not code.co_freevars
    is_simple = is_simple and words <= _SPLITTING_WORDS
    is_simple = is_simple and all(is_plain_norm_class(type(child)) for child in module.children())
    trials = [(True, 6), (True, 48), (False, 1), (False, 6)]
    with torch.no_grad():
        if not (is_simple and all(_probe(module, base, *trial) for trial in trials)):
            return Outcome(skipped={module: "it has a DSBN's children, but may not act like one"})
    return Outcome(runtime.probed_forward, {module: pattern_name()})
