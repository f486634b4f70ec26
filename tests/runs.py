"""Tiny real data sets, and the command line called in this process."""

import contextlib
import io
import json

import numpy as np
from sklearn.datasets import load_digits

from cdkernels.cli import main


def write_digits(path, first=0, invert=False, **changes):
    """300 optical digits as an archive. A change of None removes that key."""
    digits = load_digits()
    images = (digits.images[first : first + 300] * 15).astype(np.uint8)
    images, ids = 255 - images if invert else images, digits.target[first : first + 300]
    arrays = {}
    for split, rows in {
        "train": np.s_[:200],
        "query": np.s_[200:230],
        "gallery": np.s_[230:],
    }.items():
        arrays |= {f"{split}_images": images[rows], f"{split}_pids": ids[rows]}
        arrays[f"{split}_camids"] = np.arange(300)[rows] % 3
    np.savez(path, **{k: v for k, v in (arrays | changes).items() if v is not None})
    return path


def call(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main([str(argument) for argument in arguments])
    return status, out.getvalue(), err.getvalue()


def result(*arguments):
    status, out, err = call(*arguments, "--json")
    assert status == 0, err
    return json.loads(out)


def failure(*arguments):
    """The one line that a failing command ends with."""
    status, out, err = call(*arguments)
    assert (status, out) == (1, "")
    assert err.splitlines()[-1].startswith("cdkernels: error: ")
    return err.splitlines()[-1]


def history(folder):
    records = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return [{k: v for k, v in record.items() if k != "seconds"} for record in records]
