"""Random shapes, strides, dtypes and non-finite values against the float64 reference."""

import functools

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support import TARGETS

from cdkernels import _backends, functional
from cdkernels.ops._samples import LAYOUTS, Sample, evaluate, expected_results, mismatches

randn = torch.randn


def ids(count, *shape):
    return torch.randint(count, shape)


def crop(n, c, h, w):
    return functional.crop_landmarks, {
        "feature_map": randn(n, c, h, w),
        "locations": ids(14, n, 5, 2) - 4,
    }


def dropout(n, c, h, w):
    return functional.domain_guided_dropout, {
        "x": randn(n, c, h, w),
        "scores": randn(3, c),
        "domains": ids(3, n),
    }


def dsbn(n, c, h, w):
    x = randn(2 * n + 16, c, h, w)
    op = functools.partial(functional.domain_batch_norm, relu=h % 2 == 0)
    return op, {"x": x, "weight": randn(2, c), "bias": randn(2, c)} | (
        {"residual": randn(x.shape)} if w % 2 else {}
    )


def graph(n, c, h, w):
    op = functools.partial(functional.graph_convolution, relu=w % 2 == 0)
    return op, {
        "x": randn(n, h, c),
        "adjacency": randn(h, h),
        "weight": randn(5 * w, c),
        "bias": randn(5 * w),
    }


def idm(n, c, h, w):

    shapes = {
        "w1": (c, 2 * c),
        "b1": (c,),
        "w2": (c // 2, c),
        "b2": (c // 2,),
        "w3": (2, c // 2),
        "b3": (2,),
    }
    return functional.idm_mix, {"x": randn(2 * n, c, h, w)} | {
        k: randn(s) / c for k, s in shapes.items()
    }


def impact(n, c, h, w):
    arguments = {"features": randn(n, c), "weight": randn(h * w, c), "bias": randn(h * w)}
    return functional.sample_impact_scores, arguments | {"labels": ids(h * w, n)}


def mining(n, c, h, w):
    memory = {"candidates": randn(h * w, c), "candidate_labels": ids(3, h * w)}
    return functional.hardest_pairs, {"anchors": randn(n, c), "labels": ids(3, n)} | memory


@pytest.mark.parametrize("make", [crop, dropout, dsbn, graph, idm, impact, mining])
@pytest.mark.parametrize("where", [t for t in TARGETS if t.backend != "reference"], ids=str)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, under the interpreter
def test_any_input_gives_the_references_result(make, where):
    @settings(
        max_examples=8 if where.backend == "triton" else 60,
        derandomize=True,
        phases=[Phase.generate],  # shrinking a failure under the interpreter takes many minutes
        deadline=None,
        database=None,
    )
    @given(
        st.tuples(st.integers(0, 6), st.integers(1, 40), st.integers(1, 9), st.integers(1, 9)),
        st.sampled_from(_backends.FUSED_DTYPES),
        st.sampled_from(LAYOUTS),
        st.sampled_from([None, None, torch.nan, torch.inf, -torch.inf]),
    )
    def check(sizes, dtype, layout, special):
        op, built = make(*sizes)
        first = next(iter(built))
        leaves = (
            ()
            if make is impact
            else tuple(k for k, v in built.items() if v.is_floating_point() and k != "scores")
        )
        sample = Sample("random", op, lambda: make(*sizes)[1], (first, "residual"), leaves)
        arguments = sample.arguments(where.device, dtype, layout)
        if special is not None and (x := arguments[first]).numel():
            x[tuple(size // 2 for size in x.shape)] = special
        got, want = evaluate(op, arguments, leaves, layout), expected_results(sample, arguments)
        if make is graph:  # the kernels never leave it infinite; see Note [Graph chain]
            want["gradient of adjacency"].nan_to_num_(torch.nan, torch.nan, torch.nan)
        assert mismatches(got, want, where.interpreted) == []

    with where.active():
        check()
