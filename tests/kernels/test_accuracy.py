"""The errors that docs/numerics.md promises, whichever family runs a pass."""

from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxconv
from jaxconv.problem import Pass
from tests import card, covering, oracle
from tests.harness import Expectation, abstract_inputs, describe, draw, every_candidate, layer, passes


def fma_error(first, second):
    """The root-mean-square error of `first @ second`, summed term by term with one float32 rounding each."""
    first, second = np.float64(first), np.float64(second)
    total = np.zeros((len(first), second.shape[1]), np.float32)
    for column, row in zip(first.T, second, strict=True):
        total = np.float32(total + np.outer(column, row))
    return np.sqrt(np.mean((total - first @ second) ** 2))


@pytest.mark.parametrize("channels", covering.every(4, [16, 32, 256, 1024]))
@pytest.mark.parametrize("mean", [0, 3], ids=["centred", "positive"])
def test_error_at_the_highest_precision(backend, channels, mean):
    """Positive terms show the bias of tensor cores, which truncate as they add."""
    case = layer(1, (channels,), channels, channels, (1,), precision="highest")
    inputs = [each + np.float32(mean) for each in draw(case, "float32", integers=False)]
    x, w, y = (each[0] for each in inputs)
    bounds = [fma_error(first[:64], second) for first, second in ((x, w), (y, w.T), (x.T, y))]
    wanted = oracle.passes(case, *inputs)
    program, runs = every_candidate(backend, passes(case), inputs, among=covering.one_of_each_family)
    for results, plans in zip(program(*inputs), runs, strict=True):
        for kind, want, bound in zip(Pass, wanted, bounds, strict=True):
            ratio = np.sqrt(np.mean((np.float64(results[kind]) - want) ** 2)) / bound
            print(f"{ratio:.2f} times the error of FMAs: {describe({p: plans[p] for p in plans if p.kind is kind})}")
            assert ratio <= 2, f"{kind} ({describe(plans)})"


def of_one_sign(case, dtype):
    """Tensor cores truncate as they add, which random signs would hide."""
    random = np.random.default_rng(0)
    x, w, y = (random.uniform(0.5, 1, like.shape).astype(jnp.dtype(dtype)) for like in abstract_inputs(case, dtype))
    return x, w, y.astype(abstract_inputs(case, dtype)[2].dtype)


def wide_passes(case, kind):
    """One pass of 16-bit operands, with a float32 result."""
    arguments = case.arguments | {"preferred_element_type": "float32"}
    return {
        Pass.FORWARD: lambda x, w, y: {kind: jaxconv.conv_general_dilated(x, w, **arguments)},
        Pass.BACKWARD_DATA: lambda x, w, y: {kind: jaxconv.conv_backward_data(y, w, x.shape, **arguments)},
        Pass.BACKWARD_WEIGHT: lambda x, w, y: {kind: jaxconv.conv_backward_weight(x, y, w.shape, **arguments)},
    }[kind]


LONG_SUMS = {
    "emulated": {
        "forward": (Pass.FORWARD, layer(1, (5,), 8192, 8, (3,))),
        "strided": (Pass.BACKWARD_DATA, layer(1, (6,), 8, 16384, (3,), window_strides=(2,))),
        "weight": (Pass.BACKWARD_WEIGHT, layer(1, (60_000,), 8, 8, (2,))),
    },
    "gpu": {
        "forward": (Pass.FORWARD, layer(2, (32, 32), 1024, 128, (3, 3))),
        "short": (Pass.FORWARD, layer(2, (32, 32), 64, 64, (3, 3))),
        "pointwise": (Pass.FORWARD, layer(2, (32, 32), 192, 64, (1, 1))),
        "border": (Pass.FORWARD, layer(2, (2, 9, 9), 96, 64, (3, 3, 3))),
        "head": (Pass.FORWARD, layer(2, (32, 32), 256, 8, (3, 3))),
        "long_filter": (Pass.FORWARD, layer(2, (500,), 64, 64, (15,))),
        "strided": (Pass.BACKWARD_DATA, layer(2, (32, 32), 64, 1024, (3, 3), window_strides=(2, 2))),
        "weight": (Pass.BACKWARD_WEIGHT, layer(16, (64, 64), 32, 64, (3, 3))),
    },
}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    ("where", "name"),
    [
        pytest.param(where, name, marks=getattr(pytest.mark, where))
        for where, each in LONG_SUMS.items()
        for name in each
    ],
)
def test_long_sums_of_one_sign_with_a_float32_result(where, name, dtype):
    kind, case = LONG_SUMS[where][name]
    inputs, index = of_one_sign(case, dtype), list(Pass).index(kind)
    expectation = Expectation(case, inputs)
    program, runs = every_candidate(where, wide_passes(case, kind), inputs, sms=1)
    for results, plans in zip(program(*inputs), runs, strict=True):
        error = abs(np.float64(results[kind]) - expectation.values[index]) / expectation.allowance(index, np.float32)
        print(f"{error.max():.2f} of the bound: {describe(plans)}")
        assert results[kind].dtype == np.float32
        assert error.max() <= 1, describe(plans)


VERY_LONG = {
    "dense": layer(1, (2**20,), 16, 16, (2,)),
    "wide": layer(1, (2**19,), 128, 64, (1,)),
    "depthwise": layer(1, (2048, 1024), 8, 8, (2, 9), groups=8),
}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "dtype"), covering.every(2, [("dense", "float32"), *product(VERY_LONG, ("bfloat16", "float16"))])
)
def test_a_million_terms_of_one_sign(name, dtype):
    """A 16-bit result loses no more than its own rounding besides. One SM splits a sum least."""
    case, kind = VERY_LONG[name], Pass.BACKWARD_WEIGHT
    inputs = [each / each.dtype.type(16) for each in of_one_sign(case, dtype)]
    wanted = oracle.passes(case, *inputs)[2]
    program, runs = every_candidate("gpu", passes(case, kinds=[kind]), inputs, sms=1, among=covering.one_of_each_family)
    for results, plans in zip(program(*inputs), runs, strict=True):
        error = abs(np.float64(results[kind]) / wanted - 1).max()
        print(f"relative error {error:.1e}: {describe(plans)}")
        assert error <= (2.0**-10 if dtype == "float32" else 0.75 * float(jnp.finfo(dtype).eps)), describe(plans)


@pytest.mark.emulated
def test_a_long_float16_sum_of_one_sign_in_the_emulator():
    """Its tensor cores truncate too."""
    case, kind = layer(1, (300_000,), 8, 8, (1,)), Pass.BACKWARD_WEIGHT
    inputs = [each / np.float16(4) for each in of_one_sign(case, "float16")]
    wanted = oracle.passes(case, *inputs)[2]
    function = passes(case, kinds=[kind])
    program, runs = every_candidate("emulated", function, inputs, sms=1, among=covering.one_of_each_family)
    for results, plans in zip(program(*inputs), runs, strict=True):
        assert abs(np.float64(results[kind]) / wanted - 1).max() <= 0.75 * 2.0**-10, describe(plans)


@pytest.mark.gpu
@pytest.mark.autotuned
def test_tf32_rounds_the_largest_float_to_infinity_as_lax_does():
    case = layer(8, (32, 32), 64, 64, (3, 3))
    x, w = np.zeros(case.lhs_shape, np.float32), np.full(case.rhs_shape, 0.5, np.float32)
    x[0, 5, 5, 0] = np.finfo(np.float32).max
    ours, theirs = (
        jax.device_get(each(x, w, **case.arguments))
        for each in (jaxconv.conv_general_dilated, lax.conv_general_dilated)
    )
    assert ours[0, 5, 5, 0] == theirs[0, 5, 5, 0] == np.inf
    exact = jaxconv.conv_general_dilated(x, w, **case.arguments, precision="highest")
    assert exact[0, 5, 5, 0] == x.max() / 2


def test_the_largest_float_stays_finite_at_the_highest_precision(backend):
    case = layer(1, (20,), 16, 16, (3,), precision="highest")
    x, w = np.zeros(case.lhs_shape, np.float32), np.full(case.rhs_shape, 0.5, np.float32)
    x[0, 5, 0] = np.finfo(np.float32).max
    inputs = x, w, np.zeros(case.out_shape, np.float32)
    forward = passes(case, kinds=[Pass.FORWARD])
    program, runs = every_candidate(backend, forward, inputs, among=covering.one_of_each_family)
    wanted = {"halo", "thin", "mma"} if card.of(backend).has_fast_tensor_cores else {"simt"}
    assert wanted & {*card.families(backend)} <= {plan.family for plans in runs for plan in plans.values()}
    assert {float(results[Pass.FORWARD][0, 5, 0]) for results in program(*inputs)} == {x.max() / 2}
