"""Recognises layers by the function that their call would run. A patched one is unknown."""

import copy
import functools
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional

from cdkernels._internals import child_of, is_called_plainly, norm_state
from cdkernels.nn.dsbn import _DSBN, DOMAIN_NAMES, _NormLayer
from cdkernels.nn.fusion.inference import Fixed
from cdkernels.nn.fusion.pending import Training
from cdkernels.ops._activations import GELU, HARDSWISH, LEAKY_RELU, PRELU, RELU, RELU6, SILU

ACTIVATIONS = "ReLU", "Hardtanh", "LeakyReLU", "PReLU", "SiLU", "Hardswish", "GELU"
NORMS = "norm", "synced norm", "frozen norm", "timm norm", "frozen timm norm", "own norm"
# By the module and the class in which a forward is written. Importing timm would take seconds.
_KINDS = {
    "torch.nn.modules.conv": {"Conv2d": "convolution"},
    "torch.nn.modules.container": {"Sequential": "sequence"},
    "torch.nn.modules.pooling": {"AvgPool2d": "pool", "MaxPool2d": "max pool"},
    "torch.nn.modules.linear": {"Identity": "identity", "Linear": "linear"},
    "torch.nn.modules.dropout": {"Dropout": "dropout", "Dropout2d": "dropout"},
    "torch.nn.modules.batchnorm": {"_BatchNorm": "norm", "SyncBatchNorm": "synced norm"},
    "torch.nn.modules.normalization": {"LayerNorm": "layer norm"},
    "timm.layers.norm": {"LayerNorm": "layer norm"},
    "torch.nn.modules.activation": {name: name for name in ACTIVATIONS},
    "torchvision.ops.misc": {"FrozenBatchNorm2d": "frozen norm"},
    "timm.layers.activations": {"GELU": "GELU"},
    "timm.layers.norm_act": {
        "BatchNormAct2d": "timm norm",
        "FrozenBatchNormAct2d": "frozen timm norm",
    },
    "cdkernels.nn.fusion.install": {"_subclass": "fused"},
    "cdkernels.nn.dsbn": {"_NormLayer": "own norm"},
}
_FUNCTIONS: dict[Any, int] = {
    **dict.fromkeys((functional.relu, torch.relu, torch.relu_), RELU),
    **dict.fromkeys((functional.leaky_relu, functional.leaky_relu_), LEAKY_RELU),
    functional.relu6: RELU6,
    functional.silu: SILU,
    functional.hardswish: HARDSWISH,
    functional.gelu: GELU,
}
Activation = tuple[int, Tensor | float | None]  # with its slopes


@functools.cache
def kind_of(function: Any) -> str:
    """The code names where it was written, whatever `functools.wraps` has made its function say."""
    if not hasattr(function, "__globals__"):
        return ""
    owner = function.__code__.co_qualname.partition(".")[0]
    return _KINDS.get(function.__globals__.get("__name__"), {}).get(owner, "")


def activation_of_layer(layer: Any, kind: str) -> Activation | None:
    match kind:
        case "ReLU":
            return RELU, None
        case "Hardtanh" if (layer.min_val, layer.max_val) == (0, 6):
            return RELU6, None
        case "LeakyReLU":
            return LEAKY_RELU, float(layer.negative_slope)
        case "PReLU":
            return PRELU, layer.weight
        case "SiLU" | "Hardswish":
            return SILU if kind == "SiLU" else HARDSWISH, None
        case "GELU" if getattr(layer, "approximate", "none") == "none":  # timm's has no choice
            return GELU, None
    return None


def activation_of_call(
    function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Activation | None:
    activation = _FUNCTIONS.get(function)
    if activation == LEAKY_RELU:
        return activation, float(args[0] if args else kwargs.get("negative_slope", 0.01))
    is_exact = kwargs.get("approximate", "none") == "none"
    return (activation, None) if activation and is_exact else None


def works_in_place(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """torch's activations say so by their name, or by their last optional argument."""
    return function.__name__.endswith("_") or kwargs.get("inplace", bool(args) and args[-1] is True)


def has_domain_branches(module: nn.Module) -> bool:
    names = tuple(name for name, _ in module.named_children())
    return sorted(names) in (sorted(DOMAIN_NAMES[:2]), sorted(DOMAIN_NAMES))


# A forward that names anything else might do what a probe does not show.
_SPLITTING_WORDS = {"training", "size", "shape", "len", "int", "AssertionError", "contiguous"}
_SPLITTING_WORDS |= {"torch", "split", "chunk", "cat", *DOMAIN_NAMES}


def _probe(forward: Any, names: list[str], rank: int, training: bool, rows: int) -> bool:
    """Runs a forward on fresh float64 branches, beside what a DSBN should do."""
    generator, place = torch.Generator().manual_seed(0), {"device": "cpu", "dtype": torch.float64}
    kind: Any = nn.BatchNorm2d if rank == 4 else nn.BatchNorm1d
    probe = nn.ModuleDict({name: kind(3, **place) for name in names}).train(training)
    for tensor in filter(Tensor.is_floating_point, probe.state_dict().values()):
        tensor.uniform_(0.5, 2, generator=generator)
    twin, x = (
        copy.deepcopy(probe),
        torch.randn((rows, 3, 2, 2)[:rank], generator=generator, dtype=torch.float64, device="cpu"),
    )
    branches = list(twin.values()) if training else [twin["BN_T"]]
    want = torch.cat(
        [norm(part) for norm, part in zip(branches, x.chunk(len(branches)), strict=True)]
    )
    try:
        torch.testing.assert_close(
            (forward(probe, x), probe.state_dict()), (want, twin.state_dict())
        )
    except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError):
        return False
    return True


@functools.cache
def _splits_by_domain(forward: Any, branches: int, rank: int) -> bool:
    # pytest rewrites the authors' `assert`, with names of its own.
    words = {word for word in forward.__code__.co_names if word[0] not in "@_"}
    if forward.__code__.co_argcount != 2 or forward.__closure__ or not words <= _SPLITTING_WORDS:
        return False
    names, trials = list(DOMAIN_NAMES[:branches]), [(True, 6), (True, 48), (False, 1), (False, 6)]
    with torch.no_grad():
        return all(_probe(forward, names, rank, *trial) for trial in trials)


@functools.cache
def _names_a_branch(forward: Any) -> bool:
    return hasattr(forward, "__code__") and "BN_T" in forward.__code__.co_names


def is_authors_dsbn(module: Any, forward: Any) -> bool:
    """Whether it acts as the IDM authors' DSBN classes do, which every code base has its copy of."""
    if not (_names_a_branch(forward) and has_domain_branches(module)):
        return False
    return _splits_by_domain(
        forward, len(list(module.children())), 2 if isinstance(module.BN_T, nn.BatchNorm1d) else 4
    )


def lone_norm(norm: Any) -> Fixed | Training:
    """What torch's batch norm would compute now."""
    if not norm.training:
        weight, bias, mean, variance, _ = norm_state(norm)
        if mean is not None:
            return Fixed(weight, bias, mean, variance, norm.eps)
    return Training((norm,), None)


def norm_of(layer: Any, kind: str) -> Fixed | Training | str:
    """What a norm layer would compute now, or why the kernel cannot."""
    if "frozen" in kind:
        return Fixed(layer.weight, layer.bias, layer.running_mean, layer.running_var, layer.eps)
    if (
        kind == "synced norm"
        and layer.training
        and distributed.is_available()
        and distributed.is_initialized()
    ):
        return "it shares its statistics with other processes"
    branches = [layer]
    if kind == "dsbn" or isinstance(layer, _DSBN):
        names = (
            [name for name in DOMAIN_NAMES if hasattr(layer, name)] if layer.training else ["BN_T"]
        )
        branches = [child_of(layer, name) for name in names]
        if not all(
            kind_of(type(b).forward) == "norm" and is_called_plainly(b) and b.eps == branches[0].eps
            for b in branches
        ):
            return "its branches have hooks, differ, or do more than normalise"
    if len(branches) == 1 and isinstance(lone := lone_norm(branches[0]), Fixed):
        return lone
    return Training(
        branches, layer.group_size if layer.training and isinstance(layer, _NormLayer) else None
    )
