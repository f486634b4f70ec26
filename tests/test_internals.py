"""The private names of torch and Triton still do their jobs, and only one module uses them."""

import ast
import inspect

import pytest
import torch
from support import ROOT
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from cdkernels import _internals

SOURCES = {file: ast.parse(file.read_text()) for file in (ROOT / "cdkernels").rglob("*.py")}


def private(name):
    return name.startswith("_") and not name.endswith("__")


def test_no_other_module_uses_a_private_name_that_is_not_ours():
    others = {file: tree for file, tree in SOURCES.items() if file.name != "_internals.py"}
    nodes = [node for tree in others.values() for node in ast.walk(tree)]
    ours = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    ours |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    ours |= {
        "_replace",
        "_asdict",
        "_fused_from",
        "_fuse_options",
    }  # a named tuple's, and a fused class's
    used = {node.attr for node in attributes if private(node.attr)}
    assert used - ours == set()
    assert used & {*dir(nn.BatchNorm2d(1)), *dir(torch.Tensor)} == set()  # nor one that we shadow
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    assert [name for name in modules if "._" in name and not name.startswith("cdkernels")] == []


def test_observers_and_transforms_are_noticed():
    assert (_internals.is_observed(), _internals.is_transformed()) == (False, False)
    assert _internals.is_eager()
    with FlopCounterMode(display=False):
        assert (_internals.is_observed(), _internals.is_eager()) == (True, False)
    with torch.autograd.forward_ad.dual_level():
        assert (_internals.is_transformed(), _internals.is_eager()) == (True, False)
    assert torch.func.grad(lambda x: x * _internals.is_transformed())(torch.ones(())) == 1


def test_a_guard_tells_tensors_apart_by_all_but_their_values():
    x, vector = torch.ones(2, 3), torch.ones(3)
    recognises = _internals.recogniser_of(x, vector)
    assert recognises(torch.zeros(3, 3)[1:], torch.zeros(3))
    others = [x.double(), x[:1], x.t().contiguous().t(), x.to("meta"), x.to_sparse(), x._neg_view()]
    others += [x.clone().requires_grad_(), nn.Parameter(x, requires_grad=False), None]
    assert [other for other in others if recognises(other, vector)] == []
    assert not _internals.recogniser_of(x, x.clone())(x, x)
    for context in (torch.autocast("cpu"), FlopCounterMode(display=False)):
        with context:
            assert not recognises(x, vector)
    traced = torch.jit.trace(lambda x: x + int(recognises(x, vector)), x, check_trace=False)
    assert traced(x).equal(x)


def test_backward_can_be_called_without_its_wrapper():
    @_internals.with_direct_backward
    class NamesItsCaller(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())

        @staticmethod
        def backward(ctx, grad):
            callers.append(inspect.stack()[1].function)
            return 2 * grad

    callers, x = [], torch.ones((), requires_grad=True)
    NamesItsCaller.apply(x).backward()
    assert x.grad == 2
    assert callers != ["apply"]


def test_compiling_is_not_taken_for_exporting():
    class AddsOneInAnExport(nn.Module):
        def forward(self, x):
            return x + 1 if _internals.is_exporting() else x + 0

    module, x = AddsOneInAnExport(), torch.zeros(1)
    assert module(x) == torch.compile(module, backend="eager", fullgraph=True)(x) == 0
    for strict in (False, True):
        assert torch.export.export(module, (x,), strict=strict).module()(x) == 1


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_every_kind_of_hook_is_noticed(kind):
    layer = nn.ReLU()
    for owner, name in ((layer, kind), (nn.modules.module, f"module_{kind}")):
        assert _internals.is_called_plainly(layer)
        with getattr(owner, f"register_{name}_hook")(print):
            assert not _internals.is_called_plainly(layer)


def test_a_storages_references_are_counted():
    tensor = torch.zeros(4)
    storage, array = tensor.untyped_storage(), tensor[1:].numpy()
    del tensor
    assert _internals.references_to(storage) == 1
    del array
    assert _internals.references_to(storage) == 0


def test_backward_may_overwrite_a_saved_tensor_in_its_last_pass_alone():
    seen = []

    class Saves(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, y):
            ctx.save_for_backward(x, y)
            return x + y

        @staticmethod
        def backward(ctx, grad):
            seen.append(_internals.take_saved_tensors(ctx, maps=2)[1])
            return grad, grad

    held = torch.ones((), requires_grad=True)
    out = Saves.apply(held * 2, held)
    out.backward(retain_graph=True)
    out.backward()
    assert seen == [[False, False], [True, False]]


def test_a_hook_can_be_kept_from_the_compiler():
    def is_compiled():
        return torch.compiler.is_compiling()

    @_internals.never_compiled
    def hook(x):
        return x + is_compiled()

    assert torch.compile(hook, backend="eager")(torch.zeros(1)) == 0


def test_a_running_backward_pass_is_noticed():
    x, seen = torch.ones(1, requires_grad=True), []
    x.register_hook(lambda _: seen.append(_internals.running_backward()))
    x.sum().backward()
    assert _internals.running_backward() == -1 != seen[0]


def test_saved_tensor_hooks_and_versions():
    assert _internals.innermost_pack_hook() is None
    with torch.autograd.graph.saved_tensors_hooks(abs, print):
        assert _internals.innermost_pack_hook() is abs
    x = torch.zeros(2)
    before = _internals.version_of(x)
    x[:1].add_(1)
    assert _internals.version_of(x) == before + 1


def test_the_quick_readers_give_what_attributes_give():
    norm = nn.BatchNorm1d(2)
    twice = nn.Sequential(norm, norm)
    assert _internals.parameter_of(norm, "weight") is norm.weight
    assert _internals.buffer_of(norm, "running_var") is norm.running_var
    assert list(map(id, _internals.norm_state(norm))) == [
        *map(id, norm.state_dict(keep_vars=True).values())
    ]
    assert _internals.every_child(twice) == [("0", norm), ("1", _internals.child_of(twice, "1"))]
    assert _internals.has_children(twice) and not _internals.has_children(norm)


def test_a_call_that_does_more_than_forward_is_noticed():
    conv = nn.Conv2d(1, 2, 1)
    assert _internals.convolution_of(conv) is nn.Conv2d._conv_forward
    assert (_internals.is_called_plainly(conv), _internals.is_call_patched()) == (True, False)
    conv.compile(backend="eager")
    assert not _internals.is_called_plainly(conv)


def test_a_mode_can_be_set_aside_and_an_alias_counts_writes():
    aliases = []

    class Keeps(_internals.DispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            aliases.append(_internals.alias_with_version(args[0]))
            return op(*args, **kwargs or {})

    x = torch.zeros(2)
    with Keeps() as mode:
        with _internals.SetAside(None, mode):
            x.neg()
        x.neg()
    x += 1
    assert list(map(_internals.version_of, aliases)) == [1]
    assert _internals.written_arguments(torch.ops.aten.add_.Tensor) == [(0, "self")]


def test_an_unchecked_triton_takes_its_own_path():
    assert not _internals.can_launch_directly("3.60.0")
