"""Launches a Triton kernel without repeating what its shape has already decided.

`kernel[grid](...)` binds and specialises every argument and looks the result up, which takes
longer than most of our kernels run. A `Launch` does that once for each device and each pattern of
dtypes and alignments, and from then on hands bare addresses to the compiled kernel.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
import triton
from torch import Tensor
from triton.runtime import driver

# The shortcut rests on what Triton does not promise: the arguments of a compiled kernel's `run`, the
# list of a profiler's hooks, and that a pointer is specialised on dtype and 16-byte alignment alone.
# They hold on NVIDIA cards in these releases. Any other goes through `kernel[grid]` each time.
CHECKED_RELEASES = ("3.6.", "3.7.", "3.8.")
HAS_SHORTCUT = triton.__version__.startswith(CHECKED_RELEASES) and torch.version.hip is None

_hooks = triton.knobs.runtime
_dtype_of = operator.attrgetter("dtype")

# Decorates a function from shapes and options to its launches.
planned = functools.lru_cache(maxsize=1024)


def _misalignments(addresses: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(
        _misalignments(address) if type(address) is tuple else bool(address and address % 16)
        for address in addresses
    )


def _is_profiled() -> bool:
    """Whether anything wants to hear of launches. A hook that was assigned has no list of calls."""
    before, after = _hooks.launch_enter_hook, _hooks.launch_exit_hook
    return bool(getattr(before, "calls", before) or getattr(after, "calls", after))


class Launch:
    """A kernel with its grid, numbers and options, called with its tensors by name.

    The kernel lists its tensors first. Each is a tensor, a tuple of them or None.
    """

    def __init__(self, kernel: Any, programs: int, **numbers_and_options: Any) -> None:
        self._kernel, self._programs = kernel, programs
        # See Note [Triton conventions] for the fusion.
        self._fixed = {"enable_fp_fusion": False} | numbers_and_options
        self._tensor_names = [name for name in kernel.arg_names if name not in self._fixed]
        self._numbers = [self._fixed[name] for name in kernel.arg_names[len(self._tensor_names) :]]
        self._has_shortcut = HAS_SHORTCUT and isinstance(
            kernel, triton.JITFunction
        )  # or interpreted
        self._compiled: dict[tuple[Any, ...], Any] = {}

    def __call__(self, **tensors: Any) -> None:
        if self._programs == 0:
            return
        if not self._has_shortcut or _is_profiled():
            self._through_triton(tensors)
            return
        active = driver.active
        device = active.get_current_device()
        addresses: list[Any] = []
        kinds: list[Any] = [device]
        address_bits = 0
        for value in tensors.values():
            if value is None:
                addresses.append(None)
                kinds.append(None)
            elif type(value) is tuple:
                addresses.append(several := tuple(map(Tensor.data_ptr, value)))
                kinds.append(tuple(map(_dtype_of, value)))
                for address in several:
                    address_bits |= address
            else:
                addresses.append(address := value.data_ptr())
                kinds.append(value.dtype)
                address_bits |= address
        if address_bits % 16:  # a view into another tensor, which is rare
            kinds.append(_misalignments(addresses))

        kernel = self._compiled.get(key := tuple(kinds))
        if kernel is None:
            self._compiled[key] = self._through_triton(tensors)
            return
        kernel.run(
            self._programs, 1, 1, active.get_current_stream(device), kernel.function,
            kernel.packed_metadata, None, None, None, *addresses, *self._numbers,
        )  # fmt: skip

    def _through_triton(self, tensors: dict[str, Any]) -> Any:
        if list(tensors) != self._tensor_names:
            raise TypeError(f"expected the tensors {self._tensor_names}, got {list(tensors)}")
        return self._kernel[(self._programs,)](**tensors, **self._fixed)
