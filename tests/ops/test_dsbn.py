import copy
import itertools

import pytest
import timm
import torch
from support import (
    assert_all_near,
    assert_near,
    golden,
    gradients,
    saved_bytes,
    sweep,
    threads,
    under,
)
from torch import nn

import cdkernels
from cdkernels import DSBN1d, DSBN1d_idm, DSBN2d, DSBN2d_idm


@pytest.mark.parametrize("case", range(5))
def test_matches_the_authors(case, target):
    g, tolerance = golden("dsbn", f"case{case}", target.device), 1e-4 if case == 4 else 1e-5
    kinds = (DSBN1d, DSBN1d_idm) if g["x"].dim() == 2 else (DSBN2d, DSBN2d_idm)
    layer = kinds[g["ways"] - 2](g["x"].shape[1]).to(target.device)
    layer.load_state_dict(under(g, "before"))
    out = layer(g["x"].requires_grad_())
    out.backward(g["grad_out"])
    assert_near(out, g["out"], tolerance)
    assert_near(g["x"].grad, g["grad_x"], tolerance)
    assert_all_near(gradients(layer), under(g, "grad"), tolerance)
    assert_all_near(layer.state_dict(), under(g, "after"), tolerance)
    assert_near(layer.eval()(g["x_eval"]), g["out_eval"], tolerance)


def randomised(module):
    for name, value in module.state_dict().items():
        if value.is_floating_point():
            value.uniform_(0.5 if "var" in name else -1, 1.5)
    return module


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"momentum": None},
        {"affine": False},
        {"eps": 0.1, "momentum": 0.5},
        {"track_running_stats": False},
    ],
    ids=str,
)
@pytest.mark.parametrize("frozen", [(), (0,), (1, 2), (0, 1, 2)], ids=str)
def test_a_converted_layer_acts_like_one_batch_norm_per_domain(options, frozen, each_backend):
    model = nn.Sequential(randomised(nn.BatchNorm2d(5, **options))).to(each_backend.device)
    plain = [copy.deepcopy(model[0]) for _ in range(3)]
    cdkernels.convert_dsbn_idm(model, [], idm=True)
    for index in frozen:
        plain[index].eval()
        list(model[0].children())[index].eval()
    for _ in range(2):
        x, upstream = torch.randn(2, 12, 5, 3, 2, device=each_backend.device)
        x.requires_grad_()
        want = torch.cat([layer(rows) for layer, rows in zip(plain, x.chunk(3), strict=True)])
        got = model(x)
        assert_near(got, want)
        got.backward(upstream)
        grad, x.grad = x.grad, None
        want.backward(upstream)
        assert_near(grad, x.grad)
    for branch, layer in zip(model[0].children(), plain, strict=True):
        assert_all_near(branch.state_dict(), layer.state_dict())
        assert_all_near(gradients(branch), gradients(layer))
    assert_near(model.eval()(x[:5]), plain[1].eval()(x[:5]))


def small_model():
    inner = nn.ModuleDict({"a": nn.BatchNorm2d(2), "d_bn1": nn.BatchNorm1d(2)})
    return nn.ModuleDict(
        {"stem": nn.BatchNorm2d(2), "layer10": inner, "feat_bn": nn.BatchNorm1d(2)}
    )


def kinds(model):
    return [type(model.get_submodule(n)) for n in ("stem", "layer10.a", "layer10.d_bn1", "feat_bn")]


def test_converters_choose_layers_as_the_authors_do():
    two, three = small_model(), small_model()
    for _ in range(2):  # converting again changes nothing
        cdkernels.convert_dsbn(two)
        cdkernels.convert_dsbn_idm(three, ["layer1"])
    assert kinds(two) == [DSBN2d, DSBN2d, nn.BatchNorm1d, DSBN1d]
    assert kinds(three) == [DSBN2d, DSBN2d_idm, DSBN1d_idm, DSBN1d]
    assert type(two["stem"].BN_S) is nn.BatchNorm2d
    cdkernels.convert_bn(three)
    assert kinds(three) == [nn.BatchNorm2d, DSBN2d_idm, DSBN1d_idm, nn.BatchNorm1d]
    cdkernels.convert_bn_idm(three)
    assert kinds(three) == kinds(small_model())


@pytest.mark.parametrize("use_target", [True, False])
def test_converting_back_keeps_one_branch_and_the_relu(use_target):
    model = randomised(nn.Sequential(DSBN2d_idm(3, relu=True), DSBN2d(3))).eval()
    first, second = (copy.deepcopy(m.BN_T if use_target else m.BN_S) for m in model)
    cdkernels.convert_bn_idm(model, use_target)
    x = torch.randn(3, 3, 2, 2)
    assert_near(model(x), second(first(x).relu()))


def test_a_bare_norm_cannot_be_converted_in_place():
    for convert, norm in (
        (cdkernels.convert_dsbn, nn.BatchNorm2d(2)),
        (cdkernels.convert_bn, DSBN2d(2)),
    ):
        with pytest.raises(TypeError, match="give the module that holds it"):
            convert(norm)
    cdkernels.convert_dsbn(split := DSBN2d(2))
    assert type(split.BN_T) is nn.BatchNorm2d


def test_conversion_keeps_dtype_mode_and_frozen_parameters():
    model = nn.Sequential(nn.BatchNorm1d(3).double().eval())
    model[0].bias.requires_grad_(False)
    cdkernels.convert_dsbn(model)
    for branch in model[0].children():
        assert branch.running_mean.dtype == branch.weight.dtype == torch.float64
        assert (branch.weight.requires_grad, branch.bias.requires_grad) == (True, False)
    assert not any(module.training for module in model[0].modules())
    assert model[0].BN_S.weight.data_ptr() != model[0].BN_T.weight.data_ptr()


@pytest.mark.parametrize(
    "attach",
    [
        lambda layer: layer.register_forward_hook(lambda *_: torch.zeros(())),
        lambda layer: layer.register_forward_pre_hook(lambda _, inputs: -inputs[0]),
        lambda layer: layer.register_full_backward_hook(lambda *_: None),
        lambda layer: setattr(layer, "forward", torch.relu),
    ],
)
@pytest.mark.parametrize(
    ("convert", "kind", "hooked"),
    [
        (cdkernels.convert_dsbn, nn.BatchNorm2d, "1"),
        (cdkernels.convert_bn, DSBN2d, "1"),
        (cdkernels.convert_bn, lambda planes: DSBN2d(planes, relu=True), "1.BN_T"),
    ],
)
def test_conversion_loses_no_hook(convert, kind, hooked, attach):
    model = nn.Sequential(*(layers := [kind(2), kind(2)]))
    attach(model.get_submodule(hooked))
    with pytest.raises(TypeError, match="1 has a hook"):
        convert(model)
    assert list(model) == layers


def test_a_subclass_with_its_own_forward_is_refused_and_nothing_changes():
    class Gated(nn.BatchNorm2d):
        def forward(self, x):
            return super().forward(x).sigmoid()

    model = nn.Sequential(nn.BatchNorm2d(2), Gated(2))
    with pytest.raises(TypeError, match="1: Gated has its own forward"):
        cdkernels.convert_dsbn(model)
    assert type(model[0]) is nn.BatchNorm2d


@pytest.mark.parametrize(
    ("layer", "shape", "message"),
    [
        (DSBN2d(4), (5, 4, 2, 2), r"\[source; target\].*multiple of 2 rows, got 5"),
        (DSBN2d_idm(4), (8, 4, 2, 2), r"\[source; target; mixed\].*multiple of 3 rows, got 8"),
        (DSBN2d(4, group_size=4), (12, 4, 2, 2), "groups of 4 rows.*multiple of 8 rows, got 12"),
        (DSBN1d(4), (2, 4), "more than one value per channel"),
        (DSBN2d(4), (4, 3, 2, 2), r"\[N, 4, ...\], got \[4, 3, 2, 2\]"),
        (DSBN2d(4), (4, 4), "expected 4D input"),
    ],
)
def test_a_bad_batch_states_the_expected_layout(layer, shape, message):
    with pytest.raises(ValueError, match=message):
        layer(torch.zeros(shape))
    assert layer.BN_T.num_batches_tracked == 0


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_groups_of_16_equal_four_separate_forwards(layout, each_backend):
    grouped = randomised(DSBN2d_idm(6, relu=True, group_size=16)).to(each_backend.device)
    replicas = [copy.deepcopy(grouped) for _ in range(4)]
    x, residual, upstream = (
        torch.randn(192, 6, 3, 2).to(each_backend.device, memory_format=layout) for _ in range(3)
    )
    out = grouped(x.requires_grad_(), residual)
    out.backward(upstream)
    for device, replica in enumerate(replicas):
        rows = torch.arange(192).view(3, 4, 16)[:, device].flatten()
        own, replica.group_size = x.detach()[rows].requires_grad_(), None
        replica(own, residual[rows]).backward(upstream[rows])
        assert_near(out[rows], copy.deepcopy(replica)(own, residual[rows]))
        assert_near(x.grad[rows], own.grad)
    for name, grad in gradients(grouped).items():
        assert_near(grad, sum(gradients(replica)[name] for replica in replicas), name=name)
    for name, buffer in grouped.named_buffers():
        assert_near(
            buffer * 1.0, sum(replica.get_buffer(name) for replica in replicas) / 4, name=name
        )


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("kind", ["large mean", sweep("first value far out"), sweep("drift")])
def test_variance_is_stable(kind, layout, target):
    x = torch.randn(16, 3, 64, 72)
    if kind == "first value far out":
        x[0, :, 0, 0] = 3e3
    else:
        x += 1e4 if kind == "large mean" else torch.arange(16.0)[:, None, None, None] * 100
    tolerances = {torch.float32: 2e-5}
    if target.backend == "reference" and layout is torch.channels_last:
        # torch's kernel keeps one running sum per thread, in the input's dtype. On one thread,
        # float32 loses the large mean's variance altogether.
        tolerances = {torch.float32: 1e-3, torch.float64: 2e-5}
    for dtype, tolerance in tolerances.items():
        ones = torch.ones(1, 3, device=target.device, dtype=dtype)
        moved = x.to(target.device, dtype, memory_format=layout)
        with threads(2):
            _, mean, var = cdkernels.functional.domain_batch_norm(moved, ones, ones)
        assert_near(var[0], x.double().var((0, 2, 3)), tolerance)
        assert_near(mean[0], x.double().mean((0, 2, 3)), tolerance)


@pytest.mark.parametrize("with_residual", [False, True])
def test_saves_no_more_than_eager(with_residual):
    layer, x = DSBN2d_idm(8, relu=True), torch.randn(6, 8, 32, 32, requires_grad=True)
    saved = saved_bytes(lambda: layer(x, x if with_residual else None))
    assert saved < (2.01 if with_residual else 1.01) * x.nbytes


def test_a_large_output_is_streamed_correctly():
    layer = randomised(DSBN2d(32, relu=True))
    for layout in (torch.contiguous_format, torch.channels_last):
        for dtype in (torch.float32, torch.bfloat16):
            x = torch.randn(2, 32, 512, 400).to(dtype, memory_format=layout)
            with cdkernels.backend("reference"):
                want = copy.deepcopy(layer).double()(x.double())
            assert_near(layer(x), want, 1e-5 if dtype == torch.float32 else 2**-8)


@pytest.mark.parametrize(
    "shape", [(8, 5, 1, 16), (8, 1, 4, 3), (1, 5, 4, 8), (4, 3, 1, 2, 5)], ids=str
)
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_unusual_strides_of_a_size_one_dimension(shape, frozen, backend):
    def gradient(x, upstream):
        ones = torch.ones(1, x.shape[1])
        statistics = {"running_mean": ones, "running_var": ones, "frozen": [frozen]}
        with cdkernels.backend(backend):
            out = cdkernels.functional.domain_batch_norm(
                x.requires_grad_(), ones, ones, **statistics
            )
        return torch.autograd.grad(out[0], x, upstream)[0]

    for order in itertools.permutations(range(len(shape))):
        odd = [torch.randn(shape).permute(order) for _ in range(2)]
        usual = [tensor.clone(memory_format=torch.contiguous_format) for tensor in odd]
        for x, upstream in itertools.product(*zip(odd, usual, strict=True)):
            assert_near(gradient(x, upstream), gradient(*usual), 1e-4)


def test_each_branch_keeps_its_own_momentum(each_backend):
    layer = DSBN1d(3).to(each_backend.device)
    layer.BN_S.momentum, layer.BN_T.momentum = 1.0, 0.5
    x = torch.randn(8, 3, device=each_backend.device)
    layer(x)
    assert_near(layer.BN_S.running_mean, x[:4].mean(0))
    assert_near(layer.BN_T.running_mean, x[4:].mean(0) / 2)


def test_a_sync_batch_norm_is_split_and_merged_as_it_is():
    model = nn.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(nn.BatchNorm2d(3)))
    cdkernels.convert_dsbn(model)
    halves = torch.randn(4, 3, 5, 5), torch.randn(4, 3, 5, 5) + 9
    assert_near(model(torch.cat(halves)), torch.cat(list(map(nn.BatchNorm2d(3), halves))), 1e-4)
    cdkernels.convert_bn(model)
    assert type(model[0]) is nn.SyncBatchNorm


def test_synced_branches_do_the_work(monkeypatch):
    layer = nn.SyncBatchNorm.convert_sync_batchnorm(DSBN2d(3, relu=True))
    monkeypatch.setattr(nn.SyncBatchNorm, "forward", lambda self, x: x * 2)
    x = torch.randn(2, 3, 1, 1)
    assert_near(layer(x, x), (3 * x).relu())


@pytest.mark.parametrize("group_size", [None, 2])
@pytest.mark.parametrize("momentum", [0.3, None])
def test_hooks_on_branches_fire_and_change_nothing_else(group_size, momentum):
    plain, rows = randomised(DSBN2d_idm(3, relu=True, group_size=group_size)), []
    for branch in plain.children():
        branch.momentum = momentum
    hooked = copy.deepcopy(plain)
    hooked.BN_T.register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0]))
    for x in torch.randn(2, 18, 3, 2, 2):
        assert_near(hooked(x, x), plain(x, x))
    assert_near(torch.cat(rows)[6:], x[6:12])
    assert_all_near(hooked.state_dict(), plain.state_dict())
    with pytest.raises(ValueError, match="multiple of 3 rows"):
        hooked(x[:4])


@pytest.mark.parametrize(
    "name",
    ["test_efficientnet", *map(sweep, ["regnetx_002", "mobilenetv3_small_050", "densenet121"])],
)
def test_timms_norms_keep_their_activations(name):
    model, x = timm.create_model(name, num_classes=3).double(), torch.randn(8, 3, 64, 64).double()
    source, target = copy.deepcopy(model), copy.deepcopy(model)
    cdkernels.convert_dsbn(model)
    assert_near(model(x), torch.cat([source(x[:4]), target(x[4:])]), 1e-9)
    cdkernels.convert_bn(model)
    assert_all_near(model.state_dict(), target.state_dict())
    assert_near(model.eval()(x), target.eval()(x))


def test_a_name_that_matches_no_layer_gets_a_warning():
    with pytest.warns(UserWarning, match="contains 'layer2', so"):
        cdkernels.convert_dsbn_idm(small_model(), ["layer1", "layer2", "layer10.a"])


def test_a_path_makes_layers_three_way_unless_they_are_split_already():
    model = nn.Sequential(nn.Sequential(nn.BatchNorm2d(3), nn.BatchNorm2d(3)))
    cdkernels.convert_dsbn_idm(model, (name for name in ["0.1"]))
    assert [type(layer) for layer in model[0]] == [cdkernels.DSBN2d, cdkernels.DSBN2d_idm]
    with pytest.raises(TypeError, match="two branches already"):
        cdkernels.convert_dsbn_idm(model, ["0.0"])


@pytest.mark.parametrize("own", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("other", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [(4, 3, 2, 2), (3, 1, 1), ()], ids=str)
def test_the_residual_is_promoted_and_broadcast_as_in_a_sum(own, other, shape):
    x, residual = torch.randn(4, 3, 2, 2).to(own), torch.randn(shape).to(other).requires_grad_()
    got, want = cdkernels.FusedBatchNorm2d(3)(x, residual), nn.BatchNorm2d(3)(x) + residual
    assert got.dtype == want.dtype
    assert_near(got, want, 2e-2)
    assert_near(*(torch.autograd.grad(out.sum(), residual)[0] for out in (got, want)))


def test_the_layers_take_torchs_arguments():
    norm = cdkernels.FusedBatchNorm2d(8, 1e-3, 0.2, False, relu=True)
    assert (norm.eps, norm.momentum, norm.weight, norm.relu) == (1e-3, 0.2, None, True)
    for named in ({"num_features": 8}, {"planes": 8}):
        assert cdkernels.FusedBatchNorm1d(**named, dtype=torch.float64).weight.shape == (8,)
    with pytest.raises(TypeError, match="virtual_batch"):
        cdkernels.FusedBatchNorm2d(8, virtual_batch=2)


@pytest.mark.parametrize("momentum", [0, 0.1, 0.7, 1])
def test_the_running_statistics_move_as_under_torchs_lerp(momentum, each_backend):
    layer = randomised(cdkernels.FusedBatchNorm1d(37, momentum=momentum)).to(each_backend.device)
    x, start = torch.randn(6, 37, device=each_backend.device), copy.deepcopy(layer)
    x[0, 0] = torch.nan
    layer(x)
    for name, batch in (("running_mean", x.mean(0)), ("running_var", x.var(0))):
        want = start.get_buffer(name).lerp(batch, momentum)
        torch.testing.assert_close(layer.get_buffer(name), want, equal_nan=True)
    assert layer.num_batches_tracked == 1


def test_the_update_lets_torchs_layer_on_the_same_buffers_go_backward(each_backend):
    plain, fused = nn.BatchNorm1d(3), cdkernels.FusedBatchNorm1d(3).to(each_backend.device)
    plain.to(each_backend.device).load_state_dict(fused.state_dict(keep_vars=True), assign=True)
    x = torch.randn(4, 3, device=each_backend.device, requires_grad=True)
    (plain(x) + fused(x)).sum().backward()
    assert plain.num_batches_tracked == 2


def test_one_norm_in_both_branches_is_updated_twice(each_backend):
    layer, plain = DSBN1d(3).to(each_backend.device), nn.BatchNorm1d(3).to(each_backend.device)
    layer.BN_T, x = layer.BN_S, torch.randn(8, 3, device=each_backend.device)
    assert_near(layer(x), torch.cat([plain(x[:4]), plain(x[4:])]))
    assert_all_near(layer.BN_S.state_dict(), plain.state_dict())


def test_a_running_statistic_of_any_strides_is_tracked():
    layer, plain, x = cdkernels.FusedBatchNorm1d(5), nn.BatchNorm1d(5), torch.randn(4, 5)
    layer.running_var = torch.ones(5, 2)[:, 0]
    layer(x), plain(x)
    assert_near(layer.running_var, plain.running_var)


def test_a_running_statistic_of_another_width_raises_and_nothing_moves():
    layer = cdkernels.FusedBatchNorm1d(5)
    layer.running_var = torch.ones(4)
    with pytest.raises(ValueError, match=r"running statistic: expected shape \[5\], got \[4\]"):
        layer(torch.randn(4, 5))
    assert not layer.running_mean.any()


@pytest.mark.parametrize("shape", [(64, 8, 32, 32), (65536, 8)], ids=str)
def test_the_references_variance_survives_a_large_mean_channels_last(shape):
    x = (torch.randn(shape) + 1000).to(
        memory_format=torch.channels_last if len(shape) == 4 else torch.preserve_format
    )
    with cdkernels.backend("reference"):
        *_, variance = cdkernels.functional.domain_batch_norm(
            x, torch.ones(1, 8), torch.zeros(1, 8)
        )
    assert_near(variance[0], x.double().transpose(0, 1).flatten(1).var(1), 1e-5)
