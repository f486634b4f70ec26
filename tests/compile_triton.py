"""Compiles, for a GPU that need not exist, every Triton kernel that the samples launch.

A stand-in driver names the architecture and each launch becomes a warm-up, so Triton specialises
the kernels as it would on the card. Run it without TRITON_INTERPRET; it prints one JSON record per
compiled kernel.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

from cdkernels import _backends
from cdkernels.ops._samples import all_samples, evaluate


class AbsentCard:
    def __init__(self, architecture):
        self.get_current_target = lambda: GPUTarget("cuda", architecture, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def compile_instead_of_launching(architecture):
    """Returns the list that will gain (kernel, number of programs) for each launch."""
    triton.runtime.driver.set_active(AbsentCard(architecture))
    launches = []

    def bind(function, grid):
        def launch(*args, **options):
            launches.append((function.run(*args, grid=grid, warmup=True, **options), grid[0]))

        return launch

    triton.JITFunction.__getitem__ = bind
    _backends.INTERPRETED = True  # admits CPU tensors, of which only the metadata is read
    return launches


def resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        usage = subprocess.check_output([tool, "-res-usage", file.name], text=True)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return {
        "kernel": kernel.name,
        "registers": int(registers),
        "stack": int(stack),
        "shared": kernel.metadata.shared,
        "tf32": "tf32" in kernel.asm["ptx"],
    }


def main(architecture, prefix=""):
    launches, seen = compile_instead_of_launching(int(architecture)), set()
    for sample in all_samples():
        if not (sample.model_sized and sample.name.startswith(prefix)):
            continue
        for dtype in _backends.FUSED_DTYPES:
            for layout in ("contiguous", "channels_last"):
                with _backends.backend("triton"):
                    evaluate(
                        sample.op, sample.arguments("cpu", dtype, layout), sample.differentiable
                    )
                for kernel, _ in launches:
                    if kernel.hash not in seen:
                        seen.add(kernel.hash)
                        where = {"sample": sample.name, "dtype": str(dtype), "layout": layout}
                        print(json.dumps(where | resources(kernel)))


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(*sys.argv[1:])
