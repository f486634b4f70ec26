"""Default settings give the right value or a clear refusal, on inputs that they could get wrong."""

import pytest
import torch
from support.people import BRIEF, people

import cdkernels


@pytest.fixture(autouse=True)
def own_cache_and_seed(tmp_path, monkeypatch):
    monkeypatch.setenv("CDKERNELS_CACHE", str(tmp_path / "default-cache"))
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("trained")
    data = people(root / "people")
    cdkernels.train("dgd", domain=data, out=root / "run", pipeline="jstl", cache="memory", **BRIEF)
    return root / "run"
