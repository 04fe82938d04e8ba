"""Sharded programs on four CPU devices, through the emulator, and their partitioning on the CUDA plugin."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import jaxconv
from tests import covering
from tests.harness import Expectation, Pick, draw, layer, passes, running_on
from tests.ops import distributed, sharded
from tests.ops.sharded import BIAS, CASE, MODELS, MODES, WITH_STATISTICS, W, X, Y

P = jax.P


def on_four_devices(name, mode):
    mesh, function, shardings = sharded.sharded_step(name, mode, jax.devices("cpu"))
    arguments = jax.device_put([X, W, BIAS, Y], shardings)
    with jax.set_mesh(mesh):
        compiled = function.lower(*arguments).compile()
    return compiled(*arguments), compiled.as_text()


@pytest.mark.parametrize("given", [{}, {"activation": "relu"}, {"activation": "gelu", "return_stats": True}])
def test_a_shared_filter_under_a_vmap_with_an_spmd_axis(given):
    def layer(x, w):
        return jax.tree.leaves(jaxconv.fused_conv(x, w, **given))[0]

    def gradients(function):
        return jax.jit(jax.grad(lambda *operands: (function(*operands) ** 2).sum(), (0, 1)))(np.stack([X, -X]), W)

    mesh = jax.make_mesh((2, 2), ("a", "b"), (AxisType.Auto,) * 2, devices=jax.devices("cpu"))
    shards = jax.shard_map(layer, mesh=mesh, in_specs=(P("a"), P()), out_specs=P("a"))
    with jax.default_device(jax.devices("cpu")[0]):
        got, wanted = gradients(jax.vmap(shards, (0, None), spmd_axis_name="b")), gradients(jax.vmap(layer, (0, None)))
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-2), got, wanted)


def per_shard(name, x, w, bias, y):
    """In shard_map each shard has its own statistics, as with jnp.mean."""
    x, y = (each.reshape(4, -1, *each.shape[1:]) for each in (x, y))
    return jax.vmap(MODELS[name], (0, None, None, 0))(x, w, bias, y).reshape(Y.shape)


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("name", "mode"), covering.cases(product(MODELS, MODES), lambda i, _: i in (0, 13, 17, 21, 25))
)
def test_a_sharded_batch(name, mode):
    with jax.default_device(jax.devices("cpu")[0]):
        model = partial(per_shard, name) if name in WITH_STATISTICS and mode == "shard_map" else MODELS[name]
        wanted = jax.jit(partial(sharded.step, model))(X, W, BIAS, Y)
        on_lax, _ = on_four_devices(name, mode)
    with running_on("emulated", Pick()):
        emulated, text = on_four_devices(name, mode)
    for results in (on_lax, emulated):
        for got, want in zip(results, wanted, strict=True):
            np.testing.assert_allclose(got, want, 0, 1e-5 * np.abs(want).max() * (name in WITH_STATISTICS), strict=True)
    assert emulated[0].sharding.spec[0] == emulated[1].sharding.spec[0] == "data"
    sharded.check_collectives(name, text)


@pytest.mark.emulated
def test_per_example_gradients_of_a_filter_that_is_on_no_mesh():
    each = jax.vmap(jax.grad(lambda w, x: sharded.fuse(x[None], w, BIAS).sum()), (None, 0))
    with jax.default_device(jax.devices("cpu")[0]):
        wanted = each(W, X)
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Explicit,), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh), running_on("emulated", Pick()):
        compiled = jax.jit(partial(each, W)).lower(x := jax.device_put(X, P("data"))).compile()
    np.testing.assert_array_equal(compiled(x), wanted)
    assert "all-" not in compiled.as_text()


@pytest.mark.gpu
def test_the_cuda_plugin_partitions_the_calls():
    done = subprocess.run([sys.executable, "-m", sharded.__name__], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr[-3000:]
    assert len(done.stdout.splitlines()) == len(MODELS) * len(MODES)


OTHER_SPECS = {
    "fsdp": (P(("a", "b")), P(None, None, None, ("a", "b")), P(("a", "b"))),
    "data_and_model": (P("a"), P(None, None, None, "b"), P("a", None, None, "b")),
    "channels": (P(None, None, None, "a"), P(None, None, "a"), P("b")),
    "space": (P("b", "a"), P(), P(None, "a")),
    "replicated": (P(), P(), P()),
}


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("name", "axis_type"), covering.every(7, product(OTHER_SPECS, [AxisType.Auto, AxisType.Explicit]))
)
def test_other_shardings(name, axis_type):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (axis_type,) * 2, devices=jax.devices("cpu"))
    specs, is_explicit = OTHER_SPECS[name], axis_type is AxisType.Explicit
    inputs = jax.device_put([X, W, Y], [NamedSharding(mesh, spec) for spec in specs])
    convolve = partial(jaxconv.conv_general_dilated, out_sharding=specs[2] if is_explicit else None)
    with jax.set_mesh(mesh), running_on("emulated", Pick()):
        results = jax.jit(passes(CASE, convolve))(*inputs)
        y, mean, variance = jax.jit(partial(sharded.fuse, return_stats=True))(*inputs[:2], BIAS, residual=inputs[2])
    expectation = Expectation(CASE, (X, W, Y))
    expectation.check(results)
    wanted = np.maximum(expectation.values[0] + BIAS + Y, 0)
    np.testing.assert_array_equal(y, wanted)
    np.testing.assert_allclose([mean, variance], [wanted.mean((0, 1, 2)), wanted.var((0, 1, 2))], 1e-6)
    if is_explicit:
        for kind, result in results.items():
            assert result.sharding.is_equivalent_to(inputs["xwy".index(kind.result)].sharding, 4)


@pytest.mark.emulated
@pytest.mark.parametrize("batch", covering.every(3, [6, 7, 16]))
def test_the_shards_of_a_gradient_are_added_before_rounding(batch):
    """Its sums pass 256, where bfloat16 starts to round integers. Some batches do not divide among the devices."""
    case = layer(batch, (400,), 3, 4, (2,))
    inputs = [abs(each) for each in draw(case, "bfloat16", integers=True)]
    mesh = jax.make_mesh((2, 2), ("a", "b"), (AxisType.Auto,) * 2, devices=jax.devices("cpu"))
    spec = {6: P("a"), 7: P(), 16: P(("a", "b"))}[batch]
    with running_on("emulated", Pick()):
        results = jax.jit(passes(case))(*jax.device_put(inputs, [NamedSharding(mesh, s) for s in (spec, P(), spec)]))
    Expectation(case, inputs).check(results)


@pytest.mark.emulated
def test_a_step_across_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as free:
        command = [sys.executable, "-m", distributed.__name__, f"127.0.0.1:{free.getsockname()[1]}"]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    run = partial(subprocess.run, env=environment, capture_output=True, text=True, timeout=400)
    with ThreadPoolExecutor(2) as pool:
        for done in pool.map(run, ([*command, index] for index in "01")):
            assert done.returncode == 0, done.stderr[-3000:]
            assert {"batch", "pixels"} <= set(done.stdout.split())
