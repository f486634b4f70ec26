"""Launches a Triton kernel without repeating what its shape has already decided.

`kernel[grid](...)` binds and specialises every argument and looks the result up, which takes
longer than most of our kernels run. A `Launch` does that once for each device and each pattern of
dtypes and alignments. It then writes a function that tests for that pattern and hands bare addresses
to the compiled kernel. Straight-line code takes half the time of a loop over the arguments.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import triton
from triton.runtime import driver

from cdkernels._internals import can_launch_directly, direct_launcher, is_triton_profiled

HAS_SHORTCUT = can_launch_directly(triton.__version__)

_hooks = triton.knobs.runtime
_compiled_text = functools.cache(lambda text: compile(text, "<cdkernels launch>", "exec"))

# Decorates a function from shapes and options to its launches.
planned = functools.lru_cache(maxsize=1024)


def _shortcut_text(tensors: dict[str, Any], phases: int) -> str:
    """For a float32 `x` and no `bias`, in one phase:

    def shortcut(stream, x, bias):
        if not (x is not None and x.dtype is torch.float32 and bias is None):
            return False
        address0 = x.data_ptr()
        if (0 | address0) % 16:
            return False
        launch(stream, *handles, address0, None, *numbers[0])
        return True
    """
    same_kinds, arguments, reads, aligned, misaligned = [], [], [], ["0"], []

    def address_of(expression: str, tensor: torch.Tensor) -> str:
        address = f"address{len(reads)}"
        same_kinds.append(f"{expression}.dtype is {tensor.dtype}")
        reads.append(f"{address} = {expression}.data_ptr()")
        (misaligned if tensor.data_ptr() % 16 else aligned).append(address)
        return address

    for name, value in tensors.items():
        same_kinds.append(f"{name} is None" if value is None else f"{name} is not None")
        if isinstance(value, tuple):
            same_kinds.append(f"len({name}) == {len(value)}")
            several = [address_of(f"{name}[{index}]", x) for index, x in enumerate(value)]
            arguments.append(f"({', '.join(several)},)")
        else:
            arguments.append("None" if value is None else address_of(name, value))
    other_alignment = [f"({' | '.join(aligned)}) % 16", *(f"not {a} % 16" for a in misaligned)]
    lines = [
        f"def shortcut(stream, {', '.join(tensors)}):",
        f"if not ({' and '.join(same_kinds)}): return False",
        *reads,
        f"if {' or '.join(other_alignment)}: return False",
        *(
            f"launch(stream, *handles, {', '.join(arguments)}, *numbers[{phase}])"
            for phase in range(phases)
        ),
        "return True",
    ]
    return "\n    ".join(lines)


class Launch:
    """A kernel with its grid, numbers and options, called with its tensors by name.

    The kernel lists its tensors first. Each is a tensor, a tuple of them or None. With `phases`, a
    call launches the kernel once for each, with that phase's numbers, which must not be specialised.
    """

    def __init__(
        self, kernel: Any, programs: int, *phases: dict[str, int], **numbers_and_options: Any
    ) -> None:
        self._kernel, self._programs = kernel, programs
        # See Note [Triton conventions] for the fusion.
        fixed = {"enable_fp_fusion": False} | numbers_and_options
        self._phases = [fixed | phase for phase in phases or [{}]]
        is_interpreted = not isinstance(kernel, triton.JITFunction)
        self._has_shortcut = HAS_SHORTCUT and not is_interpreted
        self._shortcuts: list[tuple[int, Callable[..., bool]]] = []  # with the device of each

    def __call__(self, **tensors: Any) -> None:
        if self._programs == 0:
            return
        if not self._has_shortcut or is_triton_profiled(_hooks):
            self._through_triton(tensors)
            return
        active = driver.active
        device = active.get_current_device()
        for own_device, shortcut in self._shortcuts:
            if own_device == device and shortcut(active.get_current_stream(device), **tensors):
                return
        self._shortcuts.append((device, self._shortcut_to(self._through_triton(tensors), tensors)))

    def _through_triton(self, tensors: dict[str, Any]) -> Any:
        expected = [name for name in self._kernel.arg_names if name not in self._phases[0]]
        if list(tensors) != expected:
            raise TypeError(f"expected the tensors {expected}, got {list(tensors)}")
        for phase in self._phases:
            compiled = self._kernel[(self._programs,)](**tensors, **phase)
        return compiled

    def _shortcut_to(self, compiled: Any, tensors: dict[str, Any]) -> Callable[..., bool]:
        number_names = self._kernel.arg_names[len(tensors) :]
        numbers = [tuple(phase[name] for name in number_names) for phase in self._phases]
        launch, handles = direct_launcher(compiled, self._programs)
        names: dict[str, Any] = {"torch": torch, "launch": launch, "handles": handles}
        names["numbers"] = numbers
        exec(_compiled_text(_shortcut_text(tensors, len(self._phases))), names)
        return names["shortcut"]
