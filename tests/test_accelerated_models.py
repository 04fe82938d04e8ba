"""Models of linen, nnx and Equinox train through accelerate."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import errors, nnx
from flax import linen as nn

import jaxconv
from tests import covering
from tests.api.test_accelerate import assert_equal
from tests.harness import Pick, running_on
from tests.ops.test_lowering import calls, lowered

IMAGES = np.random.default_rng(0).standard_normal((4, 8, 8, 3), np.float32)
KEY = jax.random.key(0, impl="rbg")  # It compiles far sooner than the default.
OPTIMIZER = optax.sgd(0.05, momentum=0.5)


def functional_step(loss):
    def step(model, state):
        value, gradients = eqx.filter_value_and_grad(loss)(model)
        updates, state = OPTIMIZER.update(gradients, state)
        return eqx.apply_updates(model, updates), state, value

    return step


def linen_training(wrap):
    network = nn.Sequential([nn.Conv(8, (3, 3), 2), nn.relu, nn.ConvTranspose(3, (4, 4), (2, 2))])
    parameters = jax.jit(network.init)(KEY, IMAGES)
    step = functional_step(lambda parameters: jnp.mean((network.apply(parameters, IMAGES) - IMAGES) ** 2))
    return jax.jit(wrap(step)), parameters, OPTIMIZER.init(parameters)


def equinox_training(wrap, wraps_step=True):
    keys, images = jax.random.split(KEY), np.moveaxis(IMAGES, -1, 1)
    up = eqx.nn.ConvTranspose2d(8, 3, 4, 2, padding=1, key=keys[1])
    model = eqx.nn.Sequential([eqx.nn.Conv2d(3, 8, 3, 2, 1, key=keys[0]), eqx.nn.Lambda(jax.nn.relu), up])
    step = functional_step(
        lambda model: jnp.mean((jax.vmap(model if wraps_step else wrap(model))(images) - images) ** 2)
    )
    return eqx.filter_jit(wrap(step) if wraps_step else step), model, OPTIMIZER.init(eqx.filter(model, eqx.is_array))


def nnx_model():
    rngs = nnx.Rngs(KEY)
    stateful = nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)
    return nnx.Sequential(
        nnx.Conv(3, 8, (3, 3), 2, rngs=rngs), *stateful, nnx.ConvTranspose(8, 3, (4, 4), 2, rngs=rngs)
    )


def nnx_training(wrap, wraps_step=True):
    def step(model, optimizer):
        loss = lambda model: jnp.mean((model(IMAGES) - IMAGES) ** 2)  # noqa: E731
        value, gradients = nnx.value_and_grad(loss if wraps_step else wrap(loss))(model)
        optimizer.update(model, gradients)
        return value

    def pure(model, optimizer):
        return model, optimizer, (wrap(step) if wraps_step else step)(model, optimizer)

    model = nnx_model()
    return jax.jit(pure), model, nnx.Optimizer(model, OPTIMIZER, wrt=nnx.Param)


TRAININGS = [linen_training, nnx_training, equinox_training]
TRAININGS += [partial(each, wraps_step=False) for each in TRAININGS[1:]]


@pytest.mark.parametrize("training", covering.cases(TRAININGS, lambda index, _: index < 3))
def test_a_model_trains_as_on_lax(backend, training):
    def losses(wrap):
        step, *state = training(wrap)
        values = []
        for _ in range(6):
            *state, value = step(*state)
            values.append(float(value))
        return values

    with jax.default_matmul_precision("highest"), jax.default_device(jax.devices("cpu")[0]):
        wanted = losses(lambda function: function)
        with running_on(backend, Pick()):
            got = losses(jaxconv.accelerate)
    np.testing.assert_allclose(got, wanted, 1e-5)
    assert got[-1] < 0.99 * got[0]


@pytest.mark.parametrize("training", TRAININGS)
def test_a_training_step_has_no_lax_convolution_left(training):
    step, *state = training(jaxconv.accelerate)
    with jaxconv.options(strict=True):
        found = calls(lowered(lambda: eqx.filter(step(*state), eqx.is_array)))
    assert found == ["jaxconv_backward_data", *["jaxconv_backward_weight"] * 2, *["jaxconv_forward"] * 2]


def test_an_nnx_modules_state_changes_as_it_would():
    ours, theirs = nnx_model(), nnx_model()
    assert "lax" not in [row.family for row in jaxconv.explain(jaxconv.accelerate(ours), IMAGES)]
    for function in (ours, ours.__call__):
        np.testing.assert_allclose(jaxconv.accelerate(function)(IMAGES), theirs(IMAGES), atol=1e-5)
    np.testing.assert_allclose(ours.layers[1].mean[...], theirs.layers[1].mean[...], atol=1e-6)
    assert ours.layers[2].rngs.count[...] == theirs.layers[2].rngs.count[...] > 0

    jaxconv.accelerate(lambda model: model.sow(nnx.Intermediate, "seen", jnp.ones(2) + 1))(model=ours)
    assert_equal(ours.seen.get_value(), (jnp.full(2, 2.0),))
    ours.eval()
    assert jax.grad(lambda x: jaxconv.accelerate(ours)(x).sum())(IMAGES).shape == IMAGES.shape


def grow(model):
    model.head = nnx.BatchNorm(3, rngs=nnx.Rngs(KEY))
    model.head(model(IMAGES))


RESTRUCTURINGS = {
    "cache": lambda model: setattr(model, "cache", nnx.Cache(model(IMAGES))),
    "array": lambda model: setattr(model, "cache", model(IMAGES)),
    "reset": lambda model: setattr(model, "seen", None),
    "pop": lambda model: nnx.pop(model, nnx.Intermediate),
    "eval": lambda model: model.eval(),
    "grow": grow,
    "tie": lambda model: setattr(model.layers[1], "scale", model.layers[0].bias),
    "draw": lambda model: setattr(model, "cache", model.rngs.normal(2)),
}


@pytest.mark.parametrize("name", RESTRUCTURINGS)
def test_an_nnx_modules_structure_changes_as_it_would(name):
    ours, theirs = nnx_model(), nnx_model()
    for model, change in ((ours, jaxconv.accelerate(RESTRUCTURINGS[name])), (theirs, RESTRUCTURINGS[name])):
        model.cache, model.seen, norm = nnx.data(None), nnx.Intermediate(jnp.ones(2)), model.layers[1]
        model.rngs = nnx.Rngs(KEY)
        change(model)
        model(IMAGES)
        assert model.layers[1] is norm
    assert nnx.graphdef(ours) == nnx.graphdef(theirs)
    numbers = (jax.tree.leaves(nnx.state(each, nnx.Not(nnx.RngKey))) for each in (ours, theirs))
    for got, wanted in zip(*numbers, strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5)


def test_a_returned_nnx_module_is_the_callers_and_one_from_an_outer_trace_stays_whole():
    model, returning = nnx_model(), jaxconv.accelerate(lambda model, x: (model, x + 1))
    assert returning(model, IMAGES)[0] is model
    for each in (model, nnx.Dropout(0.1)):
        before = nnx.graphdef(each)
        np.testing.assert_array_equal(jax.jit(lambda x, each=each: returning(each, x)[1])(IMAGES), IMAGES + 1)
        assert nnx.graphdef(each) == before


def test_the_containers_around_nnx_modules_are_the_callers():
    def through_all(layers, seen):
        for name, each in layers.items():
            seen[name] = each(IMAGES)

    seen = {}
    jaxconv.accelerate(through_all)({"stem": nnx_model(), 1: nnx_model()}, seen)
    assert list(seen) == ["stem", 1]
    np.testing.assert_allclose(seen["stem"], nnx_model()(IMAGES), atol=1e-5)


def test_an_nnx_module_from_an_outer_trace_may_be_differentiated_but_not_changed():
    model = nnx_model()
    gradient = jaxconv.accelerate(nnx.grad(lambda model, x: model.layers[0](x).sum()))
    assert_equal(jax.jit(lambda x: gradient(model, x))(IMAGES).layers[0].bias[...], jnp.full(8, 64.0))
    with pytest.raises(errors.TraceContextError):
        jax.jit(lambda x: jaxconv.accelerate(model)(x))(IMAGES)
    np.testing.assert_array_equal(model(IMAGES), nnx_model()(IMAGES))


def test_an_error_leaves_an_nnx_module_as_it_was():
    model = nnx_model()
    with pytest.raises(jax.errors.ConcretizationTypeError):
        jaxconv.accelerate(lambda model: float(model(IMAGES).sum()))(model)
    np.testing.assert_array_equal(model(IMAGES), nnx_model()(IMAGES))


def test_the_statistics_of_our_own_nnx_layer_reach_the_caller():
    ours, theirs = (jaxconv.nnx.ConvBatchNorm(3, 8, (3, 3), rngs=nnx.Rngs(KEY)) for _ in "ab")
    nnx.jit(jaxconv.accelerate(lambda layer: layer(IMAGES)))(ours)
    theirs(IMAGES)
    for got, wanted in zip(*(jax.tree.leaves(each) for each in (ours, theirs)), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5)
