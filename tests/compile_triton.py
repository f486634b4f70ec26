"""Compiles, for a GPU that need not exist, every Triton kernel that the samples launch.

A stand-in driver names the architecture and each launch becomes a warm-up, so Triton specialises
the kernels as it would on the card. Run it without TRITON_INTERPRET; it prints one JSON record per
launch.
"""

import functools
import importlib
import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

import cdkernels
from cdkernels import _backends, functional
from cdkernels.ops._samples import evaluate
from cdkernels.retrieval.distances import distance_block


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


def calls(folder):
    """(description, function) for each way in which a folder's kernels are launched."""
    if folder == "paper":
        for rows in (29000, 25601, 28160):
            yield from ((f"{name} {rows}", call) for name, call in paper_calls(rows))
        return
    if folder == "retrieval":
        x = torch.zeros(100, 2048)
        for screening in (False, True):
            yield f"screening={screening}", functools.partial(distance_block, x, x, x[0], screening)
        return
    for sample in importlib.import_module(f"cdkernels.ops.{folder}.samples").SAMPLES:
        for dtype in _backends.FUSED_DTYPES if sample.model_sized else ():
            for layout in ("contiguous", "channels_last"):
                arguments = sample.op, sample.arguments("cpu", dtype, layout), sample.differentiable
                yield f"{sample.name} {dtype} {layout}", functools.partial(evaluate, *arguments)


def paper_calls(rows):
    """The paper's shapes, with a memory length and a class count of `rows`."""
    x = torch.empty(128, 64, 64, 32, requires_grad=True)
    for layout in (torch.contiguous_format, torch.channels_last):
        maps = x.contiguous(memory_format=layout)
        yield "idm", lambda x=maps: cdkernels.IDM(64)(x)[0].sum().backward()
        yield "dsbn", lambda x=maps: cdkernels.DSBN2d(64, relu=True)(x).sum().backward()
    features, labels = torch.empty(rows, 2048), torch.zeros(rows, dtype=torch.int64)
    anchors = features[:128].clone().requires_grad_()
    yield (
        "mining",
        lambda: (
            functional.hardest_pairs(anchors, labels[:128], features, labels)[0].sum().backward()
        ),
    )
    weight = torch.empty(rows // 10, 256)
    yield (
        "impact",
        lambda: functional.sample_impact_scores(weight[:2048], weight, None, labels[:2048]),
    )


def main(architecture, folder):
    launches, known = compile_instead_of_launching(int(architecture)), {}
    for description, call in calls(folder):
        with _backends.backend("triton"):
            call()
        for kernel, programs in launches:
            if kernel.hash not in known:
                known[kernel.hash] = resources(kernel)
            print(
                json.dumps(
                    {"call": description, "programs": programs, "hash": kernel.hash}
                    | known[kernel.hash]
                )
            )
        launches.clear()


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(*sys.argv[1:])
