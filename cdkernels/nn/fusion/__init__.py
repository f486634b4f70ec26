"""Fuses each batch norm of any model with the add and the ReLU that follow it.

`trace` reads a module's forward, `rewrite` finds the patterns and generates a guarded forward, and
`install` gives it to the module. `known` has the modules that need no tracing.
"""

import copy
import warnings
from collections.abc import Iterator
from typing import Any, TypeVar

from torch import nn

from cdkernels.nn.dsbn import _NormLayer, is_timm_norm_class
from cdkernels.nn.fusion import comparison, known, runtime
from cdkernels.nn.fusion.install import install, is_any_norm, plan, uninstall
from cdkernels.nn.fusion.report import FusionReport, pattern_name

Model = TypeVar("Model", bound=nn.Module)


def _modules(model: Any) -> list[nn.Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected an nn.Module, got {type(model).__name__}")
    return list(model.modules())


def install_all(model: Model, save_memory: bool = False) -> Model:
    """`fuse` without its checks, for networks that may have no norm at all."""
    for module in sorted(_modules(model), key=is_any_norm, reverse=True):
        install(module, save_memory)
    return model


def fuse(model: Model, *, save_memory: bool = False, example: Any = None) -> Model:
    """Makes each batch norm one op with the residual add and the ReLU that follow it, in place.

    The model computes the same function up to rounding. It keeps its state-dict keys, Parameter
    objects, hooks and `isinstance`. Whatever cannot be proved safe is left alone, and
    `fusion_report` says why. A block runs its original forward while one of its fused layers has a
    hook. Double backward through a fused block raises, and TorchScript needs `unfuse`. On a CPU, such
    a block's 3 x 3 convolutions are faster too, where they are float32 and channels-last.

    Args:
        model: Any module. Fusing it again replaces the earlier options.
        save_memory: Keep the convolutions' outputs for backward, and compute the norms' outputs
            again from them. Gradients are the same bit for bit. Under `torch.compile`, inside a
            checkpoint and on the reference back end it saves nothing, and warns once.
        example: An input, or a tuple of them. A fused and an unfused copy are compared on it first,
            in both modes: outputs, gradients and buffers.

    Returns:
        The same model.

    Raises:
        RuntimeError: The copies differ on `example`. The model is then unchanged.

    Warns:
        UserWarning: No norm was fused.

    Example:
        >>> import torch, cdkernels
        >>> model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.ReLU())
        >>> model = cdkernels.fuse(model, save_memory=True)
        >>> model(torch.randn(4, 3, 16, 16)).sum().backward()
    """
    _modules(model)
    if example is not None:
        fused, unfused = install_all(copy.deepcopy(model)), unfuse(copy.deepcopy(model))
        if mismatch := comparison.first_mismatch(fused, unfused, example):
            raise RuntimeError(f"a fused copy of the model differs from an unfused one: {mismatch}")
    if not (report := fusion_report(install_all(model, save_memory))).fused:
        reasons = (f"{path}: {reason}" for path, reason in report.skipped.items())
        first = next(reasons, "the model has no batch norm")
        warnings.warn(f"cdkernels.fuse fused nothing ({first})", stacklevel=2)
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
    return model


def _norms(module: nn.Module, path: str, parent: Any) -> Iterator[tuple[str, nn.Module, Any]]:
    if is_any_norm(module):
        yield path, module, parent
        return
    for name, child in module.named_children():
        yield from _norms(child, f"{path}.{name}" if path else name, module)


def _is_understood(norm: nn.Module) -> bool:
    return runtime.is_norm_class(type(norm)) or is_timm_norm_class(runtime.original_class(norm))


def fusion_report(model: nn.Module) -> FusionReport:
    """Says what `fuse` does with each batch norm, given the model's present mode and hooks.

    Args:
        model: Any module, fused or not.

    Returns:
        A printable report. `.fused` maps a norm's path to its pattern, and `.skipped` maps each other
        norm's path to the reason. A DSBN counts as one norm.

    Example:
        >>> import torch, cdkernels
        >>> model = torch.nn.Sequential(torch.nn.BatchNorm1d(8), torch.nn.ReLU(), torch.nn.BatchNorm1d(8))
        >>> print(cdkernels.fusion_report(cdkernels.fuse(model)))
        1 of 2 norms fused
          0  norm + ReLU
          2  skipped: no ReLU or add follows it, so torch runs it as before
    """
    outcomes = {module: plan(module) for module in _modules(model)}
    patterns: dict[nn.Module, str] = {}
    reasons: dict[nn.Module, str] = {}
    for module, outcome in reversed(outcomes.items()):  # a parent has the last word
        reasons |= outcome.skipped
        if getattr(type(module), "_fused_forward", None) is outcome.forward:
            patterns |= outcome.fused
        else:
            reasons |= dict.fromkeys(outcome.fused, "`fuse` has not been called on it as it is now")

    fused, skipped = {}, {}
    for path, norm, parent in _norms(model, "", None):
        if norm in patterns:
            is_probed = type(norm).forward is runtime.probed_forward
            fused[path] = patterns[norm] + " (probed)" * is_probed
        elif isinstance(norm, _NormLayer):
            fused[path] = pattern_name(relu=norm.relu)
        elif norm in reasons:
            skipped[path] = reasons[norm]
        elif not (_is_understood(norm) or known.has_domain_branches(norm)):
            skipped[path] = f"{type(norm).__name__} is no plain BatchNorm1d or BatchNorm2d"
        else:
            skipped[path] = "it is the whole model" if parent is None else outcomes[parent].reason
    return FusionReport(fused, skipped)
