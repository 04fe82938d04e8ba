"""compare. Without a GPU the programs run on the CPU, whose profile has no device work."""

import sys
from functools import partial
from importlib.util import find_spec

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax
from tqdm import tqdm

import jaxconv
from jaxconv.api import compare as module
from jaxconv.api import options
from jaxconv.api.compare import Pair
from jaxconv.api.tracing import Flat, is_users
from jaxconv.comparison.loop import Leaf, feedback
from jaxconv.comparison.profile import source_lines
from jaxconv.comparison.widening import run_widened
from jaxconv.gpu import H100
from jaxconv.runtime import device, timing
from tests.fuser.layers import B, W, X, batch_norm, conv
from tests.installed import installed  # noqa: F401
from tests.test_other_libraries import IMAGES, keras_model


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=[pytest.mark.gpu, pytest.mark.autotuned])])
def on_gpu(request, monkeypatch):
    monkeypatch.setattr(module, "ROUND_S", 0.005)
    if request.param == "gpu":
        yield True
        return
    monkeypatch.setattr(device, "needed_gpu", lambda *_: H100)
    monkeypatch.setattr(timing, "device_work", lambda run: run() or [])
    with jax.default_device(jax.devices("cpu")[0]), jaxconv.options(target="sm_90a"):
        yield False


def loss(parameters, x):
    """The gradient of the bias is pure rounding, and that of `far` underflows in float16."""
    w, bias, scale, far = (each.astype(x.dtype) for each in parameters)
    y = jax.nn.relu(batch_norm(conv(x, w) + bias, scale))
    return jnp.square(conv(y, w) - x + 1e-4 * conv(x, far)).astype("float32").mean()


PARAMETERS, OPTIMIZER = (W, B, 1 + B / 8, W), optax.adam(1e-3)


def step(state, x):
    value, gradients = jax.value_and_grad(loss)(state[0], x)
    updates, moments = OPTIMIZER.update(gradients, state[1])
    return value, (optax.apply_updates(state[0], updates), moments)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float32])
def test_a_training_step_agrees_and_keeps_its_arguments(on_gpu, dtype, capsys):
    state = jax.device_put((PARAMETERS, OPTIMIZER.init(PARAMETERS)))
    found = jaxconv.compare(jax.jit(step, donate_argnums=0), state, X.astype(dtype))
    assert found.agrees, found
    np.testing.assert_array_equal(state[0][0], W)
    assert [each.name for each in found.differences][:2] == ["result[0]", "result[1][0][0]"]
    assert found.speed_up == found.lax.step_ms / found.jaxconv.step_ms
    assert min(found.lax.first_call_s, found.jaxconv.first_call_s, found.jaxconv.peak_bytes) > 0
    assert "compiling for lax" in capsys.readouterr().err
    text = str(found)
    assert all(words in text for words in ("The results agree", "GPU busy", "waiting for the host"))
    assert max(map(len, text.splitlines())) <= 120
    if on_gpu:
        print(text)
        assert 0 < found.kernels_ms < found.jaxconv.busy_ms
        assert any(each.source.startswith(("test_compare.py:", "layers.py:")) for each in found.xla_kernels)


def test_with_progress_bars_turned_off(on_gpu, monkeypatch):
    """As TQDM_DISABLE does it."""
    monkeypatch.setattr(sys.modules["jaxconv.api.compare"], "tqdm", partial(tqdm, disable=True))
    assert jaxconv.compare(conv, X, W).agrees


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize(("factor", "shown"), [(1.02, "2."), (np.nan, "inf")])
def test_a_planted_error_is_caught(on_gpu, dtype, factor, shown):
    def faulty(parameters, x):
        y = conv(x, parameters[0].astype(x.dtype)).astype("float32")
        return {"y": y * (factor if options.current().enabled else 1), "gradients": jax.grad(loss)(parameters, x)}

    found = jaxconv.compare(faulty, PARAMETERS, X.astype(dtype))
    assert [each.name for each in found.differences if not each.agrees] == ["result['y']"]
    assert f"result['y'] is off by {shown}" in str(found)


def test_modules_shapes_and_other_arguments(on_gpu):
    model = nnx.Conv(8, 8, (3, 3), rngs=nnx.Rngs(0))
    optimizer, before = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param), np.array(model.kernel[...])

    @nnx.jit(static_argnames="power")
    def train(model, optimizer, x, key, labels, power):
        noise = jax.random.normal(key, x.shape) + labels[:, None, None, None]
        optimizer.update(model, nnx.grad(lambda model: jnp.mean((model(x) - noise) ** power))(model))
        return jax.random.split(key)

    shapes = jax.eval_shape(lambda: (X, jax.random.key(0), jnp.zeros(8, int)))
    found = jaxconv.compare(train, model, optimizer, *shapes, power=2)
    assert found.agrees
    assert any("kernel" in each.name for each in found.differences)
    np.testing.assert_array_equal(model.kernel[...], before)


@pytest.mark.skipif(not find_spec("keras"), reason="needs Keras")
@pytest.mark.parametrize("count", [1, 2])
def test_a_keras_model_and_a_batch(on_gpu, count):
    model = jaxconv.accelerate(keras_model(), fuse=True)
    before = model.get_weights()
    found = jaxconv.compare(model, *[IMAGES] * count)
    assert found.agrees
    assert len(found.differences) > (1, len(before))[count - 1]
    jax.tree.map(np.testing.assert_array_equal, model.get_weights(), before)


def test_with_jaxconv_turned_off_it_says_so(on_gpu):
    with jaxconv.options(enabled=False), pytest.raises(ValueError, match="needs the option enabled to be True"):
        jaxconv.compare(conv, X, W)


def test_without_a_gpu_it_says_so(monkeypatch):
    monkeypatch.setattr(device, "present_gpu", lambda: None)
    with pytest.raises(RuntimeError, match="compare needs an NVIDIA GPU"):
        jaxconv.compare(conv, X, W)
    with pytest.raises(TypeError, match="fn must be a function or a model, got 3"):
        jaxconv.compare(3)


@pytest.mark.usefixtures("installed")
@pytest.mark.parametrize("function", [conv, jax.jit(jaxconv.accelerate(conv)), jaxconv.fused_conv])
def test_the_other_side_has_nothing_of_ours(function):
    for enabled in (False, True):
        with options.changed(enabled=enabled, strict=True):
            traced = jax.jit(jaxconv.accelerate(Flat(function, (X, W), {}).function())).trace(X, W)
            assert ("@jaxconv_" in traced.lower(lowering_platforms=("cuda",)).as_text()) == enabled


def test_each_step_gets_the_state_of_the_one_before():
    seen = []

    @partial(jax.jit, donate_argnums=(0, 1))
    def counting(state, batch):
        jax.debug.callback(lambda *values: seen.append([*map(int, values)]), *state)
        return batch.sum(), (state[0] + 1, state[1] + 10, state[2])

    state = tuple(map(jnp.float32, (0, 0, 7)))
    with jax.default_device(jax.devices("cpu")[0]):
        loop = Pair(Flat(counting, (jax.device_put(state), X), {})).loop(is_ours=False)
        loop.step_ms(3)
        loop.waiting_ms(2, [3])
    jax.effects_barrier()
    assert seen == [[0, 0, 7], [1, 10, 7], [2, 20, 7], [0, 0, 7], [1, 10, 7]]


def test_a_state_in_another_order_is_matched_array_by_array():
    w, b, x = (Leaf(each.shape, each.dtype, "") for each in (W, B, X))
    assert feedback([[0, 1], [2]], [w, b, x], [b, b, w]) == {0: 2, 1: 0}


@jax.custom_vjp
def halved(y):
    return y / 3


halved.defvjp(lambda y: (y / 3, None), lambda _, g: (g,))


def test_the_wider_run_reaches_every_body():
    def model(x, w):
        def body(y, _):
            y = lax.cond(y[0, 0, 0, 0] > 99, jnp.sin, lambda y: halved(jax.nn.relu(conv(y, w))) + table, y)
            return lax.reduce_window(y, -jnp.inf, lax.max, (1, 2, 2, 1), (1,) * 4, "SAME") * 0.75, None

        table = np.arange(8).astype(x.dtype)
        y = lax.while_loop(lambda pair: pair[0] < 2, lambda pair: (pair[0] + 1, pair[1] / 3), (0, x))[1]
        return lax.scan(jax.checkpoint(body), y.at[0].add(1), length=2)[0].astype("float32").sum((1, 2))

    x, w = X.astype(jnp.bfloat16), W.astype(jnp.bfloat16)
    with jax.default_device(jax.devices("cpu")[0]):
        (got,) = jax.jit(partial(run_widened, jax.make_jaxpr(model)(x, w)))(x, w)
        np.testing.assert_allclose(got, model(np.float32(x), np.float32(w)), 1e-5)
        draw = partial(jax.random.uniform, jax.random.key(0), (9,), jnp.bfloat16)
        np.testing.assert_allclose(run_widened(jax.make_jaxpr(draw)())[0], np.float32(draw()), 1e-2)


def test_the_wider_run_of_a_jit_with_narrow_constants():
    """A Keras model's step has them."""
    with jax.default_device(jax.devices("cpu")[0]):
        x, table = jnp.ones(3, jnp.bfloat16), jnp.array([1, 2, 3], jnp.bfloat16)
        (got,) = jax.jit(partial(run_widened, jax.make_jaxpr(jax.jit(lambda x: x / table))(x)))(x)
    np.testing.assert_allclose(got, 1 / np.float32([1, 2, 3]), 1e-6)


def test_kernels_get_the_users_lines():
    def model(x):
        return jnp.sin(x).sum()

    lines = source_lines(jax.jit(model).lower(X).compile().as_text(), is_users)
    assert f"test_compare.py:{model.__code__.co_firstlineno + 1}" in lines.values()
    assert not any("." in name for name in lines)
