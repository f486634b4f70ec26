import os
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import cdkernels
from cdkernels import _backends, _internals, _native


def python(code, **environment):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"} | environment
    return subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )


def test_default_is_the_best_for_the_tensor():
    assert cdkernels.active_backend(torch.ones(1)) == "cpu"
    assert cdkernels.active_backend(torch.ones(1).double()) == "reference"
    assert cdkernels.active_backend(torch.ones(1, device="meta")) == "reference"


def test_forcing_nests_and_restores():
    x = torch.ones(1)
    with cdkernels.backend("reference"):
        with pytest.raises(KeyError), cdkernels.backend("cpu"):
            raise KeyError
        assert cdkernels.active_backend(x) == "reference"
    assert cdkernels.active_backend(x) == "cpu"


def test_a_forced_back_end_never_falls_back():
    x = torch.randn(2, 4, 2, 2)
    with cdkernels.backend("cpu"):
        with pytest.raises(TypeError, match="float64"):
            cdkernels.IDM(4).double()(x.double())
        with pytest.raises(RuntimeError, match="expects cpu tensors, got meta"):
            cdkernels.IDM(4).to("meta")(x.to("meta"))
    with pytest.raises(ValueError, match="got 'gpu'"), cdkernels.backend("gpu"):
        pass


def test_a_compiled_function_follows_the_forced_back_end():
    graphs = []

    def record(graph, inputs):
        graphs.append(graph.print_readable(print_output=False))
        return graph

    compiled = torch.compile(cdkernels.IDM(4), backend=record, fullgraph=True)
    for name in ("cpu", "reference"):
        with cdkernels.backend(name):
            compiled(torch.randn(2, 4, 2, 2))
    assert ["idm_forward" in graph for graph in graphs] == [True, False]


def test_a_missing_library_warns_once_and_uses_the_reference(monkeypatch):
    monkeypatch.setattr(_native, "load_ops", lambda name: "no C++ compiler was found")
    monkeypatch.setattr(_backends, "_resolved", {})
    monkeypatch.setattr(_backends, "_warned", set())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for dtype in (torch.float32, torch.float32, torch.bfloat16):
            assert len(cdkernels.IDM(4)(torch.ones(2, 4, 2, 2, dtype=dtype))[0]) == 3
    assert len(caught) == 1
    assert "no C++ compiler was found. On Linux, macOS or WSL 2, install" in str(caught[0].message)
    with pytest.raises(RuntimeError, match="unavailable"), cdkernels.backend("cpu"):
        pass


def test_environment_variables_force_back_end_and_instruction_set():
    code = """
import torch, cdkernels
print(cdkernels._backends.active_instruction_set())
cdkernels.active_backend(torch.ones(1))
"""
    result = python(code, CDKERNELS_BACKEND="triton", CDKERNELS_ISA="portable")
    assert result.stdout == "portable\n"
    assert "triton back end expects cuda tensors, got cpu" in result.stderr


def test_import_loads_only_torch_and_numpy():
    heavy = "triton", "scipy", "sklearn", "faiss", "torchvision", "timm", "torch._dynamo"
    result = python(f"import sys, cdkernels; print([m for m in {heavy} if m in sys.modules])")
    assert result.stdout == "[]\n", result.stderr


def test_each_instruction_set_runs_its_own_code():
    module, x = cdkernels.IDM(64), torch.randn(64, 64, 9, 9)
    results = set()
    for name in _backends.supported_instruction_sets():
        with cdkernels.instruction_set(name):
            results.add(module(x)[1].detach().numpy().tobytes())
    # Vectors of another width sum in another order.
    assert len(results) == len(_backends.supported_instruction_sets())
    with pytest.raises(ValueError, match="got 'neon'"), cdkernels.instruction_set("neon"):
        pass


@pytest.mark.parametrize("setting", ["backend", "instruction_set"])
def test_blocks_that_overlap_in_two_threads_leave_nothing_forced(setting):
    x, both_open, first_closed = torch.ones(1), threading.Barrier(2, timeout=30), threading.Event()
    block = getattr(cdkernels, setting)
    values = {"backend": ("reference", "cpu")}.get(setting, ("portable",) * 2)

    def second():
        with block(values[1]):
            both_open.wait()
            assert first_closed.wait(30)

    best = _backends.active_instruction_set()
    with ThreadPoolExecutor(1) as pool:
        with block(values[0]):
            other = pool.submit(second)
            both_open.wait()
            assert cdkernels.active_backend(x) == ("reference" if setting == "backend" else "cpu")
        first_closed.set()
        other.result()
    assert cdkernels.active_backend(x.double()) == "reference"
    assert (cdkernels.active_backend(x), _backends.active_instruction_set()) == ("cpu", best)


def test_a_thread_with_no_block_follows_the_open_one():
    with cdkernels.backend("reference"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(cdkernels.active_backend, torch.ones(1)).result() == "reference"


def test_without_a_c_compiler_a_gpu_warns_once_and_uses_the_next_back_end():
    code = """
import torch, warnings
from cdkernels import _backends
warnings.simplefilter("always")
for has_cuda in (False, True, False):
    print(_backends._resolve(None, "cuda", torch.float32, has_cuda))
"""
    result = python(code, CC="absent-compiler")
    second = "reference" if _backends.why_unavailable("cuda") else "cuda"
    assert result.stdout.split() == ["reference", second, "reference"]
    assert result.stderr.count("Triton needs a C compiler, and absent-compiler was not found") == 1


def test_the_private_names_that_we_use_still_exist():
    """Each has a slower stand-in, so only this test would show that one has gone."""
    from cdkernels.ops._triton.launch import HAS_SHORTCUT

    assert HAS_SHORTCUT
    assert not _internals.is_observed()
    assert torch.func.grad(lambda x: x * _internals.is_transformed())(torch.ones(())) == 1
    with torch.autograd.forward_ad.dual_level():
        assert _internals.is_transformed()
