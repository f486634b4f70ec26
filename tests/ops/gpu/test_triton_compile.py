"""The Triton kernels on their way to a GPU that need not exist. See recording_driver.py."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, compiling_environment
from support.runs import quick_command

KERNEL_FILES = sorted(set(ROOT.glob("cdkernels/**/_triton.py")))


def findings(task, architecture=90, environment=None):
    command = [
        sys.executable,
        ROOT / "tests/support/gpu/compile_triton.py",
        str(architecture),
        task,
    ]
    return json.loads(subprocess.check_output(command, env=environment or compiling_environment()))


def assert_fit_for_a_device(records):
    assert [r for r in records if r["stack"] or r["shared"] > 99 * 1024] == []
    assert [r for r in records if r["conflicts"]] == []
    # Fused at the compiler's whim, threads round one value differently and pick different rows.
    assert [r for r in records if r["may_fuse"]] == []
    # TF32 may only screen candidates that are then scored again.
    tf32 = [r["kernel"] + r["call"] for r in records if r["tf32"]]
    assert [name for name in tf32 if "screen" not in name.replace("screening=False", "")] == []


@pytest.mark.slow
def test_the_papers_shapes_compile_fill_an_h100_and_never_recompile():
    records = findings("paper")
    assert_fit_for_a_device(records)
    # These touch only weights and statistics, a few thousand values.
    small = "_fold", "_logit_gradient", "_centre", "_hinge", "_sums"
    large = [r for r in records if not r["kernel"].startswith(small)]
    large = [r for r in large if not (r["kernel"].startswith("_layer") and "idm" in r["call"])]
    assert [r for r in large if r["programs"] < 128] == []
    assert {r["hash"] for r in records} == {r["hash"] for r in records if "29000" in r["call"]}


def test_each_layers_launches():
    found = {layer.pop("layer"): layer for layer in findings("launches")}
    assert {name: (layer["triton"], layer["torch"]) for name, layer in found.items()} == {
        "DSBN": (2, []),
        "FusedBatchNorm": (2, []),
        "FusedBatchNorm, large": (4, []),
        "FusedBatchNorm, eval": (1, []),
        "dropout": (2, ["randint"]),
        "IDM": (8, []),
        "mining": (5, ["mul"]),
        "graph": (7, ["randint", "_foreach_copy_"]),
        "crop": (2, []),
        "impact": (2, ["amax", "amin", "sub"]),
    }
    assert [name for name, layer in found.items() if not layer["shortcut"]] == []
    assert [name for name, layer in found.items() if not layer["repeats"]] == []


def test_a_cached_launch_follows_dtype_and_alignment():
    kernels = findings("respecialisations")
    assert len(set(kernels)) == 3
    assert kernels[:3] == kernels[3:]


@pytest.fixture(params=["newest", "oldest"])
def each_triton(request):
    """An environment that imports that release. `make test-slow` installs the oldest."""
    environment = compiling_environment()
    if request.param == "oldest":
        if not (folder := os.environ.get("CDKERNELS_OLDEST_TRITON")):
            pytest.skip("set CDKERNELS_OLDEST_TRITON to a folder that holds Triton 3.6")
        environment["PYTHONPATH"] += f"{os.pathsep}{Path(folder).resolve()}"
    return environment


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("file", KERNEL_FILES, ids=lambda file: file.parent.name)
def test_every_kernel_compiles_without_spills(file, architecture, each_triton):
    records = findings(file.parent.name, architecture, each_triton)
    kernels = set(re.findall(r"def (\w+_kernel)\(", file.read_text()))
    assert {r["kernel"] for r in records} >= kernels
    assert_fit_for_a_device(records)


@pytest.mark.slow
def test_every_launch_of_the_op_tests_compiles(each_triton):
    """The suite's Triton cases again, compiled for sm_90, with values from the C++ kernels."""
    command = [sys.executable, "-m", "pytest", "-q", "-n", "2", "-m", ""]
    command += ["-k", "triton and not only_the_kernel_sees"]  # the C++ refuses that test's bad ids
    command += [
        f"--ignore={ROOT}/tests/ops/gpu/test_{name}.py" for name in ("triton_compile", "real_steps")
    ]
    environment = each_triton | {"CDKERNELS_TEST_SHADOW": "1"}
    outcome = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert outcome.returncode == 0, outcome.stdout[-4000:]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "flags"),
    [
        ("idm", "--use-xbm --group-size 8"),
        ("idm", "--precision bfloat16 --no-channels-last"),
        ("dgd", "--pipeline all"),
        ("cluster-contrast", "--save-memory --use-hard"),
        ("agra", ""),
        ("agra", "--no-intra --precision float16"),
        ("agra", "--no-inter"),
    ],
)
def test_every_launch_of_the_trainers_compiles(method, flags, each_triton, tmp_path):
    command = [*quick_command(method, tmp_path), *flags.split(), "--device", "cpu"]
    shadowed = [sys.executable, ROOT / "tests/support/gpu/recording_driver.py", *map(str, command)]
    output = subprocess.check_output([*shadowed, "--backend", "triton"], env=each_triton, text=True)
    assert "_norm_backward_kernel" in json.loads(output.splitlines()[-1])
