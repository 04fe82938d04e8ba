"""A symbolic batch runs in chunks of fixed sizes, where no example depends on another."""

import re
import warnings

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxconv
from benchmarks.steps.catalog import STEPS
from jaxconv.fusion.chunks import chunked
from tests import card, covering
from tests.fuser.layers import B, W, always, batch_norm, conv, fusing, group_norm
from tests.harness import Pick, running_on

pytestmark = pytest.mark.filterwarnings("error:jaxconv")
IMAGES = np.random.default_rng(1).standard_normal((19, 6, 6, 8), np.float32)
TABLE = np.random.default_rng(2).standard_normal((5, 8), np.float32)


@pytest.fixture
def small_chunks(monkeypatch):
    """Of 1, 2, 3 and 4 examples."""
    monkeypatch.setattr(chunked, "_LARGEST", 4)
    with always("chunks"):
        yield


def like(x, spec="b, ..."):
    return jax.export.symbolic_args_specs((x,), spec)[0]


def exported(function, *specs, **options):
    return jax.export.export(jax.jit(function), disabled_checks=jaxconv.EXPORT_CHECKS, **options)(*specs)


def batches_of(program):
    """Those of its convolutions, on the CPU."""
    return {*re.findall(r"stablehlo.convolution.*: \(tensor<([\d?]+)x", program.mlir_module())}


def around(between):
    return lambda x: conv(between(jax.nn.relu(conv(x, W) + B)), W)


def after_a_vmap(x):
    layer = eqx.nn.Conv2d(6, 4, 3, key=jax.random.key(0))
    return jax.vmap(layer)(x)


SEPARATE = {
    "group_norm": around(lambda y: group_norm(y, B)),
    "pooling": around(lambda y: nn.max_pool(y, (2, 2)) + nn.avg_pool(y, (2, 2))),
    "nearest": around(lambda y: jax.image.resize(y, (y.shape[0], 12, 12, 8), "nearest")),
    "bilinear": around(lambda y: jax.image.resize(y, (y.shape[0], 12, 12, 8), "bilinear")),
    "reflected": around(lambda y: jnp.pad(y, ((0, 0), (1, 1), (2, 0), (0, 0)), "reflect")),
    "edges": around(lambda y: jnp.pad(y, ((0, 0), (1, 1), (2, 0), (0, 0)), "edge")),
    "stacked": around(lambda y: jnp.tile(jnp.stack(jnp.unstack(y, axis=1)[::-1], 2), (1, 2, 1, 1))),
    "codes": around(lambda y: jnp.asarray(TABLE)[(y @ TABLE.T).argmin(-1)]),
    "rows": around(lambda y: jnp.tanh(y.reshape(-1, 8) @ W[0, 0]).reshape(y.shape)),
    "windows": lambda x: (y := conv(conv(x, W).reshape(-1, 2, 6, 8), W), y.reshape(x.shape).sum(1)),
    "a_count_of_steps": lambda x: lax.scan(lambda c, _: ((conv(c[0], W), c[1] + 1), c[1]), (x, 0), length=2),
    "pieces": around(lambda y: jnp.concatenate(jnp.split(y, 2, -1)[::-1], -1)),
    "attention": around(lambda y: jnp.einsum("bhqk,bhkc->bhqc", jax.nn.softmax(y @ y.swapaxes(2, 3)), y)),
    "the_batch_as_a_number": around(lambda y: y / y.shape[0]),
    "a_number_for_each_example": around(lambda y: y * jnp.arange(y.shape[0]).reshape(-1, 1, 1, 1)),
    "noise": around(lambda y: y + jax.random.normal(jax.random.key(0), y.shape)),
    "embedding": around(lambda y: y + jnp.asarray(TABLE)[jnp.arange(y.shape[0]) % 5][:, None, None]),
    "spectra": lambda x: jnp.fft.irfft(jnp.exp(1j * conv(abs(jnp.fft.rfft(x, 14)), W))),
    "checkpoint": jax.checkpoint(around(jnp.tanh)),
    "mixing_before": lambda x: conv(x - x.mean(0) + x[::-1], W),
    "mixing_after": lambda x: (batch_norm(y := conv(x, W), B), y.argmax(-1), jnp.cumsum(y, 0), y, x),
    "batch_last": lambda x: lax.conv_general_dilated(x, W, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "CHWN")),
    "frames": lambda x: conv(x.reshape(-1, 3, 6, 8), W).reshape(x.shape),
    "vmap": after_a_vmap,
    "own_layers": lambda x: jaxconv.fused_conv(jaxconv.conv_transpose(x, W, (2, 2), "SAME"), W, B, activation="relu"),
    "scan": around(lambda y: lax.scan(lambda y, w: (jnp.tanh(conv(y, w)), y), y, jnp.stack([W, -W]))[1][1]),
    "while_loop": lambda x: lax.while_loop(lambda y: y.max() > 1, lambda y: jnp.tanh(conv(y, W)), x),
}
MIXING = {
    "batch_norm": lambda y: batch_norm(y, B),
    "reversed": lambda y: y[::-1],
    "rolled": lambda y: jnp.roll(y, 1, 0),
    "shifted": lambda y: lax.pad(y, 0.0, [(1, -1, 0), *[(0, 0, 0)] * 3]),
    "first": lambda y: y - y[:1],
    "permuted": lambda y: y[(jnp.arange(y.shape[0]) + 1) % y.shape[0]],
    "window": lambda y: lax.reduce_window(y, -jnp.inf, lax.max, (3, 1, 1, 1), (1,) * 4, "SAME"),
    "running_sum": lambda y: jnp.cumsum(y, 0),
    "reshaped": lambda y: y.reshape(6, -1, 6, 8).swapaxes(0, 1),
    "pairs": lambda y: jnp.einsum("ab,bhwc->ahwc", jnp.einsum("ahwc,bhwc->ab", y, y) / 99, y),
    "padded_by_the_batch": lambda y: lax.pad(y, 0.0, [(0, 0, 0), (y.shape[0], -y.shape[0], 0), (0, 0, 0), (0, 0, 0)]),
    "doubled": lambda y: jnp.concatenate([y, -y]).reshape(-1, 2, 6, 6, 8).sum(1),
    "tiled": lambda y: jnp.tile(y, (2, 1, 1, 1)).reshape(-1, 12, 6, 8),
    "first_rows": lambda y: y.reshape(-1, 3, 6, 8)[: y.shape[0]],
    "rows_first": lambda y: y.swapaxes(0, 1).reshape(-1, 8).reshape(y.shape),
    "differences": lambda y: y[1:] - y[:-1],
    "scanned": lambda y: lax.scan(lambda total, each: (total + each, total), jnp.zeros(y.shape[1:]), y)[1],
    "in_a_scan": lambda y: lax.scan(lambda y, _: (y + y[::-1], None), y, length=2)[0],
    "in_a_call": jax.checkpoint(lambda y: y[::-1]),
    "along_the_batch": lambda y: conv(y.swapaxes(0, 1), W).swapaxes(0, 1),
}


def assert_same(program, function, counts):
    for count in counts:
        got, wanted = program.call(IMAGES[:count]), jax.jit(function)(IMAGES[:count])
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-4, strict=True), got, wanted)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("name", SEPARATE)
def test_separate_examples_run_in_chunks(name):
    with fusing():
        program = exported(jaxconv.accelerate(SEPARATE[name]), like(IMAGES), platforms=["cpu"])
        assert len(batches_of(program)) >= 4
        assert "?" not in batches_of(program)
        assert_same(program, SEPARATE[name], [7])


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("name", MIXING)
def test_mixed_examples_stay_whole(name):
    function = around(MIXING[name])
    with fusing():
        program = exported(jaxconv.accelerate(function), like(IMAGES), platforms=["cpu"])
        assert "?" in batches_of(program)
        assert_same(program, function, [5])


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(
    "meet",
    [
        lambda zero, y: zero + (y - y.max(0)),
        lambda zero, y: jnp.where(y == y.max(0), zero, 1),
        lambda zero, y: (zero + y)[::-1] - y,
    ],
    ids=["difference", "comparison", "afterwards"],
)
def test_what_other_examples_meet_is_computed_once(meet):
    """The examples are equal, so all results are 0. An epilogue would compute y again without its roundings."""

    def function(x):
        return meet(conv(x, jnp.zeros((1, 1, 8, 8), x.dtype)), jnp.tanh(x * 1.37 + 0.11) * 3.3)

    x, rounding = np.repeat(IMAGES[:1], 7, 0).astype(jnp.bfloat16), {"xla_allow_excess_precision": False}
    with fusing(), always("epilogue", "prologue", "sweep"):
        program = exported(jaxconv.accelerate(function), like(x), platforms=["cpu"])
        got, wanted = (np.float32(jax.jit(each, compiler_options=rounding)(x)) for each in (program.call, function))
    assert "?" not in batches_of(program)
    np.testing.assert_array_equal(got, wanted)


@pytest.mark.usefixtures("small_chunks")
def test_a_batch_that_may_be_empty_stays_whole():
    def function(x):
        return conv(x[1:] - x[:-1], W)

    with fusing():
        assert_same(exported(jaxconv.accelerate(function), like(IMAGES), platforms=["cpu"]), function, [5])


@pytest.mark.usefixtures("small_chunks")
def test_a_slice_that_gives_another_axis_the_size_of_the_batch():
    def function(x):
        return lax.slice(conv(x, W), (0, 0, 0, 0), (1, 2, 2, x.shape[0]))

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 6, 6, 8", constraints=["b <= 8"]), IMAGES.dtype)
    with fusing():
        assert_same(exported(jaxconv.accelerate(function), spec, platforms=["cpu"]), function, [7])


def counted(x):
    return lax.fori_loop(1, 3, lambda i, y: jnp.tanh(conv(y, W)) * i, x)


def beyond_float32(x):
    """Only float64 keeps the part of y that is left."""
    y = jaxconv.fused_conv(x.astype("float64"), np.float64(W), np.float64(B), activation="silu")
    return (1e8 * (y - y.astype("float32"))).astype("float32")


IN_64_BITS = {
    "mean": lambda x: conv(x, W).astype("float64").mean(0).astype("float32"),
    "sum": lambda x: conv(x, W).astype("float64").sum(0).astype("float32"),
    "counter": counted,
    "fixed_loop": lambda x: x + counted(jnp.asarray(IMAGES[:1])),
    "layer": beyond_float32,
}


def in_64_bits(name):
    def function(x):
        with jax.enable_x64():
            return IN_64_BITS[name](x)

    return function


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("name", IN_64_BITS)
@pytest.mark.parametrize("hidden", ["batch", "platform"])
def test_a_block_of_64_bits_leaves_an_exports_hidden_arguments_alone(name, hidden):
    function = in_64_bits(name)
    spec, platforms = (like(IMAGES), ["cpu"]) if hidden == "batch" else (IMAGES[:7], ["cpu", "tpu"])
    with fusing():
        program = exported(jaxconv.accelerate(function), spec, platforms=platforms)
        assert "?" not in batches_of(program)
        assert_same(program, function, [7])


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("call", [jax.jit, jax.checkpoint])
@pytest.mark.parametrize("name", ["sum", "counter", "fixed_loop", "layer"])
def test_64_bits_in_an_inner_call_keep_their_width(name, call):
    """A mean there reads the batch as an int64. JAX's check of the rewrite refuses that, so it stays on lax."""

    def function(x):
        return call(in_64_bits(name))(x) + 1

    with fusing():
        assert_same(exported(jaxconv.accelerate(function), like(IMAGES), platforms=["cpu"]), function, [7])


@pytest.mark.parametrize("count", covering.cases(range(1, 20), lambda _, count: count in (1, 5, 13, 19)))
def test_every_batch_is_covered(count, monkeypatch):
    monkeypatch.setattr(chunked, "_LARGEST", 16)
    function = around(jnp.tanh)
    with fusing(), always("chunks"):
        assert_same(exported(jaxconv.accelerate(function), like(IMAGES), platforms=["cpu"]), function, [count])


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(
    "outer", [lambda f: jax.grad(lambda x: f(x).sum()), lambda f: lambda x: jax.vmap(f)(jnp.stack([x, -x]))]
)
def test_transformations_around_it(outer):
    function = around(lambda y: jax.nn.relu(0 * y) + y)  # Only its own rule gives relu no slope at 0.
    with fusing():
        assert_same(
            exported(outer(jaxconv.accelerate(function)), like(IMAGES), platforms=["cpu"]), outer(function), [6]
        )


@pytest.mark.usefixtures("small_chunks")
def test_a_sharded_batch_is_not_cut():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "data")
    function = jax.jit(jaxconv.accelerate(around(jnp.tanh)), in_shardings=jax.NamedSharding(mesh, jax.P("data")))
    with fusing():
        assert batches_of(jax.export.export(function, platforms=["cpu"])(like(IMAGES[:4], "2*b, ..."))) == {"?"}


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("function", [SEPARATE["group_norm"], in_64_bits("layer")], ids=["float32", "float64"])
def test_on_the_kernels(backend, function):
    platform = "cuda" if backend == "gpu" else "cpu"
    with running_on(backend, Pick()), jax.default_matmul_precision("highest"):
        stored = exported(jaxconv.accelerate(function), like(IMAGES), platforms=[platform]).serialize()
        program = jax.export.deserialize(stored)
        assert "stablehlo.convolution" not in program.mlir_module()
        got = [program.call(IMAGES[:count]) for count in (1, 10)]
    with fusing(target=card.target(backend)):
        for each in got:
            np.testing.assert_allclose(each, function(IMAGES[: len(each)]), 1e-4, 1e-4)


def test_a_real_model_takes_chunks_at_the_real_prices():
    step = STEPS["vae_decoder"]()
    function = jaxconv.accelerate(step.function, target="sm_90a")
    with warnings.catch_warnings(action="error"):
        text = exported(function, step.parameters, like(step.inputs[0]), platforms=["cuda"]).mlir_module()
    assert "stablehlo.convolution" not in text
    assert "@jaxconv_forward" in text
