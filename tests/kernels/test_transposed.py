"""The TF32 weight gradient that takes x through registers and transposes y, in each of its shapes."""

from contextlib import suppress
from dataclasses import replace
from random import Random

import jax
import pytest

from jaxconv import planner
from jaxconv.gpu import H100
from jaxconv.plan import UnservedError
from jaxconv.problem import Pass
from tests import covering
from tests.harness import Expectation, draw, layer, offered, passes, running_on

LAYERS = {
    "3x3": (layer(3, (14, 13), 96, 68, (3, 3)), ()),
    "pointwise": (layer(2, (31, 9), 200, 260, (1, 1)), ()),
    "strided": (layer(3, (22, 19), 36, 48, (3, 4), window_strides=(2, 3)), ()),
    "dilated_1d": (layer(2, (300,), 32, 32, (7,), rhs_dilation=(5,)), ()),
    "five_taps": (layer(1, (4, 6, 21), 40, 24, (2, 1, 5)), ()),
    "grouped": (layer(2, (9, 9), 72, 120, (2, 2), groups=3), ()),
    "instances": (layer(2, (9, 7), 64, 32, (3, 3)), ((0, 0),)),
}


def plans_of(problem, gpu):
    for name in ("im2col", "halo"):
        with suppress(UnservedError):
            for layout in planner.FAMILIES[name].layouts(problem, gpu):
                if layout.tiling.transposes:
                    yield planner.built(problem, gpu, name, layout.tiling)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.instructions(90)
def test_its_tilings(backend, name):
    case, maps = LAYERS[name]
    function = passes(case, maps=maps, kinds=[Pass.BACKWARD_WEIGHT])
    drawn = [draw(case, "float32", integers=each, maps=maps) for each in (True, False)]
    (problem,) = offered(function, drawn[0])
    plans = [*plans_of(problem, replace(H100, sms=4))]
    count = 6 if covering.EXHAUSTIVE else 1
    for plan in Random(name).sample(plans, count):
        with running_on(backend, lambda *_, plan=plan: plan):
            program = jax.jit(function).lower(*drawn[0]).compile()
        for inputs in drawn:
            Expectation(case, inputs, maps).check(program(*inputs), plan.tile)
