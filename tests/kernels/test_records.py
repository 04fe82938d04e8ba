"""Seeded random epilogues in every family, and each operation on awkward values."""

from itertools import count

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.jobs import masked_gradient, per_example_moments
from jaxconv.builder import Builder
from jaxconv.epilogue import Action, Varies
from jaxconv.operations import RULES
from jaxconv.plan import MAX_BUFFERS
from jaxconv.planner import FAMILIES
from jaxconv.problem import Pass
from tests import covering, epilogues
from tests.epilogues import check_epilogue, check_results, drawn, expected, fused, random_epilogue
from tests.harness import Pick, layer, running_on
from tests.layers import LAYERS, showcase

KINDS = (Pass.FORWARD, Pass.BACKWARD_DATA)
NAMES = [
    *(
        "3x3",
        "wide",
        "pointwise",
        "pointwise_strided",
        "strided",
        "strided_dilated",
        "causal_3d",
        "long_sum",
        "grouped",
    ),
    *("depthwise", "odd_channels", "stem", "head", "patches", "narrow_groups", "depthwise_strided", "depthwise_large"),
    *("stencil", "tf32", "tf32_patches", "exact_f32", "f64", "depthwise_7x7", "depthwise_dilated", "long_filter"),
]
SEEDED = [(name, kind, seed) for seed, (name, kind) in zip(count(), [(n, k) for n in NAMES for k in KINDS])]
FULL = pytest.mark.exhaustive


@pytest.mark.parametrize(("name", "kind", "seed"), covering.cases(SEEDED, lambda i, _: i % 8 in (0, 3)))
def test_a_random_epilogue(backend, name, kind, seed):
    case, settings = LAYERS[name]
    dtype = settings.get("dtype", "bfloat16")
    check_epilogue(
        backend,
        case,
        kind,
        random_epilogue(seed, dtype),
        dtype,
        sms=settings.get("sms", 3),
        among=covering.one_of_each_family,
    )


@pytest.mark.parametrize(("name", "kind", "seed"), covering.every(11, SEEDED))
def test_int8_operands_and_stores(backend, name, kind, seed):
    (case, settings), builder = LAYERS[name], Builder()
    varying = [Varies.ALL, epilogues.WAYS[seed % 4]]
    first, second = (builder.operand("int8", each) for each in varying)
    builder.store(builder.store(builder.sum * 64 + first * 40, "int8") * second, "bfloat16")
    dtype, sms = settings.get("dtype", "bfloat16"), settings.get("sms", 3)
    check_epilogue(backend, case, kind, builder.build(), dtype, sms=sms, among=covering.one_of_each_family)


@pytest.mark.parametrize(("name", "kind", "seed"), covering.every(3, SEEDED[:10]))
def test_a_random_epilogue_on_lax(name, kind, seed):
    case, epilogue = LAYERS[name][0], random_epilogue(seed, "bfloat16")
    inputs, sums = drawn(case, kind, epilogue, "bfloat16")
    with jax.default_device(jax.devices("cpu")[0]):
        results = jax.jit(fused(case, kind, epilogue, "bfloat16"))(*inputs)
    check_results(epilogue, results, expected(epilogue, sums, inputs[2:], np.float32), np.float32)


def test_the_seeds_use_every_operation_operand_and_sink():
    records = [random_epilogue(seed, "bfloat16") for *_, seed in SEEDED]
    assert {node.operation for each in records for node in each.nodes} >= set(epilogues.OPERATIONS)
    assert RULES.keys() == epilogues.FUNCTIONS.keys()
    assert len({operand for each in records for operand in each.operands}) == 4 * len(epilogues.WAYS)
    assert len({(sink.action, sink.dtype, sink.per_example) for each in records for sink in each.sinks}) == 8


@pytest.mark.parametrize("job", [masked_gradient, per_example_moments])
@pytest.mark.parametrize("name", ["pointwise", "3x3", pytest.param("strided", marks=FULL)])
def test_the_jobs_of_a_training_step(backend, name, job):
    """Hopper's kernels get their full-size operands by TMA."""
    kind = Pass.BACKWARD_DATA if job is masked_gradient else Pass.FORWARD
    plans = check_epilogue(
        backend, LAYERS[name][0], kind, job("bfloat16"), family="halo" if name == "3x3" else "im2col"
    )
    assert all(
        ("operand stages" in plan.tile, plan.by_example) == (job is masked_gradient, job is not masked_gradient)
        for plan in plans
    )


@pytest.mark.parametrize("kind", KINDS)
def test_a_split_sum_with_reductions(backend, kind):
    case, builder = layer(2, (3, 3), 264, 264, (3, 3)), Builder()
    value = builder.store(builder.sum + builder.operand("float32", Varies.PIXEL), "bfloat16")
    builder.reduce(Action.MOMENTS, value, per_example=kind is Pass.FORWARD)
    builder.reduce(Action.SUM, value * builder.operand("bool", Varies.ALL))
    plans = check_epilogue(backend, case, kind, builder.build(), sms=60, family="mma", among=None)
    assert any(len(plan.launches) == 3 for plan in plans)


@pytest.mark.parametrize("family", covering.every(3, FAMILIES))
def test_all_the_buffers_of_a_call_under_nested_vmaps(backend, family):
    """The inner axis is of the examples and what varies with them, and the outer one of everything."""
    case, epilogue = (
        showcase(family),
        random_epilogue(3, "bfloat16", operands=MAX_BUFFERS - 9, sinks=6, per_example=True),
    )
    kind = KINDS[family == "stacked" or list(FAMILIES).index(family) % 2]  # Its forward pass has no room for so many.
    is_own = [True, False, *(each.varies.has_examples for each in epilogue.operands)]
    elements, wanted = [], []
    for seed in range(2):
        inputs, sums = drawn(case, kind, epilogue, "bfloat16", seed)
        elements.append(
            [
                np.stack([each, -each if i == 0 else each]) if own else each
                for i, (each, own) in enumerate(zip(inputs, is_own, strict=True))
            ]
        )
        wanted += [expected(epilogue, sign * sums + 0.0, inputs[2:], np.float32) for sign in (1, -1)]
    with running_on(backend, Pick(sms=3, family=family)):
        run = jax.vmap(jax.vmap(fused(case, kind, epilogue, "bfloat16"), [0 if own else None for own in is_own]))
        results = jax.device_get(jax.jit(run)(*map(np.stack, zip(*elements, strict=True))))
    for index, want in zip(np.ndindex(2, 2), wanted, strict=True):
        check_results(epilogue, [each[index] for each in results], want, np.float32, str(index))


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("seed", [0, 1])
def test_a_sharded_batch(seed, mapped):
    """Sums per channel cover the whole batch, and nothing is gathered."""
    case, kind, builder = layer(4, (5, 4), 3, 6, (2, 2), window_strides=(2, 1)), KINDS[seed], Builder()
    value = builder.sum
    for varies in epilogues.WAYS:
        value = value + builder.operand("float32", varies)
    stored = builder.store(value, "bfloat16")
    for action in (Action.SUM, Action.MOMENTS):
        for per_example in (True, False)[: 2 - mapped]:
            builder.reduce(action, stored, per_example=per_example)
    inputs, sums = drawn(case, kind, epilogue := builder.build(), "bfloat16")
    is_own, run = (
        [True, False, *(each.varies.has_examples for each in epilogue.operands)],
        fused(case, kind, epilogue, "bfloat16"),
    )
    if mapped:  # Its axis joins the batch, as every sink has examples.
        one = run
        run = lambda *given: [  # noqa: E731
            each[1]
            for each in jax.vmap(one, [0 if own else None for own in is_own])(
                *(jnp.stack([0 * a, a]) if own else a for a, own in zip(given, is_own, strict=True))
            )
        ]
    mesh = jax.sharding.Mesh(jax.devices("cpu"), ("data",))
    placed = jax.device_put(inputs, [jax.NamedSharding(mesh, jax.P("data") if own else jax.P()) for own in is_own])
    with running_on("emulated", Pick()):
        program = jax.jit(run).lower(*placed).compile()
    check_results(epilogue, program(*placed), expected(epilogue, sums, inputs[2:], np.float32), np.float32)
    assert "all-gather" not in program.as_text()


AWKWARD = np.float32(
    [0.0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 0.5, -2, 3, 1 + 2**-8, 70_000, 1e-20, -1e30, 3e38, -90]
)


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=FULL)])
@pytest.mark.parametrize("half", range(2))
def test_every_operation_on_zeros_infinities_and_nan(anywhere, half, dtype):
    """XLA's own results are the last word on signs of zero. It flushes subnormal numbers on the CPU."""
    grid = [each.reshape(1, -1, 1).astype(dtype) for each in np.meshgrid(AWKWARD, AWKWARD, AWKWARD[:7])]
    names, builder = list(RULES)[half::2], Builder()
    inputs = [builder.operand(dtype, Varies.ALL) for _ in grid]
    for name in names:
        builder.store(builder.apply(name, *inputs[: RULES[name].arity]), dtype)
    epilogue, case = builder.build(), layer(1, (grid[0].size,), 1, 1, (1,))
    with jax.enable_x64(dtype == "float64"):
        theirs = jax.device_get(
            jax.jit(lambda *given: [RULES[name].jax(*given[: RULES[name].arity]).astype(dtype) for name in names])(
                *grid
            )
        )
        with anywhere():
            results = jax.device_get(
                jax.jit(fused(case, Pass.FORWARD, epilogue, dtype))(grid[0], np.ones((1, 1, 1), dtype), *grid)
            )
    check_results(epilogue, results, expected(epilogue, grid[0], grid, jnp.dtype(dtype).type), dtype)
    for name, got, want in zip(names, results, theirs, strict=True):
        special = ~np.isfinite(want) | ((want == 0) & (got == 0))
        np.testing.assert_array_equal(got[special], want[special], name)
        np.testing.assert_array_equal(*(np.signbit(each[special & ~np.isnan(want)]) for each in (got, want)), name)


def test_whole_powers_and_constants_of_either_zero():
    case, (builder, other) = layer(1, (4,), 1, 1, (1,)), (Builder(), Builder())
    exponents = (0, 1, 2, 5, -3)
    for exponent in exponents:
        builder.store(builder.sum**exponent, "float32")
    for number in (0.0, -0.0, float("inf"), float("nan")):
        builder.store(builder.constant(number), "float32")
    x = np.float32([-2, 0.5, 3, 0]).reshape(1, 4, 1)
    with running_on("emulated", Pick()):
        results = jax.jit(fused(case, Pass.FORWARD, builder.build(), "float32"))(x, np.ones((1, 1, 1), np.float32))
    np.testing.assert_allclose(results[:5], [jax.lax.integer_pow(x, exponent) for exponent in exponents], 1e-6)
    assert [str(each.ravel()[0]) for each in results[5:]] == ["0.0", "-0.0", "inf", "nan"]
    other.apply("add", other.sum)
    with pytest.raises(ValueError, match="sinks must have at least one"):
        other.build()


def test_the_derivatives_of_a_record_are_those_of_its_expression():
    case, builder = layer(2, (5,), 3, 4, (2,)), Builder()
    mask, scale = builder.operand("bool", Varies.ALL), builder.operand("float32", Varies.EXAMPLE_CHANNEL)
    value = builder.store(builder.apply("select", mask, builder.apply("tanh", builder.sum * scale), 0), "float32")
    builder.reduce(Action.MOMENTS, value)
    (x, w, *further), _ = drawn(case, Pass.FORWARD, epilogue := builder.build(), "float32")

    def on_lax(x, w, mask, scale):
        y = jnp.where(mask, jnp.tanh(jax.lax.conv_general_dilated(x, w, **case.arguments) * scale[:, None]), 0)
        return y, jnp.stack([y.mean((0, 1)), y.var((0, 1))])

    def gradients(run):
        loss = lambda *given: sum(jnp.sin(each).sum() for each in run(*given))  # noqa: E731
        return jax.jit(jax.vmap(jax.grad(loss, (0, 1, 3)), (None, 0, None, None)))(x, np.stack([w, -2 * w]), *further)

    with jax.default_device(jax.devices("cpu")[0]):
        for got, want in zip(gradients(fused(case, Pass.FORWARD, epilogue, "float32")), gradients(on_lax), strict=True):
            np.testing.assert_allclose(got, want, 1e-5, 1e-5)
