"""A fused model under torch's other tools."""

import copy
import io
import pickle

import onnxruntime
import pytest
import timm
import torch
from support import GPU, assert_all_near, assert_near
from support import pasted_blocks as blocks
from support.fusing import assert_same_function, count_fused_calls, results, twins
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint
from torchvision.models.feature_extraction import create_feature_extractor

import cdkernels

X = torch.randn(6, blocks.WIDTH, 6, 4, generator=torch.Generator().manual_seed(0))
NORMS = 8
pytestmark = pytest.mark.filterwarnings("ignore:.*saves nothing")


@pytest.fixture(params=[False, True], ids=["fused", "saving"])
def pair(request):
    stem = blocks.conv(), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)
    others = blocks.WithHelper(), nn.Unflatten(2, (-1, 1)), timm.layers.BatchNormAct2d(4)
    model = nn.Sequential(*stem, blocks.Block(), blocks.TheirDsbn(), *others)
    return twins(model, save_memory=request.param)


@pytest.mark.parametrize(
    "path", ["1", "2", "4.bn2", "4.relu", "4.se", "4.conv2", "4.downsample", "5.BN_T", "8.act"]
)
@pytest.mark.parametrize("before", [False, True])
def test_hooks_see_and_change_what_they_would(pair, path, before):
    seen = {}
    for model in pair:
        calls = seen[model] = []

        def hook(module, inputs, output, calls=calls):
            calls.append(output.detach().clone())
            return output * 2

        handle = model.get_submodule(path).register_forward_hook(hook)
    if before:
        cdkernels.fuse(pair[0])
    assert_same_function(*pair, X)
    assert_near(*(torch.cat([x.flatten() for x in calls]) for calls in seen.values()), 1e-4)
    handle.remove()


def test_the_report_follows_a_hook(pair):
    model = pair[0]
    with model[4].bn1.register_forward_hook(lambda *_: None):
        assert "hook" in cdkernels.fusion_report(model).skipped["4.bn1"]
        assert count_fused_calls(model, X) == NORMS - 1
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert count_fused_calls(model, X) == 0
    assert count_fused_calls(model, X) == len(cdkernels.fusion_report(model).fused) == NORMS


def test_pruning(pair):
    for model in pair:
        prune.l1_unstructured(model[4].bn1, "weight", 2)
    assert_same_function(*pair, X)


def replica(model):
    """What DataParallel makes for each GPU."""
    twin = model._replicate_for_data_parallel()
    twin._parameters = dict(model._parameters)
    twin._modules = {name: replica(child) for name, child in model._modules.items()}
    return twin


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda model: copy.copy(copy.deepcopy(model)),
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: torch.optim.swa_utils.AveragedModel(model).module,
        lambda model: replica(copy.deepcopy(model)),
    ],
)
def test_a_copy_is_fused_and_runs_its_own_layers(pair, duplicate):
    model, plain = pair
    twin = duplicate(model)
    nn.init.zeros_(model[4].conv1.weight)
    assert [type(m) for m in twin.modules()] == [type(m) for m in model.modules()]
    assert_same_function(twin, plain, X)
    assert count_fused_calls(twin, X) == NORMS


def test_autocast_and_data_parallel(pair):
    x = X.to("cuda" if GPU else "cpu")
    wrapped = [nn.DataParallel(model.to(x.device), [0]) for model in pair]
    with torch.autocast(x.device.type, torch.bfloat16):
        got, want = (model(x) for model in wrapped)
    assert got.dtype == want.dtype
    # Each side is held to the float32 result, from which bfloat16's rounding moves both.
    exact = copy.deepcopy(pair[1])(x).detach()
    assert (got - exact).norm() < 1.5 * (want - exact).norm()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(pair, reentrant):
    got, want = (
        results(m, X, lambda x, m=m: checkpoint(m, x, use_reentrant=reentrant)) for m in pair
    )
    for name in (
        "out",
        "gradients",
    ):  # how far a checkpoint runs again, and tracks, is torch's choice
        assert_near(got[name], want[name], 1e-4)


def test_compiling_whole(pair):
    torch.compiler.reset()
    model, plain = pair
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_all_near(results(model, X, compiled), results(plain, X), 1e-4)
    model[4].relu = plain[4].relu = nn.Tanh()
    assert_all_near(results(model.eval(), X, compiled), results(plain.eval(), X), 1e-4)


def test_each_class_has_the_compilers_whole_allowance_of_graphs():
    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=1):
        for model in blocks.Block(), nn.Sequential(nn.BatchNorm2d(X.shape[1])):
            fused, plain = twins(model)
            assert_near(torch.compile(fused, fullgraph=True, backend="eager")(X), plain(X))


def test_a_frozen_model_computes_no_gradients_when_compiled():
    torch.compiler.reset()
    compiled = torch.compile(cdkernels.fuse(blocks.Block(), frozen=True), backend="eager")
    assert not compiled(X).requires_grad
    with torch.compiler.set_stance("fail_on_recompile"):
        for x in [X.clone() for _ in range(3)]:
            compiled(x)
    with pytest.raises(RuntimeError, match="input requires a gradient"):
        compiled(X.clone().requires_grad_())


def test_functional_transforms_and_tracers(pair):
    model, plain = (network.eval() for network in pair)
    got, want = (torch.func.grad(lambda x, m=m: m(x).sum())(X) for m in (model, plain))
    assert_near(got, want)
    assert_near(torch.jit.trace(model, X)(X * 2), plain(X * 2))
    assert_near(torch.fx.symbolic_trace(model[:4])(X), plain[:4](X))


def test_an_export_holds_torchs_ops_alone(pair):
    model, plain = (network.eval() for network in pair)
    program = torch.export.export(model, (X,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    assert not any("cdkernels" in str(node.target) for node in program.graph.nodes)
    assert_near(program.module()(X[:3]), plain(X[:3]))


class WithOurLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.idm, self.norm = blocks.Block(), cdkernels.IDM(4), cdkernels.DSBN2d(4)
        self.neck = cdkernels.FusedBatchNorm1d(96, relu=True)
        self.drop = cdkernels.DomainGuidedDropout(torch.randn(2, 96), "stochastic")
        self.stack = cdkernels.GraphStack(8, 6, 4)

    def forward(self, x):
        features = self.neck(self.norm(self.idm(self.block(x)), x).flatten(1))
        return self.stack(self.drop(features, 1).unflatten(1, (12, 8)))


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("dynamo", [True, False])
def test_a_users_model_with_our_layers_exports_to_onnx(dynamo):
    (model, plain), file = twins(WithOurLayers().eval()), io.BytesIO()
    if dynamo:
        file.write(torch.onnx.export(model, (X,), verbose=False).model_proto.SerializeToString())
    else:
        torch.onnx.export(model, (X,), file, dynamo=False)
    session = onnxruntime.InferenceSession(file.getvalue(), providers=["CPUExecutionProvider"])
    (got,) = session.run(None, {session.get_inputs()[0].name: (X * 2).numpy()})
    assert_near(got, plain(X * 2), 1e-4)


def test_distributed_data_parallel(pair, tmp_path):
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(pair[0], find_unused_parameters=True)
        for _ in range(2):
            assert_all_near(results(pair[0], X, wrapped), results(pair[1], X), 1e-4)
    finally:
        torch.distributed.destroy_process_group()


def test_a_feature_extractor_gets_a_norms_own_output():
    layers = blocks.conv(), nn.BatchNorm2d(4), nn.ReLU(), blocks.conv()
    got, want = (
        create_feature_extractor(m, {"1": "norm", "3": "out"})(X)
        for m in twins(nn.Sequential(*layers).eval())
    )
    assert_all_near(got, want)
