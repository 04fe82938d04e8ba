"""The two loops of a differentiated scan stack what the same model would store in a straight line."""

import re
from collections import Counter
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify
from jax.sharding import AxisType

import jaxconv
from benchmarks import absent
from jaxconv.costs import Decision
from jaxconv.fusion.loops.primitive import LOOP
from tests import covering, plugin
from tests.fuser import hostile
from tests.fuser.layers import B, W, X, absorbed, always, assert_close, block, check, conv, explained, fusing, training
from tests.fuser.loops import AROUND, Looped, form_of
from tests.fuser.test_random_graphs import check_against_float64
from tests.harness import Pick, running_on

NARROW = [jnp.asarray(X, "bfloat16"), jnp.asarray(W, "bfloat16"), B]


def looping(body, **settings):
    return lambda x, w, b: lax.scan(lambda x, w: (body(x, w, b), None), x, jnp.stack([w, -w, w]), **settings)[0]


def stacks(function, *arguments):
    """The types of the images that its first loop stacks."""
    with fusing():
        jaxpr = jax.make_jaxpr(function)(*arguments).jaxpr
    first = next(each for each in jaxpr.eqns if each.primitive in (lax.scan_p, LOOP))
    return Counter(each.aval.dtype.name for each in first.outvars if each.aval.size == 3 * X.size)


def test_wide_values_and_masks_are_not_stacked():
    step = training(looping(block))
    assert {"float32", "bool"} <= {*stacks(step, *NARROW)}
    ours = stacks(jaxconv.accelerate(step), *NARROW)
    assert ours["bfloat16"] <= 3
    assert ours["float32"] == 0


def test_a_loop_has_the_epilogues_of_one_iteration():
    straight = absorbed(training(lambda x, w, b: block(block(x, w, b), w, b)), X, W, B)
    looped = absorbed(training(looping(block)), X, W, B)
    assert looped[0] == straight[0]
    assert looped[2] == straight[4]  # The data gradient that has the norm's sums.


@pytest.mark.parametrize("policy", [None, jax.checkpoint_policies.dots_saveable])
def test_what_a_checkpoint_does_not_save_stays_unsaved(policy):
    step = training(looping(jax.checkpoint(block, prevent_cse=False, policy=policy)))
    assert stacks(jaxconv.accelerate(step), *NARROW) == stacks(step, *NARROW)
    check(step, X, W, B)


def test_a_stack_that_the_user_gets_is_not_made_twice():
    def model(x, w, b):
        return lax.scan(lambda x, _: (jnp.tanh(conv(x, w) + b), x), x, length=3)[1]

    step = training(model)
    assert stacks(jaxconv.accelerate(step), X, W, B).total() == 2
    check(step, X, W, B)


def test_explain_says_why_a_loop_is_left_as_it_is():
    def body(x, w, b):
        jax.debug.print("{}", x.sum())
        return block(x, w, b)

    image = jax.ShapeDtypeStruct((64, 32, 32, 8), "float32")
    left = explained(training(looping(body)), image, W, B).left
    reasons = {each.reason for each in left if "stack" in each.operation}
    assert reasons == {"JAX chose what is stacked, as the loop has effects"}


def test_the_options_and_the_names_around_a_loop_reach_its_body_once():
    def model(x, w, b):
        with jax.named_scope("trunk"), jaxconv.options(strict=True):
            return looping(block)(x, w, b)

    assert {row.source.split()[-1].count("trunk") for row in explained(training(model), X, W, B)} == {1}


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        y = nn.Conv(8, (3, 3))(nn.Dropout(0.2, deterministic=False)(x))
        return x + nn.Conv(8, (3, 3))(nn.gelu(nn.BatchNorm(False)(y))), None


def test_linens_scan_with_statistics_and_dropout():
    axes, keys = {"params": 0, "batch_stats": 0}, {"params": jax.random.key(0), "dropout": jax.random.key(1)}
    model = nn.scan(Block, variable_axes=axes, split_rngs=dict.fromkeys(keys, True), length=3)()

    def loss(variables):
        (y, _), state = model.apply(variables, X, None, rngs=keys, mutable=["batch_stats"])
        return jnp.square(y).mean(), state

    check(jax.value_and_grad(loss, has_aux=True), model.init(keys, X, None))


def test_nnxs_scan():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    layers = nnx.vmap(lambda key: nnx.Conv(8, 8, (3, 3), rngs=nnx.Rngs(key)))(jax.random.split(jax.random.key(0), 3))
    run = nnx.scan(lambda x, layer: nnx.gelu(layer(x)), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    step = jax.grad(lambda layers, x: jnp.square(run(x, layers)).mean())
    check(step, layers, X)
    assert stacks(jaxconv.accelerate(step), layers, X).total() == 2 < stacks(step, layers, X).total()


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit, AxisType.Manual])
def test_a_sharded_batch(kind):
    devices = jax.devices("cpu")[:2]
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto if kind is AxisType.Manual else kind,), devices=devices)
    model = looping(block)
    if kind is AxisType.Manual:
        model = jax.shard_map(model, mesh=mesh, in_specs=(jax.P("data"), jax.P(), jax.P()), out_specs=jax.P("data"))
    with jax.set_mesh(mesh):
        check(training(model), jax.device_put(X, jax.P("data")), W, B)


def test_a_pass_on_what_does_not_change_runs_once():
    def model(x, w, b):
        return lax.scan(lambda h, _: (jnp.tanh(conv(h, w) + jax.nn.relu(conv(x, -w) + b)), None), x, length=3)[0]

    assert [row.times for row in explained(model, X, W, B)] == [1, 3]
    check(model, X, W, B)


def test_a_result_that_a_vmap_does_not_reach_stays_unmapped():
    def model(x, w, b):
        return lax.scan(lambda x, w: (block(x, w, b), conv(X, w)), x, jnp.stack([w, -w]))

    def mapped(wrap):
        return jax.jit(jax.vmap(wrap(model), (0, None, None), (0, None)))(jnp.stack([X, -X]), W, B)

    with fusing():
        assert_close(mapped(jaxconv.accelerate), mapped(lambda function: function))


def test_a_key_is_consumed_once():
    def model(x, w, keys):
        return lax.scan(lambda x, key: (jnp.tanh(conv(x, w)) + jax.random.normal(key), None), x, keys)[0]

    with fusing(), jax.debug_key_reuse(True):
        got = jax.jit(jaxconv.accelerate(model))(X, W, jax.random.split(jax.random.key(0), 3))
    assert_close(got, model(X, W, jax.random.split(jax.random.key(0), 3)), 1e-2)


@pytest.mark.emulated
def test_a_barrier_on_a_slice_that_no_call_reads():
    def model(x, w, b):
        return lax.scan(lambda x, b: (conv(x, w) * lax.optimization_barrier(b).sum(), None), x, jnp.stack([b, -b]))[0]

    with jax.default_matmul_precision("highest"), running_on("emulated", Pick()):
        assert_close(jax.jit(jaxconv.accelerate(model))(X, W, B), model(X, W, B), 1e-4)


@plugin.needs_plugin
def test_a_stack_in_the_hosts_memory_is_left_to_xla():
    def model(x, w):
        return lax.scan(lambda x, _: (jnp.tanh(conv(x, w)), jax.device_put(x, jax.memory.Space.Host)), x, length=3)

    with jaxconv.options(target="sm_90a", strict=True):
        text = absent.compiled(
            jaxconv.accelerate(lambda x, w: jax.device_put(model(x, w), jax.memory.Space.Device)), X, W
        ).as_text()
    assert "jaxconv_forward" in text


def test_checkify_sees_into_a_loop():
    model = jaxconv.accelerate(looping(lambda x, w, b: jnp.sqrt(conv(x, w))))
    with fusing():
        assert "nan" in jax.jit(checkify.checkify(model, checkify.nan_checks))(X, W, B)[0].get()


def test_explain_lists_only_the_slices_that_are_copied():
    image = jax.ShapeDtypeStruct((64, 32, 32, 8), "float32")
    left = explained(training(looping(block)), image, W, B).left
    assert [each.bytes for each in left if "stack" in each.operation] == [2 * 3 * 4 * image.size]  # The carry's.


@plugin.needs_plugin
def test_on_a_gpu_xla_neither_fills_nor_copies_a_stack_nor_casts_a_filter_again():
    def model(x, w, b):
        return lax.scan(lambda x, _: (block(x, w.astype(x.dtype), b), None), x, length=3)[0]

    shapes = [((64, 32, 32, 64), "bfloat16"), ((3, 3, 64, 64), "float32"), ((64,), "float32")]
    with jaxconv.options(target="sm_90a", strict=True):
        step, forward = (
            absent.compiled(jaxconv.accelerate(each), *(jax.ShapeDtypeStruct(*own) for own in shapes)).as_text()
            for each in (training(model), model)
        )
    makers = Counter(re.findall(r"= \w+\[3,64,32,32,64\]\S* ([\w-]+)\(", step))
    assert not {"broadcast", "copy"} & {*makers}
    assert makers["dynamic-update-slice"] == 1  # The carry's.
    assert not re.search(r"\[1,64,32,32,64\]\S* dynamic-slice", step)
    assert re.search(r"= bf16\[3,3,64,64\]\S* fusion", forward.partition("\nENTRY")[2])


def test_on_the_kernels(backend):
    check_on_the_kernels(backend)


def check_on_the_kernels(backend):
    step = training(looping(block, reverse=True))
    with jax.default_matmul_precision("highest"):
        with jax.default_device(jax.devices("cpu")[0]):
            wanted = jax.jit(step)(X, W, B)
        with running_on(backend, Pick()), always("sweep"):
            assert_close(jax.jit(jaxconv.accelerate(step))(X, W, B), wanted, 1e-4)


@pytest.mark.parametrize("seed", covering.cases(range(8000, 8200), lambda index, _: index < 1))
def test_random_loops_on_the_kernels(backend, seed):
    forced = ["strips", *["sweep"] * (seed % 4 < 3), *["prologue", "pieces"] * (seed // 10 % 2)]
    check_against_float64(backend, partial(Looped, seed), AROUND[form_of(seed)], forced)


def compiled(program, form, wrap=lambda function: function):
    return jax.jit(AROUND[form](program, wrap), compiler_options={"xla_allow_excess_precision": False})


def prices_of(seed):
    return always(*(each.name for each in Decision if seed // 10 % 2))


@pytest.mark.parametrize("seed", covering.cases(range(6000, 6500), lambda index, _: index < 10))
def test_random_loops_in_float64(seed):
    with jax.enable_x64(), fusing(), prices_of(seed):
        program = Looped(seed)
        run = partial(compiled, program, form_of(seed))
        got, wanted = (jax.tree.leaves(each(*program.arguments())) for each in (run(jaxconv.accelerate), run()))
        assert_close(*([each for each in side if np.size(each)] for side in (got, wanted)), 1e-9)


@pytest.mark.parametrize("seed", covering.cases(range(7000, 7200), lambda index, _: index < 3))
def test_random_loops_in_16_bits_on_hostile_data(seed):
    program = Looped(seed, dtype := ("bfloat16", "float16")[seed // 20 % 2])
    with fusing(), prices_of(seed):
        ours, on_lax = compiled(program, "step", jaxconv.accelerate), compiled(program, "step")
        with jax.enable_x64():
            wide = compiled(Looped(seed), "step")
        for kind, draws in hostile.data(program, dtype):
            with jax.enable_x64():
                exact = [wide(*map(np.float64, each)) for each in draws]
            hostile.judge(kind, [ours(*each) for each in draws], [on_lax(*each) for each in draws], exact)
