import pytest
import torch
from support import assert_all_near, assert_near, golden, gradients, saved_bytes, threads, under

from cdkernels import IDM


@pytest.mark.parametrize("case", range(4))
def test_matches_the_authors(case, target):
    g = golden("idm_module", f"case{case}", target.device)
    module = IDM(g["x"].shape[1]).to(target.device)
    module.load_state_dict(under(g, "param"))
    out, lam = module(g["x"].requires_grad_())
    torch.autograd.backward([out, lam], [g["grad_out"], g["grad_lam"]])
    assert_near(out, g["out"])
    assert_near(lam, g["lam"])
    assert_near(g["x"].grad, g["grad_x"])
    assert_all_near(gradients(module), under(g, "grad"), 5e-4)


def test_eval_mode_returns_its_input():
    x = torch.randn(3, 8, 2, 2)
    assert IDM(8).eval()(x) is x


def test_saves_nothing_large_but_the_input():
    module, x = IDM(8), torch.randn(8, 8, 32, 32, requires_grad=True)
    assert saved_bytes(lambda: module(x)) < 1.01 * x.nbytes


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((5, 8, 2, 2), "even number of rows.*got 5"),
        ((4, 6, 2, 2), r"expected shape \[2B, 8, H, W\], got \[4, 6, 2, 2\]"),
        ((4, 8, 2), "expected shape"),
        ((4, 8, 0, 2), "non-empty"),
    ],
)
def test_bad_shapes_name_the_cause(shape, message, each_backend):
    with pytest.raises(ValueError, match=message):
        IDM(8)(torch.zeros(shape))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_survives_the_copy(dtype, target):
    if target.interpreted:
        pytest.skip("the interpreter copies without converting")
    x = torch.arange(-(2**15), 2**15).short().view(dtype).view(2, 2, 128, 128).to(target.device)
    out, _ = IDM(2).to(target.device)(x)
    torch.testing.assert_close(out[:2], x, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_large_output_is_streamed_correctly(layout):
    module = IDM(16)
    x = torch.randn(2, 16, 512, 400).to(memory_format=layout).requires_grad_()
    out, lam = module(x)
    out.backward(out)
    assert torch.equal(out[:2], x)
    assert_near(out[2], lam[0, 0] * x[0] + lam[0, 1] * x[1])
    assert_near(x.grad, x + lam.view(2, 1, 1, 1) * out[2])


def test_with_one_channel_a_nan_stays_in_its_own_pixel(each_backend):
    x = torch.randn(4, 1, 2, 2, device=each_backend.device)
    x[0, 0, 0, 0] = torch.nan
    out, lam = IDM(1).to(x.device)(x)
    assert (out.isnan().nonzero()[:, 0].tolist(), lam.isfinite().all()) == ([0, 4], True)


@pytest.mark.parametrize("shape", [(4, 3, 5, 8), (4, 7, 8), (4, 1, 8), (4, 8, 8, 8)], ids=str)
def test_trailing_channels_mix_as_the_same_map_with_leading_ones(shape, each_backend):
    trailing = IDM(8, channel_dim=-1).to(each_backend.device)
    leading = IDM(8).to(each_backend.device)
    leading.load_state_dict(trailing.state_dict())
    x = torch.randn(shape, device=each_backend.device, requires_grad=True)
    out, lam = trailing(x)
    want, want_lam = leading(x.movedim(-1, 1).reshape(4, 8, -1, 1).contiguous())
    assert (out.shape, out.is_contiguous()) == ((6, *shape[1:]), True)
    assert_near(out.reshape(6, -1, 8), want[..., 0].mT)
    assert_near(lam, want_lam)
    assert_near(*(torch.autograd.grad(y.sin().sum(), x)[0] for y in (out, want)))
    with pytest.raises(ValueError, match=r"\[2B, tokens, 8\], got \[4, 8, 3\]"):
        trailing(torch.zeros(4, 8, 3))


@pytest.mark.parametrize("count", [2, 3, 5])
def test_threads_that_share_a_large_batch_give_one_threads_bits(count):
    module, x = IDM(16), torch.randn(46, 16, 96, 80, requires_grad=True)

    def results():
        out, lam = module(x)
        return out, lam, torch.autograd.grad(out, [x, *module.parameters()], out)

    with threads(1):
        want = results()
    with threads(count):
        torch.testing.assert_close(results(), want, rtol=0, atol=0)
