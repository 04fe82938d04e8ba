"""The variants of kernels that a family's plain layer does not reach give the same bits on every run."""

import numpy as np
import pytest

from jaxconv.problem import Pass
from tests import covering
from tests.epilogues import fused
from tests.harness import every_candidate
from tests.kernels import test_both_gradients as both
from tests.kernels.test_prologues import case_of, seeded
from tests.layers import LAYERS
from tests.ops import test_fp8 as fp8
from tests.runtime.programs import digest


def repeated(backend, function, inputs, among=covering.one_of_each_family, **settings):
    """Returns the plans. Sums of integers would be exact in any order, so the inputs are drawn again."""
    random = np.random.default_rng(0)
    inputs = [random.standard_normal(each.shape).astype(each.dtype) for each in inputs]
    program, runs = every_candidate(backend, function, inputs, among=among, **settings)
    assert len({digest(program(*inputs)) for _ in range(50 if backend == "gpu" else 2)}) == 1
    return [plan for plans in runs for plan in plans.values()]


@pytest.mark.parametrize("name", ["depthwise", "narrowing"])
def test_both_gradients(backend, name):
    case, dtype = both.CASES[name]
    epilogue = both.both_epilogue(case, dtype, 1)
    assert repeated(backend, fused(case, both.KIND, epilogue, dtype), both.drawn(case, dtype, epilogue, ())[0])


@pytest.mark.instructions(90)
def test_fp8(backend):
    case = fp8.LAYERS["wide"]
    inputs = [np.zeros(shape, fp8.E4M3) for shape in (case.lhs_shape, case.rhs_shape)]
    assert repeated(backend, fp8.convolution(case, "float32"), inputs, fp8.as_it_is)


@pytest.mark.parametrize("kind", [Pass.FORWARD, Pass.BACKWARD_WEIGHT])
def test_banded_with_shared_planes_and_a_prologue(backend, kind):
    def sharing(problem, plans):
        return sorted(plans, key=lambda plan: not plan.tiling.shares_planes)[:1]

    case, prologues = LAYERS["depthwise_cube"][0], seeded(kind, 0, "bfloat16")
    function, inputs = fused(case, kind, None, "bfloat16", prologues), case_of(case, kind, prologues, "bfloat16")[0]
    (plan,) = repeated(backend, function, inputs, sharing, family="banded")[:1]
    assert plan.tiling.shares_planes or covering.EXHAUSTIVE
