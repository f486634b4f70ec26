"""Every public module, put through what users do to modules."""

import copy
import pickle
import sys
from collections import namedtuple
from pathlib import Path

import pytest
import torch
from support import GPU, assert_identical, assert_near, sweep
from timm.layers import convert_splitbn_model, freeze_batch_norm_2d
from torch import distributed, nn
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.data import DataLoader

import cdkernels
import cdkernels as ck

Case = namedtuple("Case", "build inputs")


def rows(*shape):
    return lambda n: (torch.randn(n, *shape),)


def labelled(n):
    return torch.randn(n, 8), torch.arange(n) % 3


def weights(n):
    return torch.randn(n, 2).softmax(1)


def cluster_memory():
    memory = ck.ClusterMemory(8, 8, temp=0.5, defer=True)
    memory.features = nn.functional.normalize(torch.randn(8, 8))
    return memory


CASES = {
    "IDM": Case(lambda: ck.IDM(8), rows(8, 3, 2)),
    "DSBN1d": Case(lambda: ck.DSBN1d(8), rows(8)),
    "DSBN2d": Case(lambda: ck.DSBN2d(8, relu=True, group_size=3), rows(8, 3, 2)),
    "DSBN1d_idm": Case(lambda: ck.DSBN1d_idm(8), rows(8, 3)),
    "DSBN2d_idm": Case(lambda: ck.DSBN2d_idm(8), lambda n: torch.randn(2, n, 8, 3, 2).unbind()),
    "FusedBatchNorm1d": Case(lambda: ck.FusedBatchNorm1d(8), rows(8)),
    "FusedBatchNorm2d": Case(lambda: ck.FusedBatchNorm2d(8, relu=True), rows(8, 3, 2)),
    "DomainGuidedDropout": Case(
        lambda: ck.DomainGuidedDropout(torch.randn(3, 8), "stochastic"), labelled
    ),
    "TripletLoss": Case(lambda: ck.TripletLoss(0.3), labelled),
    "TripletLossXBM": Case(
        lambda: ck.TripletLossXBM(0.3), lambda n: (*labelled(n), *labelled(2 * n + 1))
    ),
    "CrossEntropyLabelSmooth": Case(lambda: ck.CrossEntropyLabelSmooth(8), labelled),
    "DivLoss": Case(ck.DivLoss, lambda n: (weights(n),)),
    "BridgeFeatLoss": Case(ck.BridgeFeatLoss, lambda n: (*torch.randn(3, n, 8), weights(n))),
    "BridgeProbLoss": Case(
        lambda: ck.BridgeProbLoss(8, groups=1),
        lambda n: (torch.randn(3 * n, 8), labelled(2 * n)[1], torch.rand(n)),
    ),
    "GraphConvolution": Case(
        lambda: ck.GraphConvolution(8, 5, relu=True),
        lambda n: (torch.randn(n, 4, 8), torch.rand(4, 4)),
    ),
    "GraphStack": Case(lambda: ck.GraphStack(8, 9, 8), rows(12, 8)),
    "MeanBank": Case(lambda: ck.MeanBank(8), rows(8)),
    "GaussianBank": Case(lambda: ck.GaussianBank(8), rows(8)),
    "ClusterBank": Case(lambda: ck.ClusterBank(8, threshold=2), rows(8)),
    # Inductor compiles a product of up to 32 elements apart, so a narrow layer would recompile.
    "DomainDiscriminator": Case(
        lambda: ck.DomainDiscriminator(8, 32, dropout=0), lambda n: (torch.randn(n, 8), 0.5)
    ),
    "RandomProjection": Case(
        lambda: ck.RandomProjection([8, 2], 5), lambda n: ([torch.randn(n, 8), weights(n)],)
    ),
    "ClusterMemory": Case(cluster_memory, labelled),
    "GeneralizedMeanPooling": Case(ck.GeneralizedMeanPooling, rows(8, 3, 2)),
    "GatherRows": Case(ck.GatherRows, rows(8)),
}
every_module = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def floats(function, tree):
    return tree_map(
        lambda x: function(x) if isinstance(x, torch.Tensor) and x.is_floating_point() else x, tree
    )


def forward(module, inputs):
    torch.manual_seed(1)
    return tree_leaves(module(*inputs))


def step(module, inputs):
    """Outputs, gradients of inputs and parameters, and the buffers afterwards."""
    inputs = floats(lambda x: x.clone().requires_grad_(), inputs)
    module.zero_grad()
    outputs = forward(module, inputs)
    sum(out.float().sin().sum() for out in outputs).backward()
    leaves = [*tree_leaves(inputs), *module.parameters()]
    return [
        *outputs,
        *(x.grad for x in leaves if getattr(x, "grad", None) is not None),
        *(b.clone() for b in module.buffers()),
    ]


def test_no_module_is_left_out():
    public = {
        name
        for name in ck.__all__
        if isinstance(v := getattr(ck, name), type) and issubclass(v, nn.Module)
    }
    assert public - CASES.keys() <= {"XBM", "ImpactAccumulator"}  # they have no forward


@every_module
def test_copies_pickles_and_state_dicts_behave_alike(case):
    module, inputs = case.build(), case.inputs(12)
    loaded = case.build()
    loaded.load_state_dict(module.state_dict())
    twins = copy.deepcopy(module), pickle.loads(pickle.dumps(module)), loaded
    want = step(module, inputs)
    for twin in twins:
        assert_identical(step(twin, inputs), want)


@every_module
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_other_dtypes(case, dtype):
    module, inputs = case.build(), floats(lambda x: x.to(dtype), case.inputs(12))
    # Dropout stays off, because float64 draws differ.
    module.train(not isinstance(module, ck.GraphStack | ck.DomainGuidedDropout))
    converted = copy.deepcopy(module).to(dtype)
    for got, want in zip(
        forward(converted, inputs), forward(module, floats(torch.Tensor.float, inputs)), strict=True
    ):
        assert_near(got, want, 1e-5 if dtype == torch.float64 else 0.03)
    assert all(result.isfinite().all() for result in step(converted, inputs))


@every_module
def test_inference_mode_changes_nothing_then_or_later(case):
    module, inputs = case.build(), case.inputs(12)
    twin = copy.deepcopy(module)
    for training in (False, True):
        with torch.inference_mode():
            got = forward(module.train(training), floats(torch.clone, inputs))
        assert_identical(got, forward(twin.train(training), inputs))
    assert_identical(step(module, inputs), step(twin, inputs))


class Calls(torch.utils.data.Dataset):
    def __init__(self):
        self.jobs = [(case.build(), case.inputs(12)) for case in CASES.values()]

    def __len__(self):
        return len(self.jobs)

    def __getitem__(self, index):
        module, inputs = self.jobs[index]
        return [out.detach() for out in forward(copy.deepcopy(module), inputs)]


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_in_data_loader_workers(start, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    monkeypatch.setattr(Calls, "__module__", "test_modules")
    monkeypatch.setitem(sys.modules, "test_modules", sys.modules[__name__])
    calls = Calls()
    want = [calls[index] for index in range(len(calls))]
    got = list(DataLoader(calls, None, num_workers=1, multiprocessing_context=start, timeout=120))
    torch.testing.assert_close(got, want)


@pytest.fixture
def process_group(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    yield
    distributed.destroy_process_group()


def test_under_distributed_data_parallel(process_group):
    for case in CASES.values():
        if list((module := case.build()).parameters()):
            wrapped = nn.parallel.DistributedDataParallel(copy.deepcopy(module))
            inputs = case.inputs(12)
            for _ in range(2):
                assert_identical(step(wrapped, inputs), step(module, inputs))


def test_the_memory_survives_copies_and_conversion():
    memory, (x, labels) = ck.XBM(8, 8), labelled(6)
    with torch.inference_mode():
        memory.enqueue_dequeue(x, labels)
    for twin in (copy.deepcopy(memory), pickle.loads(pickle.dumps(memory)), memory.half()):
        twin.enqueue_dequeue(x[:1], labels[:1])
        assert_near(twin.get()[0], torch.cat([x, x[:1]]), 1e-3)


@pytest.mark.parametrize("name", [sweep(name) for name in CASES])
def test_inductor_gives_eagers_values_at_any_batch_size(name):
    torch.compiler.reset()
    device = "cuda" if GPU else "cpu"
    module = CASES[name].build().to(device)
    compiled = torch.compile(copy.deepcopy(module), fullgraph=True, dynamic=True)
    with (
        torch._inductor.config.patch(fallback_random=True),
        torch._dynamo.config.patch(error_on_recompile=True),
    ):
        for size in (18, 30):
            inputs = tree_map(
                lambda x: x.to(device) if isinstance(x, torch.Tensor) else x,
                CASES[name].inputs(size),
            )
            torch.testing.assert_close(
                step(compiled, inputs), step(module, inputs), rtol=1e-4, atol=1e-5
            )


def tied_graph_stack():
    stack = ck.GraphStack(8, 8, 8, dropout=0)
    stack.InterGCN = stack.IntraGCN_2
    return stack


REPEATS = {
    "anchors are candidates": CASES["TripletLoss"],
    "input is residual": Case(lambda: OwnResidual(8, relu=True), rows(8, 3, 2)),
    "tied layers": Case(tied_graph_stack, rows(12, 8)),
}


class OwnResidual(ck.DSBN2d):
    def forward(self, x):
        return super().forward(x, x)


@pytest.mark.parametrize("case", REPEATS.values(), ids=REPEATS)
def test_a_tensor_passed_twice_compiles_as_one_graph(case):
    torch.compiler.reset()
    module, inputs = case.build(), case.inputs(12)
    compiled = torch.compile(copy.deepcopy(module), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(step(compiled, inputs), step(module, inputs))


@pytest.mark.parametrize(
    "convert",
    [nn.SyncBatchNorm.convert_sync_batchnorm, freeze_batch_norm_2d, convert_splitbn_model],
)
def test_a_converter_cannot_drop_a_norms_relu(convert):
    convert(nn.Sequential(cdkernels.FusedBatchNorm2d(4)))
    with pytest.raises(TypeError, match="would lose its ReLU"):
        convert(nn.Sequential(cdkernels.FusedBatchNorm2d(4, relu=True)))


@pytest.mark.parametrize("convert", [nn.SyncBatchNorm.convert_sync_batchnorm, freeze_batch_norm_2d])
def test_nor_can_a_converter_that_gets_the_norm_by_itself(convert):
    convert(cdkernels.FusedBatchNorm2d(4))
    with pytest.raises(TypeError, match="would lose its ReLU"):
        convert(pickle.loads(pickle.dumps(cdkernels.FusedBatchNorm2d(4, relu=True))))


def test_nor_can_folding_the_norm_into_its_convolution():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), cdkernels.FusedBatchNorm2d(4, relu=True)).eval()
    with pytest.raises(TypeError, match="would lose its ReLU"):
        model[1], model[0] = nn.Identity(), nn.utils.fuse_conv_bn_eval(*model)


@pytest.mark.parametrize(("p", "level"), [(20, 0.01), (64, 0.2), (32, 20), (64, 5)])
def test_a_constant_map_is_its_own_generalized_mean(p, level):
    out = cdkernels.GeneralizedMeanPooling(p)(torch.full((1, 1, 2, 2), float(level)))
    assert out.item() == pytest.approx(level)


def test_the_authors_call_of_generalized_mean_pooling():
    x = torch.rand(2, 3, 4, 4) + 0.1
    want = x.pow(3).mean((2, 3), keepdim=True).pow(1 / 3)
    torch.testing.assert_close(cdkernels.GeneralizedMeanPooling(3, 1)(x), want)


def test_a_dead_channel_leaves_a_large_exponent_its_gradient():
    x = torch.rand(2, 3, 4, 4) * torch.tensor([1, 0, 1]).view(3, 1, 1)
    results = []
    for dtype in (torch.float32, torch.float64):
        out = (pool := cdkernels.GeneralizedMeanPooling(8).to(dtype))(x.to(dtype))
        results.append([out.float(), torch.autograd.grad(out.sum(), pool.p)[0].float()])
    torch.testing.assert_close(*results)


def test_a_cluster_memory_refuses_rows_of_another_shape():
    with pytest.raises(ValueError, match="239"):
        cdkernels.ClusterMemory(8, 239).features = torch.randn(161, 8)
