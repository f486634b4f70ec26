"""The trainers on real images through the kernels, against the reference back end."""

import json
import subprocess
import sys

import pytest
from support import GPU, ROOT, compiling_environment, sweep, unpack_ward
from support.runs import history, result, write_classes

EPOCHS = {"idm": 2, "cluster-contrast": 2, "dgd": 4, "agra": 3}  # of all its stages, by method
IDM_TERMS = {"ce", "triplet", "xbm", "bridge_prob", "bridge_feat", "diversity", "clusters", "mAP"}
CLUSTERING = "--k1 4 --k2 2 --min-samples 2"


def command_of(method, folder):
    """Rounding can move a cluster's edge, and with it a batch. So the images are few, and a ResNet,
    which spreads rounding faster, gets a low rate. AGRA gets no dropout, whose masks would differ.
    """
    flags = "--recipe small --epochs 2 --iters 1 --batch-size 8 --no-tensorboard"
    if method == "agra":
        source, target = write_classes(folder / "a.npz"), write_classes(folder / "b.npz", 300)
        flags += " --source-iters 2 --dropout 0"
        return "train", method, "--source", source, "--target", target, *flags.split()
    ward = unpack_ward(folder, every=40)
    data, own_flags = {
        "idm": (("--source", ward, "--target", ward), f"--warmup-iters 0 --use-xbm {CLUSTERING}"),
        "cluster-contrast": (("--target", ward), f"{CLUSTERING} --num-instances 4"),
        "dgd": (("--domain", ward), "--pipeline jstl+dgd"),
    }[method]
    network = "--arch resnet18 --height 128 --width 48 --lr 2e-6"
    if not GPU and method == "idm":  # Triton's interpreter is slow
        network = "--height 32 --width 16 --lr 3.5e-4"
    return "train", method, *data, *f"{flags} {own_flags} {network}".split()


@pytest.mark.parametrize(
    ("method", "backend"),
    [(method, "triton") for method in EPOCHS]
    if GPU
    else [sweep("idm", "triton"), *(sweep(method, "cpu") for method in EPOCHS)],
)
def test_steps_agree_with_the_reference(method, backend, tmp_path):
    command = command_of(method, tmp_path)
    for name in (backend, "reference"):
        result(*command, "--backend", name, "--out", tmp_path / name)
    fused, reference = history(tmp_path / backend), history(tmp_path / "reference")
    assert len(fused) == EPOCHS[method]
    required = {"loss", *IDM_TERMS} if method == "idm" else {"loss"}
    for got, want in zip(fused, reference, strict=True):
        numbers = {name for name, value in want.items() if isinstance(value, int | float)}
        for term in required | numbers:
            assert got[term] == pytest.approx(want[term], rel=1e-3, abs=1e-5), term


@pytest.mark.slow
def test_every_launch_of_those_steps_compiles_for_an_h100(tmp_path):
    command = command_of("idm", tmp_path)
    shadowed = [sys.executable, ROOT / "tests/support/gpu/recording_driver.py", *map(str, command)]
    shadowed += ["--backend", "triton", "--device", "cpu", "--out", tmp_path / "run"]
    output = subprocess.check_output(shadowed, env=compiling_environment(), text=True)
    launches = json.loads(output.splitlines()[-1])
    assert (launches["_unmix_kernel"], launches["_hinge_kernel"]) == (2, 4)
    assert launches["_norm_forward_kernel"] >= launches["_norm_backward_kernel"] >= 10
