"""From JPEG files to a training batch, and to features."""

from dataclasses import replace

import numpy as np
import plain_data
import pytest
import torch
import torchvision
from harness import LAYOUTS, OURS
from support import unpack_ward

import cdkernels
from cdkernels.data.image_set import ImageSet, as_files
from cdkernels.data.loading.decoding import Decoder, Framing
from cdkernels.data.loading.loader import ImageLoader
from cdkernels.functional import augment_images
from cdkernels.inference.devices import convolves_natively
from cdkernels.inference.extraction import extract
from cdkernels.models.catalogue import create
from cdkernels.trainers.methods.idm.settings import IdmSettings

SIZE = 256, 128


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return sorted(unpack_ward(tmp_path_factory.mktemp("data")).rglob("*.jpg"))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_augment_images(compare, device, layout, files):
    """128 of 4,000 images. torchvision's workers stay alive, and have as many cores as we do."""
    files, pixels = (files * 2)[:4000], np.empty((4000, *SIZE, 3), np.uint8)
    Decoder(ImageSet(as_files(files)), Framing(*SIZE, "bicubic"), 4).fill(np.arange(4000), pixels)
    images = torch.from_numpy(pixels).to(device)

    def ours():
        rows = torch.randint(4000, (128,), device=device)
        seeds = torch.randint(2**62, (128,), device=device)
        return augment_images(
            images, rows, seeds, **plain_data.LEVELS, memory_format=LAYOUTS[layout]
        )

    def bare_copy():
        first = int(torch.randint(4000 - 128, ()))
        return images[first : first + 128].float()

    sampler = torch.utils.data.RandomSampler(files, num_samples=128)
    batching = {
        "sampler": sampler,
        "batch_size": 128 // plain_data.WORKERS,
        "persistent_workers": True,
    }
    loader = plain_data.loader(plain_data.Files(files, SIZE, augment=True), device, **batching)
    contenders = {
        OURS: ours,
        "torchvision": lambda: [x.to(device) for x in loader],
        "floor": bare_copy,
    }
    assert abs(ours().mean() - torch.cat(contenders["torchvision"]()).mean()) < 0.1
    compare(contenders, device, rounds=9)


def test_resnet50_extraction(compare, device, files, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    files, plain = files[: 192 if device == "cpu" else 3072], torchvision.models.resnet50()
    plain.layer4[0].conv2.stride = plain.layer4[0].downsample[0].stride = (1, 1)
    with torch.no_grad():  # statistics of real images, so that folding has something to round
        for norm in (m for m in plain.modules() if isinstance(m, torch.nn.BatchNorm2d)):
            norm.momentum = 1
        plain(torch.stack([plain_data.Files(files, SIZE)[row] for row in range(0, 192, 12)]))
    network = cdkernels.fuse(create("resnet50", 1, weights=plain.state_dict())).to(device)
    plain.fc = torch.nn.Identity()
    settings = IdmSettings.from_recipe(recipe="paper", weights="none", device=device)

    def ours(dtype=torch.float32):
        return extract(
            ImageLoader(
                ImageSet(as_files(files)), replace(settings.loading, cache="off"), augment=False
            ),
            network,
            dtype=dtype,
        ).cpu()

    def theirs():
        return torch.nn.functional.normalize(
            plain_data.extract(plain.to(device), files, SIZE, device)
        )

    error = float((ours() - theirs()).abs().max())
    assert error < 1e-4
    contenders = {OURS: ours, "torchvision": theirs}
    if convolves_natively(torch.bfloat16, device):
        contenders["cdkernels, bfloat16"] = lambda: ours(torch.bfloat16)
    compare(contenders, device, rounds=3, warm_up=0, note=f"{len(files)} images, error {error:.0e}")
