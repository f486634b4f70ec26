"""ResNets and the models of timm, under every method."""

import re

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from support import sweep
from support.runs import checkpoint, failure, result, write_classes, write_digit_files
from torch.utils._python_dispatch import TorchDispatchMode

import cdkernels
from cdkernels import _backends
from cdkernels.models.catalogue import create
from cdkernels.models.trunks.timm_models import probed_trunk

QUICK = "--epochs 1 --iters 1 --batch-size 4 --device cpu --workers 0 --no-tensorboard"


def command(tmp_path, flags, method="idm"):
    people = tmp_path / "people"
    write_digit_files(people, ["{digit}/{row}.png"] * 30)
    faces = write_classes(tmp_path / "faces.npz", count=12)
    own = {
        "idm": f"--source {people} --target {people} --num-instances 2 --warmup-iters 0 --k1 4 --k2 1 "
        "--min-samples 2",
        "dgd": f"--domain {people}",
        "agra": f"--source {faces} --target {faces} --source-epochs 0",
    }[method]
    return "train", method, "--out", tmp_path / "run", *f"{own} {QUICK} {flags}".split()


def train(tmp_path, flags, method="idm"):
    return result(*command(tmp_path, flags, method))


class FirstConvolution(TorchDispatchMode):
    """Keeps one pixel of the last picture that any kind of convolution was given."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if re.search("convolution|conv2d", str(op)) and args[0].shape[1] == 3:
            self.pixel = args[0][0, :, 16, 16].tolist()
        return op(*args, **kwargs or {})


def assert_normalised(tmp_path, mean, std):
    colour = 200, 120, 40
    Image.new("RGB", (32, 32), colour).save(tmp_path / "flat.png")
    with FirstConvolution() as seen:
        cdkernels.load(tmp_path / "run", device="cpu").embed(tmp_path / "flat.png")
    np.testing.assert_allclose(seen.pixel, (np.divide(colour, 255) - mean) / std, atol=1e-3)


def test_a_timm_model_is_built_on_the_host_while_a_gpu_back_end_is_forced(monkeypatch):
    with cdkernels.backend("triton"):
        monkeypatch.setattr(_backends, "INTERPRETED", False)  # as on a GPU, it refuses CPU tensors
        monkeypatch.setattr(_backends, "_resolved", {})
        network = create("timm/test_resnet", 3, layer="layer1")
    assert all(module.training for module in network.modules())


def test_a_timm_model_gets_its_own_mean_and_std(tmp_path):
    name = "tf_mobilenetv3_small_minimal_100"
    torch.save(timm.create_model(name).state_dict(), tmp_path / "start.pth")
    flags = f"--recipe paper --arm source-only --height 32 --width 32 --arch timm/{name}"
    train(tmp_path, f"{flags} --weights {tmp_path}/start.pth")
    assert_normalised(tmp_path, mean=0.5, std=0.5)


def test_imagenet_weights_get_imagenet_normalisation_in_the_default_recipe(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "timm.models._builder.load_pretrained", lambda *_, **__: None
    )  # no download
    train(tmp_path, ("--arm source-only --arch resnet50 --weights imagenet"))
    assert_normalised(tmp_path, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))


@timm.models.register_model
def swin_in_miniature(**options):
    """Its first stage gives [N, 8, 8, 24]."""
    small = {"img_size": 32, "window_size": 4, "embed_dim": 24, "depths": (1, 1)}
    return timm.create_model("swin_tiny_patch4_window7_224", **small | options, num_heads=(2, 2))


def assert_mixes_channels(run, channels):
    got = [
        w.shape
        for key, w in checkpoint(run)["state_dict"].items()
        if key.endswith("adaptiveFC1.weight")
    ]
    assert got == [cdkernels.IDM(channels).adaptiveFC1.weight.shape]


def test_swin_mixes_over_its_channels_and_not_its_height(tmp_path):
    train(tmp_path, ("--arch timm/swin_in_miniature --layer layers.0"))
    assert_mixes_channels(tmp_path / "run", 24)


def test_a_vit_mixes_after_a_block(tmp_path):
    train(tmp_path, ("--arch timm/test_vit --layer blocks.1 --height 160 --width 160"))
    assert_mixes_channels(tmp_path / "run", 64)


def test_a_vit_takes_pictures_of_a_persons_shape(tmp_path):
    flags = "--arch timm/vit_tiny_patch16_224 --arm source-only --height 64 --width 32"
    train(tmp_path, flags)
    model = cdkernels.load(tmp_path / "run", device="cpu")
    assert model.network.trunk.pos_embed.shape[1] == 1 + 4 * 2  # the class token and the patches
    assert model.embed(tmp_path / "people")[1].shape == (30, 192)


def test_a_vits_weights_are_resampled_for_another_size():
    original = timm.create_model("test_vit")
    trunk, probe = probed_trunk("test_vit", (64, 32), original.state_dict())
    assert (trunk.pos_embed.shape[1], probe.shapes["blocks.1"]) == (9, (2, 9, 64))
    assert torch.equal(trunk.blocks[0].attn.qkv.weight, original.blocks[0].attn.qkv.weight)
    with pytest.raises(cdkernels.InputError, match="cls_token is missing"):
        probed_trunk("test_vit", (64, 32), {"pos_embed": original.pos_embed})


@pytest.mark.parametrize("method", ["dgd", "agra"])
@pytest.mark.parametrize(
    "arch",
    [
        sweep("resnet18"),
        "timm/test_efficientnet",
        sweep("timm/swin_in_miniature"),
        sweep("timm/test_vit"),
    ],
)
def test_every_method_starts_from_a_backbones_weights(method, arch, tmp_path):
    is_timm = arch.startswith("timm/")
    original = timm.create_model(arch[5:]) if is_timm else torchvision.models.get_model(arch)
    torch.save(original.state_dict(), tmp_path / "start.pth")
    flags = f"--arch {arch} --weights {tmp_path}/start.pth --lr 0"
    train(tmp_path, flags + " --no-local" * (method == "agra" and "vit" in arch), method)
    first = next(w for w in original.parameters() if w.dim() == 4)
    model = cdkernels.load(tmp_path / "run", device="cpu")
    assert torch.equal(next(w for w in model.network.parameters() if w.dim() == 4), first)
    assert checkpoint(tmp_path / "run")["settings"]["normalization"] == "standard"
    assert np.isfinite(model.embed(tmp_path / "people")[1]).all()
    if arch == "timm/test_efficientnet":
        assert model.export(tmp_path / "model.pt2") < 1e-4


def test_agra_on_tokens_needs_no_local(tmp_path):
    assert "--no-local" in failure(*command(tmp_path, "--arch timm/test_vit", "agra"))
    assert not (tmp_path / "run").exists()


def test_released_spellings_of_arch_keep_their_meaning():
    from cdkernels.trainers.methods.agra.settings import AgraSettings

    spellings = {
        "ResNet50": "ir50",
        "resnet50": "resnet50",
        "IR18": "ir18",
        "VGGNet": "vgg",
        "VGG": "vgg",
    }
    assert {given: AgraSettings.from_recipe(arch=given).arch for given in spellings} == spellings


@pytest.mark.parametrize("method", ["idm", "dgd"])
def test_a_run_starts_from_an_earlier_runs_weights_and_levels(method, tmp_path):
    train(tmp_path, "--normalization per-image", method)
    flags = f"--weights {tmp_path}/run --lr 0 --seed 5 --out {tmp_path}/next"
    train(tmp_path, flags, method)
    earlier, later = (checkpoint(tmp_path / name) for name in ("run", "next"))
    key = next(iter(earlier["state_dict"]))
    assert torch.equal(later["state_dict"][key], earlier["state_dict"][key])
    assert later["settings"]["normalization"] == "per-image"
