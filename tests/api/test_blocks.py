"""JAX's contexts and ours, in a block that has ended by the time that the fuser or a lowering rule runs."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxconv
from tests.fuser.layers import W, X, conv, explained, fusing
from tests.harness import CHANNELS_LAST
from tests.installed import installed  # noqa: F401
from tests.ops.test_lowering import calls

EYE = np.eye(8, dtype=np.float32)[None, None]
ours = partial(jaxconv.conv_general_dilated, window_strides=(1, 1), padding="SAME", dimension_numbers=CHANNELS_LAST[2])
LAYERS = {
    "lax": conv,
    "function": ours,
    "fused": lambda x, w: jaxconv.fused_conv(x, w, jnp.zeros(8, x.dtype), activation="leaky_relu"),
    "wrapped": lambda x, w: jaxconv.fused_conv(x, jnp.pad(w, [(1, 1), (1, 1), (0, 0), (0, 0)]), padding_mode="wrap"),
    "scanned": lambda x, w: lax.scan(lambda x, _: (abs(conv(x, w)), None), x, length=1)[0],
}


def in_double(layer, x, w):
    """It gives ones, unless anything on the way is float32."""
    with jax.enable_x64(True):
        wide = abs(x).astype("float64")
        return ((layer(wide + 2.0**-30, w.astype("float64")) - wide) * 2.0**30).astype("float32")


def gradient_in_double(layer, x, w):
    with jax.enable_x64(True):
        wide = abs(x).astype("float64")
        (gradient,) = jax.vjp(lambda x: layer(x, w.astype("float64")), wide)[1](wide + 2.0**-30)
        return ((gradient - wide) * 2.0**30).astype("float32")


FORMS = {
    "jit": lambda layer, wrap: jax.jit(wrap(partial(in_double, layer))),
    "eager": lambda layer, wrap: wrap(partial(in_double, layer)),
    "gradient": lambda layer, wrap: jax.jit(wrap(partial(gradient_in_double, layer))),
    "vmap_outside": lambda layer, wrap: jax.vmap(
        jax.jit(wrap(lambda x, w: in_double(layer, x[None], w)[0])), (0, None)
    ),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", LAYERS)
def test_float64_in_a_block(anywhere, name, form):
    with jaxconv.options(target="sm_90a"), anywhere():
        for wrap in (jaxconv.accelerate, lambda function: function)[: 2 - (name in ("lax", "scanned"))]:
            np.testing.assert_allclose(FORMS[form](LAYERS[name], wrap)(X[:2], EYE), 1, atol=1e-3)


@pytest.mark.parametrize("wrap", [jaxconv.accelerate, lambda function: function])
@pytest.mark.parametrize("name", ["lax", "function", "fused"])
def test_a_gradient_that_is_taken_around_such_a_block(name, wrap):
    def gradients(layer, wrap):
        return jax.jit(jax.grad(wrap(lambda x, w: in_double(layer, x, w).sum()), (0, 1)))(X[:2] + 9, EYE)

    with fusing():
        got, wanted = gradients(LAYERS[name], wrap), gradients(conv, lambda function: function)
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-6, strict=True), got, wanted)


@pytest.mark.usefixtures("installed")
def test_install_gives_a_float64_kernel_float64_buffers():
    text = jax.jit(partial(in_double, conv)).trace(X, EYE).lower(lowering_platforms=("cuda",)).as_text()
    assert calls(text) == ["jaxconv_forward"]
    (signature,) = (line.rpartition(" : ")[2] for line in text.splitlines() if "@jaxconv_forward" in line)
    assert "f32" not in signature


@pytest.mark.parametrize("jit", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_debug_nans_names_the_operation(jit):
    with jax.debug_nans(True), fusing(), pytest.raises(FloatingPointError, match="log"):
        jit(jaxconv.accelerate(lambda x, w: jnp.log(-conv(x, w))))(np.ones((1, 8, 8, 8), np.float32), EYE)


WRAPPERS = {
    "plain": lambda layer: layer,
    "jit": jax.jit,
    "scan": lambda layer: lambda x, w: lax.scan(lambda x, _: (layer(x, w), None), x, length=2)[0],
}


@pytest.mark.parametrize("inner", [False, True])
@pytest.mark.parametrize("name", WRAPPERS)
def test_options_apply_to_the_convolutions_of_their_block(name, inner):
    def model(x, w):
        with jaxconv.options(fuse=inner):
            y = WRAPPERS[name](lambda x, w: jax.nn.relu(conv(x, w)))(x, w)
        return jax.nn.relu(conv(y, w))

    rows = explained(model, X, W, fuse=not inner)
    assert ["+" in row.layer for row in rows] == [inner, not inner]
    assert not any("options" in row.source for row in rows)


def test_options_reach_the_gradients_of_their_block():
    def loss(w, x):
        with jaxconv.options(target="sm_80"):
            y = conv(x, w)
        return jnp.square(conv(y, w[:1, :1])).sum()

    rows = explained(
        jax.grad(loss, (0, 1)), *(jax.ShapeDtypeStruct(s, "bfloat16") for s in ((3, 3, 256, 256), (8, 32, 32, 256)))
    )
    assert [row.family in ("im2col", "halo") for row in rows] == ["taps 1x1" in row.layer for row in rows]
    assert len(rows) == 6
