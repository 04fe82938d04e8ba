"""The candidate plans of every family, on the layers of tests/layers.py."""

from functools import cache

import jax
import numpy as np
import pytest
from jax import lax

import jaxconv
from jaxconv.planner import FAMILIES
from jaxconv.problem import Pass
from tests import card, covering
from tests.harness import Expectation, check_layer, draw, offered, passes
from tests.layers import LAYERS


@cache
def plans_of(name, kind, backend):
    case, settings = LAYERS[name]
    dtype, maps = settings.get("dtype", "bfloat16"), settings.get("maps", ())
    with jax.enable_x64(dtype == "float64"):
        inputs = draw(case, dtype, integers=True, maps=maps, count=settings.get("count", 2))
        (plans,) = offered(passes(case, maps=maps, kinds=[kind]), inputs, backend, sms=settings.get("sms", 3)).values()
    return plans


@cache
def covering_set(backend):
    """Each kernel gets every value of every switch, and each layer at least one kernel."""
    every = [(name, kind, plan) for name in LAYERS for kind in Pass for plan in plans_of(name, kind, backend)]
    return covering.covering({key: {key[0], *covering.switches(key[2])} for key in every})


@pytest.mark.parametrize("name", LAYERS)
def test_layer(backend, name):
    case, settings = LAYERS[name]
    other = None if card.is_hopper(backend) else backend  # One search serves both backends.
    chosen = [(kind, plan) for kind in Pass for plan in plans_of(name, kind, other)]
    if not covering.EXHAUSTIVE:
        chosen = [each for each in chosen if (name, *each) in covering_set(other)]
    kinds, wanted = map(set, zip(*chosen, strict=True))
    ran = check_layer(backend, case, **settings, kinds=kinds, among=lambda _, plans: [p for p in plans if p in wanted])
    assert {plan for _, plan in ran} == wanted


def test_the_covering_set_reaches_every_pass_of_every_family():
    launched = {launch.name for *_, plan in covering_set(None) for launch in plan.launches}
    assert {f"jaxconv_{family}_{kind}" for family in FAMILIES for kind in Pass} <= launched


@pytest.mark.gpu
@pytest.mark.autotuned
@pytest.mark.parametrize(
    "name", covering.every(4, ["3x3", "wide", "strided", "transposed", "causal_3d", "long_1d", "depthwise", "tf32"])
)
def test_the_planners_choice_matches_lax(name):
    case, settings = LAYERS[name]
    inputs = draw(case, settings.get("dtype", "bfloat16"), integers=True)
    inputs = [np.sign(each) for each in inputs]  # cuDNN may round partial sums, so they must stay small.
    with jaxconv.options(strict=True):
        ours = passes(case)(*inputs)
    Expectation(case, inputs).check(ours)
    for kind, theirs in passes(case, lax.conv_general_dilated)(*inputs).items():
        np.testing.assert_array_equal(ours[kind], theirs, kind)
