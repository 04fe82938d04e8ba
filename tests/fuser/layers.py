"""Small layers in plain JAX, and ways to look at what the fuser makes of them."""

from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxconv
from jaxconv.api import options
from jaxconv.costs import Decision

_normal = np.random.default_rng(0).standard_normal
X = _normal((8, 6, 6, 8), np.float32)
W = _normal((3, 3, 8, 8), np.float32) / 8
B = _normal(8, np.float32)


def conv(x, w, stride=1, padding="SAME"):
    return lax.conv_general_dilated(x, w, (stride, stride), padding, dimension_numbers=("NHWC", "HWIO", "NHWC"))


def batch_norm(y, scale):
    wide = y.astype("float32")
    return ((wide - wide.mean((0, 1, 2))) * lax.rsqrt(wide.var((0, 1, 2)) + 1e-5) * scale).astype(y.dtype)


def group_norm(y, scale):
    groups = jax.nn.standardize(y.reshape(*y.shape[:-1], 2, -1).astype("float32"), (1, 2, 4))
    return (groups.reshape(y.shape) * scale).astype(y.dtype)


def block(x, w, b, norm=batch_norm, activation=jax.nn.relu):
    return activation(conv(activation(norm(conv(x, w), b)), w.swapaxes(0, 1)) + b.astype(x.dtype) + x)


def training(model):
    return jax.value_and_grad(lambda x, w, b: jnp.square(model(x, w, b).astype("float32")).mean(), (0, 1, 2))


@contextmanager
def fusing(**options):
    """On the CPU, where JAX evaluates each epilogue's record."""
    with jax.default_device(jax.devices("cpu")[0]), jaxconv.options(**{"target": "sm_90a", **options}):
        yield


def always(*names):
    """Takes these decisions whatever their price. At a test's size, launches outweigh bytes."""
    return options.changed(always=options.current().always | {Decision[name.upper()] for name in names})


def never(*names):
    return options.changed(never=options.current().never | {Decision[name.upper()] for name in names})


def fixture_taking(*names, autouse=False):
    """A fixture named `any_price`, under which these decisions are always taken."""

    @pytest.fixture(name="any_price", autouse=autouse)
    def any_price():
        with always(*names):
            yield

    return any_price


def explained(function, *arguments, **options):
    with fusing(**options):
        return jaxconv.explain(jaxconv.accelerate(function), *arguments)


def absorbed(function, *arguments, **options):
    """What the epilogue of each forward and backward-data pass does."""
    rows = (row for row in explained(function, *arguments, **options) if row.kind != "backward_weight")
    return [row.layer.partition(" +")[2].split(" +") if " +" in row.layer else [] for row in rows]


def assert_close(got, wanted, tolerance=2e-5):
    for ours, theirs in zip(*map(jax.tree.leaves, (got, wanted)), strict=True):
        assert (ours.shape, ours.dtype, ours.weak_type) == (theirs.shape, theirs.dtype, theirs.weak_type)
        ours, theirs = np.float64(ours), np.float64(theirs)
        assert np.isfinite(theirs).all()
        np.testing.assert_allclose(ours, theirs, 0, tolerance * max(1, np.abs(theirs).max()))


def check(function, *arguments, tolerance=2e-5):
    with fusing():
        assert_close(jax.jit(jaxconv.accelerate(function))(*arguments), jax.jit(function)(*arguments), tolerance)
