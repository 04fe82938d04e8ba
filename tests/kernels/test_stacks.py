"""Every family reads and writes its slice of a stack in place, and touches no other."""

from dataclasses import replace
from itertools import product
from math import prod

import jax
import numpy as np
import pytest

import jaxconv
from benchmarks.jobs import masked_gradient
from jaxconv.planner import FAMILIES
from jaxconv.problem import Pass
from tests import covering, oracle
from tests.epilogues import check_epilogue, random_epilogue
from tests.harness import Pick, check_layer, draw, passes, running_on
from tests.kernels.test_prologues import check_prologues, with_every_operand
from tests.layers import LAYERS, showcase

QUICK = ("strided", "instances", "tf32", "long_sum", "odd_channels")


def check_family(backend, family):
    """Its three passes, an epilogue with further results, and a prologue."""
    case, settings = showcase(family), {"family": family, "sliced": True, "among": covering.one_of_each_family}
    check_epilogue(backend, case, Pass.BACKWARD_DATA, masked_gradient("bfloat16"), **settings)
    if FAMILIES[family].takes_prologues:
        check_prologues(backend, case, Pass.BACKWARD_WEIGHT, tuple(map(with_every_operand, "xy")), **settings)
    return check_layer(backend, case, **settings, kinds=[Pass.FORWARD, Pass.BACKWARD_WEIGHT])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family(backend, family):
    assert {plan.family for _, plan in check_family(backend, family)} == {family}


@pytest.mark.parametrize("name", covering.cases(LAYERS, lambda _, name: name in QUICK))
def test_a_layer(backend, name):
    """With an odd count of instances, a slice is aligned only if each instance's part is."""
    case, settings = LAYERS[name]
    settings = settings | {"count": 3} if prod(case.rhs_shape) % 8 else settings
    assert check_layer(backend, case, **settings, sliced=True, among=lambda _, plans: plans[:1])


@pytest.mark.parametrize(("family", "dtype"), covering.every(3, product(FAMILIES, ["float32", "bfloat16"])))
def test_a_shared_filters_gradient_is_added_up_in_its_pass(backend, family, dtype):
    shown = showcase(family)
    case = replace(shown, lhs_shape=(48, *shown.lhs_shape[1:]))
    drawn = [draw(case, "bfloat16", integers=True, seed=seed) for seed in range(3)]
    (x, _, y), w = map(np.stack, zip(*drawn, strict=True)), drawn[0][1]
    x = x * (np.random.default_rng(0).random(x.shape) < 0.1)  # So that the sums are exact in 16 bits.
    y = y * (np.random.default_rng(1).random(y.shape) < min(0.05, 400 * y.shape[-1] / y[0].size))

    def step(total, own):
        return total + passes(case)(own[0], w, own[1])[Pass.BACKWARD_WEIGHT].astype(dtype), None

    def split(_, plans):
        return [plan for plan in plans if len(plan.launches) > 1]

    with running_on(backend, Pick(family=family, among=split)):
        run = jax.jit(jaxconv.accelerate(lambda start, x, y: jax.lax.scan(step, start, (x, y))[0]))
        lowered = run.lower(w.astype(dtype), x, y)
        assert "accumulates = true" in lowered.as_text()
        got = lowered.compile()(w.astype(dtype), x, y)
    wanted = np.float64(w) + sum(oracle.passes(case, own, w, other)[2] for own, other in zip(x, y, strict=True))
    assert 8 < abs(wanted).max() < 256
    np.testing.assert_array_equal(np.float64(got), wanted)


@pytest.mark.parametrize("seed", covering.cases(range(24), lambda index, _: index < 2))
def test_a_random_epilogue(backend, seed):
    case, kind = LAYERS[("3x3", "strided", "pointwise")[seed % 3]][0], (Pass.FORWARD, Pass.BACKWARD_DATA)[seed // 3 % 2]
    epilogue = random_epilogue(seed, "bfloat16", per_example=seed % 2 == 0)
    assert check_epilogue(backend, case, kind, epilogue, sliced=True)
