"""The gradient of pooling, written as a gather, has lax's very values."""

import random

import jax
import numpy as np
import pytest
from jax import lax

import jaxconv
from tests import covering
from tests.fuser.layers import W, X, conv, fusing


@pytest.mark.parametrize("seed", covering.cases(range(200), lambda index, _: index < 8))
def test_ties_and_infinities_go_where_lax_sends_them(seed):
    chance, draw = random.Random(seed), np.random.default_rng(seed)
    rank, (worst, extreme) = chance.randint(1, 3), chance.choice([(-np.inf, lax.max), (np.inf, lax.min)])
    window, strides = ([1, *(chance.randint(1, 4) for _ in range(rank)), 1] for _ in "ab")
    padding = [(chance.randrange(taps), chance.randrange(taps)) for taps in window]
    x = np.float32(draw.choice([0, 1, 2, worst], [2, *(chance.randint(4, 7) for _ in range(rank)), 3]))

    def step(x):
        y, pull_back = jax.vjp(lambda x: lax.reduce_window(x, worst, extreme, window, strides, padding), x)
        return pull_back(np.float32(np.arange(y.size).reshape(y.shape)))[0], conv(X, W)

    with fusing():
        ours = jax.jit(jaxconv.accelerate(step))
        is_gathered = np.prod(-(-np.array(window) // strides)) <= 9
        assert ("select_and_scatter" not in str(ours.trace(x).jaxpr)) == is_gathered
        np.testing.assert_array_equal(ours(x)[0], jax.jit(step)(x)[0], strict=True)
