"""What the tests share: back ends to run under, golden files and real data."""

import contextlib
import functools
import os
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

import cdkernels
from cdkernels import _backends
from cdkernels.ops._samples import all_samples

ROOT = Path(__file__).parents[2]
GOLDEN = ROOT / "tests" / "golden"
DATA = Path(os.environ.get("CDKERNELS_TEST_DATA", ROOT.parent / "shared" / "data"))
GPU = torch.cuda.is_available()
needs_convolution_kernels = pytest.mark.skipif(
    _backends.active_instruction_set() == "portable",
    reason="the portable build leaves convolutions and linear layers to torch",
)


@dataclass(frozen=True)
class Target:
    backend: str
    device: str = "cpu"
    isa: str | None = None

    def __str__(self):
        return f"{self.backend}-{self.isa}" if self.isa else self.backend

    @property
    def is_default(self):
        return self.isa in (None, _backends.supported_instruction_sets()[-1])

    @property
    def interpreted(self):
        return self.backend == "triton" and not GPU

    @contextlib.contextmanager
    def active(self):
        if self.isa and self.isa not in _backends.supported_instruction_sets():
            pytest.skip(f"this processor lacks {self.isa}")
        isa = cdkernels.instruction_set(self.isa) if self.isa else contextlib.nullcontext()
        with cdkernels.backend(self.backend), isa:
            yield


TARGETS = [
    Target("reference"),
    *(Target("cpu", isa=isa) for isa in _backends.INSTRUCTION_SETS),
    Target("triton", "cuda" if GPU else "cpu"),
    *[Target("cuda", "cuda")] * (GPU and _backends.why_unavailable("cuda") is None),
]

# An op lists its most general sample first.
FIRST_SAMPLES = list({s.op: s for s in reversed(list(all_samples())) if not s.model_sized}.values())


@functools.cache
def _arrays(file):
    with np.load(GOLDEN / f"{file}.npz", allow_pickle=False) as archive:
        return dict(archive)


def golden(file, case, device="cpu"):
    """The tensors of one golden case, keyed without its prefix."""
    tensors = {k: torch.tensor(v, device=device) for k, v in under(_arrays(file), case).items()}
    assert tensors, f"{file} has no {case}"
    return tensors


def under(mapping, prefix):
    return {
        k.removeprefix(f"{prefix}/"): v for k, v in mapping.items() if k.startswith(f"{prefix}/")
    }


def assert_near(got, want, tolerance=1e-5, name=""):
    """max|got - want| <= tolerance * max|want| + 1e-7. Integers must be equal; NaN never passes."""
    got, want = (torch.as_tensor(value).detach().cpu() for value in (got, want))
    assert got.shape == want.shape, name
    if not want.is_floating_point():
        assert torch.equal(got, want), name
    elif want.numel():
        error = (got.double() - want.double()).abs().max()
        assert error <= tolerance * want.abs().max().double() + 1e-7, f"{name}: error {error:.3g}"


def assert_all_near(got, want, tolerance=1e-5):
    assert got.keys() == want.keys()
    for name in want:
        assert_near(got[name], want[name], tolerance, name)


def gradients(module):
    return {name: p.grad for name, p in module.named_parameters() if p.grad is not None}


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def real_data(name):
    path = DATA / name
    if not path.exists():
        pytest.skip(f"the real data file {name} is absent; set CDKERNELS_TEST_DATA to its folder")
    return path


def unpack_ward(folder, every=1):
    """WARD's pedestrians in Market-1501's layout, or one image in `every`."""
    with zipfile.ZipFile(real_data("identity/ward.zip")) as archive:
        archive.extractall(folder, [n for n in archive.namelist() if n.endswith(".jpg")][::every])
    return folder / "ward"


def saved_bytes(function):
    """The bytes of distinct storages that autograd keeps for the backward of function()."""
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        function()
    return sum(storages.values())


def assert_identical(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def compiling_environment():
    """For a process in which Triton compiles its kernels instead of interpreting them."""
    kept = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    return kept | {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests'}", "CUDA_VISIBLE_DEVICES": ""}


def sweep(*values, **options):
    """A case of a parametrised test that is left to `make test-slow`."""
    return pytest.param(*values, marks=pytest.mark.slow, **options)
