"""What `mma` has for GPUs other than Hopper: shared patches, prologues and pieces, against the oracle."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from jaxconv import planner
from jaxconv.gpu import TARGETS
from jaxconv.problem import Pass
from tests import covering
from tests.epilogues import expected, fused
from tests.harness import Pick, layer, running_on
from tests.kernels.test_pieces import in_pieces
from tests.kernels.test_prologues import case_of, seeded

PATCHES = {
    "same": (layer(3, (7, 13), 40, 48, (3, 3)), "bfloat16"),
    "valid": (layer(5, (9, 6), 32, 24, (2, 3), padding="VALID"), "float16"),
    "full": (layer(2, (5, 7), 24, 40, (2, 4), padding=((1, 1), (3, 3))), "bfloat16"),
    "cropped": (layer(2, (150,), 16, 32, (3,), padding=((1, -1),), rhs_dilation=(3,)), "bfloat16"),
    "strided_rows": (layer(2, (11, 9), 20, 36, (3, 3), window_strides=(2, 1)), "float32"),
    "causal_3d": (layer(2, (3, 4, 9), 16, 16, (2, 2, 3), padding=((1, 0), (0, 1), (2, 0))), "bfloat16"),
    "groups": (layer(2, (6, 10), 64, 132, (1, 5), 2), "bfloat16"),
    "odd": (layer(2, (6, 17), 17, 27, (2, 2)), "bfloat16"),
    "exact": (layer(2, (5, 11), 24, 24, (2, 3), precision="highest"), "float32"),
}
RUNS = [(name, kind) for name in PATCHES for kind in Pass]


class OnMma(Pick):
    """The cheapest tiling on three SMs, an A100's for Hopper's, among those that share a patch if any does."""

    def __call__(self, problem, gpu):
        family, gpu = planner.FAMILIES["mma"], replace(TARGETS["sm_80"] if gpu.capability == 90 else gpu, sms=3)
        layout = min(family.layouts(problem, gpu), key=lambda each: (not each.shares_patch, family.cost_us(each)))
        assert layout.shares_patch or problem.taps == 1
        return planner.built(problem, gpu, "mma", family.tiling(layout), by_example=False)


def check(backend, function, inputs, *wanted):
    with running_on(backend, OnMma()):
        results = jax.jit(function)(*inputs)
    for got, want in zip(results, wanted, strict=True):
        np.testing.assert_array_equal(np.float64(got), np.float64(want.astype(got.dtype)))


@pytest.mark.parametrize(("name", "kind"), covering.every(2, RUNS))
def test_taps_share_a_patch(backend, name, kind):
    case, dtype = PATCHES[name]
    inputs, sums = case_of(case, kind, (), dtype)
    check(backend, fused(case, kind, None, dtype), inputs, sums)


@pytest.mark.parametrize(("seed", "name", "kind"), covering.every(4, [(i, *each) for i, each in enumerate(RUNS)]))
def test_a_patch_with_prologues(backend, seed, name, kind):
    case, dtype = PATCHES[name]
    inputs, sums = case_of(case, kind, prologues := seeded(kind, seed, dtype), dtype)
    check(backend, fused(case, kind, None, dtype, prologues), inputs, sums)


@pytest.mark.parametrize("kind", covering.every(2, [Pass.FORWARD, Pass.BACKWARD_DATA]))
@pytest.mark.parametrize(("taps", "pieces"), [((3, 3), (8, 40, 24)), ((1, 1), (6, 66))])
def test_pieces_of_any_width(backend, kind, taps, pieces):
    case = layer(2, (7, 13), 72, 72, taps)
    inputs, sums = case_of(case, kind, (), "bfloat16")
    check(backend, fused(case, kind, None, "bfloat16", pieces=pieces), in_pieces(inputs, pieces), sums)


@pytest.mark.parametrize("kind", covering.every(2, [Pass.FORWARD, Pass.BACKWARD_DATA]))
def test_a_prologue_that_is_stored(backend, kind):
    case, prologue = layer(3, (13, 11), 272, 296, (1, 1), 2), replace(seeded(kind, 4, "bfloat16")[0], is_stored=True)
    inputs, sums = case_of(case, kind, (prologue,), "bfloat16")
    stored = expected(prologue.record, np.float64(inputs[0]), inputs[2:], np.float32)[0].value
    check(backend, fused(case, kind, None, "bfloat16", (prologue,)), inputs, sums, stored)
