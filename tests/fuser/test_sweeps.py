"""What waits for a sum runs in a kernel of ours, if XLA could not take it into a neighbouring operation."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxconv
from tests import covering
from tests.fuser.layers import (
    B,
    W,
    X,
    assert_close,
    batch_norm,
    block,
    check,
    conv,
    explained,
    fixture_taking,
    fusing,
    group_norm,
    training,
)
from tests.harness import Pick, running_on

any_price = fixture_taking("sweep", autouse=True)


def centred(y):
    return y - y.mean((1, 2), keepdims=True)


# The sweeps that each takes, after a pass.
ENDINGS = {
    "two_results": (lambda y: (z := centred(y), jnp.tanh(z), z > 0), 1),
    "a_sum_between": (lambda y: centred(jnp.tanh(centred(y))), 2),
    "transposed": (lambda y: (z := jnp.tanh(centred(y)), z + z.swapaxes(1, 2)), 1),
    "pooled": (lambda y: lax.reduce_window(centred(y), -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID"), 1),
    "layer_norm": (lambda y: conv(jax.nn.standardize(centred(y)), W), 1),
    "with_a_made_operand": (lambda y: conv(centred(y) + jnp.cumsum(y, 1), W), 0),
}


@pytest.mark.parametrize("name", ENDINGS)
def test_what_becomes_a_sweep(name):
    ending, count = ENDINGS[name]

    def model(x, w):
        results = jax.tree.leaves(ending(conv(x, w)))
        return [conv(each.astype(w.dtype), w) for each in results] if count else results

    check(model, X, W)
    assert len(explained(model, X, W).sweeps) == count


@pytest.mark.parametrize("norm", covering.every(2, [group_norm, batch_norm]))
def test_a_step_on_the_kernels_works_in_place(backend, norm):
    step, cpu = training(partial(block, norm=norm, activation=jax.nn.silu)), jax.devices("cpu")[0]
    with jax.default_matmul_precision("highest"), running_on(backend, Pick(sms=2)):
        lowered = jax.jit(jaxconv.accelerate(step)).lower(X, W, B)
        got = lowered.compile()(X, W, B)
    assert any("jaxconv_sweep" in line and "operand_alias" in line for line in lowered.as_text().splitlines())
    with jax.default_device(cpu):
        assert_close(got, step(X, W, B))


def test_a_shortcut_goes_first_so_that_the_sweep_can_overwrite_its_operand(backend):
    def model(x, w, b):
        y = conv(x, w)
        return conv(conv(jax.nn.silu(group_norm(y, b)), w), w[..., :4]) + conv(y, w[:1, :1, :, :4])

    with jax.default_matmul_precision("highest"), running_on(backend, Pick(sms=2)):
        lowered = jax.jit(jaxconv.accelerate(model)).lower(X, W, B)
        got = lowered.compile()(X, W, B)
    assert any("jaxconv_sweep" in line and "operand_alias" in line for line in lowered.as_text().splitlines())
    with jax.default_device(jax.devices("cpu")[0]):
        assert_close(got, model(X, W, B))
        with jaxconv.options(target="sm_90a"):
            assert_close(*(jax.jit(training(each))(X, W, B) for each in (jaxconv.accelerate(model), model)))


def test_a_shortcut_that_goes_first_can_be_transposed():
    def model(shortcut):
        y = conv(X, W)
        return jnp.tanh(group_norm(y, B)), conv(y, shortcut)

    def transposed(function):
        return jax.linear_transpose(lambda w: function(w)[1], W[..., :4])(X[..., :4])

    with fusing():
        assert_close(*(jax.jit(partial(transposed, each))() for each in (jaxconv.accelerate(model), model)))
