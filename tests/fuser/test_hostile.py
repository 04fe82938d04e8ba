"""Small programs on which an identity of real numbers would lose accuracy or range, or a rewrite would stumble."""

from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax import lax
from jax.extend.core import primitives

import jaxconv
from jaxconv.api import options
from tests.fuser.layers import W, X, absorbed, check, conv, explained, fixture_taking, fusing, never
from tests.harness import CHANNELS_LAST, Pick, running_on

EYE = np.eye(8, dtype=np.float32)[None, None]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


any_price = fixture_taking("pieces", "upsampling", "epilogue", "sweep", autouse=True)


@pytest.fixture(params=["lax", pytest.param("gpu", marks=pytest.mark.gpu)])
def both(request):
    """Gives our results and lax's. XLA would otherwise drop 16-bit roundings, on both sides."""

    def run(function, *arguments):
        jit = partial(jax.jit, compiler_options={"xla_allow_excess_precision": False})
        with jax.default_matmul_precision("highest"):
            with running_on("gpu", Pick()) if request.param == "gpu" else fusing(strict=True):
                ours = jax.device_get(jit(jaxconv.accelerate(function))(*arguments))
            with fusing():
                return ours, jax.device_get(jit(function)(*arguments))

    return run


def assert_as_accurate(both, function, *arguments):
    with jax.enable_x64(), fusing():
        wanted = np.asarray(jax.jit(function)(*map(np.float64, arguments)))
    ours, theirs = (
        np.linalg.norm((np.float64(each) - wanted) / abs(wanted).max()) for each in both(function, *arguments)
    )
    assert np.isfinite(theirs)
    assert ours <= 4 * theirs + 1e-6


def transposed(x, w):
    return lax.conv_transpose(x, w, (2, 2), "SAME", dimension_numbers=CHANNELS_LAST[2])


COPIES = {
    "pad": lambda y: jnp.pad(y, 0),
    "split_rows": lambda y: jnp.concatenate(jnp.split(y, 2, 1), 1),
    "split_channels": lambda y: jnp.concatenate(jnp.split(y, 2, -1), -1),
    "repeat": lambda y: y.repeat(1, 1),
    "crop_and_pad": lambda y: jnp.pad(y[:, 1:], [(0, 0), (1, 0), (0, 0), (0, 0)]),
    "pad_twice": lambda y: jnp.pad(jnp.pad(y, 0), [(0, 0), (1, 1), (0, 0), (0, 0)]),
}


@pytest.mark.parametrize("name", COPIES)
def test_a_copy_between_a_transposed_layer_and_another(name):
    def model(x, w):
        return conv(COPIES[name](transposed(x, w)), w[:1, :1], 1, "VALID")

    check(lambda x, w: (model(x, w), jax.grad(lambda *a: jnp.sin(model(*a)).mean(), (0, 1))(x, w)), X[:2], W)


def test_flaxs_transposed_layer_and_a_causal_one_of_one_tap():
    model, x = (
        nn.Sequential([nn.ConvTranspose(8, (2,), (2,), use_bias=False), nn.Conv(8, (1,), padding="CAUSAL")]),
        X[0],
    )
    check(model.apply, model.init(jax.random.key(0), x), x)


def upsampled(x, w):
    return conv(x.repeat(2, 1).repeat(2, 2), w.astype(x.dtype), 1, "VALID")


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("gradient", [False, True])
def test_upsampling_before_a_filter_that_ignores_a_mean(both, dtype, gradient):
    w, x = (normal(3, 3, 32, 32) / 16).astype(dtype), (5 + 0.1 * normal(2, 16, 16, 32)).astype(dtype)

    def pulled_back(y, w):
        return jax.linear_transpose(partial(upsampled, w=w), y[:, :9, :9])(y)[0][:, 2:-2, 2:-2]

    assert_as_accurate(both, pulled_back if gradient else upsampled, x, w - w[::-1, ::-1])


@pytest.mark.parametrize(
    ("dtype", "stored", "tap"),
    [
        ("float16", "float16", 2e4),
        ("float16", "float32", 2e4),
        ("float16", "float32", 17 * 2.0**-24),
        ("bfloat16", "float32", 2e38),
        ("float32", "float32", 2e38),
    ],
)
def test_upsampling_before_taps_near_their_limit(both, dtype, stored, tap):
    x, w = (
        (normal(2, 16, 16, 16) * (1e-3 if tap > 1 else 1e3)).astype(jnp.dtype(dtype)),
        np.full((3, 3, 16, 16), tap, stored),
    )
    assert_as_accurate(both, upsampled, x, w)
    large = jax.ShapeDtypeStruct((32, 64, 64, 16), dtype)
    assert ("stride 2x2" in explained(upsampled, large, w)[0].layer) == (dtype != "float16")


def test_a_filter_that_outweighs_its_image_keeps_its_taps():
    x, w = jax.ShapeDtypeStruct((2, 8, 8, 1280), "bfloat16"), jax.ShapeDtypeStruct((3, 3, 1280, 1280), "float32")
    with options.changed(always=frozenset()):
        assert "taps 3x3" in explained(upsampled, x, w)[0].layer
        assert "taps 4x4" in explained(upsampled, x.update(shape=(32, 32, 32, 1280)), w)[0].layer


def of_a_pair(a, b, w):
    return conv(jnp.concatenate([a, b], -1), w)


@pytest.mark.parametrize(("dtype", "scale"), [(jnp.bfloat16, 1), (jnp.float16, 2000)])
def test_pieces_that_cancel(both, dtype, scale):
    """In float16, the first piece's result alone would be infinite."""
    a, w = scale * abs(normal(2, 16, 16, 64)), abs(normal(1, 1, 64, 64))
    arguments = [each.astype(dtype) for each in (a, 0.99 * a, np.concatenate([w, -w], 2))]
    assert_as_accurate(both, of_a_pair, *arguments)
    assert "pieces" in explained(of_a_pair, *arguments)[0].layer
    with never("accumulator"):
        assert_as_accurate(both, lambda *given: of_a_pair(*given), *arguments)
        assert len(explained(of_a_pair, *arguments)) == 2


ADDITIONS = {"add": lax.add, "of_cotangents": primitives.add_jaxvals_p.bind}


@pytest.mark.parametrize("name", ADDITIONS)
def test_a_masked_sum_of_a_gate_that_is_nan(both, name):
    """An example that is all padding has a mean of 0 / 0, which the mask removes."""

    def model(x, w, mask):
        y, masked_sum = conv(x, w), lambda a: lax.select(mask, a, jnp.zeros_like(a)).sum((1, 2), keepdims=True)
        gate = conv(masked_sum(y) / mask.sum((1, 2), keepdims=True), w[:1, :1])
        return masked_sum(ADDITIONS[name](y, jnp.broadcast_to(gate, y.shape)))

    ours, theirs = both(model, X[:2], W, np.broadcast_to(np.array([False, True])[:, None, None, None], X[:2].shape))
    np.testing.assert_allclose(ours, theirs, 1e-4, 1e-4, equal_nan=False)


@pytest.mark.parametrize("name", ADDITIONS)
def test_a_product_after_a_gate_that_cancels_its_input(both, name):
    """In float16, y * x alone would overflow."""

    def model(x, w):
        y = conv(x, w)
        y = ADDITIONS[name](y, jnp.broadcast_to(conv(-y.mean((1, 2), keepdims=True), w), y.shape))
        return (y * x).astype(jnp.promote_types(x.dtype, "float32")).sum((1, 2))

    assert_as_accurate(both, model, np.float16(400 + 4 * X), np.float16(EYE))


SUMS = {
    "divided": lambda e: e / e.max(),
    "multiplied": lambda e: e * lax.rsqrt(e.max()) * lax.rsqrt(e.max()),
    "by_a_constant": lambda e: e * 0.001,
    "shifted": lambda e: (e - 0.99 * e.min()) / e.max(),
    "behind_xla": lambda e: jnp.sort(e, 1) / e.max() + e / e.max(),
}


@pytest.mark.parametrize("axes", [(0, 1, 2), (1, 2)])
@pytest.mark.parametrize(("name", "exponent"), [*((name, 85) for name in SUMS), ("divided", -85), ("multiplied", -85)])
def test_a_sum_whose_terms_were_scaled_into_range(both, name, exponent, axes):
    ours, theirs = both(lambda x, w: SUMS[name](jnp.exp(conv(x, w) + exponent)).sum(axes), normal(4, 12, 12, 8), W / 12)
    assert np.isfinite(theirs).all()
    np.testing.assert_allclose(ours, theirs, 1e-4)


SHIFTED = {
    "root_of_the_mean": lambda d: jnp.sqrt(d.mean((1, 2))),
    "heat_map": lambda d: d / (d.sum((1, 2), keepdims=True) + 1e-8),
    "squares": lambda d: (d * d).mean((1, 2)),
}


@pytest.mark.parametrize(("mean", "spread"), [(1, 0), (1e4, 1), (1e37, 0)])
@pytest.mark.parametrize("name", SHIFTED)
def test_a_sum_of_distances_from_the_minimum(both, name, mean, spread):
    """The subtraction is exact, and on a flat image it gives zeros."""
    x = mean * (1 + 0.1 * normal(2, 1, 1, 8)) + spread * normal(2, 7, 9, 8)
    ours, theirs = both(lambda x, w: SHIFTED[name]((y := conv(x, w)) - y.min((1, 2), keepdims=True)), x, EYE)
    np.testing.assert_allclose(ours, theirs, 2e-6, equal_nan=False)


def test_squares_that_overflow_have_an_infinite_mean(both):
    ours, theirs = both(lambda x, w: lax.rsqrt(jnp.square(conv(x, w)).mean((0, 1, 2))), X * np.float32(1e25), EYE)
    np.testing.assert_array_equal(ours, theirs)


@jax.custom_jvp
def semicircle(y):
    y = y * 0.7
    return jnp.where(abs(y) <= 1, jnp.sqrt(1 - y * y), 0)


semicircle.defjvp(lambda primals, tangents: (semicircle(*primals), *tangents))

GUARDED = {
    "root": lambda y: jnp.where(y >= 1, jnp.sqrt(y - 1), 0),
    "semicircle": lambda y: jnp.where(abs(y) <= 1, jnp.sqrt(1 - y * y), 0),
    "fraction": lambda y: jnp.sqrt(y - jnp.floor(y)),
    "custom": semicircle,
}


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("name", GUARDED)
def test_a_guard_holds_for_the_value_that_it_guards(both, name, dtype):
    arguments = normal(8, 32, 32, 8).astype(dtype), W.astype(dtype)
    assert all(np.isfinite(each).all() for each in both(lambda x, w: GUARDED[name](conv(x, w) * 1.1), *arguments))
    assert absorbed(lambda x, w: GUARDED[name](conv(x, w)), *arguments) != [[]]


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_single_pixel_is_its_own_mean(both, dtype):
    def centred(x, w):
        y = conv(x, w) + 5
        return (y - y.mean((1, 2), keepdims=True)) * 300

    ours, _ = both(centred, X[:, :1, :1].astype(dtype), W.astype(dtype))
    np.testing.assert_array_equal(np.float32(ours), 0)


def test_a_saturated_tanh_swallows_no_other_cotangent():
    def loss(x, w):
        y = conv(x, w)
        return 1e-9 * conv(y, w).sum() + jnp.tanh(y).sum()

    with fusing():
        ours, theirs = (jax.jit(jax.grad(each))(1e7 * X, W) for each in (jaxconv.accelerate(loss), loss))
    assert np.linalg.norm(ours - theirs) < 1e-5 * np.linalg.norm(theirs)


@pytest.mark.parametrize("scale", [30, 1e6])
def test_the_derivative_of_softplus_is_one_at_a_large_value(both, scale):
    """It is `exp(y - softplus(y))`, and the second of those is stored."""

    def slope(x, w):
        y = abs(conv(x, w)) * scale + 20
        return jax.jvp(jax.nn.softplus, (y,), (jnp.ones_like(y),))

    ours, _ = both(slope, X.astype(jnp.bfloat16), W.astype(jnp.bfloat16))
    np.testing.assert_array_equal(np.float32(ours[1]), 1)


def test_a_complex_value_that_is_compared_with_its_maximum(both):
    def model(x, w, z, u):
        return jax.nn.relu(conv(x, w)), z == jnp.maximum(z, u)

    ours, theirs = both(model, X, W, 1j * normal(5), 1j * normal(5, seed=1))
    np.testing.assert_array_equal(ours[1], theirs[1])


def test_a_product_with_a_narrow_result(both):
    ours, _ = both(lambda x, w: lax.mul(conv(x, w), x, out_dtype=jnp.bfloat16).astype(jnp.float32) * 2, X, W)
    np.testing.assert_array_equal(ours, ours.astype(jnp.bfloat16).astype(jnp.float32))


def test_whole_powers_of_two(both):
    """lax's are exact from JAX 0.12 on, and a kernel's always."""
    x = np.broadcast_to(np.arange(64, dtype=np.float32).reshape(8, 1, 1, 8) % 32 - 16, X.shape)
    ours, theirs = both(lambda x, w: jnp.exp2(jnp.round(conv(x, w))), x, EYE)
    assert np.array_equal(ours, theirs) or np.array_equal(ours, 2**x)


def sums(x, w):
    return lax.conv_general_dilated(x, w, (1, 1), "VALID", None, None, CHANNELS_LAST[2], preferred_element_type="int32")


@pytest.mark.parametrize("bias", [-127 * 127 * 9 * 128, 2**31 - 1])
def test_an_int32_bias_is_added_exactly(both, bias):
    """The sums are past 2**24. The first bias cancels them, and with the second they wrap around."""
    x, w = np.full((2, 5, 5, 128), 127, np.int8), np.full((3, 3, 128, 16), 127, np.int8)
    x[:, :, :, 0] -= np.arange(5, dtype=np.int8)
    np.testing.assert_array_equal(*both(lambda x, w, b: (sums(x, w) + b) * 0.5, x, w, np.full(16, bias, np.int32)))


CHAINS = {
    "additions": lambda y: y + 1,
    "views": lambda y: y.swapaxes(1, 2),
    "casts": lambda y: y.astype("float32").astype(y.dtype),
    "copies": lambda y: jnp.pad(y, 0),
}


@pytest.mark.parametrize("dtype", ["int8", "bfloat16"])
@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_longer_than_pythons_stack(name, dtype):
    def model(x, w):
        w, repeated = w.astype(dtype), partial(reduce, lambda y, _: CHAINS[name](y), range(1200))
        y = sums(x, w) if dtype == "int8" else conv(repeated(x), w if name == "views" else repeated(w))
        return jax.nn.relu(repeated(y).astype("float32")).sum((0, 1, 2))

    assert len(explained(model, X.astype(jnp.dtype(dtype)), np.ones((3, 3, 8, 8), np.float32), strict=True)) == 1
