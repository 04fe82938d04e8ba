"""Quantized layers, whose rescale goes into the epilogue of an int8 pass."""

from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxconv
from jaxconv.api import options
from jaxconv.ops import lowering, trial
from tests import covering
from tests.fuser.layers import assert_close, fusing
from tests.harness import CHANNELS_LAST, Pick, offered, running_on


def sums(x, w, **given):
    arguments = {"window_strides": (1, 1), "padding": "SAME", "dimension_numbers": CHANNELS_LAST[2]} | given
    groups = x.shape[-1] // w.shape[2]
    return lax.conv_general_dilated(x, w, **arguments, feature_group_count=groups, preferred_element_type=jnp.int32)


def quantized(y):
    return jnp.clip(jnp.round(y), -127, 127).astype(jnp.int8)


def channels_first(x, w, bias, scale):
    x, w = x.transpose(0, 3, 1, 2), w.transpose(3, 2, 0, 1)
    y = lax.conv_general_dilated(x, w, (1, 1), "SAME", preferred_element_type=jnp.int32)
    return quantized((y - bias[:, None, None]) * scale[:, None, None])


def two_layers(x, w, bias, scale):
    y = quantized(jax.nn.relu((sums(x, w) + bias) * scale))
    return quantized(sums(y, w) * scale + x.astype(jnp.float32) * 0.5)


# The scales are powers of two, so every way to compute these gives the same bits.
MODELS = {
    "dequantized": lambda x, w, bias, scale: (sums(x, w) * scale + 0.5).astype(jnp.bfloat16),
    "two_layers": two_layers,
    "channels_first": channels_first,
    "saturating": lambda x, w, bias, scale: ((sums(x, w) + 7.0) * scale * 8).astype(jnp.int8),
    "depthwise": lambda x, w, bias, scale: quantized((sums(x, w[:, :, :1]) + bias) * scale),
    "two_branches": lambda x, w, bias, scale: quantized(sums(x, w) * scale + sums(x, w[:1, :1]) * scale),
    "transposed": lambda x, w, bias, scale: quantized(sums(x, w, lhs_dilation=(2, 2), padding=[(1, 1)] * 2) * scale),
    "per_example": lambda x, *rest: jax.vmap(lambda x: two_layers(x[None], *rest)[0])(x),
}


def drawn(batch=2, size=9, channels=48):
    random = np.random.default_rng(0)
    shapes = (batch, size, size, channels), (3, 3, channels, channels)
    x, w = (random.integers(-128, 128, shape, np.int8) for shape in shapes)
    bias = np.float32(random.integers(-9999, 9999, channels))
    return x, w, bias, np.float32(2.0 ** random.integers(-12, -9, channels))


def on_cpu(function, *operands):
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.jit(function)(*operands)


@pytest.mark.parametrize("name", covering.every(2, MODELS))
def test_on_the_kernels(backend, name):
    with running_on(backend, pick := Pick()):
        got = jax.jit(jaxconv.accelerate(MODELS[name]))(*drawn())
    assert any(problem.epilogue for problem in pick.offered)
    assert len(np.unique(got)) > 50
    np.testing.assert_array_equal(got, on_cpu(MODELS[name], *drawn()), strict=True)


@pytest.mark.parametrize(
    ("name", "family"), covering.every(4, product(("dequantized", "two_layers"), ("im2col", "halo", "mma")))
)
def test_on_each_family_that_takes_int8(backend, name, family):
    with running_on(backend, pick := Pick(family=family)):
        got = jax.jit(jaxconv.accelerate(MODELS[name]))(*drawn())
    assert any(problem.epilogue for problem in pick.offered)
    np.testing.assert_array_equal(got, on_cpu(MODELS[name], *drawn()), strict=True)


@pytest.mark.parametrize(("name", "way"), covering.every(3, product(MODELS, ["lax", "products"])))
def test_where_no_kernel_runs(name, way, monkeypatch):
    if way == "products":
        unpatched = lowering._on_xla

        def by_products(run, *rest):
            monkeypatch.setattr(lowering, "_on_xla", unpatched)
            return lowering.on_integers(*rest[:3], 1, *rest[3:])

        monkeypatch.setattr(lowering, "_on_xla", by_products)
    with fusing():
        got = on_cpu(jaxconv.accelerate(MODELS[name]), *drawn())
    np.testing.assert_array_equal(got, on_cpu(MODELS[name], *drawn()), strict=True)


@pytest.mark.parametrize("name", ["dequantized", "two_layers", "saturating", "transposed"])
def test_no_wide_array_is_left_to_xla(name):
    rows = jaxconv.explain(jaxconv.accelerate(MODELS[name]), *drawn(32, 56, 64))
    assert all(row.saved_bytes for row in rows)
    assert not rows.left + rows.sweeps


@pytest.mark.parametrize(
    "model",
    [
        lambda x, w: (y := sums(x, w), y * 0.5),
        lambda x, w: (sums(x, w) >> 9).astype(jnp.int8),
        lambda x, w: quantized(sums(x, w) / 512) + x,
    ],
    ids=["sums_are_needed", "shift", "wrapping_addition"],
)
def test_integer_arithmetic_stays_so(model):
    with fusing():
        got = on_cpu(jaxconv.accelerate(model), *drawn()[:2])
    jax.tree.map(partial(np.testing.assert_array_equal, strict=True), got, on_cpu(model, *drawn()[:2]))


def test_autotune_can_check_a_rescale(backend):
    for problem, (plan, *_) in offered(jaxconv.accelerate(two_layers), drawn(), backend, sms=3).items():
        with running_on(backend, Pick()):
            assert trial.checker(problem)(trial.lowered(problem, plan, options.current()).compile())


@jax.custom_jvp
def through_int8(y):
    return (y * 16).astype(jnp.int8).astype(y.dtype) / 16


through_int8.defjvp(lambda primals, tangents: (through_int8(*primals), *tangents))


@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.parametrize("rounding", [through_int8, lambda y: y + lax.stop_gradient(through_int8.fun(y) - y)])
def test_a_float_model_that_trains_through_int8(rounding, inside):
    """A sum of such values must be taken after the cast, and so must not come apart at it."""
    convolve = partial(
        lax.conv_general_dilated, window_strides=(1, 1), padding="SAME", dimension_numbers=CHANNELS_LAST[2]
    )

    def loss(w, x):
        y = rounding(convolve(x, w) + 0.3)
        counts = (3 * convolve(y, w)).astype(jnp.int8)
        return (jax.nn.standardize(y, (0, 1, 2)) * counts).sum() + counts.astype(y.dtype).mean((1, 2)).var()

    step = jax.value_and_grad(loss, (0, 1))
    fused = jaxconv.accelerate(step) if inside else jax.value_and_grad(jaxconv.accelerate(loss), (0, 1))
    with jax.enable_x64(), fusing():
        x, w = (np.float64(each) / 150 for each in drawn(4, 16, 8)[:2])
        assert_close(on_cpu(fused, w, x), on_cpu(step, w, x), 1e-10)
