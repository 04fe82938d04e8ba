"""Passes whose pixels or channels are sharded: their values on four CPU devices, and what XLA makes of them on CUDA."""

import re
from functools import partial
from itertools import product
from math import prod

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType

import jaxconv
from benchmarks import absent
from jaxconv.fusion.read.readings import Reading
from jaxconv.ops import lowering, sweep
from jaxconv.ops.division import Division
from tests import covering
from tests.fuser.graphs import FORMS, Program, form_of
from tests.fuser.layers import always, assert_close
from tests.harness import Expectation, Pick, draw, layer, passes, running_on
from tests.ops.sharded import elements
from tests.plugin import needs_plugin

P = jax.P
ROWS, TILES, CHANNELS = P(None, ("a", "b")), P(None, "a", "b"), P(None, None, None, ("a", "b"))
TRANSPOSED = {"lhs_dilation": (2, 2), "padding": ((2, 1), (2, 1))}

# A layer, and the specs of x, w and y.
LAYERS = {
    "rows": (layer(1, (16, 8), 8, 16, (3, 3)), ROWS, P(), ROWS),
    "tiles": (layer(1, (12, 8), 8, 8, (3, 5)), TILES, P(), TILES),
    "batch_and_columns": (layer(2, (5, 16), 8, 8, (3, 3)), P("a", None, "b"), P(), P("a", None, "b")),
    "strided": (layer(1, (32, 8), 8, 8, (3, 3), window_strides=(2, 2)), ROWS, P(), ROWS),
    "patches": (layer(1, (32, 8), 3, 8, (2, 2), window_strides=(4, 2)), ROWS, P(), ROWS),
    "dilated": (layer(1, (32, 8), 8, 8, (3, 3), rhs_dilation=(2, 3)), ROWS, P(), ROWS),
    "halo_over_two_slabs": (layer(1, (16, 8), 8, 8, (3, 1), rhs_dilation=(6, 1)), ROWS, P(), ROWS),
    "transposed": (layer(1, (16, 4), 8, 8, (3, 3), **TRANSPOSED), ROWS, P(), ROWS),
    "valid": (layer(1, (32, 8), 8, 8, (5, 3), padding="VALID"), ROWS, P(), ROWS),
    "causal": (layer(1, (64,), 8, 8, (4,), padding=((3, 0),)), ROWS, P(), ROWS),
    "volume": (layer(1, (8, 4, 4), 8, 8, (3, 3, 3)), ROWS, P(), ROWS),
    "features": (layer(2, (6, 5), 8, 32, (3, 3)), P(), CHANNELS, CHANNELS),
    "transposed_features": (layer(2, (6, 5), 8, 32, (3, 3), **TRANSPOSED), P(), CHANNELS, CHANNELS),
    "channels": (layer(2, (6, 5), 32, 8, (3, 3)), CHANNELS, P(None, None, ("a", "b")), P()),
    "depthwise": (layer(2, (6, 5), 32, 32, (3, 3), 32), CHANNELS, CHANNELS, CHANNELS),
    "groups": (layer(2, (6, 5), 32, 64, (3, 3), 4), CHANNELS, P(), CHANNELS),
    "rows_and_features": (
        layer(1, (16, 8), 8, 16, (3, 3)),
        *(P(None, "a"), P(None, None, None, "b"), P(None, "a", None, "b")),
    ),
}
WAYS_IN = {
    "function": lambda case, spec: passes(case, partial(jaxconv.conv_general_dilated, out_sharding=spec)),
    "accelerate": lambda case, spec: jaxconv.accelerate(
        passes(case, partial(lax.conv_general_dilated, out_sharding=spec))
    ),
}
CASES = [*product(LAYERS, WAYS_IN)]


def mesh_of(devices, axis_type=AxisType.Explicit, first=2):
    return jax.sharding.Mesh(np.reshape(devices, (first, -1)), ("a", "b"), axis_types=(axis_type,) * 2)


def abstract(mesh, spec, like):
    return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=jax.NamedSharding(mesh, spec))


def compiled_for_cuda(function, *shapes, **options):
    with jaxconv.options(target="sm_90a", **options):
        return jax.jit(function).lower(*shapes).compile({"xla_gpu_autotune_level": 0})


def moved(text, operation):
    """The elements in each result of such a collective."""
    found = re.findall(rf"(?m)^[^=]*= ([^=]*?) {operation}(?:-done)?\(", re.sub(r"/\*.*?\*/", "", text))
    return [elements(shape) for each in found for shape in re.findall(r"\[([\d,]*)\]", each)]


@pytest.mark.emulated
@pytest.mark.parametrize(("name", "way"), covering.every(5, CASES))
def test_on_the_kernels(name, way):
    (case, *specs), mesh, pick = LAYERS[name], mesh_of(jax.devices("cpu")), Pick()
    inputs = draw(case, "bfloat16", integers=True)
    with jax.set_mesh(mesh), running_on("emulated", pick):
        results = jax.jit(WAYS_IN[way](case, specs[2]))(*map(jax.device_put, inputs, specs))
    Expectation(case, inputs).check(results)
    whole = prod(case.lhs_shape) * prod(case.rhs_shape) * prod(case.out_shape)
    assert all(each.instances * prod(map(each.elements, "xwy")) <= whole / 4 for each in pick.offered)


@needs_plugin
@pytest.mark.parametrize(("name", "way"), covering.every(3, CASES))
def test_no_image_is_gathered(name, way):
    (case, *specs), mesh = LAYERS[name], mesh_of(absent.devices(4))
    x, w, y = map(partial(abstract, mesh), specs, draw(case, "bfloat16", integers=True))
    text = compiled_for_cuda(WAYS_IN[way](case, y.sharding), x, w, y, strict=True).as_text()
    assert text.count('custom_call_target="jaxconv_') == 3
    assert not moved(text, "all-to-all")
    assert set(moved(text, "all-gather")) <= {w.size}
    assert all(size <= max(x.size, y.size) / 4 for size in moved(text, "collective-permute"))


@pytest.fixture
def divided(monkeypatch):
    """Cuts every pass at random, with no mesh, and gives each shard's pass to lax."""

    def on_lax(gpu, devices, kind, convolution, out_dtype, *operands):
        return lowering.on_lax(kind, convolution, out_dtype, devices, *operands)

    def on_xla(job, plan, gpu, x, *operands, spent):
        return sweep.Sweeping(job.finish, x.ndim - len(job.result_shape), None).on_xla(x, *operands)

    def divide(seed):
        *pixels, groups, channels, features = map(int, np.random.default_rng(seed).choice([1, 2, 2, 3, 4], 6))
        division = property(lambda own: Division(tuple(pixels[: len(own.call.padding)]), groups, channels, features))
        monkeypatch.setattr(Reading, "division", division)
        monkeypatch.setattr(lowering, "_on_kernels", on_lax)
        monkeypatch.setattr(sweep, "call_sweep", on_xla)
        return running_on("emulated", Pick())

    return divide


@pytest.mark.emulated
@pytest.mark.parametrize("seed", covering.every(25, range(300)))
def test_any_geometry(seed, divided):
    random = np.random.default_rng(seed)
    size, taps, stride, dilation, spread = map(int, random.integers(1, [20, 6, 4, 4, 3]))
    low, high = map(int, random.integers(-min(2, size // 3), 8, 2))
    high += max(0, (taps - 1) * dilation - (size - 1) * spread - low - high)
    steps = {"window_strides": (stride,), "rhs_dilation": (dilation,), "lhs_dilation": (spread,)}
    case = layer(2, (size,), 12, 12, (taps,), (1, 6)[seed % 2], padding=((low, high),), **steps)
    inputs = draw(case, "float32", integers=True)
    with divided(seed):
        Expectation(case, inputs).check(jax.jit(passes(case))(*inputs))


@pytest.mark.emulated
@pytest.mark.parametrize("seed", covering.cases(range(7000, 7200), lambda index, _: index < 3))
def test_fused_sums_cover_all_shards(seed, divided):
    with jax.enable_x64(), divided(seed), always("pieces", "strips", "epilogue", "sweep", "prologue"):
        program, form = Program(seed), FORMS[form_of(seed)]
        got, wanted = (jax.jit(form(program, wrap))(*program.arguments()) for wrap in (jaxconv.accelerate, lambda f: f))
    assert_close(got, wanted, 1e-10)


@pytest.mark.emulated
@pytest.mark.parametrize("out", ["int8", "int32", "float32"])
def test_int8_is_narrowed_after_its_shards_are_added(out):
    case, *specs = LAYERS["channels"]
    x, w, _ = draw(case, "int8", integers=True)
    convolve = partial(jaxconv.conv_general_dilated, **case.arguments, preferred_element_type=out, out_sharding=P())
    with jax.set_mesh(mesh_of(jax.devices("cpu"))), running_on("emulated", Pick()):
        got = jax.jit(convolve)(*map(jax.device_put, (x, w), specs))
    wanted = lax.conv_general_dilated(np.float32(x), np.float32(w), **case.arguments)
    assert abs(wanted).max() > 128
    np.testing.assert_array_equal(got, wanted.clip(-128, 127) if out == "int8" else wanted)


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("name", "mode"), covering.every(3, product(["rows", "features", "channels", "depthwise"], ["zeros", "wrap"]))
)
def test_fused_conv(name, mode):
    (case, *specs), mesh = LAYERS[name], mesh_of(jax.devices("cpu"))
    x, w, y = draw(case, "float32", integers=True)

    def step(x, w, bias, y, **given):
        settings = {"groups": case.group_counts[0], "activation": "relu", "padding_mode": mode, "precision": "highest"}
        fused = partial(jaxconv.fused_conv, residual=y, return_stats=True, **settings, **given)
        results, pull_back = jax.vjp(fused, x, w, bias)
        return results, pull_back((y, *results[1:]))

    with jax.default_device(jax.devices("cpu")[0]):
        wanted = jax.jit(step)(x, w, w[0, 0, 0], y)
    with jax.set_mesh(mesh), running_on("emulated", Pick()):
        sharded = partial(step, out_sharding=specs[2] if name in ("features", "channels") else None)
        got = jax.jit(sharded)(*map(jax.device_put, (x, w, w[0, 0, 0], y), (*specs[:2], P(), specs[2])))
    assert_close(got, wanted)
    assert got[0][0].sharding.is_equivalent_to(jax.NamedSharding(mesh, specs[2]), 4)


def unet(parameters, x):
    """Three levels in 3-D, with instance norms."""
    filters, numbers = iter(parameters), ("NDHWC", "DHWIO", "NDHWC")

    def block(x, stride=1):
        y = lax.conv_general_dilated(x, next(filters), (stride,) * 3, "SAME", dimension_numbers=numbers)
        return jax.nn.leaky_relu(jax.nn.standardize(y.astype(jnp.float32), (1, 2, 3)).astype(x.dtype))

    skips = [block(block(x))]
    for _ in range(2):
        skips.append(block(block(skips[-1], 2)))
    x = skips.pop()
    for skip in reversed(skips):
        up = lax.conv_transpose(x, next(filters), (2, 2, 2), "SAME", dimension_numbers=numbers)
        x = block(jnp.concatenate([up, skip], -1))
    return jnp.square(x.astype(jnp.float32) - 1).mean()


def unet_filters(width):
    """The taps, and the channels and the features as multiples of the width."""
    sizes = [(3, 1, 1), (3, 1, 2), (3, 2, 2), (3, 2, 4), (3, 4, 4), (2, 4, 2), (3, 4, 2), (2, 2, 1), (3, 2, 1)]
    return [(3, 3, 3, 1, width), *((taps,) * 3 + (width * c, width * f) for taps, c, f in sizes)]


@needs_plugin
@pytest.mark.parametrize(
    ("count", "axis_type"), covering.cases(product([4, 64], [AxisType.Explicit, AxisType.Auto]), lambda i, _: i < 2)
)
def test_a_unet_takes_no_more_memory_than_on_lax(count, axis_type):
    mesh, step = mesh_of(absent.devices(count), axis_type, 1 if count == 4 else 8), jax.value_and_grad(unet)
    parameters = [abstract(mesh, P(), jax.ShapeDtypeStruct(shape, jnp.bfloat16)) for shape in unet_filters(32)]
    x = abstract(mesh, ROWS if count == 4 else TILES, jax.ShapeDtypeStruct((1, 128, 512, 64, 1), jnp.bfloat16))
    ours, theirs = (compiled_for_cuda(each, parameters, x) for each in (jaxconv.accelerate(step), step))
    assert ours.memory_analysis().peak_memory_in_bytes <= 1.2 * theirs.memory_analysis().peak_memory_in_bytes
    is_on_lax = re.search(r"__cudnn| convolution\(", text := ours.as_text())  # From JAX 0.12.2 on, it is in a fusion.
    assert bool(is_on_lax) == (axis_type is AxisType.Auto and count == 4)
    if axis_type is AxisType.Explicit or count == 4:
        assert not moved(text, "all-gather") + moved(text, "all-to-all")
        assert sum(moved(text, "collective-permute")) <= 1.2 * sum(moved(theirs.as_text(), "collective-permute"))


@pytest.mark.emulated
@pytest.mark.exhaustive
def test_a_fused_unet_on_slabs():
    random, step = np.random.default_rng(0), jax.value_and_grad(unet)
    *parameters, x = (random.standard_normal(shape, np.float32) for shape in (*unet_filters(4), (2, 16, 4, 4, 1)))
    with jax.set_mesh(mesh_of(jax.devices("cpu"))), jax.default_matmul_precision("highest"):
        arguments = jax.device_put(parameters, P()), jax.device_put(x, ROWS)
        with running_on("emulated", Pick()):
            got = jax.jit(jaxconv.accelerate(step))(*arguments)
        assert_close(got, jax.jit(step)(*arguments))


@pytest.mark.parametrize("batch", [1, 6, 8])
def test_on_one_auto_axis_a_small_batch_is_left_to_lax(batch):
    case, mesh = layer(batch, (16, 8), 8, 16, (3, 3)), mesh_of(jax.devices("cpu"), AxisType.Auto, 1)
    shapes = [*map(partial(abstract, mesh), (ROWS, P(), ROWS), draw(case, "bfloat16", integers=True))]
    for strict, way in product([False, True], WAYS_IN.values()):
        with jaxconv.options(target="sm_90a", strict=strict):
            rows = jaxconv.explain(function := way(case, None), *shapes)
            text = jax.jit(function).trace(*shapes).lower(lowering_platforms=("cuda",)).as_text()
        is_left = batch != 8 and not strict
        assert [f"a batch of {batch} does not divide among 4 devices" in row.reason for row in rows] == [is_left] * 3
        assert text.count("custom_call @jaxconv_") == 3 * (not is_left)


# XLA's own convolution gives wrong values for the first three.
ON_AUTO_AXES = {
    "rows_on_one_axis": (LAYERS["rows"][0], P(None, "a"), P(), P(None, "a")),
    "rows_and_features": LAYERS["rows_and_features"],
    "depthwise_batch_on_one_axis": (LAYERS["depthwise"][0], P("a"), P(), P("a")),
    **{name: LAYERS[name] for name in ("rows", "tiles", "strided", "transposed", "volume")},
    "batch_and_rows": (layer(2, (16, 5), 8, 8, (3, 3)), P("a", "b"), P(), P("a", "b")),
}


@pytest.mark.emulated
@pytest.mark.parametrize("name", covering.every(4, ON_AUTO_AXES))
def test_on_several_auto_axes_it_stays_on_the_kernels(name):
    (case, *specs), mesh = ON_AUTO_AXES[name], mesh_of(jax.devices("cpu"), AxisType.Auto)
    inputs = draw(case, "bfloat16", integers=True)
    with jax.set_mesh(mesh), running_on("emulated", Pick()), jaxconv.options(strict=False):
        compiled = jax.jit(passes(case)).lower(*(placed := [*map(jax.device_put, inputs, specs)])).compile()
    Expectation(case, inputs).check(compiled(*placed))
    assert name == "rows_and_features" or not moved(compiled.as_text(), "all-gather")


@pytest.mark.emulated
@pytest.mark.parametrize("name", covering.every(3, ["batch_and_columns", "transposed", "features", "depthwise"]))
def test_the_functions_for_gradients(name):
    (case, *specs), mesh = LAYERS[name], mesh_of(jax.devices("cpu"))
    inputs = draw(case, "bfloat16", integers=True)
    with jax.set_mesh(mesh), running_on("emulated", Pick()):
        x, w, y = map(jax.device_put, inputs, specs)
        results = {
            "backward_data": jaxconv.conv_backward_data(y, w, x.shape, **case.arguments),
            "backward_weight": jaxconv.conv_backward_weight(x, y, w.shape, **case.arguments),
        }
    Expectation(case, inputs).check(results)
    assert results["backward_data"].sharding.is_equivalent_to(x.sharding, 4)


@pytest.mark.parametrize(
    ("name", "words"),
    [("tiles", "pixels in 2x2 slabs"), ("features", "features in 4 shards"), ("groups", "groups in 4")],
)
def test_explain_says_how_a_pass_is_divided(name, words):
    (case, *specs), mesh = LAYERS[name], mesh_of(jax.devices("cpu"))
    x, w, y = map(partial(abstract, mesh), specs, draw(case, "bfloat16", integers=True))
    for way in WAYS_IN.values():
        assert [words in row.tile for row in jaxconv.explain(way(case, y.sharding), x, w, y)] == [True] * 3
