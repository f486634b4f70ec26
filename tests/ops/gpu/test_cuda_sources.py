"""The CUDA C++ without a GPU: compiled for one, and run on host threads."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import ROOT, sweep

from cdkernels import _backends

SOURCES = sorted(ROOT.glob("csrc/*/cuda.cu"))
TORCH = Path(torch.__file__).parent
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is absent")


@needs_nvcc
@pytest.mark.parametrize("source", SOURCES, ids=lambda source: source.parent.name)
def test_kernels_compile_without_spills(source, tmp_path):
    command = ["nvcc", "-std=c++20", "-O3", "-arch=sm_90", "-Xptxas=-v", "-Werror=all-warnings"]
    command += [f"-I{ROOT / 'csrc'}", "-cubin", source, "-o", tmp_path / "kernels.cubin"]
    report = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
    assert set(re.findall(r"(\d+) bytes (?:spill|stack frame)", report)) == {"0"}


@needs_nvcc
def test_the_install_builds_a_library_that_loads():
    if (reason := _backends.why_unavailable("cuda")) and "torch" in reason and "load" not in reason:
        pytest.skip(reason)
    assert reason is None
    assert torch._C._dispatch_has_kernel_for_dispatch_key("cdkernels_cuda::graph_forward", "CUDA")


@pytest.mark.parametrize(
    ("sanitizer", "runtime"), [sweep("address,undefined", "asan"), sweep("thread", "tsan")]
)
def test_kernels_match_the_reference_on_host_threads(sanitizer, runtime, tmp_path):
    library, here = tmp_path / "emulated.so", ROOT / "tests/support/gpu/cuda_host"
    flags = f"-std=c++20 -O1 -g1 -fPIC -shared -fsanitize={sanitizer} -fno-sanitize-recover=all"
    flags += " -DCDK_CUDA -DCDK_EMULATED -DTORCH_TARGET_VERSION=0x020b000000000000"
    paths = f"-I{ROOT / 'csrc'}", "-isystem", TORCH / "include", "-include", here / "shim.h"
    sources = *SOURCES, *(source.with_name("op.cpp") for source in SOURCES)
    linking = f"-L{TORCH / 'lib'}", "-ltorch_cpu", "-o", library
    subprocess.run(["c++", *flags.split(), *paths, "-x", "c++", *sources, *linking], check=True)
    preload = [
        subprocess.check_output(["c++", f"-print-file-name=lib{name}.so"], text=True).strip()
        for name in (runtime, "stdc++")
    ]
    options = {
        "ASAN_OPTIONS": "detect_leaks=0",
        "TSAN_OPTIONS": "halt_on_error=1",
        "OMP_NUM_THREADS": "1",
    }
    options |= {"OPENBLAS_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT)}
    outcome = subprocess.run(
        [sys.executable, here / "run.py", library],
        env=os.environ | options | {"LD_PRELOAD": " ".join(preload)},
        capture_output=True,
        text=True,
    )
    assert (outcome.returncode, outcome.stdout) == (0, "all match\n"), outcome.stderr[-4000:]
