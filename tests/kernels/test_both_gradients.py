"""Kernels that give a layer's weight gradient beside its data gradient, against the oracle."""

from dataclasses import replace
from random import Random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxconv import planner
from jaxconv.builder import Builder
from jaxconv.epilogue import Action, Varies
from jaxconv.gpu import H100
from jaxconv.plan import UnservedError
from jaxconv.problem import Axis, Pass, Problem
from tests import card, covering, oracle
from tests.epilogues import WAYS, check_results, expected, fused
from tests.harness import Pick, describe, draw, every_candidate, layer, running_on
from tests.kernels.test_prologues import random_prologue

KIND = Pass.BACKWARD_DATA
CASES = {
    "widening": (layer(3, (13, 11), 24, 144, (1, 1)), "bfloat16"),
    "depthwise": (layer(3, (11, 9), 12, 12, (3, 3), groups=12), "bfloat16"),
    "narrowing": (layer(5, (9, 7), 200, 40, (1, 1)), "float16"),
    "tf32": (layer(3, (150,), 72, 20, (1,)), "float32"),
    "strided": (layer(2, (14, 17), 8, 8, (5, 3), groups=8, window_strides=(2, 2)), "float32"),
    "most_features": (layer(2, (16, 16), 64, 256, (1, 1)), "bfloat16"),
    "all_registers": (layer(2, (9, 16), 96, 384, (1, 1)), "bfloat16"),
    "few_features": (layer(4, (3, 5, 7), 16, 16, (1, 1, 1)), "bfloat16"),
    "grouped": (layer(2, (12, 9), 96, 64, (1, 1), groups=2), "bfloat16"),
    "widening_tf32": (layer(3, (10, 9), 16, 72, (1, 1)), "float32"),
    "narrow_tf32": (layer(3, (10, 9), 136, 8, (1, 1)), "float32"),
    "multiplier": (layer(2, (40,), 6, 12, (4,), groups=6, rhs_dilation=(3,), padding=[(9, -2)]), "float16"),
    "volume": (layer(2, (4, 5, 7), 4, 4, (3, 2, 3), groups=4), "bfloat16"),
    "stencil": (layer(2, (9, 16), 1, 1, (3, 3)), "float32"),
}


def both_epilogue(case, dtype, seed):
    """It keeps small integers small, and makes something else of zero. So every sum is exact."""
    random, builder = Random(seed), Builder()
    x = image = builder.operand(dtype, Varies.ALL)
    for varies in random.sample([*WAYS, Varies.CHANNEL], seed % 3):
        x = x - builder.operand(dtype, varies)
    masked = builder.store(builder.apply("select", builder.apply("less", image, 1), builder.sum, 0), dtype)
    if seed % 4:
        builder.reduce(Action.SUM, masked, per_example=seed % 4 == 3)
    builder.multiply_by_source(x + 1, dtype, case.rhs_shape)
    return builder.build()


def drawn(case, dtype, epilogue, prologues, seed=0, spoil=lambda x, y: None):
    """The call's operands, and what its sinks must give."""
    (x, w, y), random = draw(case, dtype, integers=True, seed=seed), np.random.default_rng(seed)

    def further(record, shape):
        arrays = (random.integers(-1, 2, each.shape(shape)) for each in record.operands)
        return [np.asarray(a).astype(jnp.dtype(each.dtype)) for a, each in zip(arrays, record.operands, strict=True)]

    operands, own = further(epilogue, x.shape), [a for each in prologues for a in further(each.record, y.shape)]
    spoil(operands[0], y)
    cotangent = expected(prologues[0].record, np.float64(y), own, np.float32)[0].value if prologues else y
    sums = oracle.passes(case, x, w, cotangent)[1]
    *wanted, x = expected(epilogue.storing_x(dtype), sums, operands, np.float32)
    return [y, w, *operands, *own], wanted, oracle.passes(case, x.value, w, cotangent)[2]


def check(epilogue, results, wanted, gradient, label=""):
    check_results(replace(epilogue, sinks=epilogue.sinks[:-1]), results[:-1], wanted, np.float32, label)
    np.testing.assert_array_equal(results[-1], np.float32(gradient), label, strict=True)


@pytest.mark.parametrize(
    ("name", "seed"),
    covering.cases([(name, seed) for name in CASES for seed in range(4)], lambda i, _: i in (3, 5, 10, 13, 19, 20, 24)),
)
def test_both_gradients(backend, name, seed):
    case, dtype = CASES[name]
    epilogue, prologues = (
        both_epilogue(case, dtype, seed),
        (random_prologue(seed, "y", dtype),) * (seed % 2 and name != "all_registers"),
    )
    inputs, *wanted = drawn(case, dtype, epilogue, prologues, seed)
    run = fused(case, KIND, epilogue, dtype, prologues)
    program, runs = every_candidate(backend, run, inputs, sms=1 + 2 * seed, sliced=seed == 2)
    for results, plans in zip(program(*inputs), runs, strict=True):
        assert [problem.epilogue for problem in plans] == [epilogue] or not card.is_hopper(backend)
        check(epilogue, results, *wanted, describe(plans))


@pytest.mark.parametrize("name", covering.every(4, ["depthwise", "strided", "multiplier", "tf32", "widening"]))
def test_a_nan_stays_within_its_windows(backend, name):
    """One in a corner of x or of y meets only some taps. x is also NaN where a tile has no pixel."""
    (case, dtype), builder = CASES[name], Builder()
    image = builder.operand(dtype, Varies.ALL)
    builder.store(builder.sum, dtype)
    builder.multiply_by_source(image * builder.apply("divide", image, image), dtype, case.rhs_shape)

    def spoil(x, y):
        x[x == 0] = 1
        x.flat[0] = y.flat[-1] = np.nan

    inputs, *wanted = drawn(case, dtype, epilogue := builder.build(), (), spoil=spoil)
    assert 0 < np.isnan(wanted[1]).mean() < 0.3
    program, runs = every_candidate(backend, fused(case, KIND, epilogue, dtype), inputs)
    for results, plans in zip(program(*inputs), runs, strict=True):
        check(epilogue, results, *wanted, describe(plans))


@pytest.mark.parametrize("name", ["narrowing", "depthwise"])
def test_the_elements_of_a_vmap_are_instances(backend, name):
    case, dtype = CASES[name]
    epilogue = both_epilogue(case, dtype, 3)
    inputs, *wanted = zip(*(drawn(case, dtype, epilogue, (), seed) for seed in range(2)), strict=True)
    with running_on(backend, Pick(sms=9)):
        results = jax.jit(jax.vmap(fused(case, KIND, epilogue, dtype)))(*map(np.stack, zip(*inputs, strict=True)))
    for index, own in enumerate(zip(*wanted, strict=True)):
        check(epilogue, [each[index] for each in results], *own)


@pytest.mark.emulated
def test_a_sharded_batch_gathers_nothing():
    case = layer(8, (5, 4), 16, 24, (1, 1))
    inputs, *wanted = drawn(case, "bfloat16", epilogue := both_epilogue(case, "bfloat16", 3), ())
    mesh = jax.sharding.Mesh(jax.devices("cpu"), ("data",))
    placed = jax.device_put(inputs, [jax.NamedSharding(mesh, spec) for spec in (jax.P("data"), jax.P(), jax.P("data"))])
    with running_on("emulated", Pick()):
        program = jax.jit(fused(case, KIND, epilogue, "bfloat16")).lower(*placed).compile()
    check(epilogue, program(*placed), *wanted)
    assert "all-gather" not in program.as_text()


def test_the_gradients_run_apart_where_no_kernel_gives_both(backend):
    case = layer(2, (6, 7), 16, 16, (3, 3))
    epilogue, prologues = both_epilogue(case, "bfloat16", 1), (random_prologue(0, "y", "bfloat16"),)
    inputs, *wanted = drawn(case, "bfloat16", epilogue, prologues)
    with running_on(backend, pick := Pick(sms=3)):
        check(epilogue, jax.jit(fused(case, KIND, epilogue, "bfloat16", prologues))(*inputs), *wanted)
    assert [problem.kind for problem in pick.offered] == [KIND, Pass.BACKWARD_WEIGHT]


def test_tensor_cores_keep_no_sum_that_is_too_long_for_its_result():
    def problem(out_dtype):
        epilogue = both_epilogue(layer(1, (1,), 64, 64, (1,)), "bfloat16", 0)
        return Problem(KIND, 1, 4096, 1, 64, 64, (Axis(4096, 1),), "bfloat16", out_dtype, epilogue=epilogue)

    assert planner.cheapest(problem("bfloat16"), H100).family == "im2col"
    with pytest.raises(UnservedError):
        planner.cheapest(problem("float32"), H100)
