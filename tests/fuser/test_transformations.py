"""Fused programs under JAX's transformations, and fusion inside them."""

import re
from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import print_saved_residuals
from jax.experimental import checkify, io_callback
from jax.sharding import AxisType

import jaxconv
from benchmarks import absent
from tests import covering
from tests.fuser.graphs import damped
from tests.fuser.layers import B, W, X, absorbed, assert_close, block, check, conv, fusing, group_norm, training
from tests.harness import Pick, running_on
from tests.plugin import needs_plugin
from tests.runtime.test_stored_programs import CHECKS

P = jax.P


def with_pooling(x, w, b):
    return lax.reduce_window(block(x, w, b), -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")


def affine(x, w, b):
    return 2 * conv(x, w) * b + x


def tangent_by_rule(wrap):
    """The pass of the value comes last, so its epilogue has the tangent in it."""

    @jax.custom_jvp
    def function(x):
        return conv(conv(x, W), W)

    def both(x, tangent):
        change = conv(tangent, W)
        return (y := conv(conv(x, W), W)), y * change

    function.defjvp(lambda primals, tangents: wrap(both)(*primals, *tangents))
    return jax.grad(lambda x: jnp.square(function(x)).sum())(X)


def behind_a_stop(x, w, b):
    return jnp.sqrt(jnp.abs(lax.stop_gradient(conv(x, w)) * 0)) + conv(x, w)


AROUND = {
    "grad": lambda wrap: training(wrap(block))(X, W, B),
    "custom_rule": lambda wrap: training(wrap(partial(block, activation=damped)))(X, W, B),
    "second_order": lambda wrap: jax.grad(lambda w: jnp.square(wrap(training(with_pooling))(X, w, B)[1][1]).sum())(W),
    "hessian_vector": lambda wrap: jax.jvp(lambda w: training(wrap(block))(X, w, B), (W,), (W,)),
    "transpose": lambda wrap: jax.linear_transpose(lambda x: wrap(affine)(x, W, B), X)(X),
    "tangent_by_rule": tangent_by_rule,
    "symbolic_zero": lambda wrap: jax.jvp(lambda w: wrap(behind_a_stop)(X, w, B), (W,), (W,)),
    "vmap_of_a_vector": lambda wrap: jax.vmap(wrap(block), (None, None, 0))(X, W, jnp.stack([B, -B])),
    "grad_of_vmap": lambda wrap: training(jax.vmap(wrap(block), (0, None, None)))(jnp.stack([X, -X]), W, B),
    "twice": lambda wrap: wrap(training(wrap(block)))(X, W, B),
    "checkpoint": lambda wrap: training(jax.checkpoint(wrap(block)))(X, W, B),
    "scan": lambda wrap: training(lambda x, w, b: lax.scan(lambda x, _: (wrap(block)(x, w, b), ()), x, length=2)[0])(
        X, W, B
    ),
}


@pytest.mark.parametrize("name", AROUND)
def test_a_transformation_around_a_fused_function(name):
    def fused(function):
        return jax.jit(jaxconv.accelerate(function))

    with fusing():
        assert_close(*(jax.jit(partial(AROUND[name], wrap))() for wrap in (fused, jax.jit)), 1e-4)


def test_differentiation_around_it_saves_what_it_would(capsys):
    def saved(function):
        print_saved_residuals(function, *(jnp.asarray(each, "bfloat16") for each in (X, W, B)))
        return sorted(re.findall(r"^\w+\[8,6,6,8\]", capsys.readouterr().out, re.MULTILINE))

    def model(x, w, b):
        return block(x, w, b, norm=jnp.multiply, activation=jax.nn.gelu)

    for function in (model, jax.checkpoint(model, policy=jax.checkpoint_policies.dots_saveable)):
        with fusing(fuse=False):
            wanted = saved(jax.jit(jaxconv.accelerate(function)))
        with fusing():
            assert saved(jax.jit(jaxconv.accelerate(function))) == wanted


INSIDE = {
    "checkpoint": jax.checkpoint(block),
    "scan": lambda x, w, b: lax.scan(lambda x, _: (block(x, w, b), ()), x, length=2)[0],
    "cond": lambda x, w, b: lax.cond(b[0] > 9, affine, block, x, w, b),
    "per_example": lambda x, w, b: jax.vmap(block, (0, None, None))(x[:, None], w, b),
    "ensemble": lambda x, w, b: jax.vmap(block, (None, 0, 0))(x, jnp.stack([w, -w]), jnp.stack([b, b])),
    "our_function": lambda x, w, b: jax.nn.relu(b + jaxconv.conv_transpose(x, w, (2, 2), "SAME")),
}


@pytest.mark.parametrize("name", INSIDE)
def test_it_fuses_inside(name):
    check(training(INSIDE[name]), X, W, B)
    assert any("add" in each for each in absorbed(training(INSIDE[name]), X, W, B))


def test_a_while_loop_has_a_row_for_each_pass():
    def model(x, w, b):
        return lax.while_loop(lambda x: x.sum() < 1e4, lambda x: jnp.sqrt(jnp.abs(conv(x, w))) + x + 1, x)

    check(model, X, W, B)
    assert absorbed(model, X, W, B) == [["abs", "sqrt", "add"]]


def test_effects_keep_their_order():
    """The last sum would be in the first pass's epilogue but for the effect before it."""
    log = []

    def noted(number, value):
        return io_callback(lambda value: log.append(number) or value, jax.typeof(value), value, ordered=True)

    def model(x, w, b):
        y, later = conv(x, w), jax.new_ref(b)
        noted(0, conv(y, w).sum())
        later[...] += y.mean((0, 1, 2))
        return noted(2, y + noted(1, b)) + y * later[...]

    check(model, X, W, B)
    jax.effects_barrier()
    assert log == [0, 1, 2] * 2


@pytest.mark.parametrize(
    ("primitive", "reported", "after"),
    [("log", "log", lambda y: jnp.where(y > 0, jnp.log(y), 0)), ("mul", "add", lambda y: y * 0 * jnp.inf)],
)
def test_checkify_sees_into_an_epilogue(primitive, reported, after):
    def model(x, w):
        return after(conv(x, w))

    assert primitive in absorbed(model, X, W)[0]
    with fusing():
        error, _ = jax.jit(checkify.checkify(jaxconv.accelerate(model), checkify.float_checks))(X, W)
    assert f"nan generated by primitive: {reported}" in error.get()


def test_it_fuses_and_compiles_with_the_new_checkpoint():
    step, was_on = training(lambda *arguments: jax.checkpoint(block)(*arguments)), jax.config.jax_remat3
    jax.config.update("jax_remat3", True)
    try:
        check(step, X, W, B)
        check(jax.checkpoint(block), X, W, B)
        assert all(absorbed(training(block), X, W, B))
    finally:
        jax.config.update("jax_remat3", was_on)


def test_it_works_where_constants_are_computed_at_once():
    def outer(x):
        with jax.ensure_compile_time_eval():
            return x + jaxconv.accelerate(affine)(X, W, B)

    with fusing():
        assert_close(jax.jit(outer)(X), X + affine(X, W, B))


def sharded(model, mode, devices):
    mesh = jax.sharding.Mesh(devices, "data", axis_types=(AxisType.Explicit if mode == "explicit" else AxisType.Auto,))
    step, specs = training(model), (P("data"), P(), P())
    if mode.startswith("shard_map"):
        each = partial(jax.shard_map, mesh=mesh, in_specs=specs, check_vma=mode == "shard_map")
        step = training(each(model, out_specs=P("data")))
    return mesh, step, [jax.NamedSharding(mesh, spec) for spec in specs]


MODES = ["auto", "explicit", "shard_map", "shard_map_unchecked"]
MODELS = {"batch_norm": with_pooling, "group_norm": partial(block, norm=group_norm, activation=jax.nn.silu)}


@pytest.mark.parametrize(("name", "mode"), covering.cases(product(MODELS, MODES), lambda i, _: i in (0, 2, 5, 7)))
def test_a_sharded_batch(name, mode):
    mesh, step, shardings = sharded(MODELS[name], mode, jax.devices("cpu"))
    arguments = jax.device_put([X, W, B], shardings)
    with jax.set_mesh(mesh), jaxconv.options(target="sm_90a"):
        assert all(row.saved_bytes for row in jaxconv.explain(jaxconv.accelerate(step), *arguments)[:2])
        compiled = jax.jit(jaxconv.accelerate(step)).lower(*arguments).compile()
        assert_close(got := compiled(*arguments), wanted := jax.jit(step)(*arguments))
    assert got[1][0].sharding.is_equivalent_to(wanted[1][0].sharding, 4)
    assert not re.search("all-gather|all-to-all|collective-permute", compiled.as_text())


@pytest.mark.parametrize("name", ["vmap", "shard_map"])
def test_some_of_a_meshs_explicit_axes(name):
    def each(function):
        if name == "vmap":
            return lambda x, w, b: jax.vmap(function, (0, None, None))(x[:, None], w, b)
        return jax.shard_map(function, in_specs=(P("data"), P(), P()), out_specs=P("data"), axis_names={"data"})

    mesh = jax.make_mesh((2, 2), ("data", "model"), (AxisType.Explicit,) * 2, devices=jax.devices("cpu"))
    with jax.set_mesh(mesh), jaxconv.options(target="sm_90a"):
        arguments = jax.device_put(X, P("data")), *jax.device_put((W, B), P())
        wanted = jax.jit(training(each(block)))(*arguments)
        assert_close(jax.jit(jaxconv.accelerate(training(each(block))))(*arguments), wanted)
        assert_close(jax.jit(each(jaxconv.accelerate(block)))(*arguments), jax.jit(each(block))(*arguments))


@needs_plugin
@pytest.mark.parametrize("mode", MODES[:2])
def test_xla_gathers_nothing_for_a_sharded_batch(mode):
    mesh, step, shardings = sharded(MODELS["batch_norm"], mode, absent.devices(4))
    shapes = [jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=s) for a, s in zip((X, W, B), shardings, strict=True)]
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), jaxconv.options(target="sm_90a", strict=True):
        text = jax.jit(jaxconv.accelerate(step)).trace(*shapes).lower(lowering_platforms=("cuda",)).compile().as_text()
    assert text.count('custom_call_target="jaxconv_') == 6
    assert not re.search("all-gather|all-to-all|collective-permute", text)


def test_an_exported_step(backend):
    def step(x, w, b):
        return jax.grad(lambda b: jnp.square(jax.nn.relu(conv(x, w) + b)).sum())(b)

    with jax.default_matmul_precision("highest"), running_on(backend, Pick()):
        export = partial(jax.export.export, platforms=["cuda" if backend == "gpu" else "cpu"], disabled_checks=CHECKS)
        exported = export(jax.jit(jaxconv.accelerate(step)))(X, W, B)
        got = jax.export.deserialize(exported.serialize()).call(X, W, B)
        assert "stablehlo.maximum" not in exported.mlir_module()
        np.testing.assert_allclose(got, step(X, W, B), 1e-5)


def test_the_same_step_lowers_to_the_same_text():
    """The compilation cache goes by it."""

    def text():
        with fusing():
            step = jax.jit(jaxconv.accelerate(training(with_pooling)))
            return step.trace(X, W, B).lower(lowering_platforms=("cuda",)).as_text()

    assert text() == text()
