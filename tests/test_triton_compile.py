import json
import os
import re
import subprocess
import sys

import pytest
from support import ROOT

KERNEL_FILES = sorted(
    set(ROOT.glob("cdkernels/**/_triton.py")) - {ROOT / "cdkernels/ops/_triton.py"}
)


def launches(architecture, folder):
    command = [sys.executable, ROOT / "tests" / "compile_triton.py", str(architecture), folder]
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    output = subprocess.check_output(
        command, env=environment | {"PYTHONPATH": str(ROOT)}, text=True
    )
    return [json.loads(line) for line in output.splitlines()]


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("file", KERNEL_FILES, ids=lambda file: file.parent.name)
def test_every_kernel_compiles_without_spills(file, architecture):
    records = launches(architecture, file.parent.name)
    assert {r["kernel"] for r in records} >= set(
        re.findall(r"def (\w+_kernel)\(", file.read_text())
    )
    assert [r for r in records if r["stack"] or r["shared"] > 99 * 1024] == []
    # TF32 may only screen candidates that are then scored again.
    assert [
        r
        for r in records
        if r["tf32"] and "screen" not in r["kernel"] + r["call"].replace("screening=False", "")
    ] == []


def test_the_papers_shapes_fill_an_h100_and_never_recompile():
    records = launches(90, "paper")
    # These touch only weights and statistics, a few thousand values.
    small = "_fold", "_logit_gradient", "_layer_backward", "_merge", "_centre"
    assert [r for r in records if r["programs"] < 132 and not r["kernel"].startswith(small)] == []
    assert {r["hash"] for r in records} == {r["hash"] for r in records if "29000" in r["call"]}
