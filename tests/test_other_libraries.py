"""Models of Haiku and Keras 3 train under accelerate, and Keras's own loop after install()."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxconv
from tests.harness import Pick, running_on
from tests.installed import installed  # noqa: F401
from tests.ops.test_lowering import ALL, calls, lowered

os.environ["KERAS_BACKEND"] = "jax"
IMAGES = np.random.default_rng(0).standard_normal((4, 8, 8, 3), np.float32)


@pytest.fixture(autouse=True)
def exactly_on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]), jax.default_matmul_precision("highest"):
        yield


def same(function):
    return function


def haiku_losses(around_step, around_body=same):
    import haiku as hk

    def body(x):
        y = hk.BatchNorm(True, True, 0.9)(hk.Conv2D(8, 3, 2)(x), is_training=True)
        return hk.Conv2DTranspose(3, 4, 2)(hk.dropout(hk.next_rng_key(), 0.1, jax.nn.relu(y)))

    def forward(x):
        return around_body(body)(x) + 0.01 * jax.random.normal(hk.next_rng_key(), ())

    def step(parameters, state, key):
        def loss(parameters):
            y, new = model.apply(parameters, state, key, IMAGES)
            return jnp.mean((y - IMAGES) ** 2), new

        (value, state), gradients = jax.value_and_grad(loss, has_aux=True)(parameters)
        return jax.tree.map(lambda p, g: p - 0.1 * g, parameters, gradients), state, value

    model, key, losses = hk.transform_with_state(forward), jax.random.key(0, impl="rbg"), []
    state, jitted = jax.jit(model.init)(key, IMAGES), jax.jit(around_step(step))
    for _ in range(4):
        *state, value = jitted(*state, key)
        losses.append(float(value))
    return losses, state[1], set(calls(lowered(jitted, *state, key)))


def test_haiku():
    *wanted, _ = haiku_losses(same)
    for wrappers in ((jaxconv.accelerate, same), (same, jaxconv.accelerate)):
        *got, found = haiku_losses(*wrappers)
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-6), got, wanted)
        assert found == set(ALL)
    assert wanted[0][-1] < 0.99 * wanted[0][0]


def keras_model():
    import keras

    def constant(seed):
        return lambda shape, dtype=None: np.random.default_rng(seed).standard_normal(shape, np.float32) / 6

    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input(IMAGES.shape[1:]),
            layers.Conv2D(8, 3, 2, "same", kernel_initializer=constant(0)),
            layers.BatchNormalization(),
            layers.Conv2DTranspose(3, 4, 2, "same", kernel_initializer=constant(1)),
        ]
    )
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return model


def fitted(model):
    return model.fit(IMAGES, IMAGES, epochs=4, shuffle=False, verbose=0).history["loss"]


@pytest.mark.emulated
@pytest.mark.xdist_group("install")
def test_keras(request):
    wanted = fitted(keras_model())
    assert wanted[-1] < 0.99 * wanted[0]
    for way in ("accelerate", "install"):
        model, pick = keras_model(), Pick()
        if way == "accelerate":
            model.train_step = jaxconv.accelerate(model.train_step)
        else:
            request.getfixturevalue("installed")()
        with running_on("emulated", pick):
            np.testing.assert_allclose(fitted(model), wanted, 1e-4)
        assert len({problem.kind for problem in pick.offered}) == 3


@pytest.mark.xdist_group("install")
def test_kerass_loops_are_refused_and_its_variables_kept():
    model = keras_model()
    for function in (model.fit, model.predict, lambda: model.fit(IMAGES, IMAGES)):
        with pytest.raises(TypeError, match=r"got Keras's loop .*jaxconv\.install\(\)"):
            jaxconv.accelerate(function)
    jaxconv.accelerate(model)(IMAGES, training=True)
    assert np.asarray(model.layers[1].moving_mean.value).any()
