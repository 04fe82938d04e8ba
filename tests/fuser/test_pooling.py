"""Max and min pooling and their gradient have lax's very values, in sweeps and on XLA."""

import random
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType

import jaxconv
from tests import covering
from tests.fuser.layers import B, W, X, always, batch_norm, check, conv, explained, fusing, never, training
from tests.harness import Pick, running_on


def drawn(seed):
    """A step that pools the result of a pass, and an image with many ties. Half have zeros around the image."""
    chance, draw = random.Random(seed), np.random.default_rng(seed)
    rank, (worst, extreme) = chance.randint(1, 3), chance.choice([(-np.inf, lax.max), (np.inf, lax.min)])
    window, strides = ([1, *(chance.randint(1, 4 - rank // 3) for _ in range(rank)), 1] for _ in "ab")
    padding = [(chance.randrange(taps), chance.randrange(taps)) for taps in window]
    values = [-1, 0, 1, worst, *[np.nan] * (seed % 3 == 2)]
    x = np.float32(draw.choice(values, [2, *(chance.randint(4, 7) for _ in range(rank)), 3]))
    numbers = lax.ConvDimensionNumbers(*[(0, rank + 1, *range(1, rank + 1))] * 3)

    def pool(x):
        padded, own = (jnp.pad(x, padding), "VALID") if seed % 2 else (x, padding)
        return lax.reduce_window(padded, worst, extreme, window, strides, own)

    def step(x):
        ones = np.ones((3, *(1,) * (rank + 1)), "float32")
        x = lax.conv_general_dilated(x, ones, (1,) * rank, "VALID", None, None, numbers, 3)
        y, pull_back = jax.vjp(pool, x)
        return y, jnp.where(x < 9, pull_back(np.float32(np.arange(y.size).reshape(y.shape)))[0], -1)

    return step, x, np.prod(-(-np.array(window) // strides)) <= 9


@pytest.mark.parametrize("seed", covering.cases(range(200), lambda index, _: index < 6))
def test_xla_gathers_the_gradient(seed):
    step, x, is_gathered = drawn(seed)
    with fusing(), never("sweep"):
        ours = jax.jit(jaxconv.accelerate(step))
        assert ("select_and_scatter" not in str(ours.trace(x).jaxpr)) == is_gathered
        jax.tree.map(partial(np.testing.assert_array_equal, strict=True), ours(x), jax.jit(step)(x))


@pytest.mark.parametrize("seed", covering.cases(range(60), lambda index, _: index < 4))
def test_ties_and_infinities_go_where_lax_sends_them(backend, seed):
    step, x, _ = drawn(seed)
    with jax.default_device(jax.devices("cpu")[0]):
        wanted = jax.device_get(jax.jit(step)(x))
    with running_on(backend, Pick()), always("sweep"):
        jax.tree.map(partial(np.testing.assert_array_equal, strict=True), jax.jit(jaxconv.accelerate(step))(x), wanted)


def stem(x, w, b, pool):
    return conv(pool(jax.nn.relu(batch_norm(conv(x, w), b))), w)


POOLS = {
    "overlapping": partial(nn.max_pool, window_shape=(3, 3), strides=(2, 2), padding="SAME"),
    "tiling": partial(nn.max_pool, window_shape=(2, 2), strides=(2, 2)),
    "within_zeros": lambda y: nn.max_pool(jnp.pad(y, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (2, 2)),
}


@pytest.mark.parametrize("name", POOLS)
def test_the_large_image_and_its_gradient_are_never_stored(name):
    step, image = training(partial(stem, pool=POOLS[name])), jax.ShapeDtypeStruct((64, 112, 112, 8), "float32")
    rows = explained(step, image, W, B)
    assert [sum(each.layer.endswith(end) for each in rows.sweeps) for end in ("+pooling", "gradient")] == [1, 2]
    assert not [each for each in rows.left if each.tensor_bytes >= 4 * image.size]
    with always("sweep"):
        check(step, X, W, B)


def test_windows_that_skip_most_pixels():
    def model(x, w, b):
        return conv(nn.max_pool(jax.nn.gelu(batch_norm(conv(x, w), b)), (1, 1), (4, 4)), w)

    assert explained(training(model), jax.ShapeDtypeStruct((32, 56, 56, 8), "float32"), W, B, strict=True).sweeps
    with always("sweep"):
        check(training(model), X, W, B)


def test_pooling_as_a_reshape_takes_the_work_before_it():
    model = partial(stem, pool=lambda y: y.reshape(8, 3, 2, 3, 2, 8).max((2, 4)))
    with always("sweep"):
        assert explained(model, X, W, B).sweeps[0].layer.endswith("+pooling")
        check(model, X, W, B)


def test_a_maximum_that_meets_its_operand_has_that_operands_bits():
    def model(x, w, b):
        y = jnp.tanh(batch_norm(conv(x, w), b))
        largest = POOLS["tiling"](y).repeat(2, 1).repeat(2, 2)
        return POOLS["tiling"]((y - largest == 0).astype(y.dtype))

    with fusing(), always("sweep"):
        assert np.asarray(jax.jit(jaxconv.accelerate(model))(X.astype(jnp.bfloat16), W.astype(jnp.bfloat16), B)).all()


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit, AxisType.Manual])
def test_a_sharded_batch(kind):
    devices, model = jax.devices("cpu")[:2], partial(stem, pool=POOLS["within_zeros"])
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto if kind is AxisType.Manual else kind,), devices=devices)
    if kind is AxisType.Manual:
        model = jax.shard_map(model, mesh=mesh, in_specs=(jax.P("data"), jax.P(), jax.P()), out_specs=jax.P("data"))
    with jax.set_mesh(mesh), always("sweep"):
        check(training(model), jax.device_put(X, jax.P("data")), *jax.device_put((W, B), jax.P()))
