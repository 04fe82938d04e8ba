"""fused_conv's arguments, types and derivative rules. tests/kernels/test_epilogue.py has its kernels."""

import re
from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify

import jaxconv
from tests import covering
from tests.fusion import ACTIVATIONS, FusedExpectation, Fusion, check_statistics, with_gradients
from tests.harness import CHANNELS_LAST, layer
from tests.ops.test_lowering import calls, lowered

RANDOM = np.random.default_rng(0)
X, W, BIAS, RESIDUAL = (
    np.float32(RANDOM.integers(-3, 4, shape)) for shape in ((2, 9, 8, 4), (3, 2, 4, 6), (6,), (2, 9, 8, 6))
)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_activations_are_jaxs(anywhere, activation):
    z = np.float32([*np.linspace(-12, 12, 481), 0, -1e-30, 1e-30, -1e30, 1e30, 200, -200, np.inf, np.nan])
    function = getattr(jax.nn, activation) if activation else jnp.positive
    with jax.enable_x64():
        wanted, slopes = map(np.asarray, jax.jvp(function, (np.float64(z),), (np.ones(z.shape),)))
    fused = partial(
        jaxconv.fused_conv,
        w=np.ones((1, 1, 1), np.float32),
        bias=np.zeros(1, np.float32),
        activation=activation,
        precision="highest",
    )
    with anywhere():
        got, slope = jax.jit(jax.vmap(jax.value_and_grad(lambda z: fused(z.reshape(1, 1, 1)).reshape(()))))(z)
    np.testing.assert_allclose(got, wanted, 1e-6, 1e-6)
    np.testing.assert_allclose(slope[:-2], slopes[:-2], 1e-6, 1e-6)


def test_leaky_relus_gradient_at_zero_passes_checkify():
    gradient = jax.grad(lambda x: jaxconv.fused_conv(x, W, activation="leaky_relu").sum())
    with jax.default_device(jax.devices("cpu")[0]):
        assert checkify.checkify(gradient, checkify.float_checks)(0 * X)[0].get() is None


def test_leaky_relus_slope_survives_underflow(anywhere):
    z, one = np.float16([[[-1e-6], [-0.0], [0.0]]]), np.ones((1, 1, 1), np.float16)
    with anywhere():
        slope = jax.grad(lambda z: jaxconv.fused_conv(z, one, activation="leaky_relu").sum())(z)
    np.testing.assert_array_equal(slope.ravel(), np.float16([0.01, 1, 1]))


@pytest.mark.parametrize(
    "case",
    [
        layer(2, (9,), 4, 6, (3,), groups=2, rhs_dilation=(2,)),
        layer(2, (5, 4, 3), 2, 3, (2, 3, 1), window_strides=(2, 1, 2), preferred_element_type="float32"),
        layer(2, (5, 4), 3, 2, (3, 2), lhs_dilation=(2, 3), padding=[(1, 2), (0, -1)]),
        layer(2, (5, 4), 3, 2, (3, 2), lhs_dilation=(2, 3), window_strides=(3, 1), padding=[(1, 2), (2, 2)]),
    ],
)
@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_values_and_gradients_on_lax(case, activation):
    fusion = Fusion("float32", "bfloat16", activation, statistics=True, offset=3)
    inputs = fusion.draw(case, "bfloat16", integers=False)
    outputs, gradients = jax.jit(with_gradients(fusion.function(case)))(*inputs)
    expectation = FusedExpectation(case, fusion, *inputs, integers=False)
    expectation.check(outputs)
    expectation.check_gradients(gradients)


@pytest.mark.parametrize(
    ("given", "padding"),
    [
        ({}, "SAME"),
        ({"padding": "valid", "stride": np.int64(2)}, "VALID"),
        ({"padding": "SAME_LOWER", "stride": [2, 1], "dilation": None}, "SAME_LOWER"),
        ({"padding": "CAUSAL", "dilation": 3}, [(6, 0), (3, 0)]),
        ({"padding": ("CAUSAL", "SAME")}, [(2, 0), (0, 1)]),
        ({"padding": 2, "input_dilation": np.array([2, 1])}, [(2, 2), (2, 2)]),
        ({"padding": [1, (0, 3)]}, [(1, 1), (0, 3)]),
        ({"padding": np.array([[1, 0], [0, 2]])}, [(1, 0), (0, 2)]),
    ],
)
def test_forms_of_arguments(given, padding):
    steps = [
        np.broadcast_to(1 if given.get(name) is None else given[name], 2)
        for name in ("stride", "input_dilation", "dilation")
    ]
    wanted = lax.conv_general_dilated(X, W, steps[0], padding, *map(tuple, steps[1:]), CHANNELS_LAST[2]) + BIAS
    np.testing.assert_array_equal(jaxconv.fused_conv(X, W, BIAS, **given), wanted, strict=True)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_float32_activations_meet_narrow_filters(anywhere, dtype):
    x, w = X + np.float32(2**-12), W.astype(jnp.dtype(dtype))
    plain = lambda x, w: lax.conv_general_dilated(x, jnp.float32(w), (1, 1), "SAME", None, None, CHANNELS_LAST[2])  # noqa: E731
    wanted, theirs = jax.vjp(plain, x, w)
    with anywhere():
        got, ours = jax.vjp(partial(jaxconv.fused_conv, precision="highest"), x, w)
        gradients = ours(RESIDUAL)
    jax.tree.map(partial(np.testing.assert_array_equal, strict=True), (got, gradients), (wanted, theirs(RESIDUAL)))


@pytest.mark.parametrize(("bias", "result"), [("bfloat16", "float32"), ("float16", "bfloat16")])
def test_a_biases_gradient_is_summed_before_it_takes_the_biases_type(anywhere, bias, result):
    """Neither term is a number of that type."""
    x, w = jnp.ones((1, 2, 8), "bfloat16"), jnp.ones((1, 8, 8), "bfloat16")
    large, difference = (1025, 1) if bias == "bfloat16" else (2**17, 1024)
    with anywhere():
        convolve = partial(jaxconv.fused_conv, x, w, out_dtype=result)
        cotangent = jnp.broadcast_to(jnp.array([[large], [difference - large]], result), x.shape)
        (got,) = jax.jit(lambda b, change: jax.vjp(convolve, b)[1](change))(jnp.ones(8, bias), cotangent)
    np.testing.assert_array_equal(got, jnp.full(8, difference, bias), strict=True)


def test_empty_operands():
    y, mean, _ = jaxconv.fused_conv(X[..., :0], W[:, :, :0], BIAS, activation="relu", return_stats=True)
    np.testing.assert_array_equal(y, np.broadcast_to(np.maximum(BIAS, 0), RESIDUAL.shape))
    np.testing.assert_allclose(mean, np.maximum(BIAS, 0), 1e-6)
    assert jaxconv.fused_conv(X[:0], W, BIAS).shape == (0, 9, 8, 6)
    assert jax.vmap(lambda x: jaxconv.fused_conv(x, W, BIAS, return_stats=True)[2])(X[None][:0]).shape == (0, 6)


@pytest.mark.parametrize("statistics", [False, True])
def test_vmap_over_any_operands(statistics):
    def loss(x, w, bias, residual):
        outputs = jaxconv.fused_conv(x, w, bias, residual=residual, activation="relu", return_stats=statistics)
        return sum(jnp.sum(each**2) for each in jax.tree.leaves(outputs))

    both = jax.jit(jax.value_and_grad(loss, range(4)))
    for axes in list(product((1, None), (0, None), (1, None), (0, None)))[: -1 : 1 if covering.EXHAUSTIVE else 5]:
        elements = [
            [each if axis is None else each + index for each, axis in zip((X, W, BIAS, RESIDUAL), axes, strict=True)]
            for index in range(2)
        ]
        stacked = [
            pair[0] if axis is None else np.stack(pair, axis) for *pair, axis in zip(*elements, axes, strict=True)
        ]
        wanted = jax.tree.map(lambda *each: np.stack(each), *(both(*element) for element in elements))
        jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-3), jax.vmap(both, axes)(*stacked), wanted)


def test_statistics_far_from_zero_on_lax():
    check_statistics(*jaxconv.fused_conv(X / 7, W, BIAS + 10_000, return_stats=True))


def test_the_forward_pass_is_one_call_and_the_backward_pass_two():
    run = partial(jaxconv.fused_conv, residual=RESIDUAL, activation="gelu", return_stats=True)
    text = lowered(run, X, W, BIAS)
    assert calls(text) == ["jaxconv_forward"]
    assert not re.search(r"stablehlo\.(add|multiply|reduce|convert).*2x9x8x6", text)
    gradient = jax.grad(lambda *operands: run(*operands)[2].sum(), (0, 1, 2))
    assert calls(lowered(gradient, X, W, BIAS)) == [
        "jaxconv_backward_data",
        "jaxconv_backward_weight",
        "jaxconv_forward",
    ]
    (row,) = jaxconv.explain(run, X, W, BIAS)
    assert row.layer.endswith("+add +gelu +1 sum")


@pytest.mark.parametrize("mapped", [False, True])
def test_relu_saves_only_its_output(mapped):
    run = partial(jaxconv.fused_conv, activation="relu")
    x = X[:, None] if mapped else X
    y, pull_back = jax.vjp(jax.vmap(run, (0, None, None)) if mapped else run, x, W, BIAS)
    (saved,) = (each for each in jax.tree.leaves(pull_back) if each.size == y.size)
    np.testing.assert_array_equal(saved, y, strict=True)


@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_derivatives_of_both_modes_to_the_second_order(activation):
    """The statistics are taken about a constant centre, which no derivative may show."""

    def loss(convolve, x):
        y, mean, variance = convolve(x)
        return jnp.sum(jnp.sin(y)) + jnp.sum(mean * variance**2)

    def plain(x):
        y = getattr(jax.nn, activation)(
            lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, CHANNELS_LAST[2]) + b
        )
        return y, y.mean((0, 1, 2)), y.var((0, 1, 2))

    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        x, w, b = np.float64(X[:1, :3, :2]) / 7, np.float64(W) / 3, np.float64(BIAS) + 0.1
        ours = partial(jaxconv.fused_conv, w=w, bias=b, activation=activation, return_stats=True)
        for outer, inner in product([jax.jacfwd, jax.jacrev], repeat=2):
            got, wanted = (jax.jit(outer(inner(partial(loss, each))))(x) for each in (ours, plain))
            np.testing.assert_allclose(got, wanted, 1e-9, 1e-9)


@pytest.mark.gpu
@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_the_backward_pass_reads_the_cotangent_once(activation):
    x, w, bias = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in ((64, 28, 28, 128), (3, 3, 128, 128), (128,)))
    step = jax.jit(lambda y, *operands: jax.vjp(partial(jaxconv.fused_conv, activation=activation), *operands)[1](y))
    with jaxconv.options(strict=True):
        entry = step.lower(x, x, w, bias).compile().as_text().partition("\nENTRY")[2]
    assert len([line for line in entry.splitlines() if " fusion(" in line and "64,28,28,128" in line]) == 1
    assert len(re.findall(r" fusion\(", entry)) == 2, entry  # The other adds the first one's partial sums.


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({"x": [1.0]}, TypeError, "x must be a floating-point array, got list"),
        ({"w": np.int32(W)}, TypeError, "w must be a floating-point array, got int32"),
        ({"x": X[0]}, ValueError, r"x must be \[batch.*got \(9, 8, 4\) and \(3, 2, 4, 6\)"),
        ({"bias": BIAS[:5]}, ValueError, r"bias must have one value for each feature, \(6,\), got \(5,\)"),
        ({"residual": RESIDUAL[:1]}, ValueError, r"residual must have the result's shape, \(2, 9, 8, 6\), got \(1,"),
        ({"activation": "tanh"}, ValueError, "activation must be None or one of 'relu'.*got 'tanh'"),
        ({"activation": "identity"}, ValueError, "activation must be"),
        ({"stride": 0}, ValueError, "stride must be a positive integer or a sequence of 2.*got 0"),
        ({"stride": 1.5}, TypeError, "stride must be a positive integer.*got 1.5"),
        ({"dilation": (1, 2, 3)}, ValueError, r"dilation must be.*got \(1, 2, 3\)"),
        ({"padding": "FULL"}, ValueError, "padding must be one of SAME.*CAUSAL.*got 'FULL'"),
        ({"padding": [(1, 2, 3), 1]}, ValueError, "padding must be"),
        ({"padding": None}, ValueError, "padding must be.*got None"),
        ({"input_dilation": 2}, ValueError, "with input_dilation, padding must be given in numbers.*'SAME'"),
        (
            {"groups": 2},
            ValueError,
            "groups must divide w's 6 features, and x's 4 channels into groups of w's 4, got 2",
        ),
        ({"groups": "2"}, TypeError, "groups must be an integer, got '2'"),
        ({"out_dtype": "int8"}, TypeError, "out_dtype must be a floating-point type, got 'int8'"),
        ({"out_dtype": "wide"}, TypeError, "out_dtype must be a floating-point type, got 'wide'"),
        ({"precision": "exact"}, ValueError, "(?s)Precision argument.*exact"),
        ({"return_stats": "yes"}, TypeError, "return_stats must be True or False, got 'yes'"),
    ],
)
def test_bad_arguments(given, error, message):
    with pytest.raises(error, match=message):
        jaxconv.fused_conv(**{"x": X, "w": W} | given)
