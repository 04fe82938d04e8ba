"""Prologues in all three passes of every family that takes them, against the oracle."""

import re
from dataclasses import replace
from random import Random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxconv import planner
from jaxconv.builder import Builder
from jaxconv.epilogue import Action, Prologue, Varies
from jaxconv.problem import Pass
from tests import covering, oracle
from tests.epilogues import WAYS, check_results, expected, fused, random_epilogue
from tests.harness import Pick, describe, draw, every_candidate, layer, offered, running_on
from tests.layers import LAYERS

NAMES = [
    *("3x3", "wide", "pointwise", "pointwise_strided", "strided", "strided_dilated", "causal_3d", "long_1d"),
    *(
        "strided_padding",
        "long_sum",
        "grouped",
        "depthwise",
        "odd_channels",
        "stem",
        "odd_rows_tf32",
        "head",
        "patches",
    ),
    *("narrow_groups", "depthwise_strided", "depthwise_large", "stencil", "tf32", "exact_f32", "f64", "long_rows"),
    *("depthwise_7x7", "depthwise_cube"),
]
SEEDED = [(name, kind, 3 * i + j) for i, name in enumerate(NAMES) for j, kind in enumerate(Pass)]


def random_prologue(seed, tensor, dtype):
    """It turns small integers into small integers, and zero into something else. So every sum is exact."""
    random, builder = Random(f"{seed} {tensor}"), Builder()
    value = builder.sum
    for varies in random.sample([*WAYS, Varies.ALL, Varies.CHANNEL, Varies.CHANNEL], random.randint(1, 4)):
        operand = builder.operand(dtype if varies is Varies.ALL else random.choice([dtype, "float32", "bool"]), varies)
        value = value * operand if random.random() < 0.3 else value - operand
    builder.store(builder.apply("maximum", value, -2) + 1, dtype)
    return Prologue(tensor, builder.build())


def case_of(case, kind, prologues, dtype, epilogue=None, seed=0):
    """The call's operands, and what the oracle makes of them."""
    tensors, random = (
        dict(zip("xwy", draw(case, dtype, integers=True, seed=seed), strict=True)),
        np.random.default_rng(seed),
    )

    def further(record, shape):
        drawn = (random.integers(-1, 2, each.shape(shape)) for each in record.operands)
        return [np.asarray(a).astype(jnp.dtype(each.dtype)) for a, each in zip(drawn, record.operands, strict=True)]

    inputs, own = [tensors[each] for each in kind.operands], []
    for each in prologues:
        own += (operands := further(each.record, tensors[each.tensor].shape))
        tensors[each.tensor] = expected(each.record, np.float64(tensors[each.tensor]), operands, np.float32)[0].value
    sums = oracle.passes(case, *tensors.values())[[Pass.FORWARD, Pass.BACKWARD_DATA, Pass.BACKWARD_WEIGHT].index(kind)]
    return [*inputs, *(further(epilogue, sums.shape) if epilogue else ()), *own], sums


def check_prologues(backend, case, kind, prologues, dtype="bfloat16", **settings):
    with jax.enable_x64(dtype == "float64"):
        inputs, sums = case_of(case, kind, prologues, dtype)
        program, runs = every_candidate(backend, fused(case, kind, None, dtype, prologues), inputs, **settings)
        for (result,), plans in zip(program(*inputs), runs, strict=True):
            np.testing.assert_array_equal(np.float64(result), np.float64(sums.astype(result.dtype)), describe(plans))
    return [plan for plans in runs for plan in plans.values()]


def seeded(kind, seed, dtype):
    """A weight gradient has one on x, one on y, or both."""
    tensors = kind.operands[0] if kind.result != "w" else ("xy", "x", "y", "xy")[seed // 3 % 4]
    return tuple(random_prologue(seed, tensor, dtype) for tensor in tensors)


@pytest.mark.parametrize(("name", "kind", "seed"), covering.cases(SEEDED, lambda i, _: i % 7 in (0, 2)))
def test_a_random_prologue(backend, name, kind, seed):
    case, settings = LAYERS[name]
    dtype, sms = settings.get("dtype", "bfloat16"), settings.get("sms", 3)
    check_prologues(backend, case, kind, seeded(kind, seed, dtype), dtype, sms=sms, among=covering.one_of_each_family)


def test_the_seeds_reach_each_pass_of_each_family():
    found = set()
    for name, kind, seed in SEEDED:
        case, dtype = LAYERS[name][0], LAYERS[name][1].get("dtype", "bfloat16")
        with jax.enable_x64(dtype == "float64"):
            prologues = seeded(kind, seed, dtype)
            (plans,) = offered(
                fused(case, kind, None, dtype, prologues), case_of(case, kind, prologues, dtype)[0], sms=3
            ).values()
        found |= {(plan.family, kind) for plan in plans}
    assert found == {
        (name, kind) for name, family in planner.FAMILIES.items() if family.takes_prologues for kind in Pass
    }


@pytest.mark.parametrize("name", ["3x3", "grouped", "depthwise_strided"])
@pytest.mark.parametrize("kind", covering.every(2, Pass))
def test_what_a_prologue_makes_of_padding_reaches_no_sum(backend, name, kind):
    """It makes NaN of zero, and the images have no zeros."""
    builder = Builder()
    builder.store(builder.sum * builder.apply("divide", builder.sum, builder.sum), "bfloat16")
    case, prologues = LAYERS[name][0], tuple(Prologue(each, builder.build()) for each in kind.operands.strip("w"))
    tensors = {
        name: np.where(a == 0, a + 1, a) for name, a in zip("xwy", draw(case, "bfloat16", integers=True), strict=True)
    }
    inputs, sums = (
        [tensors[each] for each in kind.operands],
        oracle.passes(case, *tensors.values())[list(Pass).index(kind)],
    )
    program, runs = every_candidate(backend, fused(case, kind, None, "bfloat16", prologues), inputs)
    for (result,), plans in zip(program(*inputs), runs, strict=True):
        np.testing.assert_array_equal(np.float64(result), np.float64(sums.astype(result.dtype)), describe(plans))


@pytest.mark.parametrize("kind", [Pass.FORWARD, Pass.BACKWARD_DATA])
@pytest.mark.parametrize(
    ("name", "seed"), covering.every(2, [("pointwise", 1), ("3x3", 2), ("depthwise", 3), ("head", 5)])
)
def test_a_prologue_with_an_epilogue(backend, name, seed, kind):
    case, epilogue = LAYERS[name][0], random_epilogue(seed, "bfloat16", operands=2)
    inputs, sums = case_of(case, kind, prologues := seeded(kind, seed, "bfloat16"), "bfloat16", epilogue)
    inputs[1] = inputs[1] / np.asarray(64, inputs[1].dtype)
    wanted = expected(epilogue, sums / 64, inputs[2 : 2 + len(epilogue.operands)], np.float32)
    run = fused(case, kind, epilogue, "bfloat16", prologues)
    program, runs = every_candidate(backend, run, inputs, among=covering.one_of_each_family)
    for results, plans in zip(program(*inputs), runs, strict=True):
        check_results(epilogue, results, wanted, np.float32, describe(plans))


@pytest.mark.parametrize(
    ("dtype", "kind", "seed"),
    covering.every(3, [(t, k, i) for i, t in enumerate(["bfloat16", "float32"]) for k in list(Pass)[:2]]),
)
def test_a_prologue_that_is_stored(backend, dtype, kind, seed):
    case, prologue = layer(3, (13, 11), 136, 272, (1, 1)), replace(seeded(kind, seed, dtype)[0], is_stored=True)
    inputs, sums = case_of(case, kind, (prologue,), dtype)
    wanted = sums, expected(prologue.record, np.float64(inputs[0]), inputs[2:], np.float32)[0].value
    run = fused(case, kind, None, dtype, (prologue,))
    program, runs = every_candidate(backend, run, inputs, sliced=seed == 1)
    with jax.default_device(jax.devices("cpu")[0]):
        on_lax = jax.jit(run)(*inputs)
    for results, label in [*zip(program(*inputs), map(describe, runs), strict=True), (on_lax, "on lax")]:
        for got, want in zip(results, wanted, strict=True):
            np.testing.assert_array_equal(np.float64(got), np.float64(want.astype(got.dtype)), label)
    assert all(problem.stores_source for plans in runs for problem in plans)


def with_every_operand(tensor):
    builder = Builder()
    builder.store(sum((builder.operand("bfloat16", varies) for varies in WAYS), builder.sum), "bfloat16")
    return Prologue(tensor, builder.build())


@pytest.mark.parametrize("name", ["3x3", "pointwise", "long_1d"])
@pytest.mark.parametrize("kind", Pass)
def test_warpgroups_that_take_turns_share_no_stage(name, kind):
    case, prologues = LAYERS[name][0], (with_every_operand(kind.operands.strip("w")[0]),)
    run, (inputs, _) = fused(case, kind, None, "bfloat16", prologues), case_of(case, kind, prologues, "bfloat16")
    (plans,) = offered(run, inputs, sms=3).values()
    rings = [re.search(r"stages (\d+).*prologue warpgroups 2", plan.tile) for plan in plans]
    assert {int(ring[1]) % 2 for ring in rings if ring} == {0}


@pytest.mark.emulated
@pytest.mark.parametrize("kind", Pass)
def test_a_sharded_batch_gathers_nothing(kind):
    case, prologues = layer(8, (5, 4), 16, 24, (2, 2)), tuple(map(with_every_operand, kind.operands.strip("w")))
    inputs, sums = case_of(case, kind, prologues, "bfloat16")
    is_own = [True, kind.result == "w", *(each.has_examples for each in WAYS * len(prologues))]
    mesh = jax.sharding.Mesh(jax.devices("cpu"), ("data",))
    placed = jax.device_put(inputs, [jax.NamedSharding(mesh, jax.P("data") if own else jax.P()) for own in is_own])
    with running_on("emulated", Pick(family="im2col")):
        program = jax.jit(fused(case, kind, None, "bfloat16", prologues)).lower(*placed).compile()
    np.testing.assert_array_equal(np.float64(program(*placed)[0]), np.float64(sums.astype(jnp.bfloat16)))
    assert "all-gather" not in program.as_text()


@pytest.mark.parametrize("kind", Pass)
def test_on_lax_and_under_vmap(kind):
    case, prologues = layer(2, (5,), 3, 4, (2,)), tuple(map(with_every_operand, kind.operands.strip("w")))
    inputs, sums = zip(*(case_of(case, kind, prologues, "bfloat16", seed=seed) for seed in range(2)), strict=True)
    run = fused(case, kind, None, "bfloat16", prologues)
    with jax.default_device(jax.devices("cpu")[0]):
        (alone,), (mapped,) = (
            jax.jit(run)(*inputs[0]),
            jax.jit(jax.vmap(run))(*map(np.stack, zip(*inputs, strict=True))),
        )
    np.testing.assert_array_equal(
        np.float64([alone, *mapped]), np.float64(np.stack([sums[0], *sums]).astype(jnp.bfloat16))
    )


@pytest.mark.parametrize("kind", covering.every(2, Pass))
def test_the_elements_of_a_vmap_are_instances(backend, kind):
    case, prologues = layer(2, (9, 7), 64, 32, (3, 3)), tuple(map(with_every_operand, kind.operands.strip("w")))
    inputs, sums = zip(*(case_of(case, kind, prologues, "bfloat16", seed=seed) for seed in range(3)), strict=True)
    stacked, run = [*map(np.stack, zip(*inputs, strict=True))], jax.vmap(fused(case, kind, None, "bfloat16", prologues))
    program, runs = every_candidate(backend, run, stacked, among=covering.one_of_each_family)
    for (result,), plans in zip(program(*stacked), runs, strict=True):
        assert [(problem.instances, problem.prologues) for problem in plans] == [(3, prologues)]
        np.testing.assert_array_equal(
            np.float64(result), np.float64(np.stack(sums).astype(result.dtype)), describe(plans)
        )


def test_a_prologue_has_one_store():
    builder = Builder()
    builder.reduce(Action.SUM, builder.sum)
    with pytest.raises(ValueError, match="record must have one store"):
        Prologue("x", builder.build())
    with pytest.raises(ValueError, match="tensor must be x or y, got 'w'"):
        Prologue("w", builder.build())
