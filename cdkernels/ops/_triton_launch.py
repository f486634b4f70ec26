"""Launches a Triton kernel without repeating what its shape has already decided.

`kernel[grid](...)` binds and specialises every argument and looks the result up, which takes
longer than most of our kernels run. A `Launch` does that once for each device and each pattern of
dtypes and alignments, and from then on hands bare addresses to the compiled kernel.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import triton
from torch import Tensor
from triton.runtime import driver

from cdkernels._internals import can_launch_directly, is_triton_profiled, launch_directly

HAS_SHORTCUT = can_launch_directly(triton.__version__)

_hooks = triton.knobs.runtime
_dtype_of = operator.attrgetter("dtype")

# Decorates a function from shapes and options to its launches.
planned = functools.lru_cache(maxsize=1024)


def _misalignments(addresses: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(
        _misalignments(address) if type(address) is tuple else bool(address and address % 16)
        for address in addresses
    )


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
        is_interpreted = not isinstance(kernel, triton.JITFunction)
        self._has_shortcut = HAS_SHORTCUT and not is_interpreted
        self._compiled: dict[tuple[Any, ...], Any] = {}

    def __call__(self, **tensors: Any) -> None:
        if self._programs == 0:
            return
        if not self._has_shortcut or is_triton_profiled(_hooks):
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
        launch_directly(
            kernel, self._programs, active.get_current_stream(device), addresses + self._numbers
        )

    def _through_triton(self, tensors: dict[str, Any]) -> Any:
        if list(tensors) != self._tensor_names:
            raise TypeError(f"expected the tensors {self._tensor_names}, got {list(tensors)}")
        return self._kernel[(self._programs,)](**tensors, **self._fixed)
