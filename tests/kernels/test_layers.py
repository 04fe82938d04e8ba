"""Every candidate plan of every family, on the layers of tests/layers.py."""

import numpy as np
import pytest
from jax import lax

import jaxconv
from jaxconv.planner import FAMILIES
from jaxconv.problem import Pass
from tests.harness import Expectation, check_layer, draw, offered, passes
from tests.layers import LAYERS, showcase


@pytest.mark.parametrize("name", LAYERS)
def test_layer(backend, name):
    case, settings = LAYERS[name]
    assert check_layer(backend, case, **settings)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_layers_reach_every_pass_of_every_family(family):
    case = showcase(family)
    plans = offered(passes(case), draw(case, "bfloat16", integers=True), sms=3)
    assert {problem.kind for problem, each in plans.items() for plan in each if plan.family == family} == set(Pass)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["3x3", "wide", "strided", "transposed", "causal_3d", "long_1d", "depthwise", "tf32"])
def test_the_planners_choice_matches_lax(name):
    case, settings = LAYERS[name]
    inputs = draw(case, settings.get("dtype", "bfloat16"), integers=True)
    inputs = [np.sign(each) for each in inputs]  # cuDNN may round partial sums, so they must stay small.
    with jaxconv.options(strict=True):
        ours = passes(case)(*inputs)
    Expectation(case, inputs).check(ours)
    for kind, theirs in passes(case, lax.conv_general_dilated)(*inputs).items():
        np.testing.assert_array_equal(ours[kind], theirs, kind)
