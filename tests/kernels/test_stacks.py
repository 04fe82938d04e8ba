"""Every family reads and writes its slice of a stack in place, and touches no other."""

import pytest

from benchmarks.jobs import masked_gradient
from jaxconv.planner import FAMILIES
from jaxconv.problem import Pass
from tests import covering
from tests.epilogues import check_epilogue, random_epilogue
from tests.harness import check_layer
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
    case, settings = LAYERS[name]
    assert check_layer(backend, case, **settings, sliced=True, among=lambda _, plans: plans[:1])


@pytest.mark.parametrize("seed", covering.cases(range(24), lambda index, _: index < 2))
def test_a_random_epilogue(backend, seed):
    case, kind = LAYERS[("3x3", "strided", "pointwise")[seed % 3]][0], (Pass.FORWARD, Pass.BACKWARD_DATA)[seed // 3 % 2]
    epilogue = random_epilogue(seed, "bfloat16", per_example=seed % 2 == 0)
    assert check_epilogue(backend, case, kind, epilogue, sliced=True)
