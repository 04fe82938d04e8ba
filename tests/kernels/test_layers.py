"""Every candidate plan of every family, on the layers of tests/layers.py."""

from functools import cache

import jax
import numpy as np
import pytest
from jax import lax

import jaxconv
from jaxconv.planner import FAMILIES
from jaxconv.problem import Pass
from tests.harness import Expectation, check_layer, draw, offered, passes
from tests.layers import LAYERS


@cache
def plans_of(name):
    case, settings = LAYERS[name]
    dtype, maps = settings.get("dtype", "bfloat16"), settings.get("maps", ())
    with jax.enable_x64(dtype == "float64"):
        inputs = draw(case, dtype, integers=True, maps=maps, count=settings.get("count", 2))
        problems = offered(passes(case, maps=maps), inputs, sms=settings.get("sms", 3))
    return {plan for plans in problems.values() for plan in plans}


@pytest.mark.parametrize("name", LAYERS)
def test_layer(backend, name):
    case, settings = LAYERS[name]
    assert {plan for _, plan in check_layer(backend, case, **settings)} == plans_of(name)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_layers_reach_every_pass_of_every_family(family):
    """It looks at the kernels that `test_layer` runs, with each layer's own settings."""
    launched = {launch.name for name in LAYERS for plan in plans_of(name) for launch in plan.launches}
    assert {f"jaxconv_{family}_{kind}" for kind in Pass} <= launched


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
