"""`--cuda-graphs`. On the CPU a tape of ops stands in for a graph.

Like a graph it has fixed addresses and baked scalars, and runs no Python of the model. It cannot show
faults of streams or of the allocator.
"""

import pytest
import torch
from runs import call, checkpoint, failure, history, quick_command, result
from support import GPU, assert_identical, sweep
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from cdkernels.trainers import graphs


class Tape(TorchDispatchMode):
    replays = 0

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op is not torch.ops.aten._local_scalar_dense.default, "a capture cannot read values"
        outputs = op(*args, **kwargs or {})
        if not op.is_view:
            self.calls.append((op, args, kwargs or {}, outputs))
        return outputs

    @torch.no_grad()
    def replay(self):
        Tape.replays += 1
        with torch.autocast("cpu", enabled=False):
            for op, args, kwargs, outputs in self.calls:
                fresh = tree_leaves(op(*args, **kwargs))
                for old, new in zip(tree_leaves(outputs), fresh, strict=True):
                    if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                        old.data.copy_(new)


def taped_forward(module, x):
    leaves = [leaf for leaf in (x, *module.parameters()) if leaf.requires_grad]
    with Tape() as forward_tape:
        out = module(x)
    upstream = torch.zeros_like(out)
    with Tape() as backward_tape:
        grads = torch.autograd.grad(out, leaves, upstream)

    class Replay(torch.autograd.Function):
        @staticmethod
        def forward(ctx, new, *parameters):
            x.data.copy_(new)
            forward_tape.replay()
            return out.detach()

        @staticmethod
        def backward(ctx, grad):
            upstream.copy_(grad)
            backward_tape.replay()
            return *[None] * (not x.requires_grad), *(grad.clone() for grad in grads)

    return lambda new: Replay.apply(new, *leaves[x.requires_grad :])


@pytest.fixture
def taped(monkeypatch):
    def make_graphed_callables(modules, samples):
        for module, (x,) in zip(modules, samples, strict=True):
            module.forward = taped_forward(module, x)

    monkeypatch.setattr(graphs, "check_device", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "make_graphed_callables", make_graphed_callables)
    monkeypatch.setattr(Tape, "replays", 0)


def train_twice(method, folder, *flags):
    for name in ("no-cuda-graphs", "cuda-graphs"):
        (folder / name).mkdir()
        status, _, err = call(*quick_command(method, folder / name), *flags, f"--{name}")
        assert status == 0, err
    return folder / "no-cuda-graphs" / "run", folder / "cuda-graphs" / "run", err


@pytest.mark.parametrize(
    ("method", "flags"),
    [
        ("idm", ["--use-xbm", "--save-memory"]),
        sweep("idm", ["--precision", "bfloat16"]),
        ("dgd", ["--epochs", 1]),
        ("agra", ["--epochs", 1]),
    ],
)
def test_replays_give_eagers_weights_and_buffers(method, flags, taped, tmp_path):
    eager, replayed, err = train_twice(method, tmp_path, "--device", "cpu", *flags)
    assert "differ from eager" not in err
    assert Tape.replays > 10
    assert history(replayed) == history(eager)
    assert_identical(checkpoint(replayed)["state_dict"], checkpoint(eager)["state_dict"])


def test_a_graph_that_replays_wrongly_is_not_used(taped, monkeypatch, tmp_path):
    monkeypatch.setattr(Tape, "replay", lambda _: None)
    eager, replayed, err = train_twice("idm", tmp_path, "--device", "cpu", "--epochs", 1)
    assert "differ from eager" in err
    assert history(replayed) == history(eager)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--device", "cpu"], "--cuda-graphs needs an NVIDIA GPU"),
        (["--compile"], "exclude each other"),
        (["--arch", "timm/test_resnet"], "not offered for timm/"),
    ],
)
def test_refusals(flags, message, tmp_path):
    assert message in failure(*quick_command("idm", tmp_path), "--cuda-graphs", *flags)
    assert not (tmp_path / "run").exists()


@pytest.mark.skipif(not GPU, reason="needs a GPU")
@pytest.mark.parametrize("method", ["idm", "dgd", "agra"])
def test_real_graphs_train_as_eager_does(method, tmp_path):
    eager, replayed, err = train_twice(method, tmp_path)
    assert "differ from eager" not in err
    assert history(replayed)[0]["loss"] == pytest.approx(history(eager)[0]["loss"], rel=0.02)
    result(*quick_command(method, replayed.parent), "--resume", "--no-cuda-graphs")
