"""A training step of other people's models at 256 x 128, before and after `fuse`.

The fused model is as a user builds it, and gets contiguous input. Eager gets both memory formats.
"""

import copy

import pytest
import timm
import torch
import torchvision
from harness import DEVICE, LAYOUTS, OURS, headline, skip_unless_native
from support.live_memory import activation_bytes

import cdkernels

MODELS = ["resnet50", "resnext50_32x4d", "mobilenet_v2", "mobilenet_v3_large", "efficientnet_b0"]
MODELS += ["densenet121", "timm/resnest26d", "timm/ecaresnet26t", "timm/nf_resnet26"]
MODELS += ["timm/ghostnet_100", "timm/resnet50_gn"]
MODELS += ["convnext_tiny", "swin_t", "timm/vit_small_patch16_224"]
WARM_UP = 2 if DEVICE == "cuda" else 0  # on a CPU a step takes seconds, and the check has run one


def build(name, device):
    if name.startswith("timm/"):
        size = {"img_size": (256, 128)} if "vit" in name else {}
        return timm.create_model(name.removeprefix("timm/"), num_classes=751, **size).to(device)
    return torchvision.models.get_model(name, num_classes=751).to(device)


def stepper(model, images, dtype=torch.float32):
    def step():
        torch.manual_seed(0)
        model.zero_grad()
        with torch.autocast(images.device.type, dtype, enabled=dtype != torch.float32):
            loss = model(images).float().square().mean()
        loss.backward()
        return loss.detach()

    return step


def contenders_for(plain, images, dtype=torch.float32):
    steps = {OURS: stepper(cdkernels.fuse(copy.deepcopy(plain)), images, dtype)}
    for name, layout in LAYOUTS.items():
        model = copy.deepcopy(plain).to(memory_format=layout)
        steps[f"eager {name}"] = stepper(model, images.to(memory_format=layout), dtype)
    tolerance = 1e-3 if dtype is torch.float32 else 5e-2
    torch.testing.assert_close(steps[OURS](), steps["eager nchw"](), rtol=tolerance, atol=0)
    steps["eager nhwc"]()
    return steps


@pytest.mark.filterwarnings("ignore:cdkernels.fuse fused nothing")
@pytest.mark.parametrize("name", [headline(7, "resnet18"), *MODELS])
def test_fused_step(compare, device, name):
    size = (224, 224) if name == "swin_t" else (256, 128)  # at which its windows need no padding
    plain = build(name, device)
    images = torch.randn(64 if device == "cuda" else 16, 3, *size, device=device)
    steps, saving = (
        contenders_for(plain, images),
        cdkernels.fuse(copy.deepcopy(plain), save_memory=True),
    )
    steps["cdkernels, save_memory"] = stepper(saving, images)
    ours, eagers = (activation_bytes(model, images) for model in (saving, plain))
    note = f"save_memory holds {ours[0] / eagers[0]:.3f}, with a peak of {ours[1] / eagers[1]:.3f}"
    compare(
        steps, device, rounds=5, warm_up=WARM_UP, note=note, lead_in=True, measures_memory=False
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["resnet50", "mobilenet_v2"])
def test_fused_step_of_32(compare, device, name, dtype):
    skip_unless_native(dtype := getattr(torch, dtype), device)
    plain, images = build(name, device), torch.randn(32, 3, 256, 128, device=device)
    steps = contenders_for(plain, images, dtype)
    if dtype is torch.float32:
        compiled = torch.compile(plain.to(memory_format=torch.channels_last), dynamic=False)
        steps["compiled"] = stepper(compiled, images.to(memory_format=torch.channels_last))
        steps["compiled"]()
    compare(steps, device, rounds=9, warm_up=WARM_UP, lead_in=True, measures_memory=False)
