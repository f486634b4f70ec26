"""Swaps a model's batch norm layers for domain-specific ones, and back, in place.

A new layer keeps the old one's state, options, mode, device, dtype and frozen parameters. It cannot
keep hooks, such as those of pruning, so a layer that has any is refused.
"""

import copy
import warnings
from collections.abc import Callable, Sequence

from torch import nn

from cdkernels._internals import every_child, has_own_hooks
from cdkernels.nn.dsbn import (
    _DSBN,
    BatchNorm,
    DSBN1d,
    DSBN1d_idm,
    DSBN2d,
    DSBN2d_idm,
    FusedBatchNorm1d,
    FusedBatchNorm2d,
    _NormLayer,
    is_plain_norm_class,
    is_timm_norm_class,
)

Path = tuple[str, ...]


def _refuse_hooks(path: Path, layer: nn.Module) -> None:
    if has_own_hooks(layer):
        raise TypeError(
            f"{'.'.join(path)} has a hook or a patched forward, which conversion would lose; "
            "convert the model first, and add it afterwards"
        )


def _replace(model: nn.Module, convert: Callable[[Path, nn.Module], nn.Module | None]) -> None:
    """Puts convert(names from the root, child) in each child's place, unless it gives None."""
    swaps: list[tuple[nn.Module, str, nn.Module]] = []
    shared: dict[nn.Module, nn.Module | None] = {}

    def visit(parent: nn.Module, path: Path) -> None:
        for name, child in every_child(parent):
            if child not in shared:
                shared[child] = convert((*path, name), child)
            if (new := shared[child]) is not None:
                _refuse_hooks((*path, name), child)
                swaps.append((parent, name, new))
            elif not isinstance(child, _DSBN):
                visit(child, (*path, name))

    if convert((), model) is not None:
        raise TypeError(
            f"a {type(model).__name__} cannot be replaced in place; give the module that holds it"
        )
    if not isinstance(model, _DSBN):
        visit(model, ())
    # Nothing changes until every layer has converted, so an error leaves the model whole.
    for parent, name, new in swaps:
        setattr(parent, name, new)


def _copy_into(new: BatchNorm, old: nn.Module) -> BatchNorm:
    for name in ("eps", "momentum", "affine", "track_running_stats", "training"):
        setattr(new, name, getattr(old, name))
    for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
        setattr(new, name, copy.deepcopy(getattr(old, name)))
    return new


def _split(path: Path, old: nn.Module, three_way: bool) -> nn.Module | None:
    if isinstance(old, nn.LazyBatchNorm1d | nn.LazyBatchNorm2d):
        raise TypeError(
            f"{'.'.join(path) or 'the norm'} is lazy; call the model once before converting it"
        )
    if not isinstance(old, BatchNorm | nn.SyncBatchNorm):
        return None
    keeps_class = isinstance(old, nn.SyncBatchNorm) or is_timm_norm_class(type(old))
    if not (
        keeps_class or is_plain_norm_class(type(old)) or type(old).forward is _NormLayer.forward
    ):
        raise TypeError(
            f"{'.'.join(path)}: {type(old).__name__} has its own forward, which conversion would lose"
        )
    kinds = (DSBN1d, DSBN1d_idm) if isinstance(old, nn.BatchNorm1d) else (DSBN2d, DSBN2d_idm)
    new = kinds[three_way](old.num_features).train(old.training)
    if isinstance(old, _NormLayer):
        new._set_options(old.relu, old.group_size)
    for name in new.branch_names:
        if keeps_class:
            group = getattr(old, "process_group", None)
            setattr(new, name, copy.deepcopy(old, {id(group): group}))
        else:
            _copy_into(getattr(new, name), old)
    return new


def convert_dsbn(model: nn.Module) -> None:
    """Gives each batch norm of a model a source and a target branch, in place.

    Both branches start as the old layer. SyncBatchNorm and timm's `BatchNormAct2d` stay what they are
    within each branch. As in the authors' code, a BatchNorm1d named `d_bn1` is left alone.

    Args:
        model: Any module. Make its optimiser afterwards, since the parameters are new.

    Raises:
        TypeError: The model is a bare norm, or a norm has a hook or a forward of its own. Nothing then
            changes.

    Example:
        >>> import torch, cdkernels
        >>> model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8))
        >>> cdkernels.convert_dsbn(model)
        >>> type(model[1]).__name__
        'DSBN2d'
    """

    def convert(path: Path, child: nn.Module) -> nn.Module | None:
        exempt = path[-1:] == ("d_bn1",) and isinstance(child, nn.BatchNorm1d | nn.SyncBatchNorm)
        return None if exempt else _split(path, child, three_way=False)

    _replace(model, convert)


def convert_dsbn_idm(model: nn.Module, mixup_bn_names: Sequence[str], idm: bool = False) -> None:
    """`convert_dsbn`, with a third branch for the batch norms that see mixed rows.

    Args:
        model: Any module.
        mixup_bn_names: A norm gets three branches if one of these strings is part of its path, such
            as "base.layer1.0.bn1". One that matches nothing gets a warning.
        idm: Give every norm three branches.

    Raises:
        TypeError: A norm has a hook, a forward of its own, or two branches where it needs three. The
            model is then unchanged.

    Example:
        >>> import torch, cdkernels
        >>> model = torch.nn.ModuleDict({name: torch.nn.BatchNorm2d(8) for name in ("stem", "layer1")})
        >>> cdkernels.convert_dsbn_idm(model, ["layer1"])
        >>> [type(layer).__name__ for layer in model.values()]
        ['DSBN2d', 'DSBN2d_idm']
    """
    if isinstance(mixup_bn_names, str):
        raise TypeError(f"mixup_bn_names: expected a list of names, got {mixup_bn_names!r}")
    parts = list(mixup_bn_names)
    paths = [path for path, _ in model.named_modules(remove_duplicate=False)]
    if unmatched := [part for part in parts if not any(part in path for path in paths)]:
        warnings.warn(
            f"mixup_bn_names: no layer's path contains {', '.join(map(repr, unmatched))}, so "
            "nothing becomes three-way for that",
            stacklevel=2,
        )

    def convert(path: Path, child: nn.Module) -> nn.Module | None:
        three_way = idm or any(part in ".".join(path) for part in parts)
        if three_way and isinstance(child, DSBN1d | DSBN2d):
            raise TypeError(f"{'.'.join(path)} has two branches already; convert only once")
        return _split(path, child, three_way)

    _replace(model, convert)


def _merge(model: nn.Module, kinds: tuple[type[_DSBN], ...], use_target: bool) -> None:
    def convert(path: Path, old: nn.Module) -> nn.Module | None:
        if not isinstance(old, kinds):
            return None
        branch = getattr(old, "BN_T" if use_target else "BN_S")
        if not old.relu and old.group_size is None:
            return branch
        if not is_plain_norm_class(type(branch)):
            if old.relu:
                raise TypeError(f"{'.'.join(path)}: a {type(branch).__name__} cannot keep its ReLU")
            return branch
        _refuse_hooks(path, branch)
        kind = FusedBatchNorm1d if old.branch_type is nn.BatchNorm1d else FusedBatchNorm2d
        return _copy_into(kind(old.num_features, relu=old.relu, group_size=old.group_size), branch)

    _replace(model, convert)


def convert_bn(model: nn.Module, use_target: bool = True) -> None:
    """Replaces each two-way DSBN by one of its branches, in place.

    A layer with `relu` or `group_size` becomes a `FusedBatchNorm1d` or `2d`, which keeps them.

    Args:
        model: Any module.
        use_target: Keep `BN_T`, or else `BN_S`.

    Example:
        >>> import torch, cdkernels
        >>> model = torch.nn.Sequential(cdkernels.DSBN2d(8))
        >>> cdkernels.convert_bn(model)
        >>> type(model[0]).__name__
        'BatchNorm2d'
    """
    _merge(model, (DSBN1d, DSBN2d), use_target)


def convert_bn_idm(model: nn.Module, use_target: bool = True) -> None:
    """Replaces each two- or three-way DSBN by one of its branches, in place.

    A layer with `relu` or `group_size` becomes a `FusedBatchNorm1d` or `2d`, which keeps them.

    Args:
        model: Any module.
        use_target: Keep `BN_T`, or else `BN_S`.

    Example:
        >>> import torch, cdkernels
        >>> model = torch.nn.Sequential(cdkernels.DSBN2d_idm(8))
        >>> cdkernels.convert_bn_idm(model)
        >>> type(model[0]).__name__
        'BatchNorm2d'
    """
    _merge(model, (_DSBN,), use_target)
