"""Concatenated and split channels are read and written where they lie."""

from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.custom_derivatives import SymbolicZero

import jaxconv
from tests import card, covering
from tests.fuser.graphs import damped
from tests.fuser.layers import (
    B,
    W,
    X,
    always,
    assert_close,
    batch_norm,
    check,
    conv,
    explained,
    fixture_taking,
    fusing,
    group_norm,
    never,
    training,
)
from tests.fuser.test_inputs import LARGE, all_passes, resized
from tests.harness import Pick, running_on

any_price = fixture_taking("pieces")


def decoder(x, w, b, axis=3):
    """A U-Net's: the skip is joined to an upsampled tensor, and that is padded."""
    skip, low = jax.nn.relu(conv(x, w) + b), conv(x, w[..., :1], 2)
    pieces = [jnp.moveaxis(each, 3, axis) for each in (resized(low, (1, 2, 2, 1)), skip)]
    joined = jnp.moveaxis(jnp.concatenate(pieces, axis), axis, 3)
    filters = jnp.concatenate([w[:, :, :1], -w], 2)
    return conv(jnp.pad(joined, [(0, 0), (1, 1), (1, 1), (0, 0)]), filters, 1, "VALID")


@pytest.mark.usefixtures("any_price")
@pytest.mark.parametrize(("axis", "axes"), covering.every(2, product([1, 3], [None, (0, None, None), (None, 0, None)])))
def test_the_pieces_of_a_concatenation_are_read_where_they_lie(axis, axes):
    model, arguments = partial(decoder, axis=axis), [np.round(each) for each in (X, 8 * W, B)]
    if axes:
        model = jax.vmap(model, axes)
        arguments = [a if at is None else np.stack([a, 1 - a]) for a, at in zip(arguments, axes, strict=True)]
    step = partial(all_passes, lambda x, w: model(x, w, arguments[2]))
    check(step, *arguments[:2], tolerance=0)
    if axes != (None, 0, None):
        assert not [
            row for row in explained(step, *arguments[:2]) if " 9->8 " in row.layer and "pieces" not in row.layer
        ]


def test_a_concatenation_is_kept_where_the_pieces_cost_more():
    def model(count, x, w, b):
        return conv(jnp.concatenate([x * i for i in range(count)], -1), jnp.tile(w, (count, 1)))

    with never("accumulator"):
        assert [len(explained(partial(model, count), *LARGE)) for count in (2, 3, 4)] == [2, 3, 1]
        assert len(explained(partial(model, 2), X, W, B)) == 1


def dense_block(x, w, b):
    """Each layer reads all earlier ones."""
    pieces = [x]
    for count in (1, 2, 3):
        filters = jnp.concatenate([jnp.roll(w, index, 0) for index in range(count)], 2)
        pieces.append(jax.nn.relu(conv(jnp.concatenate(pieces, -1), filters) + b))
    return pieces[-1]


def test_a_pass_reads_its_pieces_in_turn():
    rows = explained(dense_block, *LARGE)
    assert [row.layer.partition(" pieces ")[2].partition(" ")[0] for row in rows] == ["", "128,128", "128,128,128"]
    assert all(row.layer.endswith("+add +relu") for row in rows)
    assert all(each.tensor_bytes < LARGE[0].size for each in rows.left)


IN_TURN = {
    "training": lambda wrap: wrap(training(dense_block)),
    "grad_outside": lambda wrap: training(wrap(dense_block)),
    "vmap_inside": lambda wrap: lambda *given: wrap(jax.vmap(dense_block))(*(jnp.stack([a, -a]) for a in given)),
    "vmap_outside": lambda wrap: lambda x, w, b: jax.vmap(wrap(dense_block), (0, None, None))(jnp.stack([x, -x]), w, b),
}


@pytest.mark.parametrize("form", IN_TURN)
def test_pieces_in_turn_on_the_kernels(backend, form):
    if not card.of(backend).has_fast_tensor_cores:
        pytest.skip("exact float32 runs on FMAs, which read no pieces")
    with jax.default_matmul_precision("highest"), always("pieces", "accumulator"):
        arguments = np.tile(X[:2], 2), np.tile(W, (2, 2)), np.tile(B, 2)
        with jax.default_device(jax.devices("cpu")[0]):
            wanted = jax.jit(IN_TURN[form](jax.jit))(*arguments)
        with running_on(backend, Pick()):
            assert any("pieces" in row.layer for row in jaxconv.explain(jaxconv.accelerate(dense_block), *arguments))
            assert_close(jax.jit(IN_TURN[form](jaxconv.accelerate))(*arguments), wanted)


@pytest.mark.parametrize("order", [1, -1])
def test_terms_that_broadcast_stay_apart(order):
    def model(x, w, b):
        first, second = [x, x[:1] * b][::order]
        return jax.nn.relu(conv(first, w[:, :, :8]) + conv(second, w[:, :, 8:]))

    with always("accumulator"):
        check(training(model), X, np.concatenate([W, -W], 2), B)


def normed_skip(x, w, b, activation=jax.nn.relu):
    """Of the norm's two groups, one lies across both pieces."""
    joined, filters = jnp.concatenate([conv(x, w), conv(x, w[..., :4])], -1), jnp.concatenate([w, w[:, :, :4]], 2)
    return conv(activation(group_norm(joined, jnp.concatenate([b, b[:4]]))), filters) + conv(joined, filters[:1, :1])


def gated(x, w, b, split=lambda y: jnp.split(y, 2, -1)):
    first, second = split(conv(x, jnp.concatenate([w, w[::-1, :, :, :4]], -1)) + jnp.concatenate([b, b[:4]]))
    return conv(jnp.tanh(first) * jax.nn.sigmoid(second), w[:, :, :6])


def split_after_a_norm(x, w, b):
    y = jax.nn.silu(batch_norm(conv(x, jnp.concatenate([w, w[::-1, :, :, :4]], -1)), jnp.concatenate([b, b[:4]])))
    first, second = jnp.split(y, [4], -1)
    return conv(jnp.concatenate([first, second + conv(second, w)], -1), jnp.concatenate([w, w[:, :, :4]], 2))


MODELS = {
    "normed_skip": normed_skip,
    "gated": gated,
    "sliced": partial(gated, split=lambda y: (y[..., :6], y[..., 6:])),
    "split_after_a_norm": split_after_a_norm,
}


@pytest.mark.usefixtures("any_price")
@pytest.mark.parametrize("name", MODELS)
def test_the_whole_is_never_made(name):
    step = training(MODELS[name])
    check(step, X, W, B)
    with fusing():
        assert "[8,6,6,12]" not in str(jax.jit(jaxconv.accelerate(step)).trace(X, W, B).jaxpr)


@jax.custom_jvp
def centred_gradient(x):
    return x * 2


centred_gradient.defjvp(
    lambda primals, tangents: (centred_gradient(*primals), tangents[0] - tangents[0].mean(-1, keepdims=True))
)


@pytest.mark.usefixtures("any_price")
@pytest.mark.parametrize(("activation", "passes"), [(damped, 6), (centred_gradient, 4)])
def test_a_custom_derivative_is_kept_around_accelerate(activation, passes):
    model = partial(normed_skip, activation=activation)
    with never("accumulator"):
        assert len(explained(model, X, W, B)) == passes
    with fusing():
        assert_close(*(jax.jit(training(each))(X, W, B) for each in (jaxconv.accelerate(model), model)))


def test_the_sums_of_a_concatenation_that_stays_come_from_its_pieces():
    rows = explained(normed_skip, X, W, B)
    assert [row.layer.endswith(("sum", "sums")) for row in rows] == [True, True, False, False]
    check(training(normed_skip), X, W, B)


@pytest.mark.usefixtures("any_price")
def test_a_rule_that_skips_zero_tangents_goes_on_skipping_them():
    @jax.custom_jvp
    def power(x, a):
        return x**a

    @partial(power.defjvp, symbolic_zeros=True)
    def _(primals, tangents):
        (x, a), (dx, da) = primals, tangents
        change = a * x ** (a - 1) * dx
        return power(x, a), change if isinstance(da, SymbolicZero) else change + jnp.log(x) * x**a * da

    def model(x):
        return conv(power(jnp.concatenate([x, -x], -1), 2.0), jnp.concatenate([W, W], 2))

    with fusing():
        assert_close(*(jax.jit(partial(jax.jvp, each))((X,), (X,)) for each in (jaxconv.accelerate(model), model)))


@pytest.mark.parametrize("linear", [0, 1])
def test_a_pass_on_pieces_can_be_transposed(linear):
    def layer(w, x):
        return conv(jnp.concatenate([x * 2, x[::-1]], -1), w)

    def transposed(function):
        arguments = [np.concatenate([W, -W], 2), X]

        def of_one(value):
            return function(*arguments[:linear], value, *arguments[linear + 1 :])

        return jax.linear_transpose(of_one, arguments[linear])(X)

    with fusing(), always("pieces", "accumulator"):
        assert_close(transposed(jaxconv.accelerate(layer)), transposed(layer))
