"""`--cuda-graphs`. On the CPU a tape of ops stands in for a graph.

Like a graph it has fixed addresses and baked scalars, and runs no Python of the model. It cannot show
faults of streams or of the allocator.
"""

import contextlib
import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
from support import GPU, assert_identical, sweep
from support.runs import call, checkpoint, failure, history, quick_command, result
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from cdkernels.trainers import graphs
from cdkernels.trainers.settings import Settings
from cdkernels.trainers.stage import CapturedTrunk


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

    monkeypatch.setattr("cdkernels.ops.conv.window_for", lambda *_: None)  # a GPU has torch's too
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
        sweep("idm", ["--precision", "float16"]),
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


class Repeated(nn.Linear):
    def __init__(self, copies):
        super().__init__(16, 1)
        self.copies = copies

    def forward(self, x):
        return super().forward(x[:, 0, 0]).repeat(1, self.copies)


def capture(segment, precision="float32"):
    trunk = CapturedTrunk([segment], segment, images=2)
    stage = SimpleNamespace(name="probe", network=segment, trunk=lambda: trunk)
    settings = Settings(height=16, width=16, precision=precision)
    return graphs.capture(stage, settings, torch.device("cpu"))


@pytest.mark.parametrize("is_wrong", [False, True])
def test_the_float16_probe_judges_the_backward_of_a_large_map(is_wrong, monkeypatch):
    """The map has the 2^25 elements of ResNet-50's second stage at the paper's batch size."""

    def make_graphed_callables(modules, _):
        def forward(x, plain=modules[0].forward):
            out = plain(x)
            out.register_hook(lambda grad: grad * 2 if is_wrong else grad)
            return out

        modules[0].forward = forward

    monkeypatch.setattr(torch.cuda, "make_graphed_callables", make_graphed_callables)
    assert bool(capture(Repeated(2**24), "float16")) != is_wrong


def test_an_overflow_is_no_agreement():
    assert not graphs._agree(torch.ones(2), torch.tensor([1, torch.inf]))


@pytest.mark.parametrize("collects", [True, False])
@pytest.mark.parametrize("fails", [False, True])
def test_dead_graphs_are_freed_before_a_capture_and_not_in_it(collects, fails, monkeypatch):
    class Graph:
        def __init__(self):
            self.cycle = self

    def make_graphed_callables(modules, _):
        assert earlier() is None
        dropped = weakref.ref(Graph())
        _ = [[] for _ in range(10 * gc.get_threshold()[0])]
        assert dropped() is not None
        if fails:
            raise MemoryError
        modules[0].forward = modules[0].forward

    monkeypatch.setattr(torch.cuda, "make_graphed_callables", make_graphed_callables)
    graph = Graph()
    gc.collect()  # it is now in the oldest generation, as the graphs of a whole stage would be
    earlier = weakref.ref(graph)
    del graph
    (gc.enable if collects else gc.disable)()
    try:
        with pytest.raises(MemoryError) if fails else contextlib.nullcontext():
            capture(Repeated(4))
        assert gc.isenabled() == collects
    finally:
        gc.enable()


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
