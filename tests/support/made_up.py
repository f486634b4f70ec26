"""Made-up people and faces, whose right scores are known, and quick runs on them."""

import contextlib
import csv
import io
import json
import re
import zlib

import numpy as np
import torch
from PIL import Image

from cdkernels.cli import main

EXPRESSIONS = ("surprise", "fear", "disgust", "happy", "sad", "angry", "neutral")
QUICK = "--epochs 1 --iters 1 --batch-size 4 --device cpu --workers 0 --no-tensorboard"
QUICK_IDM = f"{QUICK} --num-instances 2 --warmup-iters 0 --k1 4 --k2 1 --min-samples 2"


def call(*arguments):
    """(exit status, standard output, standard error). The last omits the test's own folder."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main([str(argument) for argument in arguments])
    return status, out.getvalue(), re.sub(r"(?<!\S)/\S*?/test_\w+", "", err.getvalue())


def succeed(*arguments):
    status, out, err = call(*arguments)
    assert status == 0, err
    return out


def refused(outcome, cause):
    """Whether the command failed. If it did, its last line must match `cause`."""
    status, _, err = outcome
    assert status == 0 or re.search(cause, err.splitlines()[-1], re.IGNORECASE), err
    return status != 0


def told(outcome, cause):
    """Whether the command failed or warned, naming `cause`."""
    warnings = re.findall(r"^cdkernels: warning:.*", outcome[2], re.MULTILINE)
    return refused(outcome, cause) or bool(re.search(cause, " ".join(warnings), re.IGNORECASE))


def scores(run, data):
    return json.loads(succeed("evaluate", run, "--data", data, "--json"))


def features(run, images, *flags):
    out = images.with_name(f"{images.name}.npy")
    succeed("embed", run, images, "--out", out, *flags)
    return np.load(out)


def idm_command(source, target, run, flags="--arm source-only"):
    data = "--source", source, "--target", target, "--out", run
    return "train", "idm", *data, *QUICK_IDM.split(), *flags.split()


def trained_weights(run):
    return torch.load(run / "checkpoint.pt")["state_dict"]


def pattern(*key, side=32):
    """Four by four grey blocks in 0..1, the same for the same key."""
    blocks = np.random.default_rng(zlib.crc32(repr(key).encode())).random((4, 4))
    return np.kron(blocks, np.ones((side // 4, side // 4)))


def person(identity, camera, shot):
    """It looks most like the same identity's other pictures from the same camera."""
    view = 0.3 * pattern(identity) + 0.6 * pattern(identity, camera)
    return view + 0.1 * pattern(identity, camera, shot)


def face(expression, shot, side=32):
    return 0.9 * pattern(expression, side=side) + 0.1 * pattern(expression, shot, side=side)


def save(file, levels):
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((255 * levels).round().astype(np.uint8)).save(file)
    return file


def write_people(root, name, folders=("train", "query", "gallery"), identities=6, cameras=(1, 2)):
    """Writes root/FOLDER/NAME for each split. Returns rows of (path, id, camera, split)."""
    rows = []
    parts = ("train", 1, (0, 1)), ("query", 101, (0,)), ("gallery", 101, (1, 2))
    for folder, (split, first, shots) in zip(folders, parts, strict=False):
        for identity in range(first, first + identities):
            for camera in cameras:
                for shot in shots:
                    file = root / folder / name.format(id=identity, camera=camera, shot=shot)
                    save(file, person(identity, camera, shot))
                    rows.append((file, identity, camera, split))
    return rows


def write_faces(root, folders=EXPRESSIONS, expressions=EXPRESSIONS, shots=2):
    for folder, expression in zip(folders, expressions, strict=True):
        for shot in range(shots):
            save(root / str(folder) / f"{shot}.png", face(expression, shot))
    return root


def write_manifest(file, rows, header="path,id,camera,split"):
    with file.open("w", encoding="utf-8", newline="") as text:
        csv.writer(text).writerows([header.split(","), *rows])
    return file


def write_plain_people(root):
    """24 training pictures of 6 identities, in a folder each."""
    write_people(root, "{id}/{camera}-{shot}.png", folders=["."])
    return root


def train_person_model(root):
    people = write_plain_people(root / "people")
    succeed(*idm_command(people, people, root / "run"))
    return root / "run"


def train_face_model(root, flags):
    faces = write_faces(root / "faces", shots=4)
    data = "--source", faces, "--target", faces, "--out", root / "run"
    succeed("train", "agra", *data, *f"{QUICK} --arm source-only --batch-size 14 {flags}".split())
    return root / "run"
