"""Programs in which a last bit, or the range of a type, decides the result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxconv
from tests.fuser.layers import B, W, X, batch_norm, check, conv, fusing, training


def fused(function, dtype, *arguments):
    with fusing():
        return jax.jit(jaxconv.accelerate(function))(*(jnp.asarray(each, dtype) for each in arguments))


TIES = {
    "reduction": lambda y: jax.nn.silu(y).max((1, 2)),
    "maximum": lambda y: jnp.maximum(y, 0),
    "clip": lambda y: jnp.clip(y, -0.5, 0.5),
    "two_values": lambda y: jnp.maximum(jnp.sin(y), jnp.cos(y)),
    "by_hand": lambda y: y * ((z := jnp.tanh(y)) == jnp.sort(z)[..., -1:]),
}


@pytest.mark.parametrize("name", TIES)
def test_a_value_still_equals_the_extreme_that_was_picked_from_it(name):
    """In bfloat16, a copy that is rounded in other places would not. The gradient would be NaN, or mostly zero."""

    def model(x, w, b):
        y = TIES[name](batch_norm(conv(x, w), b) * 1.37)
        return conv(y, w) if y.ndim == 4 else y

    arguments = [jnp.asarray(each, "bfloat16") for each in (X, W, B)]
    with fusing():
        got, wanted = (jax.jit(f)(*arguments)[1][1] for f in (jaxconv.accelerate(training(model)), training(model)))
    assert np.linalg.norm(np.float32(got - wanted)) < 0.15 * np.linalg.norm(np.float32(wanted))


def test_a_rounding_that_the_program_asks_for_is_kept():
    check(lambda x, w: (y := conv(x, w)) - y.astype("bfloat16").astype("float32"), np.round(X * 64), np.round(W * 64))


BEFORE_A_NORM = {
    "gelu": lambda y, b: jax.nn.gelu(y + b),
    "film": lambda y, b: y * (1 + b) + b,
    "scale": lambda y, b: y * b,
    "wide": lambda y, b: (y.astype("float32") * 1.1 + 3).astype(y.dtype),
    "behind_xla": lambda y, b: jax.nn.silu(jnp.arctan(y) + b),
    "behind_a_sum": lambda y, b: (y + y.mean()) * b,
}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", BEFORE_A_NORM)
def test_the_norm_of_a_flat_image_is_zero(name, dtype):
    """So is what it adds to the gradient of the norm's scale. The sums of 16 equal values are exact."""

    def loss(scale, x, w, b):
        y = BEFORE_A_NORM[name](conv(x, w, padding="VALID"), b).astype("float32")
        mean, squares = (each.mean((1, 2), keepdims=True) for each in (y, y * y))
        y = ((y - mean) * jax.lax.rsqrt(jnp.maximum(squares - mean * mean, 0) + 1e-6) * scale).astype(dtype)
        return jnp.sin(conv(y, w)).sum(), y

    (_, y), (scale, _) = fused(jax.value_and_grad(loss, (0, 2), has_aux=True), dtype, B + 2, X * 0 + 1.7, W, B)
    np.testing.assert_array_equal(y, 0)
    np.testing.assert_array_equal(scale, 0)


def test_no_value_is_below_its_own_minimum():
    def model(x, w, b):
        y = batch_norm(conv(x, w), 1) * b
        low, high = y.min((1, 2), keepdims=True), y.max((1, 2), keepdims=True)
        return conv(((y - low) / (high - low) + 1e-4) ** 0.45, w) + jax.lax.stop_gradient(jnp.sqrt(y - low))

    assert all(np.isfinite(each).all() for each in jax.tree.leaves(fused(training(model), "bfloat16", X, W, B)))


@pytest.mark.parametrize("scale", [0, 1e-25, 1e20])
def test_a_divisor_that_keeps_squares_in_range_stays_in_them(scale):
    def mean_square(x, w):
        y = conv(x, w)
        return jnp.square(y / (abs(y).max() + 1e-30)).mean()

    check(mean_square, X * np.float32(scale), W)


def test_an_overflow_in_a_cast_reaches_the_sum():
    assert not fused(
        lambda x, w: jnp.isfinite(conv(x, w).astype("float16").astype("float32").sum()), "float32", X * 1e5, W
    )


def test_whole_numbers_are_taken_of_the_rounded_value():
    def steps(x, w):
        return [step(conv(x, w) / 4) for step in (jnp.floor, jnp.ceil, jnp.round, jax.lax.round)]

    check(steps, *(jnp.asarray(np.round(each), "bfloat16") for each in (X * 8, W * 64)), tolerance=0)


def test_a_sum_in_float64_of_a_float32_pass_stays_in_float64():
    with jax.enable_x64():
        check(lambda x, w: conv(x, w).astype("float64").sum((0, 1, 2)), X, W, tolerance=1e-14)
