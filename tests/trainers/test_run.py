"""What the trainers' shared loop promises: nothing lost, and the same result at any scale."""

import errno
import json
import os
import signal
import subprocess
import sys
import time

import pytest
import torch
from support import GPU, ROOT, sweep
from support.runs import checkpoint, failure, history, quick_command, result
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from cdkernels.trainers.registry import METHODS

STATE = "state_dict", "queues", "companions"
# A gloo thread that outlives the run can abort the process as Python exits.
RUN_AND_LEAVE_NO_THREAD = """
import pathlib, sys
from cdkernels.cli import main
assert not main(sys.argv[1:])
threads = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
assert not any("gloo" in name for name in threads), threads
"""


def state(folder):
    return {key: checkpoint(folder)[key] for key in STATE}


@pytest.mark.parametrize(
    ("method", "sign"),
    [
        sweep("idm", "settings.json"),
        ("idm", "checkpoint.pt"),
        sweep("dgd", "stages/jstl.pt"),
        sweep("agra", "checkpoint.pt"),
        sweep("cluster-contrast", "checkpoint.pt"),
    ],
)
@pytest.mark.draws
def test_a_killed_run_resumes_to_the_same_weights(method, sign, tmp_path):
    command = (
        *quick_command(method, tmp_path),
        "--epochs",
        4,
        "--device",
        "cpu",
        *["--use-xbm"] * (method == "idm"),
    )
    result(*command, "--out", tmp_path / "whole")
    threads = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    with subprocess.Popen(
        [sys.executable, "-m", "cdkernels", *map(str, command)], env=os.environ | threads
    ) as process:
        while not (tmp_path / "run" / sign).exists():
            assert process.poll() is None
            time.sleep(0.002)
        process.kill()
    if sign != "settings.json":
        assert (tmp_path / "run" / "history.png").exists()
    assert process.returncode == -signal.SIGKILL
    (tmp_path / "run" / "checkpoint.pt.partial").write_text("cut off")
    result("train", method, "--out", tmp_path / "run", "--resume")
    torch.testing.assert_close(state(tmp_path / "run"), state(tmp_path / "whole"), rtol=0, atol=0)
    assert history(tmp_path / "run") == history(tmp_path / "whole")
    events = EventAccumulator(str(tmp_path / "run" / "tensorboard")).Reload()
    last = history(tmp_path / "run")[-1]
    assert [event.step for event in events.Scalars(f"{last['stage']}/loss")] == [
        *range(1, last["epoch"] + 1)
    ]


def test_a_full_disk_keeps_the_last_checkpoint(tmp_path, monkeypatch):
    command, file = quick_command("idm", tmp_path), tmp_path / "run" / "checkpoint.pt"
    result(*command)
    before = file.read_bytes()

    def fill_the_disk(contents, out):
        out.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(torch, "save", fill_the_disk)
    assert "earlier checkpoint is intact ([Errno 28]" in failure(
        *command, "--resume", "--epochs", 3
    )
    assert (file.read_bytes(), list(file.parent.glob("*.partial"))) == (before, [])


def torchrun(processes, *arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    launcher += ["--local-addr=127.0.0.1", f"--nproc-per-node={processes}", "--no-python", "--"]
    launcher += [sys.executable, *map(str, arguments)]
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    return subprocess.check_output(launcher, env=os.environ | loopback, text=True)


def under_torchrun(processes, *command):
    return json.loads(torchrun(processes, "-c", RUN_AND_LEAVE_NO_THREAD, *command, "--json"))


ARMS = [
    "idm --use-xbm",
    "idm --stage 3 --features 16 --save-memory",
    "idm --arm no-idm",
    "idm --arm source-only",
    "cluster-contrast",
    "dgd --pipeline all --score-head refit",
    "agra",
    "agra --arm no-graph",
    "agra --arm source-only",
    "agra --no-intra",
    "agra --no-inter",
    "agra --no-local",
]
OPTIONS = [
    *(f"{arm} --backend reference" for arm in ARMS),
    "idm --precision float16",
    "agra --bank gaussian --random-layer --compat",
    "agra --bank mean --adversary dann --afn",
    "agra --no-adversarial --no-tie-domains",
]
NETWORKS = [
    "idm --arch resnet18 --stage 2",
    "cluster-contrast --arch resnet18 --pooling gem",
    "dgd --arch resnet18 --pipeline jstl",
    "agra --arch resnet18 --height 28 --width 28",
    "idm --arch timm/test_resnet --layer layer1 --save-memory",
    "cluster-contrast --arch timm/test_resnet",
    "dgd --arch timm/test_resnet",
    "agra --arch timm/test_resnet --height 28 --width 28 --no-inter",
]


@pytest.mark.parametrize(
    "cases", [ARMS, sweep(OPTIONS), sweep(NETWORKS)], ids=["arms", "options", "networks"]
)
def test_two_processes_train_without_a_search_for_unused_parameters(cases, tmp_path):
    short = {"idm": "--warmup-iters 3", "agra": "--source-iters 3"}
    commands = []
    for number, (method, *flags) in enumerate(map(str.split, cases)):
        (folder := tmp_path / str(number)).mkdir()
        common = f"--epochs 1 --iters 3 --device cpu --no-tensorboard {short.get(method, '')}"
        commands.append([*map(str, quick_command(method, folder)), *common.split(), *flags])
    # A resumed stage is wrapped anew, with an optimiser that has state for only some parameters.
    commands.append([*commands[0], "--resume", "--epochs", "2"])
    (file := tmp_path / "commands.json").write_text(json.dumps(commands))
    torchrun(2, ROOT / "tests/support/two_processes.py", file)
    assert history(tmp_path / "0" / "run")[-1]["epoch"] == 2


@pytest.mark.parametrize("method", [name if GPU else sweep(name) for name in METHODS])
def test_one_process_under_torchrun_matches_a_plain_run(method, tmp_path):
    """On a GPU, every collective of the trainers then goes through NCCL."""
    command = quick_command(method, tmp_path)
    result(*command, "--out", tmp_path / "plain")
    under_torchrun(1, *command)
    joined, plain = ([r["loss"] for r in history(tmp_path / name)] for name in ("run", "plain"))
    assert joined == pytest.approx(plain, rel=1e-2)


@pytest.mark.parametrize(
    "method", ["idm", *map(sweep, ["dgd", "agra", "cluster-contrast", "supervised"])]
)
def test_two_processes_match_one_with_the_same_groups(method, tmp_path):
    # Adam turns rounding in a near-zero gradient into a whole step, so the rates are small.
    own = {
        # The memory wraps in step 3. With the first seed, rounding decides whether an image is an outlier.
        "idm": "--warmup-iters 0 --use-xbm --ratio 0.2 --lr 2e-5 --seed 2",
        "dgd": "--lr 1e-4",
        "supervised": "--lr 2e-5",
        "cluster-contrast": "--lr 2e-5 --jaccard camera",
        "agra": "--source-iters 2 --source-lr 2e-5 --lr 2e-5 --lr-ad 2e-5",
    }[method]
    command = (
        *quick_command(method, tmp_path),
        *own.split(),
        "--epochs",
        5,
        "--iters",
        1,
        "--eval-step",
        5,
    )
    command = *command, "--group-size", 8, "--device", "cpu"
    scores = result(*command, "--out", tmp_path / "one")
    main_score = "accuracy" if method == "agra" else "mAP"
    assert under_torchrun(2, *command)[main_score] == pytest.approx(scores[main_score], abs=2e-3)
    for two, one in zip(history(tmp_path / "run"), history(tmp_path / "one"), strict=True):
        assert two["loss"] == pytest.approx(one["loss"], rel=2e-4)
    two, one = checkpoint(tmp_path / "run"), checkpoint(tmp_path / "one")
    torch.testing.assert_close(
        state(tmp_path / "run"), state(tmp_path / "one"), rtol=2e-3, atol=2e-3
    )
    # That holds the buffers. A weight moves only by about the rate in each step, so it is held to
    # a fraction of one step, but for the few whose gradient is all rounding.
    weights = [
        torch.cat([w.flatten() for key, w in c["state_dict"].items() if key.endswith("weight")])
        for c in (two, one)
    ]
    assert ((weights[0] - weights[1]).abs() > one["settings"]["lr"] / 4).float().mean() < 0.02
    # Adam's first moments show the gradients' scale, to which its steps are blind.
    moments = [
        torch.cat([s["exp_avg"].flatten() for s in c["optimizer"]["state"].values()])
        for c in (two, one)
    ]
    assert (moments[0] - moments[1]).norm() < 0.02 * moments[1].norm()


@pytest.mark.parametrize(
    ("method", "precision"),
    [
        ("idm", "bfloat16"),
        sweep("agra", "float16"),
        sweep("dgd", "bfloat16"),
        ("cluster-contrast", "bfloat16"),
    ],
)
def test_mixed_precision_stays_near_float32(method, precision, tmp_path):
    command = *quick_command(method, tmp_path), "--epochs", 1
    result(*command, "--out", tmp_path / "single")
    result(*command, "--precision", precision, "--no-channels-last")
    mixed, single = (history(tmp_path / name)[0]["loss"] for name in ("run", "single"))
    assert mixed != single
    # The float16 scaler skips its first few steps, which overflow, so that epoch's mean loss lags.
    assert mixed == pytest.approx(single, rel=0.25 if precision == "float16" else 0.05)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_compiled_training_follows_eager(method, tmp_path):
    own = {"idm": "--warmup-iters 0 --use-xbm", "agra": "--source-epochs 0 --dropout 0"}.get(
        method, ""
    )
    command = *quick_command(method, tmp_path), *own.split(), "--lr", 1e-4
    result(*command, "--out", tmp_path / "eager")
    with torch._inductor.config.patch(fallback_random=True):
        result(*command, "--compile")
    compiled, eager = (
        [record["loss"] for record in history(tmp_path / name)] for name in ("run", "eager")
    )
    assert compiled == pytest.approx(eager, rel=5e-3)


def test_a_batch_must_divide_into_groups(tmp_path):
    assert "groups of --group-size 6" in failure(*quick_command("idm", tmp_path), "--group-size", 6)
