"""Runs and extraction choose cuDNN's flags themselves, and leave the caller's as they were."""

import pytest
import torch
from support.runs import quick_command, result
from torch.backends import cudnn

from cdkernels.data.loading import loader
from cdkernels.inference.cudnn import repeatable_convolutions

REPEATABLE = {"benchmark": False, "deterministic": True, "allow_tf32": False, "conv": "ieee"}
CALLERS = {
    "default": [],
    "benchmark": [(cudnn, "benchmark", True)],
    "no TF32": [(cudnn, "allow_tf32", False), (cudnn, "deterministic", True)],
    "no TF32 in convolutions": [(cudnn.conv, "fp32_precision", "ieee")],
    "TF32 in convolutions": [(cudnn, "allow_tf32", False), (cudnn.conv, "fp32_precision", "tf32")],
    "TF32 by inheritance": [(cudnn, "allow_tf32", False), (cudnn, "fp32_precision", "tf32")],
}


def flags():
    try:
        allow_tf32 = cudnn.allow_tf32
    except RuntimeError:
        allow_tf32 = "mixed"
    return {
        "benchmark": cudnn.benchmark,
        "deterministic": cudnn.deterministic,
        "allow_tf32": allow_tf32,
        "conv": cudnn.conv.fp32_precision,
    }


@pytest.fixture(autouse=True)
def torchs_defaults():
    """The flags of a fresh process, in place of the test suite's."""
    with cudnn.flags(enabled=True, benchmark=False, deterministic=False, allow_tf32=True):
        yield
        cudnn.fp32_precision, cudnn.allow_tf32 = "none", True


@pytest.mark.parametrize("caller", CALLERS)
def test_any_callers_flags_come_back_even_after_an_error(caller):
    for change in CALLERS[caller]:
        setattr(*change)
    before = flags(), cudnn.rnn.fp32_precision
    with pytest.raises(KeyError), repeatable_convolutions():
        assert flags() == REPEATABLE
        raise KeyError
    assert (flags(), cudnn.rnn.fp32_precision) == before


def test_blocks_may_overlap_as_those_of_two_threads_do():
    before, first, second = flags(), repeatable_convolutions(), repeatable_convolutions()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    between = flags()
    second.__exit__(None, None, None)
    assert (between, flags()) == (REPEATABLE, before)


def test_every_batch_of_training_and_scoring_has_the_same_flags(tmp_path, monkeypatch):
    seen, gathered = [], loader.gathered

    def noting(*arguments):
        for batch in gathered(*arguments):
            seen.append(flags())
            yield batch

    monkeypatch.setattr(loader, "gathered", noting)
    torch.backends.cudnn.benchmark = True
    before = flags()
    for command in (
        (*quick_command("idm", tmp_path), "--epochs", 1),
        ("evaluate", tmp_path / "run", "--data", tmp_path / "target.npz"),
    ):
        seen.clear()
        result(*command)
        assert seen
        assert all(each == REPEATABLE for each in seen)
        assert flags() == before
