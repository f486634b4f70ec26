import argparse
import itertools
from pathlib import Path

import torch

import cdkernels
from cdkernels._console import say
from cdkernels._files import user_path
from cdkernels._timing import median_seconds
from cdkernels.data import digits
from cdkernels.inference.devices import resolve_device
from cdkernels.trainers.launch import train_on
from cdkernels.trainers.registry import method_named


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=user_path, help="the run folder (runs/demo-N, the first unused)"
    )
    parser.add_argument("--seed", type=int, default=1)


def _time_idm(device: torch.device) -> dict[str, float]:
    """Forward and backward on the map that ResNet-50 mixes in the paper."""
    module = cdkernels.IDM(64).to(device)
    x = torch.randn(128, 64, 64, 32, device=device, requires_grad=True)
    upstream = torch.randn(192, 64, 64, 32, device=device)

    def step() -> None:
        torch.autograd.grad(module(x)[0], [x, *module.parameters()], upstream)

    return median_seconds({"fused": step, "eager": cdkernels.backend("reference")(step)}, rounds=5)


def run(arguments: argparse.Namespace) -> None:
    numbered = (Path(f"runs/demo-{number}") for number in itertools.count(1))
    out = arguments.out or next(folder for folder in numbered if not folder.exists())
    method = method_named("idm")
    settings = method.settings.from_recipe(
        source="MNIST",
        target="optdigits",
        seed=arguments.seed,
        warmup_iters=250,
        epochs=6,
        iters=60,
        step_size=5,
        k1=30,
    )
    say("Adapting from MNIST to scikit-learn's digits, without the target's labels.")
    data = {"source": [digits.mnist()], "target": [digits.optdigits()]}
    _, history = train_on(method, settings, data, out)
    device = resolve_device(settings.device)
    backend = cdkernels.active_backend(torch.empty(0, device=device))
    print(f"Target mAP before adaptation: {history[0]['mAP']:.1%}")
    print(f"Target mAP after adaptation:  {history[-1]['mAP']:.1%}")
    print(f"Back end: {backend}")
    if backend != "reference":
        seconds = _time_idm(device)
        print(
            f"Fused IDM speed-up: {seconds['eager'] / seconds['fused']:.1f}x on 128 x 64 x 64 x 32, "
            f"forward and backward ({seconds['fused'] * 1e3:.3g} ms; eager PyTorch "
            f"{seconds['eager'] * 1e3:.3g} ms)"
        )
    print(f"Plot: {out / 'history.png'}")
