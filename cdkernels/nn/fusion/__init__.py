"""Fuses the convolutions, batch norms, adds and activations of any model, and saves its memory.

`install` gives a module a forward that `rewrite` has made from its own. That calls `links`, which collect
the steps that `pending` runs together. `layouts` keeps maps channels-last in between.
"""

import warnings
from typing import Any, TypeVar

from torch import nn

from cdkernels.nn.fusion import comparison
from cdkernels.nn.fusion.install import Fused, install, uninstall
from cdkernels.nn.fusion.passes import Options, note, outcomes
from cdkernels.nn.fusion.report import (
    FusionReport,
    memory_shares,
    norms_of,
    outcome_of,
    owners_of,
    report_on,
)

# Larger parameters are shared with a frozen copy. Smaller ones may change in a call, as an adjacency does.
SHARED_ELEMENTS = 1024
Model = TypeVar("Model", bound=nn.Module)


def _modules(model: Any) -> list[nn.Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected an nn.Module, got {type(model).__name__}")
    return list(model.modules())


def install_all(model: Model, save_memory: bool = False, frozen: bool = False) -> Model:
    """`fuse` without its checks, for networks that may have no norm at all."""
    for module in _modules(unfuse(model).eval() if frozen else unfuse(model)):
        install(module, Options(bool(save_memory), bool(frozen)))
    return model


def is_frozen(model: nn.Module) -> bool:
    return isinstance(model, Fused) and model._fuse_options.frozen


def frozen_copy(model: Model) -> Model:
    shared = {id(p): p for p in model.parameters() if p.numel() > SHARED_ELEMENTS}
    return install_all(comparison.copy_of(model, shared), frozen=True)


def _try_example(model: nn.Module, example: Any, options: Options) -> None:
    """Fuses the model if a fused copy is right, and keeps for the report what that copy did."""
    fused, unfused = (
        install_all(comparison.copy_of(model), *options),
        unfuse(comparison.copy_of(model)),
    )
    if mismatch := comparison.first_mismatch(fused, unfused, example, trains=not options.frozen):
        raise RuntimeError(f"a fused copy of the model differs from an unfused one: {mismatch}")
    install_all(model, *options)
    for (_, norm, _), (_, twin, _) in zip(norms_of(model), norms_of(fused), strict=True):
        note(norm, outcome_of(twin))
    if not options.frozen and (before := comparison.held_bytes(unfused, example)):
        memory_shares[model] = comparison.held_bytes(fused, example) / before


def fuse(
    model: Model, *, save_memory: bool = False, frozen: bool = False, example: Any = None
) -> Model:
    """Makes each batch norm one op with the add and the activation that follow it, in place.

    The model computes the same function up to rounding. It keeps its state-dict keys, Parameter
    objects, hooks and `isinstance`, and its code sees the strides that it saw. A layer with a hook is
    called as it is. On a CPU the convolutions are faster too, and in inference they apply the norm, the
    add and the activation themselves. On an AMD processor, linear layers use the same kernel. Double
    backward through a fused batch norm raises, and TorchScript needs `unfuse`.

    Args:
        model: Any module. Fusing it again replaces the earlier options.
        save_memory: Keep for backward the outputs of convolutions, matrix products and attention, and
            compute the rest again from them. Gradients are the same bit for bit wherever torch's
            own ops repeat theirs. Under `torch.compile` and inside a checkpoint it saves nothing, and
            warns once.
        frozen: Your word that the weights will not change. They are then packed once, at the
            first call. The model is put in eval mode, computes no gradients, and refuses to train.
            Without this, every call reads the live weights.
        example: An input, or a tuple of them. A fused and an unfused copy are compared on it first,
            in both modes: outputs, gradients and buffers.

    Returns:
        The same model.

    Raises:
        RuntimeError: The copies differ on `example`. The model is then unchanged.

    Warns:
        UserWarning: No norm was fused, and neither option was set.

    Example:
        >>> import torch, cdkernels
        >>> model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.ReLU())
        >>> model = cdkernels.fuse(model, save_memory=True)
        >>> model(torch.randn(4, 3, 16, 16)).sum().backward()
    """
    _modules(model)
    if example is None:
        install_all(model, save_memory, frozen)
    else:
        _try_example(model, example, Options(save_memory, frozen))
    if not (save_memory or frozen or (report := report_on(model)).fused):
        first = next(
            (f"{path}: {why}" for path, why in report.skipped.items()),
            "the model has no batch norm",
        )
        warnings.warn(
            f"cdkernels.fuse fused nothing ({first}); "
            "only convolutions and linear layers on a CPU may gain",
            stacklevel=2,
        )
    return model


def unfuse(model: Model) -> Model:
    """Undoes `fuse` in place: every module gets its original class back.

    Args:
        model: Any module, fused or not.

    Returns:
        The same model.

    Example:
        >>> import torch, cdkernels
        >>> model = cdkernels.fuse(torch.nn.Sequential(torch.nn.BatchNorm1d(8), torch.nn.ReLU()))
        >>> type(cdkernels.unfuse(model)) is torch.nn.Sequential
        True
    """
    for module in _modules(model):
        uninstall(module)
    for _, norm, _ in norms_of(model):
        outcomes.update({id(owner): "" for owner in owners_of(norm) if id(owner) in outcomes})
    memory_shares.pop(model, None)
    return model


def fusion_report(model: nn.Module) -> FusionReport:
    """Says what `fuse` does with each batch norm.

    What joins a norm is decided at each call. The report shows the last call, or the example.

    Args:
        model: Any module, fused or not.

    Returns:
        A printable report. `.fused` maps a norm's path to its pattern, and `.skipped` maps each other
        norm's path to the reason. A DSBN counts as one norm. After an example, `.memory` is the share of
        the unfused model's activation memory that the fused one holds.

    Example:
        >>> import torch, cdkernels
        >>> model = torch.nn.Sequential(torch.nn.BatchNorm1d(8), torch.nn.SiLU(), torch.nn.BatchNorm1d(8))
        >>> out = cdkernels.fuse(model)(torch.randn(4, 8))
        >>> print(cdkernels.fusion_report(model))
        2 of 2 norms fused
          0  norm + SiLU
          2  norm
    """
    _modules(model)
    return report_on(model)
