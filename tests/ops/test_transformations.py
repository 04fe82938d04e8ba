"""JAX's transformations give what they give on lax, both on the lax path and on the kernels."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxconv
from tests import covering
from tests.harness import draw, layer

CASE = layer(2, (5,), 4, 4, (2,), groups=2, precision="highest")
X, W, _ = (np.sign(each) for each in draw(CASE, "float32", integers=True))


def loss(convolve):
    return lambda x, w: jnp.sum(convolve(x, w) ** 2)


def summed_gradient(function, argument):
    return lambda x, w: jnp.sum(jax.grad(function, argument)(x, w) ** 2)


def scanned(convolve):
    return lambda x, w: lax.scan(lambda x, w: (convolve(x, w), None), x, jnp.stack([w, -w]))[0]


def stacked(array, axis=0):
    return jnp.stack([array, array[::-1], -array], axis)


REVERSE = {
    "jit": lambda f: jax.jit(f)(X, W),
    "grad": lambda f: jax.grad(loss(f), (0, 1))(X, W),
    "third_order": lambda f: jax.grad(summed_gradient(summed_gradient(lambda x, w: f(x, w).sum(), 0), 1), 1)(X, W),
    "hessian": lambda f: jax.hessian(loss(f), 1)(X, W),
    "jvp_of_grad": lambda f: jax.jvp(jax.grad(loss(f), (0, 1)), (X, W), (X[::-1], -W)),
    "jacrev": lambda f: jax.jacrev(f, (0, 1))(X, W),
    "remat": lambda f: jax.grad(jax.checkpoint(loss(f)), (0, 1))(X, W),
    "scan": lambda f: jax.grad(loss(scanned(f)), (0, 1))(X, W),
    "cond": lambda f: jax.grad(lambda w: lax.cond(w.sum() < 99, loss(f), lambda x, w: 0.0, X, w))(W),
    "vmap_lhs": lambda f: jax.vmap(f, (2, None), 1)(stacked(X, 2), W),
    "vmap_rhs": lambda f: jax.vmap(f, (None, 1))(X, stacked(W, 1)),
    "vmap_nested": lambda f: jax.vmap(jax.vmap(jax.vmap(f, (0, None)), (None, 0)))(
        stacked(stacked(X)), stacked(stacked(W))
    ),
    "vmap_empty": lambda f: jax.vmap(f)(stacked(X)[:0], stacked(W)[:0]),
    "per_example_gradients": lambda f: jax.vmap(jax.grad(loss(f), (0, 1)), (0, None))(stacked(X), W),
    "grad_of_vmap": lambda f: jax.grad(loss(jax.vmap(f, (None, 0))), (0, 1))(X, stacked(W)),
    "grad_of_vmap_of_jit": lambda f: jax.grad(loss(jax.vmap(jax.jit(f), (0, None))), (0, 1))(stacked(X), W),
}
FORWARD = {
    "jvp": lambda f: jax.jvp(f, (X, W), (X[::-1], -W)),
    "jacfwd": lambda f: jax.jacfwd(f, 1)(X, W),
    "linearize": lambda f: jax.linearize(f, X, W)[1](X, -W),
    "linear_transpose": lambda f: jax.linear_transpose(lambda x: f(x, W), X)(X),
    "forward_mode_grad": REVERSE["grad"],
}


def transformed(name, convolve):
    """Outside jit each operation is compiled by itself, which takes long, so only some run that way."""
    run = partial((REVERSE | FORWARD)[name], convolve)
    return run() if covering.EXHAUSTIVE or name in ("grad", "vmap_lhs", "jvp") else jax.jit(run)()


@cache
def on_lax(name):
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.jit(partial((REVERSE | FORWARD)[name], partial(lax.conv_general_dilated, **CASE.arguments)))()


@pytest.mark.parametrize("name", REVERSE | FORWARD)
def test_transformation(anywhere, name):
    with anywhere():
        got = transformed(name, partial(jaxconv.conv_general_dilated, **CASE.arguments, forward_mode=name in FORWARD))
    jax.tree.map(partial(np.testing.assert_array_equal, strict=True), got, on_lax(name))


@pytest.mark.parametrize("name", REVERSE | FORWARD)
def test_transformation_of_an_accelerated_function(name):
    got = transformed(name, jaxconv.accelerate(partial(lax.conv_general_dilated, **CASE.arguments)))
    jax.tree.map(partial(np.testing.assert_array_equal, strict=True), got, on_lax(name))


def with_epilogue(convolve, x, w):
    """The addends depend on the operands, so that every transformation reaches them too."""
    y, mean, variance = convolve(x, w, w.sum((0, 1)) / 4, x[::-1] / 2)
    return (y - mean / 2) * lax.rsqrt(variance + 1)


@pytest.mark.parametrize("name", covering.every(3, [name for name in REVERSE if name != "vmap_empty"]))
def test_transformation_of_a_fused_layer(anywhere, name):
    def plain(x, w, bias, residual):
        y = jax.nn.silu(lax.conv_general_dilated(x, w, **CASE.arguments) + bias + residual)
        return y, y.mean((0, 1)), y.var((0, 1))

    def fused(x, w, bias, residual):
        return jaxconv.fused_conv(
            x, w, bias, groups=2, residual=residual, activation="silu", precision="highest", return_stats=True
        )

    wanted = jax.jit(lambda: REVERSE[name](partial(with_epilogue, plain)))()
    with anywhere():
        got = jax.jit(lambda: REVERSE[name](partial(with_epilogue, fused)))()
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5 * np.abs(theirs).max(), strict=True)


def test_it_is_a_custom_vjp_unless_forward_mode_is_asked_for():
    with pytest.raises(TypeError, match="custom_vjp"):
        FORWARD["jvp"](partial(jaxconv.conv_general_dilated, **CASE.arguments))
