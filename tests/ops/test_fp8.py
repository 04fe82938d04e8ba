"""fp8 operands: on Hopper's fp8 instructions where those suit, and as float16 elsewhere."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxconv
from jaxconv.problem import FP8
from tests import card, covering, oracle
from tests.fuser.layers import always, conv, explained
from tests.harness import Pick, describe, draw, every_candidate, layer, offered, running_on

LAYERS = {
    "wide": layer(3, (13, 12), 160, 144, (3, 3)),
    "transposed": layer(2, (9, 10), 64, 32, (4, 3), groups=2, lhs_dilation=(2, 1), padding=[(2, 2), (1, 1)]),
    "long_sum": layer(1, (3, 3), 1040, 48, (3, 3)),
    "pointwise": layer(2, (200,), 48, 208, (1,)),
}
NARROW = {"stem": layer(2, (21, 20), 3, 37, (5, 5)), "depthwise": layer(2, (9, 10), 24, 24, (3, 3), groups=24)}
E4M3, E5M2 = FP8


def convolution(case, result, **more):
    return partial(jaxconv.conv_general_dilated, **case.arguments | more, preferred_element_type=result)


def exact(case, x, w):
    return oracle.passes(case, x, w, np.zeros(case.out_shape))[0]


def as_it_is(problem, plans):
    return covering.one_of_each_family(problem, [plan for plan in plans if not plan.rewrites])


def on_fp8_instructions(backend, case, result, operands, sms=3):
    card.require(backend, 90)
    program, runs = every_candidate(backend, convolution(case, result), operands, sms, as_it_is)
    found = zip(program(*operands), runs, strict=True)
    own = [(got, describe(plans)) for got, plans in found if not any(each.rewrites for each in plans.values())]
    assert own
    return own


@pytest.mark.parametrize(
    ("name", "dtype", "result"),
    covering.every(5, [(n, t, r) for n in LAYERS for t in FP8 for r in ("bfloat16", "float32")]),
)
def test_small_integers_are_exact(backend, name, dtype, result):
    case = LAYERS[name]
    operands = draw(case, dtype, integers=True)[:2]
    for got, label in on_fp8_instructions(backend, case, result, operands, sms=12):
        np.testing.assert_array_equal(got, exact(case, *operands).astype(jnp.dtype(result)), label, strict=True)


@pytest.mark.parametrize("dtype", FP8)
@pytest.mark.parametrize(("values", "bound"), [("normal", 2**-11), ("one_sign", 2**-8), ("worst", 2**-6)])
def test_the_error_bound(backend, dtype, values, bound):
    """At worst one term of each 128 is large, and the others are just too small to count beside it."""
    case = layer(1, (64,), 1024, 32, (1,))
    x, w = map(np.float32, draw(case, "float32", integers=False)[:2])
    if values == "worst":
        x, w = (np.full_like(each, 1.25 / 8 / (1 + i)) for i, each in enumerate((x, w)))
        x[..., ::128], w[:, ::128] = 8, 16
    x, w = ((each if values == "normal" else abs(each)).astype(jnp.dtype(dtype)) for each in (x, w))
    for got, label in on_fp8_instructions(backend, case, "float32", (x, w), sms=1):
        error = (abs(got - exact(case, x, w)) / exact(case, abs(x), abs(w))).max()
        assert bound / 64 < error <= bound, label


@pytest.mark.parametrize("dtype", FP8)
def test_a_nan_stays_within_its_windows(backend, dtype):
    case = LAYERS["wide"]
    x, w, _ = draw(case, dtype, integers=True)
    x[1, 0, -1, 7] = np.nan
    for got, label in on_fp8_instructions(backend, case, "float32", (x, w)):
        np.testing.assert_array_equal(got, exact(case, x, w), label)


@pytest.mark.parametrize(
    ("name", "result", "precision", "target"),
    [
        ("stem", "float32", None, "sm_90a"),
        ("depthwise", "bfloat16", None, "sm_90a"),
        ("pointwise", "float32", "highest", "sm_90a"),
        ("pointwise", "float32", None, "sm_80"),
        ("depthwise", E4M3, None, "sm_90a"),
    ],
)
def test_what_those_instructions_do_not_suit_runs_as_float16(backend, name, result, precision, target):
    case, target = (LAYERS | NARROW)[name], target if card.is_hopper(backend) else None
    operands, function = draw(case, E4M3, integers=True)[:2], convolution(case, result, precision=precision)
    with running_on(backend, pick := Pick(sms=3, target=target)):
        got = jax.jit(function)(*operands)
    assert ["as float16" in plans[0].tile for plans in pick.offered.values()] == [True]
    np.testing.assert_array_equal(got, exact(case, *operands).astype(jnp.dtype(result)), strict=True)


def test_a_cotangent_is_never_narrowed_to_fp8(backend):
    """In fp8 this one would be zero. Only the gradients themselves have that type."""
    case = layer(1, (4,), 16, 16, (1,))
    x, w = (jnp.full(shape, 256, E4M3) for shape in (case.lhs_shape, case.rhs_shape))
    with running_on(backend, Pick(sms=3)):
        run = jax.jit(
            lambda *own: jax.vjp(convolution(case, "bfloat16"), *own)[1](jnp.full((1, 4, 16), 2**-12, "bfloat16"))
        )
        assert [np.unique(np.float32(each)).tolist() for each in run(x, w)] == [[1], [0.25]]


def test_wide_layers_take_the_fp8_instructions():
    case = layer(64, (28, 28), 256, 256, (3, 3))
    shapes = [jax.ShapeDtypeStruct(shape, E4M3) for shape in (case.lhs_shape, case.rhs_shape)]
    ((plan, *_),) = offered(convolution(case, "bfloat16"), shapes).values()
    assert (plan.family, plan.rewrites) == ("im2col", ())


def test_explain_names_the_kernel_behind_an_fp8_result():
    case = LAYERS["wide"]
    with jaxconv.options(target="sm_90a"):
        (row,) = jaxconv.explain(convolution(case, None), *draw(case, E4M3, integers=True)[:2])
    assert (row.family != "lax", row.reason) == (True, "")


def test_the_scales_are_the_epilogue(backend):
    def quantised(x, w, scale):
        numbers = ("NHWC", "HWIO", "NHWC")
        sums = lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, numbers, preferred_element_type="float32")
        return jax.nn.relu(sums * scale).astype("bfloat16")

    x, w, _ = draw(LAYERS["wide"], E4M3, integers=True)
    scale = np.float32(2.0 ** (np.arange(144) % 5))
    with always("epilogue"):
        assert [row.layer.endswith("+mul +relu") for row in explained(quantised, x, w, scale)] == [True]
        with running_on(backend, Pick(sms=3)):
            got = jax.jit(jaxconv.accelerate(quantised))(x, w, scale)
    np.testing.assert_array_equal(got, jax.nn.relu(conv(*map(np.float32, (x, w))) * scale).astype("bfloat16"))
