import pytest
import torch
from support import assert_near, golden

import cdkernels
from cdkernels.trainers.methods.idm.objective import step_losses


def check(g, loss, *inputs, tolerance=1e-5):
    grads = torch.autograd.grad(loss, [g[name] for name in inputs])
    if "loss" in g:
        assert_near(loss, g["loss"], tolerance)
    for name, grad in zip(inputs, grads, strict=True):
        assert_near(grad, g[f"grad_{name}"], tolerance, name)


def case(name, device="cpu"):
    tensors = golden("idm_losses", name, device)
    return {k: v.requires_grad_(v.is_floating_point()) for k, v in tensors.items()}


@pytest.mark.parametrize("index", range(3))
def test_diversity(index):
    g = case(f"div{index}")
    check(g, cdkernels.DivLoss()(g["lam"]), "lam")


@pytest.mark.parametrize("index", range(3))
def test_bridge_on_features(index):
    g, names = case(f"feat{index}"), ("fs", "ft", "fm", "lam")
    check(g, cdkernels.BridgeFeatLoss()(*(g[name] for name in names)), *names)


@pytest.mark.parametrize(("index", "tolerance"), [(0, 1e-5), (1, 1e-5), (2, 1e-4)])
def test_bridge_on_predictions(index, tolerance):
    g = case(f"prob{index}")
    loss = cdkernels.BridgeProbLoss(g["logits"].shape[1], g["epsilon"].item(), int(g["groups"]))
    both = torch.stack(loss(g["logits"], g["targets"], g["lam"]))
    assert_near(both[0], g["loss_ori"], tolerance)
    assert_near(both[1], g["loss_bridge"], tolerance)
    check(g, (both * g["weights"]).sum(), "logits", "lam", tolerance=tolerance)
    assert torch.equal(torch.stack(loss(g["logits"], g["targets"], g["lam"][:, None])), both)


@pytest.mark.parametrize("index", range(2))
def test_label_smoothing(index):
    g = case(f"ce{index}")
    loss = cdkernels.CrossEntropyLabelSmooth(g["logits"].shape[1], g["epsilon"].item())
    check(g, loss(g["logits"], g["targets"]), "logits")


@pytest.mark.parametrize("index", range(4))
def test_triplet(index, target):
    g = case(f"tri{index}", target.device)
    check(
        g, cdkernels.TripletLoss(g["margin"].item(), bool(g["normalize"]))(g["x"], g["labels"]), "x"
    )


@pytest.mark.parametrize("index", range(3))
def test_a_whole_step(index, each_backend):
    g = case(f"step{index}", each_backend.device)

    def by_domain(rows):
        return rows.unflatten(0, (int(g["groups"]), 3, -1)).transpose(0, 1).flatten(0, 2)

    memory = None
    if g["use_xbm"]:
        memory = cdkernels.XBM(1000, g["feats"].shape[1])
        memory.enqueue_dequeue(g["mem_feats"], g["mem_labels"])
    outputs = by_domain(g["logits"]), by_domain(g["feats"]), g["lam"]
    labels, classes = torch.cat([g["ys"], g["yt"]]), int(g["num_classes"])
    losses = step_losses(outputs, labels, classes, g["margin"].item(), g["mu"].tolist(), memory)
    check(g, losses["loss"], "logits", "feats", "lam")


@pytest.mark.parametrize("label", [-1, 5])
def test_a_label_out_of_range_is_named(label):
    with pytest.raises(IndexError, match=rf"0\.\.4, got {label}"):
        cdkernels.CrossEntropyLabelSmooth(5)(torch.zeros(2, 5), torch.tensor([0, label]))


def test_a_batch_that_is_not_three_domains_is_an_error():
    with pytest.raises(ValueError, match=r"2 x \[source; target; mixed\].*got 9"):
        cdkernels.BridgeProbLoss(5, groups=2)(
            torch.zeros(9, 5), torch.zeros(6).long(), torch.ones(3)
        )


def test_several_gpus_without_groups_raise(monkeypatch):
    monkeypatch.setattr("cdkernels.nn.bridge._may_be_data_parallel", lambda _: True)
    arguments = torch.zeros(6, 5), torch.zeros(4).long(), torch.ones(2)
    cdkernels.BridgeProbLoss(5, groups=1)(*arguments)
    with pytest.raises(ValueError, match="groups: several GPUs"):
        cdkernels.BridgeProbLoss(5)(*arguments)
