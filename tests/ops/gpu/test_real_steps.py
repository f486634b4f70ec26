"""IDM's trainer on real pedestrians through the Triton kernels, against the reference back end."""

import json
import subprocess
import sys

import pytest
from support import GPU, ROOT, compiling_environment, unpack_ward
from support.runs import history, result

TERMS = "loss", "ce", "triplet", "xbm", "bridge_prob", "bridge_feat", "diversity", "clusters", "mAP"


@pytest.fixture
def command(tmp_path):
    """Rounding can move a cluster's edge, and with it a batch. So the images are few, and a ResNet,
    which spreads rounding faster, gets a low rate."""
    ward = unpack_ward(tmp_path, every=40)
    flags = "--recipe small --warmup-iters 0 --epochs 2 --iters 1 --use-xbm"
    flags += (
        " --arch resnet18 --height 128 --width 48 --lr 2e-6"
        if GPU
        else " --height 32 --width 16 --lr 3.5e-4"
    )
    flags += " --batch-size 8 --k1 4 --k2 2 --min-samples 2 --no-tensorboard"
    return "train", "idm", "--source", ward, "--target", ward, *flags.split()


@pytest.mark.parametrize(
    "where", ["device"] if GPU else [pytest.param("interpreter", marks=pytest.mark.slow)]
)
def test_triton_steps_agree_with_the_reference(where, command, tmp_path):
    for backend in ("triton", "reference"):
        result(*command, "--backend", backend, "--out", tmp_path / backend)
    fused, reference = history(tmp_path / "triton"), history(tmp_path / "reference")
    assert len(fused) == 2
    for got, want in zip(fused, reference, strict=True):
        for term in TERMS:
            assert got[term] == pytest.approx(want[term], rel=1e-3, abs=1e-5), term


@pytest.mark.slow
def test_every_launch_of_those_steps_compiles_for_an_h100(command, tmp_path):
    shadowed = [sys.executable, ROOT / "tests/support/gpu/recording_driver.py", *map(str, command)]
    shadowed += ["--backend", "triton", "--device", "cpu", "--out", tmp_path / "run"]
    output = subprocess.check_output(shadowed, env=compiling_environment(), text=True)
    launches = json.loads(output.splitlines()[-1])
    assert (launches["_unmix_kernel"], launches["_hinge_kernel"]) == (2, 4)
    assert launches["_norm_forward_kernel"] >= launches["_norm_backward_kernel"] >= 10
