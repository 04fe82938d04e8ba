"""Sizes past 32-bit offsets and past 16-bit grid dimensions, on the cheapest plan of each family that takes them."""

from math import prod

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxconv.planner import FAMILIES
from jaxconv.problem import Pass
from tests import covering, separable
from tests.harness import Expectation, Pick, draw, families_serving, layer, one_pass, passes, running_on

HUGE = {
    "many_images": layer(70_000, (32, 31), 32, 32, (3, 3)),
    "one_image": layer(1, (12_000, 11_300), 16, 16, (2, 2)),
    "depthwise": layer(70_000, (23, 22), 64, 64, (2, 9), groups=64),
}
TINY = [layer(1, (4, 5), 8, 8, (2, 2)), layer(1, (4, 5), 8, 8, (2, 9), groups=8), layer(1, (40, 40), 8, 8, (2, 2))]


def served(cases, family):
    return [case for case in cases if all(family in families_serving(case, "bfloat16", kind) for kind in Pass)]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_has_a_huge_and_a_tiny_layer(family):
    assert served(TINY, family)
    assert any(min(prod(case.lhs_shape), prod(case.out_shape)) > 2**31 for case in served(HUGE.values(), family))
    assert any(case.lhs_shape[0] > 65_535 for case in served(HUGE.values(), family))


@pytest.mark.gpu
@pytest.mark.xdist_group("large")
@pytest.mark.parametrize(("name", "kind"), covering.every(4, [(name, kind) for name in HUGE for kind in Pass]))
def test_past_2_to_the_31_elements(name, kind):
    case, lowered = HUGE[name], []
    separable.require_memory(case, "bfloat16")
    for family in sorted(families_serving(case, "bfloat16", kind, "gpu")):
        with running_on("gpu", Pick(family=family)):
            function, arguments = one_pass(case, "bfloat16", kind)
            lowered.append(function.lower(*arguments))
    assert lowered
    for program in lowered:
        separable.check(case, "bfloat16", kind, program.compile())


@pytest.mark.gpu
@pytest.mark.parametrize("family", covering.every(3, FAMILIES))
def test_past_65535_instances(family):
    case, maps, cycle = served(TINY, family)[0], ((0, 0),), np.arange(70_000) % 7
    inputs = draw(case, "bfloat16", integers=True, maps=maps, count=7)
    # With so many instances, `stacked` offers no weight gradient.
    kinds = [kind for kind in Pass if (family, kind) != ("stacked", Pass.BACKWARD_WEIGHT)]
    with running_on("gpu", Pick(family=family)):
        results = jax.jit(passes(case, maps=maps, kinds=kinds))(*(each[cycle] for each in inputs))
    Expectation(case, inputs, maps).check({kind: result[:7] for kind, result in results.items()})
    assert all(jnp.array_equal(result, result[cycle]) for result in results.values())
