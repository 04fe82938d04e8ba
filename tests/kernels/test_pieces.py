"""A pass that reads the pieces of its image in turn into one accumulator, against the oracle."""

from dataclasses import replace

import numpy as np
import pytest

from jaxconv import planner
from jaxconv.gpu import H100, TARGETS
from jaxconv.plan import UnservedError
from jaxconv.problem import Axis, Pass, Problem
from tests import covering
from tests.epilogues import check_results, expected, fused, random_epilogue
from tests.harness import describe, every_candidate, layer
from tests.kernels.test_prologues import case_of

# The layer has as many channels as features, so that the pieces serve both passes.
CASES = {
    "3x3": (layer(2, (9, 20), 136, 136, (3, 3)), "bfloat16", (64, 32, 32, 8), 3),
    "pointwise": (layer(3, (11, 7), 192, 192, (1, 1)), "float16", (64, 128), 3),
    "strided": (layer(2, (13, 11), 72, 72, (3, 2), window_strides=(2, 2)), "bfloat16", (16, 56), 3),
    "split": (layer(1, (5, 6), 264, 264, (3, 3)), "bfloat16", (128, 64, 72), 12),
    "most": (layer(2, (4, 5, 9), 128, 128, (2, 1, 3)), "bfloat16", (16,) * 8, 3),
    "tf32": (layer(2, (90,), 52, 52, (5,), rhs_dilation=(2,)), "float32", (32, 8, 12), 3),
    "exact": (layer(2, (9, 9), 72, 72, (2, 3), precision="highest"), "float32", (32, 40), 3),
}
KINDS = (Pass.FORWARD, Pass.BACKWARD_DATA)
RUNS = [(name, kind) for name in CASES for kind in KINDS]


def in_pieces(inputs, pieces):
    first, *later = np.split(inputs[0], np.cumsum(pieces[:-1]), -1)
    return [first, *inputs[1:], *later]


@pytest.mark.parametrize(("name", "kind"), covering.every(3, RUNS))
def test_the_sums(backend, name, kind):
    case, dtype, pieces, sms = CASES[name]
    inputs, sums = case_of(case, kind, (), dtype)
    inputs = in_pieces(inputs, pieces)
    function = fused(case, kind, None, dtype, pieces=pieces)
    program, runs = every_candidate(backend, function, inputs, sms=sms, among=covering.one_of_each_family)
    for (result,), plans in zip(program(*inputs), runs, strict=True):
        np.testing.assert_array_equal(np.float64(result), np.float64(sums.astype(result.dtype)), describe(plans))


@pytest.mark.parametrize(("seed", "name", "kind"), covering.every(8, [(i, *each) for i, each in enumerate(RUNS)]))
def test_with_an_epilogue(backend, seed, name, kind):
    case, dtype, pieces, sms = CASES[name]
    epilogue = random_epilogue(seed, dtype)
    inputs, sums = case_of(case, kind, (), dtype, epilogue, seed)
    inputs[1] = inputs[1] / np.asarray(64, inputs[1].dtype)
    wanted, inputs = expected(epilogue, sums / 64, inputs[2:], np.float32), in_pieces(inputs, pieces)
    program, runs = every_candidate(backend, fused(case, kind, epilogue, dtype, pieces=pieces), inputs, sms=sms)
    for results, plans in zip(program(*inputs), runs, strict=True):
        check_results(epilogue, results, wanted, np.float32, describe(plans))


WIDE = Problem(Pass.FORWARD, 1, 8, 1, 128, 128, (Axis(32, 3),) * 2, "bfloat16", "bfloat16", pieces=(64, 64))


@pytest.mark.parametrize(
    ("problem", "gpu", "reason"),
    [
        (replace(WIDE, dtype="float32", out_dtype="float32"), TARGETS["sm_75"], "no kernel reads pieces"),
        (replace(WIDE, pieces=(64, 32)), H100, "must be all channels"),
        (replace(WIDE, kind=Pass.BACKWARD_WEIGHT), H100, "only a dense pass"),
    ],
)
def test_what_no_kernel_takes_is_refused(problem, gpu, reason):
    with pytest.raises(UnservedError, match=reason):
        planner.cheapest(problem, gpu)
