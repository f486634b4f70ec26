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


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("file", KERNEL_FILES, ids=lambda file: file.parent.name)
def test_every_kernel_compiles_without_spills(file, architecture):
    command = [sys.executable, ROOT / "tests" / "compile_triton.py", str(architecture)]
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    output = subprocess.check_output([*command, file.parent.name], env=environment, text=True)
    records = [json.loads(line) for line in output.splitlines()]
    assert {r["kernel"] for r in records} >= set(
        re.findall(r"def (\w+_kernel)\(", file.read_text())
    )
    assert [r for r in records if r["stack"] or r["shared"] > 99 * 1024] == []
