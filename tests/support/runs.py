"""Tiny real data sets, and the command line called in this process."""

import contextlib
import csv
import io
import json

import numpy as np
import torch
from PIL import Image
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


def write_classes(path, first=0, count=120, classes=3, names=None, **changes):
    """Optical digits as a classification archive, with a third of them to test."""
    digits = load_digits(n_class=classes)
    images = (digits.images[first : first + count] * 15).astype(np.uint8)
    labels = digits.target[first : first + count]
    labels, cut = labels if names is None else np.array(names)[labels], 2 * count // 3
    arrays = {
        "train_images": images[:cut],
        "train_labels": labels[:cut],
        "test_images": images[cut:],
        "test_labels": labels[cut:],
    }
    np.savez(path, **{k: v for k, v in (arrays | changes).items() if v is not None})
    return path


def write_digit_files(root, names, first=0):
    """Each name, with {digit} and {row} filled in, gets the next optical digit. Returns the files."""
    digits, files = load_digits(), []
    for row, name in enumerate(names, first):
        files.append(file := root / name.format(digit=digits.target[row], row=row))
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((digits.images[row] * 15).astype(np.uint8)).save(file)
    return files


def quick_command(method, folder):
    """A few seconds of training on digits, into folder/run."""
    common = (
        "--height",
        16,
        "--width",
        16,
        "--batch-size",
        16,
        "--epochs",
        2,
        "--out",
        folder / "run",
    )
    if method == "agra":
        data = (
            "--source",
            write_classes(folder / "source.npz"),
            "--target",
            write_classes(folder / "target.npz", 300),
        )
        return "train", method, *data, *common, "--source-iters", 20, "--iters", 3
    a, b = write_digits(folder / "source.npz"), write_digits(folder / "target.npz", 900)
    if method == "cluster-contrast":
        return "train", method, "--target", b, *common, "--iters", 4, "--k1", 10
    if method == "supervised":
        return "train", method, "--data", b, *common, "--iters", 4
    if method == "dgd":
        return "train", method, "--domain", a, b, *common, "--iters", 4
    return (
        "train",
        method,
        "--source",
        a,
        "--target",
        b,
        *common,
        "--warmup-iters",
        10,
        "--iters",
        3,
        "--k1",
        10,
    )


def checkpoint(folder):
    return torch.load(folder / "checkpoint.pt", "cpu", weights_only=True)


def read_rows(file):
    with file.open(encoding="utf-8", newline="") as lines:
        return list(csv.DictReader(lines))
