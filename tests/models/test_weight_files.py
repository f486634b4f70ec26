"""Weight files from other code bases."""

import argparse
import io
import pickle
import struct
import tarfile
from collections import OrderedDict, deque
from datetime import datetime
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchvision
from support.made_up import (
    call,
    features,
    idm_command,
    person,
    refused,
    save,
    trained_weights,
    write_plain_people,
)
from torch import nn

import cdkernels
from cdkernels.models.weights.pretrained import trunk_weights
from cdkernels.trainers.first_weights import first_levels


@pytest.fixture(autouse=True)
def tidy(tmp_path):
    yield
    for file in (*tmp_path.rglob("*.pt"), *tmp_path.glob("*.pth*")):  # up to 300 MB each
        file.unlink()


def command(tmp_path, flags, *more):
    people = write_plain_people(tmp_path / "people")
    return *idm_command(people, people, tmp_path / "run", flags), *more


@pytest.mark.slow
def test_idms_ibn_baseline_checkpoint_with_base_keys(tmp_path):
    resnet = torchvision.models.resnet50()
    for block in (*resnet.layer1, *resnet.layer2, *resnet.layer3):
        half = block.bn1.num_features // 2
        norms = {"IN": nn.InstanceNorm2d(half, affine=True), "BN": nn.BatchNorm2d(half)}
        block.bn1 = nn.ModuleDict(norms)
    parts = list(resnet.named_children())[:8]
    head = {"feat_bn": nn.BatchNorm1d(2048), "classifier": nn.Linear(2048, 9, bias=False)}
    trunks = {
        "baseline": {"base": nn.Sequential(*(part for _, part in parts))},
        "idm": {"conv": nn.Sequential(OrderedDict(parts[:4])), **dict(parts[4:])},
    }
    picture, results = save(tmp_path / "a.png", person(1, 1, 1)), []
    for name, trunk in trunks.items():
        model, file = nn.ModuleDict(trunk | head), tmp_path / f"{name}.pth.tar"
        cdkernels.convert_dsbn(model)
        torch.save({"state_dict": model.state_dict(prefix="module."), "epoch": 1}, file)
        results.append(features(file, picture))
    np.testing.assert_allclose(*results, atol=1e-5)


def start_from(file, arch, tmp_path):
    return call(*command(tmp_path, f"--arm source-only --lr 0 --arch {arch}", "--weights", file))


def assert_started_from(weights, outcome, tmp_path):
    assert outcome[0] == 0, outcome[2]
    trained = trained_weights(tmp_path / "run")
    assert torch.equal(trained["conv.conv1.weight"], weights["conv1.weight"])
    assert torch.equal(trained["layer4.1.conv2.weight"], weights["layer4.1.conv2.weight"])


def resnet50_trunk():
    weights = torchvision.models.resnet50().state_dict()
    return {key: value for key, value in weights.items() if not key.startswith("fc.")}


@pytest.mark.slow
def test_torchreid_resnet50_weights(tmp_path):
    trunk, file = resnet50_trunk(), tmp_path / "model.pth.tar"
    head = {"classifier.weight": torch.randn(9, 2048), "classifier.bias": torch.zeros(9)}
    torch.save({"state_dict": trunk | head, "epoch": 60, "rank1": np.float32(0.9)}, file)
    assert_started_from(trunk, start_from(file, "resnet50", tmp_path), tmp_path)


@pytest.mark.slow
def test_fast_reid_resnet50_weights(tmp_path):
    trunk, file = resnet50_trunk(), tmp_path / "model_final.pth"
    model = {f"backbone.{key}": value for key, value in trunk.items()}
    model |= nn.BatchNorm2d(2048).state_dict(prefix="heads.bottleneck.0.")
    model["heads.weight"] = torch.randn(9, 2048)
    model["pixel_mean"] = 255 * torch.tensor([0.485, 0.456, 0.406]).view(1, 3, 1, 1)
    model["pixel_std"] = 255 * torch.tensor([0.229, 0.224, 0.225]).view(1, 3, 1, 1)
    torch.save({"model": model, "epoch": 119}, file)
    assert_started_from(trunk, start_from(file, "resnet50", tmp_path), tmp_path)


def save_as_legacy_tar(weights, file):
    """PyTorch's first format: a tar archive of storages, tensors and a pickle that refers to them."""
    storages, tensors = [pickle.dumps(len(weights), 2)], [pickle.dumps(len(weights), 2)]
    keys = {id(w): len(weights) + k for k, w in enumerate(weights.values())}
    for k, w in enumerate(weights.values()):
        storages += pickle.dumps((k, "cpu", torch.FloatStorage), 2), struct.pack("<q", w.numel())
        storages.append(w.numpy().tobytes())
        tensors.append(pickle.dumps((keys[id(w)], k, torch.FloatTensor), 2))
        tensors.append(struct.pack(f"<{2 * w.dim() + 2}q", w.dim(), *w.shape, *w.stride(), 0))
    pickler = pickle.Pickler(main := io.BytesIO(), 2)
    pickler.persistent_id = lambda x: str(keys[id(x)]) if torch.is_tensor(x) else None
    pickler.dump(weights)
    members = {
        "sys_info": pickle.dumps({"protocol_version": 1000, "little_endian": True}, 2),
        "pickle": main.getvalue(),
        "tensors": b"".join(tensors),
        "storages": b"".join([*storages, pickle.dumps([], 2)]),
    }
    with tarfile.open(file, "w", format=tarfile.PAX_FORMAT) as archive:
        for name, contents in members.items():
            (member := tarfile.TarInfo(name)).size = len(contents)
            archive.addfile(member, io.BytesIO(contents))


def test_legacy_tar_weights_are_not_called_damaged(tmp_path):
    """torch reads them only by running their pickles, so a refusal that names the format is right."""
    state, file = torchvision.models.resnet18().state_dict(), tmp_path / "resnet18.pth"
    weights = OrderedDict((k, v) for k, v in state.items() if v.is_floating_point())
    save_as_legacy_tar(weights, file)
    torch.testing.assert_close(torch.load(file, weights_only=False), weights)
    outcome = start_from(file, "resnet18", tmp_path)
    assert "damaged" not in outcome[2]
    if not refused(outcome, r"legacy|\btar\b|\bold"):
        assert_started_from(weights, outcome, tmp_path)


class Python2Pickler(pickle._Pickler):
    """Writes text and bytes alike, as Python 2's str."""

    def save(self, value, *more, **options):
        if type(value) not in (str, bytes):
            return super().save(value, *more, **options)
        raw = value.encode() if isinstance(value, str) else value
        return self.write(pickle.SHORT_BINSTRING + bytes([len(raw)]) + raw)


def test_a_checkpoint_written_by_python_2(tmp_path):
    weights, file = torchvision.models.resnet18().state_dict(), tmp_path / "model.pth.tar"
    python2 = SimpleNamespace(__name__="pickle", dump=pickle.dump, Pickler=Python2Pickler)
    contents = {"state_dict": weights, "rank1": np.float64(0.9)}  # its bytes are not UTF-8
    torch.save(contents, file, python2, _use_new_zipfile_serialization=False)
    file.write_bytes(file.read_bytes().replace(b"numpy._core", b"numpy.core", 1))
    assert_started_from(weights, start_from(file, "resnet18", tmp_path), tmp_path)


TRUNK = {"conv1.weight": 0, "bn1.bias": 1, **{f"layer{k}.0.bn1.bias": 1 + k for k in range(1, 5)}}


def numbered(first_layer, prefix="base"):
    places = {"conv1": 0, "bn1": 1, **{f"layer{k + 1}": first_layer + k for k in range(4)}}
    parts = (key.split(".", 1) for key in TRUNK)
    return {f"{prefix}.{places[part]}.{rest}": TRUNK[f"{part}.{rest}"] for part, rest in parts}


@pytest.mark.parametrize(
    "contents",
    [
        {"state_dict": TRUNK | {"classifier.bias": 9, "fc.0.weight": 9}},
        {"model": {f"backbone.{key}": v for key, v in TRUNK.items()} | {"heads.weight": 9}},
        {f"module.{key}": value for key, value in numbered(4).items()} | {"module.gap.p": 9},
        {"net": numbered(3) | {"feat_bn.weight": 9}},
        {f"_orig_mod.base.{key}": value for key, value in TRUNK.items()},
        {key.replace(".0.", ".0._orig_mod."): value for key, value in TRUNK.items()},
        {
            f"encoder_{side}.net.{key}": v + (side == "k")
            for side in "kq"
            for key, v in TRUNK.items()
        },
        {"model": {"arch": "resnet50"}, "weights": TRUNK},
        {"trunk": TRUNK, "notes": [torch.__version__, datetime(2024, 5, 1), SimpleNamespace(lr=1)]},
        {key.replace(".bias", f".BN_{d}.bias"): v for d in "TS" for key, v in TRUNK.items()},
    ],
)
def test_each_code_bases_keys_give_the_trunk(contents, tmp_path):
    torch.save(contents, tmp_path / "weights.pth")
    assert trunk_weights(str(tmp_path / "weights.pth"), "resnet50") == TRUNK


def test_an_object_that_is_never_loaded_is_named(tmp_path):
    torch.save({"model": TRUNK, "losses": deque()}, tmp_path / "weights.pth")
    with pytest.raises(cdkernels.InputError, match=r"holds a collections\.deque"):
        trunk_weights(str(tmp_path / "weights.pth"), "resnet50")


@pytest.mark.parametrize(("prefix", "arch"), [("wrapper.", "resnet50"), ("", "timm/resnet50")])
def test_a_files_own_levels_are_found_under_any_prefix_and_for_any_network(prefix, arch, tmp_path):
    torch.save(
        {f"{prefix}pixel_{name}": torch.full((3,), 0.5) for name in ("mean", "std")},
        tmp_path / "a.pth",
    )
    assert first_levels(str(tmp_path / "a.pth"), arch) == {"mean": (0.5,) * 3, "std": (0.5,) * 3}


@pytest.mark.parametrize(
    ("mean", "expected"),
    [([0.5] * 3, (0.5,) * 3), ([0.5], (0.5,) * 3), (None, (0.485, 0.456, 0.406))],
)
def test_the_levels_among_the_flags_of_timms_training_script_are_used(mean, expected, tmp_path):
    flags = argparse.Namespace(mean=mean, std=[0.25] * 3)
    torch.save({"state_dict": TRUNK, "args": flags}, file := tmp_path / "last.pth.tar")
    assert first_levels(str(file), "timm/resnet50") == {"mean": expected, "std": (0.25,) * 3}


def test_fast_reids_own_levels_are_used_and_its_non_local_blocks_refused(tmp_path):
    levels = {"pixel_mean": torch.full((1, 3, 1, 1), 127.5), "pixel_std": torch.full((3,), 63.75)}
    torch.save({"model": levels | {"backbone.NL_2.0.g.weight": 0}}, file := tmp_path / "model.pth")
    assert first_levels(str(file), "resnet50") == {"mean": (0.5,) * 3, "std": (0.25,) * 3}
    with pytest.raises(cdkernels.InputError, match="non-local"):
        trunk_weights(str(file), "resnet50")


@pytest.mark.parametrize(
    "pooling", [{}, {"gap": cdkernels.GeneralizedMeanPooling(4)}], ids=["average", "gem"]
)
def test_a_whole_network_with_a_numbered_trunk_opens(pooling, tmp_path):
    resnet = torchvision.models.resnet18()
    resnet.layer4[0].conv1.stride = resnet.layer4[0].downsample[0].stride = (1, 1)
    parts = {"base": nn.Sequential(*list(resnet.children())[:8]), "gap": nn.AdaptiveAvgPool2d(1)}
    head = {"flat": nn.Flatten(), "feat_bn": nn.BatchNorm1d(512)}
    model, x = nn.Sequential(OrderedDict(parts | pooling | head)).eval(), torch.randn(2, 3, 64, 32)
    torch.save({"state_dict": model.state_dict(prefix="module.")}, tmp_path / "model.pth.tar")
    got = cdkernels.load(tmp_path / "model.pth.tar", device="cpu").network(x)
    torch.testing.assert_close(got, nn.functional.normalize(model(x)))
