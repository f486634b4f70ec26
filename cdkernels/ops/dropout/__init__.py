"""Domain Guided Dropout."""

from typing import Any

import torch
from torch import Tensor

from cdkernels._backends import known_backend, select
from cdkernels._internals import innermost_pack_hook
from cdkernels.ops._fused import Launch, apply, cpu_kernel, fused_op, refuse_double_backward
from cdkernels.ops._seeds import check_seed, draw_seed
from cdkernels.ops._tensors import (
    check_floating,
    check_id_range,
    check_ids,
    check_same_device,
    memory_format,
    moved,
)
from cdkernels.ops.dropout import reference

MODES, CONVENTIONS = ("deterministic", "stochastic"), ("paper", "code")


@fused_op
def guided_dropout(
    launch: Launch,
    x: Tensor,
    scores: Tensor,
    domains: Tensor | None,
    domain: int,
    seed: Tensor | None,
    mask: int,
    temperature: float,
    rescale: bool,
) -> Tensor:
    """Expects dense tensors."""
    out = torch.empty_like(x)
    launch(x, scores, domains, domain, seed, mask, temperature, rescale, out)
    return out


class _Drop(torch.autograd.Function):
    """Backward is the same product, with the mask drawn again from the seed."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, options: tuple[Any, ...]) -> Tensor:
        # Autograd inspects each argument, so those that take no gradient come as one.
        backend, scores, domains, domain, seed, mask, temperature, rescale = options
        ctx.save_for_backward(scores, domains, seed)
        layout = memory_format(x)
        ctx.options = backend, layout, domain, mask, temperature, rescale
        if layout is torch.channels_last or not x.is_contiguous():
            x = x.contiguous(memory_format=layout)
        return guided_dropout(backend, x, scores, domains, domain, seed, mask, temperature, rescale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        refuse_double_backward("guided dropout")
        scores, domains, seed = ctx.saved_tensors
        backend, layout, domain, mask, temperature, rescale = ctx.options
        if layout is torch.channels_last or not grad.is_contiguous():
            grad = grad.contiguous(memory_format=layout)
        return guided_dropout(
            backend, grad, scores, domains, domain, seed, mask, temperature, rescale
        ), None


def check_options(mode: str, temperature: float, convention: str) -> None:
    if mode not in MODES:
        raise ValueError(f"mode: expected one of {MODES}, got {mode!r}")
    if convention not in CONVENTIONS:
        raise ValueError(f"convention: expected one of {CONVENTIONS}, got {convention!r}")
    if not temperature > 0:
        raise ValueError(f"temperature: expected a positive number, got {temperature}")


# The kind of mask and whether to rescale, by the mode, the convention and whether in training.
MASKS = {
    ("deterministic", "paper", True): (reference.SIGN, False),
    ("deterministic", "paper", False): (reference.SIGN, False),
    ("deterministic", "code", True): (reference.SIGN, True),
    ("deterministic", "code", False): (reference.SIGN, True),
    ("stochastic", "paper", True): (reference.DRAW, False),
    ("stochastic", "paper", False): (reference.EXPECTATION, False),
    ("stochastic", "code", True): (reference.DRAW, True),
    ("stochastic", "code", False): (reference.NONE, False),
}


def _conformed(x: Tensor, scores: Tensor, domains: Tensor | int) -> tuple[Tensor, Tensor | int]:
    """Checks the arguments. Returns dense scores, and ids as dense int64 beside x or as an int."""
    check_floating("x", x)
    if x.dim() < 2 or scores.dim() != 2 or x.shape[1] != scores.shape[1] or scores.shape[0] == 0:
        raise ValueError(
            f"expected x [N, C, ...] and scores [domains, C] of one width C, got {list(x.shape)} "
            f"and {list(scores.shape)}"
        )
    check_same_device(x, scores)
    if not hasattr(domains, "__index__"):
        raise TypeError(f"domains: expected a tensor or one int, got {type(domains).__name__}")
    if isinstance(domains, Tensor):
        domains = domains.expand(x.shape[0]) if domains.dim() == 0 else domains
        check_ids("domains", domains, x.shape[0])
        check_id_range("domains", domains, scores.shape[0])
        domains = moved(domains, x.device, torch.int64).contiguous()
    elif not 0 <= (domains := domains.__index__()) < scores.shape[0]:
        raise IndexError(f"domains: expected ids in 0..{scores.shape[0] - 1}, got {domains}")
    return scores.detach().contiguous(), domains


def domain_guided_dropout(
    x: Tensor,
    scores: Tensor,
    domains: Tensor | int,
    mode: str = "deterministic",
    temperature: float = 1.0,
    *,
    convention: str = "paper",
    training: bool = True,
    seed: Tensor | None = None,
) -> Tensor:
    """The function behind `DomainGuidedDropout`.

    Args:
        x: [N, C, ...].
        scores: [domains, C].
        domains: [N], or one int.
        mode, temperature, convention: As in the module.
        training: Its mode.
        seed: A 0-dim int64 tensor beside x, by default drawn from torch's generator. Equal seeds give
            equal masks on every fused back end; the reference ignores it.

    Returns:
        x, masked.

    Raises:
        IndexError: A domain is out of range. On a GPU its row is NaN instead.

    Example:
        >>> import torch, cdkernels
        >>> cdkernels.functional.domain_guided_dropout(torch.ones(1, 2), torch.tensor([[1.0, -1.0]]), 0)
        tensor([[1., 0.]])
    """
    if not (mode in MODES and convention in CONVENTIONS and 1e-37 < temperature < 1e37):
        check_options(mode, temperature, convention)
        temperature = min(max(temperature, 1e-37), 1e37)  # in float32, both limits hold already
    mask, rescale = MASKS[mode, convention, bool(training)]
    # See Note [Small dropout], csrc/dropout/op.cpp. A checkpoint's hook may raise, and C++ would not
    # pass that on.
    is_plain = type(x) is type(scores) is type(domains) is Tensor and seed is None
    if is_plain and known_backend(x, True) == "cpu" and innermost_pack_hook() is None:
        out = cpu_kernel("drop_if_small")(x, scores, domains, mask, temperature, rescale)
        if out is not None:
            return out
    scores, domains = _conformed(x, scores, domains)
    if (backend := select(x, has_cuda=True)) == "reference":
        return reference.guided_dropout(x, scores, domains, mask, temperature, rescale)
    if seed is not None:
        check_seed(seed)
        check_same_device(x, seed)
    elif mask == reference.DRAW:
        seed = draw_seed(x.device)
    ids, domain = (None, domains) if isinstance(domains, int) else (domains, 0)
    options = backend, scores.float(), ids, domain, seed, mask, temperature, rescale
    return apply(_Drop, x, options)
