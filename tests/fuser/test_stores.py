"""Copies that the sweep which makes a value writes, and small arithmetic that a call does for itself."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxconv
from tests.fuser.layers import B, W, X, always, assert_close, check, conv, explained, fusing, group_norm, training
from tests.harness import Pick, running_on

LARGE = jax.ShapeDtypeStruct((32, 64, 64, 8), "float32")


def normed(x, w, b):
    return jax.nn.silu(group_norm(conv(x, w), b))


def padded_step(mode):
    widths = [(0, 0), (1, 1), (1, 1), (0, 0)]
    return training(lambda x, w, b: conv(jnp.pad(normed(x, w, b), widths, mode), w, padding="VALID"))


@pytest.mark.parametrize("mode", ["reflect", "wrap", "edge"])
def test_only_the_data_gradient_keeps_its_strips(mode):
    shapes = [(16, 64, 64, 256), (3, 3, 256, 256), (256,)]
    rows = explained(padded_step(mode), *(jax.ShapeDtypeStruct(each, "bfloat16") for each in shapes))
    assert [row.kind for row in rows if "strips" in str(row)] == ["backward_data"]
    assert sum("+padding" in row.layer for row in rows.sweeps) == 1


def test_a_padded_store_on_the_kernels(backend):
    with jax.default_matmul_precision("highest"):
        with jax.default_device(jax.devices("cpu")[0]):
            wanted = jax.jit(padded_step("reflect"))(X, W, B)
        with running_on(backend, Pick()), always("sweep", "strips", "padded_store"):
            assert_close(jax.jit(jaxconv.accelerate(padded_step("reflect")))(X, W, B), wanted, 1e-4)


@pytest.mark.parametrize(
    "parts",
    [lambda y: [y[:, 2:, 1:-1]], lambda y: jnp.split(y, [2], 1), lambda y: [y, y[:, -2:]]],
    ids=["crop", "split", "kept"],
)
def test_slices_are_stored_by_the_sweep(parts):
    def model(x, w, b):
        return [conv(each, w, 2) for each in parts(normed(x, w, b))], parts(normed(x, w, b))

    with always("sweep"):
        assert not explained(model, LARGE, W, B).left
        check(model, X, W, B)


def frozen(x, w, mean, variance, scale):
    factor = lax.rsqrt(variance + 1e-3) * scale
    return jax.nn.relu(conv(x, w) * factor + (1 - mean * factor))


@pytest.mark.parametrize(("batch", "is_folded"), [(8, True), (2**16, False)])
def test_a_brief_pass_folds_the_parameters_of_its_norm(batch, is_folded):
    image = jax.ShapeDtypeStruct((batch, 6, 6, 8), "float32")
    with fusing():
        jaxpr = jax.jit(jaxconv.accelerate(frozen)).trace(image, W, B, B, B).jaxpr
    assert ("rsqrt" not in {each.primitive.name for each in jaxpr.eqns}) == is_folded
    check(frozen, X, W, B, np.abs(B), B)


def test_float64_parameters_are_folded_in_float64():
    def model(x, w, mean, square):
        return jax.nn.relu(conv(x, w) * lax.rsqrt(square - mean * mean).astype(x.dtype))

    with jax.enable_x64():
        check(model, X, W, mean := 1e4 + np.float64(B), mean * mean + 1)
