"""XLA may give a custom call parts of larger buffers. Ours must get buffers that are aligned, and apart."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxconv
from benchmarks import absent
from jaxconv.ops import custom_call
from jaxconv.runtime import attribute
from tests import emulator, plugin
from tests.harness import layer, poison_launch

CASE = layer(2, (8, 8), 64, 64, (3, 3))
LAX = partial(lax.conv_general_dilated, **CASE.arguments)


def fused(x, w):
    return jaxconv.fused_conv(x, w, residual=x, activation="relu")


def programs(convolve, fuse):
    """Each takes a stack of three images, which it may update, and a filter."""

    def through_a_ref(b, w):
        ref = jax.new_ref(b)
        ref[1] = convolve(ref[1], w)
        return ref[...]

    def weight_gradient(b, w):
        """It overwrites the start of its own operand."""
        flat = b.reshape(-1, *w.shape[-2:])
        x = flat[: len(flat) // 3].reshape(b.shape[1:])
        gradient = jax.vjp(partial(convolve, x), w[:1, :1])[1](x)[0]
        return lax.dynamic_update_slice(flat, gradient[0], (0, 0, 0)).reshape(b.shape)

    def odd_operand(b, w):
        return convolve(b.ravel()[3 : 3 + b[0].size].reshape(b.shape[1:]), w)

    def loop(b, w):
        return lax.fori_loop(0, 3, lambda i, b: lax.dynamic_update_index_in_dim(b, convolve(b[i], w), i, 0), b)

    return {
        "forward": lambda b, w: b.at[1].set(convolve(b[1], w)),
        "backward_data": lambda b, w: b.at[1].set(jax.vjp(lambda x: convolve(x, w), b[0])[1](b[1])[0]),
        "backward_weight": weight_gradient,
        "fused": lambda b, w: b.at[1].set(fuse(b[1], w)),
        "shifted": lambda b, w: b.at[1:].set(jax.vmap(convolve, (0, None))(b[:2], w)),
        "loop": loop,
        "ref": through_a_ref,
        "odd_operand": odd_operand,
        "odd_result": lambda b, w: lax.dynamic_update_slice(b.ravel(), convolve(-b[0], w).ravel(), (3,)),
    }


ON_LAX = programs(LAX, lambda x, w: jax.nn.relu(LAX(x, w) + x))
OURS = programs(partial(jaxconv.conv_general_dilated, **CASE.arguments), fused)
OURS |= {"accelerate": jaxconv.accelerate(ON_LAX["forward"])}
ON_LAX |= {"accelerate": ON_LAX["forward"]}
SHAPES = jax.ShapeDtypeStruct((3, *CASE.lhs_shape), "bfloat16"), jax.ShapeDtypeStruct(CASE.rhs_shape, "bfloat16")


def gets_slices(function):
    """Whether our call is in a fusion, which is how XLA gives it slices."""
    text = absent.compiled(function, *SHAPES, donate_argnums=0).as_text()
    (name,) = (each.split()[0] for each in text.split("\n\n") if 'custom_call_target="jaxconv_' in each)
    return bool(re.search(rf" fusion\(.*calls={re.escape(name)},", text))


@plugin.needs_plugin
@pytest.mark.filterwarnings("ignore:Some donated buffers")
@pytest.mark.parametrize("name", OURS)
def test_the_plugin_gives_our_calls_whole_buffers(name):
    assert not gets_slices(OURS[name])


@plugin.needs_plugin
@pytest.mark.skipif(jax.__version_info__ < (0, 11, 1), reason="an older XLA gives no call slices")
@pytest.mark.filterwarnings("ignore:Some donated buffers")
@pytest.mark.parametrize("name", ["forward", "loop", "odd_operand", "odd_result"])
def test_without_our_barriers_it_would_not(name, monkeypatch):
    monkeypatch.setattr(custom_call, "_whole", lambda array: array)
    assert gets_slices(lambda b, w: OURS[name](b, w))


@plugin.needs_plugin
def test_keeping_buffers_apart_copies_nothing():
    convolve = partial(jaxconv.conv_general_dilated, **CASE.arguments)
    x, w = jax.ShapeDtypeStruct(CASE.lhs_shape, "bfloat16"), SHAPES[1]
    program = absent.compiled(lambda x, w: fused(convolve(x, w), w), x, w, donate_argnums=0)
    assert not re.search(r"^ *(ROOT )?%\S+ = \S+ (copy|fusion)\(", program.as_text(), re.MULTILINE)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Some donated buffers")
@pytest.mark.parametrize("name", OURS)
def test_updates_in_place_equal_laxs(name):
    """The images are large enough for some tiles to be stored before others are loaded."""
    random = np.random.default_rng(0)
    b, w = (np.float32(random.integers(-1, 2, shape)) for shape in ((3, 8, 64, 64, 256), (3, 3, 256, 256)))
    with jaxconv.options(strict=True):
        got = jax.jit(OURS[name], donate_argnums=0)(jnp.asarray(b), w)
    np.testing.assert_array_equal(got, jax.jit(ON_LAX[name])(b, w))


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Some donated buffers")
@pytest.mark.parametrize(("name", "message"), [("forward", "overlaps operand 0"), ("odd_operand", "not aligned")])
def test_a_program_that_was_lowered_without_barriers_gets_an_error(name, message, monkeypatch):
    monkeypatch.setattr(custom_call, "_whole", lambda array: array)
    with pytest.raises(Exception, match=f"{message}.*export it again"):
        jax.jit(lambda b, w: OURS[name](b, w), donate_argnums=0)(*map(jnp.zeros_like, SHAPES)).block_until_ready()


@pytest.mark.emulated
def test_the_handler_refuses_a_result_that_is_an_operand():
    emulator.register()
    x = jax.device_put(np.zeros(64, np.float32), jax.devices("cpu")[0])
    call = jax.ffi.ffi_call("jaxconv_forward", jax.ShapeDtypeStruct(x.shape, x.dtype), input_output_aliases={1: 0})
    with pytest.raises(Exception, match="result 0 overlaps operand 1, which would give wrong values"):
        call(x, x + 1, plan=attribute.encode((poison_launch(1),), 90)).block_until_ready()
