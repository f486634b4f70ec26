import json

import pytest
import torch
import torchvision
from support import GOLDEN, assert_near, gradients, saved_bytes, sweep

import cdkernels
from cdkernels.models.catalogue import create


def test_state_dict_has_the_authors_keys_in_order():
    with torch.device("meta"):
        network = create("resnet50_idm", 13638)
    network.split_domains(0)
    want = json.loads((GOLDEN / "idm_checkpoint_keys.json").read_text())
    assert [(k, list(v.shape)) for k, v in network.state_dict().items()] == list(want.items())


@pytest.mark.parametrize("arch", ["resnet18", "resnet50"])
def test_the_trunk_is_torchvisions_with_the_last_stride_at_one(arch):
    original = torchvision.models.get_model(arch).eval()
    for module in original.layer4[0].modules():
        if isinstance(module, torch.nn.Conv2d):
            module.stride = (1, 1)
    original.fc = torch.nn.Identity()
    network = create(arch, 3, weights=original.state_dict()).eval()
    network.split_domains(2)
    x = torch.randn(2, 3, 64, 32)
    assert_near(network(x), torch.nn.functional.normalize(original(x)))


@pytest.mark.parametrize("arch", ["resnet50_idm", sweep("resnet_ibn50a_idm")])
@pytest.mark.parametrize("stage", range(5))
def test_mixing_at_any_stage(arch, stage):
    network = create(arch, 7).to(memory_format=torch.channels_last)
    network.split_domains(stage)
    logits, features, lam = network(torch.randn(4, 3, 64, 32).to(memory_format=torch.channels_last))
    assert (logits.shape, features.shape, lam.shape) == ((6, 7), (6, 2048), (2, 2))
    logits.square().sum().backward()
    idle = {name.split(".")[0] for name, p in network.named_parameters() if p.grad is None}
    assert idle == {f"idm{k + 1}" for k in range(5) if k != stage}
    keys = network.state_dict()
    assert (
        ("layer1.0.bn1.BN.BN_S.weight" in keys)
        == ("layer3.5.bn1.IN.bias" in keys)
        == ("ibn" in arch)
    )


def test_the_fused_network_matches_the_reference_and_saves_no_more():
    network, x = create("resnet18", 7, group_size=4), torch.randn(16, 3, 32, 32)
    cdkernels.fuse(network).split_domains(0)
    results = []
    for backend in ("cpu", "reference"):
        with cdkernels.backend(backend):
            network.zero_grad()
            features = network(x)[1]
            features.square().mean().backward()
            results.append((features, gradients(network), saved_bytes(lambda: network(x))))
    (features, grads, saved), (want, want_grads, eager_saved) = results
    assert_near(features, want, 1e-4)
    assert_near(grads["layer4.1.conv2.weight"], want_grads["layer4.1.conv2.weight"], 1e-3)
    # For each channel and group of rows, a fused norm keeps three values more than torch's does.
    norms = [
        m for m in network.modules() if isinstance(m, torch.nn.BatchNorm1d | torch.nn.BatchNorm2d)
    ]
    assert saved <= eager_saved + 3 * 4 * sum(2 * norm.num_features for norm in norms)
