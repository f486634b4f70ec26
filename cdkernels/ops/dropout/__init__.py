"""Domain Guided Dropout."""

from typing import Any

import torch
from torch import Tensor

from cdkernels._backends import select
from cdkernels.ops._fused import Launch, apply, fused_op, refuse_double_backward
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
# Up to this many, the multipliers are stored, and torch's own product and its backward apply them. An
# autograd function in Python, and a second draw in backward, would take longer than all the rest.
MOST_STORED_MULTIPLIERS = 1 << 16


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


@fused_op
def dropout_multipliers(
    launch: Launch,
    scores: Tensor,
    domains: Tensor,
    seed: Tensor | None,
    mask: int,
    temperature: float,
    rescale: bool,
) -> Tensor:
    """What `guided_dropout` multiplies each row by, [N, C]. Only the CPU has it."""
    out = scores.new_empty(domains.shape[0], scores.shape[1])
    launch(scores, domains, seed, mask, temperature, rescale, out)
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


def choose_mask(mode: str, convention: str, training: bool) -> tuple[int, bool]:
    """The kind of mask, and whether to rescale."""
    code = convention == "code"
    if mode == "deterministic":
        return reference.SIGN, code
    if training:
        return reference.DRAW, code
    return reference.NONE if code else reference.EXPECTATION, False


def _conformed(x: Tensor, scores: Tensor, domains: Tensor | int) -> tuple[Tensor, Tensor | int]:
    """Checks the arguments. Returns dense scores, and ids as dense int64 beside x or as an int."""
    check_floating("x", x)
    if x.dim() < 2 or scores.dim() != 2 or x.shape[1] != scores.shape[1] or scores.shape[0] == 0:
        raise ValueError(
            f"expected x [N, C, ...] and scores [domains, C] of one width C, got {list(x.shape)} "
            f"and {list(scores.shape)}"
        )
    check_same_device(x, scores)
    if isinstance(domains, Tensor):
        domains = domains.expand(x.shape[0]) if domains.dim() == 0 else domains
        check_ids("domains", domains, x.shape[0])
        check_id_range("domains", domains, scores.shape[0])
        domains = moved(domains, x.device, torch.int64).contiguous()
    elif not 0 <= (domains := domains.__index__()) < scores.shape[0]:
        raise IndexError(f"domains: expected ids in 0..{scores.shape[0] - 1}, got {domains}")
    return scores.detach().contiguous(), domains


def _is_conformed(x: Tensor, scores: Tensor, domains: Tensor | int) -> bool:
    """The usual call, in the fewest steps: at 64 x 256 the full checks take longer than the kernel."""
    shape, table = x.shape, scores.shape
    return (
        type(domains) is Tensor
        and domains.dtype is torch.int64
        and scores.dtype is torch.float32
        and not scores.requires_grad
        and len(shape) > 1
        and domains.shape == (shape[0],)
        and len(table) == 2
        and table[0] > 0
        and table[1] == shape[1]
        and domains.is_contiguous()
        and scores.is_contiguous()
        and x.device == scores.device == domains.device
    )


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
    check_options(mode, temperature, convention)
    mask, rescale = choose_mask(mode, convention, training)
    if not 1e-37 < temperature < 1e37:  # stay within float32, where both limits hold already
        temperature = min(max(temperature, 1e-37), 1e37)
    backend = select(x, has_cuda=True)
    if backend == "reference" or not _is_conformed(x, scores, domains):
        scores, domains = _conformed(x, scores, domains)
        if backend == "reference":
            return reference.guided_dropout(x, scores, domains, mask, temperature, rescale)
        scores = scores.float()
    elif backend == "triton":  # our C++ checks the ids itself
        check_id_range("domains", domains, scores.shape[0])  # type: ignore[arg-type]
    if seed is not None:
        check_seed(seed)
        check_same_device(x, seed)
    elif mask == reference.DRAW:
        seed = draw_seed(x.device)
    ids, domain = (None, domains) if isinstance(domains, int) else (domains, 0)
    is_small = x.ndim == 2 and x.dtype is torch.float32 and x.numel() <= MOST_STORED_MULTIPLIERS
    if is_small and backend == "cpu" and ids is not None:
        return x * dropout_multipliers(backend, scores, ids, seed, mask, temperature, rescale)
    return apply(_Drop, x, (backend, scores, ids, domain, seed, mask, temperature, rescale))
