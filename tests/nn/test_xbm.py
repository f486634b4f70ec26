import pytest
import torch
from support import assert_near, golden, under

from cdkernels import XBM, TripletLossXBM


@pytest.mark.parametrize("case", range(3))
def test_loss_matches_the_authors(case, target):
    g = golden("xbm_triplet", f"case{case}", target.device)
    x, memory = g["x"].requires_grad_(), g["mem_feats"].requires_grad_()
    criterion = TripletLossXBM(g["margin"].item(), bool(g["normalize"]))
    loss = criterion(x, g["labels"], memory, g["mem_labels"])
    loss.backward()
    for got, key in ((loss, "loss"), (x.grad, "grad_x"), (memory.grad, "grad_mem_feats")):
        assert_near(got, g[key], 2e-5, key)


@pytest.mark.parametrize("case", range(3))
def test_a_sequence_of_batches_matches_the_authors(case, each_backend):
    g = golden("xbm_triplet", f"seq{case}", each_backend.device)
    memory = XBM(int(g["size"]), g["step0/x"].shape[1])
    for step in (under(g, f"step{t}") for t in range(g["steps"])):
        x = step["x"].requires_grad_()
        memory.enqueue_dequeue(x, step["labels"])
        assert torch.equal(memory.feats, step["bank_feats"])
        assert torch.equal(memory.targets, step["bank_labels"])
        assert (memory.ptr, len(memory.get()[0])) == (step["ptr"], step["get_len"])
        loss = TripletLossXBM(g["margin"].item())(x, step["labels"], *memory.get())
        assert_near(loss, step["loss"])
        assert_near(torch.autograd.grad(loss, x)[0], step["grad_x"])


def enqueue(memory, *labels):
    labels = torch.tensor(labels)
    memory.enqueue_dequeue(labels[:, None].expand(-1, memory.D).float(), labels)


def test_a_full_memory_whose_last_label_is_zero_returns_every_row():
    memory = XBM(4, 2)
    enqueue(memory, 1, 2, 3)
    enqueue(memory, 5, 0)
    assert memory.get()[1].tolist() == [1, 2, 5, 0]


@pytest.mark.parametrize("saved_after", range(6))
def test_a_reloaded_memory_continues_like_one_never_saved(saved_after, tmp_path):
    kept, reloaded = XBM(7, 2), XBM(7, 2)
    for step in range(8):
        if step == saved_after:
            torch.save(kept.state_dict(), tmp_path / "memory.pt")
            reloaded.load_state_dict(torch.load(tmp_path / "memory.pt", weights_only=True))
        for memory in (kept, reloaded):
            enqueue(memory, step, step + 10, step + 20)
        if step >= saved_after:
            torch.testing.assert_close(reloaded.get(), kept.get(), rtol=0, atol=0)


def test_dropping_labels_keeps_the_rest_oldest_first():
    memory = XBM(6, 2)
    for labels in ((1, 9), (2, 8), (3, 7), (4, 20), (5, 6)):
        enqueue(memory, *labels)
    memory.drop_labels(6, 10)
    assert memory.get()[1].tolist() == memory.get()[0][:, 0].tolist() == [2, 4, 20, 5]
    memory.drop_labels(5)
    enqueue(memory, 0)
    assert memory.get()[1].tolist() == [2, 4, 0]
    memory.reset()
    assert len(memory.get()[0]) == 0


def test_a_batch_that_cannot_be_stored_is_an_error():
    with pytest.raises(ValueError, match=r"at most 2 rows.*got 3"):
        enqueue(XBM(2, 2), 1, 2, 3)
    with pytest.raises(ValueError, match=r"\[N, 2\], got \[1, 3\]"):
        XBM(2, 2).enqueue_dequeue(torch.ones(1, 3), torch.ones(1).long())


def test_the_authors_name_for_dropping_the_targets_rows():
    memory = XBM(8, 1)
    memory.enqueue_dequeue(torch.zeros(6, 1), torch.arange(6))
    memory.clean_target_domain(2, 3)
    assert memory.get()[1].tolist() == [0, 1, 5]
