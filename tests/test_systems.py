"""What happens on systems that lack something: Apple's GPUs, Windows and old libraries."""

import json
import subprocess
import sys
import tomllib

import numpy as np
import pytest
import torch
from packaging.requirements import Requirement
from support import ROOT
from support.runs import failure, quick_command
from torch import distributed

import cdkernels
from cdkernels import _distributed
from cdkernels.inference.devices import resolve_device

REFUSAL = "Apple's GPUs are not supported"
# setuptools is set up for this system first, so that only setup.py takes it for Windows.
BUILD_AS_ON_WINDOWS = """
import runpy, setuptools, sys, sysconfig
import setuptools.command.build_ext
sysconfig.get_config_vars()
sys.platform, sys.argv = "win32", ["setup.py", "-q", "build_ext", "--build-lib", sys.argv[1]]
runpy.run_path("setup.py")
"""


@pytest.mark.parametrize("name", ["mps", "mps:0", torch.device("mps")], ids=repr)
def test_python_refuses_mps(name, tmp_path):
    with pytest.raises(cdkernels.InputError, match=REFUSAL):
        cdkernels.load(tmp_path, device=name)


def test_every_command_refuses_mps(tmp_path):
    np.save(features := tmp_path / "features.npy", np.eye(40, dtype=np.float32))
    training = quick_command("idm", tmp_path)
    run, data, table = tmp_path / "run", tmp_path / "target.npz", tmp_path / "out.csv"
    for command in (
        training,
        ("evaluate", run, "--data", data),
        ("embed", run, data, "--out", tmp_path / "out.npy"),
        ("predict", run, data, "--out", table),
        ("search", run, data, "--gallery", data, "--out", table),
        ("cluster", features, "--out", table),
    ):
        assert f"--device mps: {REFUSAL}" in failure(*command, "--device", "mps")
    assert not run.exists()


def test_auto_takes_a_macs_processor(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert resolve_device("auto") == torch.device("cpu")


@pytest.mark.parametrize(
    ("has_gpu", "has_nccl", "backends"),
    [(True, True, "cpu:gloo,cuda:nccl"), (True, False, "gloo"), (False, True, "gloo")],
)
def test_nccl_is_used_only_where_torch_has_it(has_gpu, has_nccl, backends, monkeypatch):
    asked = []
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    monkeypatch.setattr(distributed, "is_nccl_available", lambda: has_nccl)
    monkeypatch.setattr(distributed, "init_process_group", lambda name, **_: asked.append(name))
    monkeypatch.setattr(distributed, "destroy_process_group", lambda: None)
    with _distributed.process_group():
        assert asked == [backends]


def test_a_build_on_windows_compiles_nothing_and_records_why(tmp_path):
    subprocess.run([sys.executable, "-c", BUILD_AS_ON_WINDOWS, tmp_path], cwd=ROOT, check=True)
    (record,) = (tmp_path / "cdkernels").iterdir()
    skipped = json.loads(record.read_text())
    assert skipped.keys() == {"_cpu_kernels", "_arrays", "_cuda_kernels"}
    assert all("not built on Windows" in reason for reason in skipped.values())


@pytest.mark.parametrize(
    ("name", "version", "platform"),
    [
        ("onnxscript", "0.5.7", "linux"),
        ("tensorboard", "2.16.1", "linux"),
        ("numpy", "1.26.4", "win32"),
    ],
)
def test_releases_that_do_not_serve_are_excluded(name, version, platform):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needs = map(Requirement, project["dependencies"] + project["optional-dependencies"]["train"])
    assert any(
        need.name == name
        and (need.marker is None or need.marker.evaluate({"sys_platform": platform}))
        and version not in need.specifier
        for need in needs
    )
