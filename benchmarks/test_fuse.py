"""A training step of other people's models, channels-last at 256 x 128, before and after `fuse`."""

import copy
import time

import pytest
import timm
import torch
import torchvision
from harness import OURS, headline, skip_unless_native
from support.live_memory import activation_bytes
from torch.utils.checkpoint import checkpoint

import cdkernels

OTHERS = ["resnet18", "resnext50_32x4d", "vgg11_bn", "timm/resnet50", "timm/densenet121"]


def build(name, device):
    make = timm.create_model if "/" in name else torchvision.models.get_model
    model = make(name.removeprefix("timm/"), num_classes=751)
    return model.to(device, memory_format=torch.channels_last)


def batch(device, rows):
    rows *= 4 if device == "cuda" else 1
    return torch.randn(rows, 3, 256, 128).to(device, memory_format=torch.channels_last)


def checkpointed(resnet):
    """torch's activation checkpointing, around the stem and each block."""
    stem = torch.nn.Sequential(*list(resnet.children())[:4])

    def forward(x):
        for part in (stem, *resnet.layer1, *resnet.layer2, *resnet.layer3, *resnet.layer4):
            x = checkpoint(part, x, use_reentrant=False)
        return resnet.fc(resnet.avgpool(x).flatten(1))

    return forward


def stepper(model, images, dtype=torch.float32, forward=None):
    def step():
        model.zero_grad()
        with torch.autocast(images.device.type, dtype, enabled=dtype != torch.float32):
            loss = (forward or model)(images).float().square().mean()
        loss.backward()
        return loss.detach()

    return step


@pytest.mark.parametrize("dtype", [headline(7, "float32"), "bfloat16"])
def test_fuse_resnet50(compare, device, dtype):
    dtype = getattr(torch, dtype)
    skip_unless_native(dtype, device)
    plain, images = build("resnet50", device), batch(device, 16)
    fused, start = copy.deepcopy(plain), time.perf_counter()
    cdkernels.fuse(fused)
    seconds = time.perf_counter() - start
    arms = {
        OURS: (fused, None),
        "eager": (plain, None),
        "cdkernels, save_memory": (cdkernels.fuse(copy.deepcopy(plain), save_memory=True), None),
        "checkpointing": (plain, checkpointed(plain)),
    }
    steps = {name: stepper(model, images, dtype, call) for name, (model, call) in arms.items()}
    torch.testing.assert_close(steps[OURS](), steps["eager"](), rtol=0.05, atol=0)
    sizes = {name: activation_bytes(model, images, dtype, f) for name, (model, f) in arms.items()}
    shares = [
        f"{name} holds {held / sizes['eager'][0]:.3f} with a peak of {peak / sizes['eager'][1]:.3f}"
        for name, (held, peak) in sizes.items()
        if name != "eager"
    ]
    note = f"of eager's activations, {', '.join(shares)}; fuse took {seconds:.2f} s"
    compare(steps, device, rounds=3, warm_up=0, note=note, lead_in=True)


@pytest.mark.parametrize("name", OTHERS)
def test_fuse_other_models(compare, device, name):
    plain, images = build(name, device), batch(device, 8)
    fused = cdkernels.fuse(copy.deepcopy(plain))
    note = str(cdkernels.fusion_report(fused)).splitlines()[0]
    steps = {OURS: stepper(fused, images), "eager": stepper(plain, images)}
    compare(steps, device, rounds=9, warm_up=0, note=note, lead_in=True)
