"""NaN and Inf reach the results whose sums hold them, and spread no further than docs/numerics.md says."""

from functools import partial
from itertools import permutations

import jax
import numpy as np
import pytest
from jax import lax
from scipy.ndimage import maximum_filter, maximum_filter1d

import jaxconv
from jaxconv.problem import Pass
from jaxconv.rewrites.blocks import Blocks
from jaxconv.rewrites.channels import Join
from jaxconv.rewrites.route import Route
from jaxconv.rewrites.strides import Strides
from jaxconv.rewrites.taps import Span
from tests import covering, oracle
from tests.harness import describe, draw, every_candidate, mapped_oracle, passes
from tests.layers import LAYERS, REWRITTEN
from tests.oracle import Layer

NAMES = ["3x3", "pointwise", "strided", "causal_3d", "grouped", "depthwise", "odd_channels", "instances"]
NAMES += [
    "tf32",
    "exact_instances",
    "exact_stem",
    "stem",
    "odd_rows",
    "narrow_groups",
    "depthwise_strided",
    "stencil",
    "depthwise_large",
    "depthwise_wide",
    "depthwise_7x7",
    "depthwise_dilated",
    "large_stencil",
    "two_channels",
    "strided_head",
]
NAMES += [name for name, (way, *_) in REWRITTEN.items() if way != "trim"]


def within_groups(required, groups, reach):
    bad = required.reshape(*required.shape[:-1], groups, -1).any(-1)
    return maximum_filter1d(bad, 2 * reach + 1, mode="constant").repeat(required.shape[-1] // groups, -1)


def allowed(problem, plan, tensor, required):
    """Where a result may be non-finite, if it must be at `required`. Leading axes are instances."""
    rank = len(problem.axes)
    if tensor not in problem.kind.operands:
        return required
    if problem.kind is Pass.BACKWARD_WEIGHT:
        return required | required.any(tuple(range(-2 - rank, -2)), keepdims=True)  # Other taps.
    if tensor == "w":
        return required | required.any(tuple(range(-2 - rank, -1)), keepdims=True)  # Pixels where it meets padding.
    last = rank - 1
    for way in Route(problem, plan.rewrites).ways:
        if isinstance(way, Span):
            last = max((index for index in range(rank) if not way.number >> index & 1), default=last)
        if isinstance(way, Blocks):
            pixels = way.number * (problem.axes[last].stride if problem.kind is Pass.BACKWARD_DATA else 1)
            required = maximum_filter1d(required, 4 * pixels + 1, last - rank - 1, mode="constant")
        if isinstance(way, Strides):
            reach = [axis.stride - 1 if problem.kind is Pass.BACKWARD_DATA else 1 for axis in problem.axes]
            required = maximum_filter(required, [2 * each + 1 for each in reach], axes=range(-1 - rank, -1))
        if isinstance(way, Join):
            required = within_groups(required, problem.groups, way.number - 1)
    if plan.family == "toeplitz":
        return maximum_filter1d(required, 2 * 22 + 1, -2, mode="constant")
    if plan.family == "banded":
        return maximum_filter1d(required, 2 * 14 * problem.axes[-1].dilation + 1, -2, mode="constant")
    if plan.family == "thin" and problem.groups > 1 and max(problem.channels, problem.features) <= 8:
        required = within_groups(required, problem.groups, 16 // max(problem.channels, problem.features) - 1)
    if plan.family == "thin":
        strides = [axis.stride if problem.kind is Pass.BACKWARD_DATA else 1 for axis in problem.axes]
        spreads = [1] * (rank - len(plan.tiling.spread)) + [*plan.tiling.spread]
        size = [1] * (required.ndim - rank - 1) + [*2 * np.multiply(strides, spreads) - 1, 1]
        required = maximum_filter(required, size)  # Other phases.
    return required


@pytest.mark.parametrize("name", covering.every(3, NAMES))
def test_non_finite_values_stay_in_their_windows(backend, name):
    case, settings = LAYERS.get(name) or REWRITTEN[name][1:]
    maps, count = settings.get("maps", ()), settings.get("count", 2)
    clean = draw(case, settings.get("dtype", "bfloat16"), integers=True, maps=maps, count=count)
    program, runs = every_candidate(backend, passes(case, maps=maps), clean, rewritten=name in REWRITTEN)
    for index, tensor in enumerate("xwy"):
        inputs = [each.copy() for each in clean]
        # Elements at the seams between examples or instances are the likeliest to leak.
        seam = inputs[index][0].size % inputs[index].size
        inputs[index].flat[[seam, -1]] = np.nan, -np.inf
        wanted = mapped_oracle(case, maps, *inputs)
        for results, plans in zip(program(*inputs), runs, strict=True):
            for problem, plan in plans.items():
                kind, want = problem.kind, wanted[list(Pass).index(problem.kind)]
                label = f"{kind} with a bad {tensor} ({describe(plans)})"
                got, required = np.float64(results[kind]), ~np.isfinite(want)
                assert required.any() == (tensor in kind.operands), label
                assert not np.isfinite(got[required]).any(), label
                free = allowed(problem, plan, tensor, required)
                sure = ~free | np.isfinite(got)
                np.testing.assert_array_equal(got[sure], np.float64(want.astype(results[kind].dtype))[sure], label)


FILTER_LAYOUTS = ["".join(order) for order in permutations("WIO")]


@pytest.mark.parametrize("spread", [1, 2])
@pytest.mark.parametrize("accelerated", [False, True])
def test_a_layer_with_its_channels_first_of_all_is_no_weight_gradient(anywhere, accelerated, spread):
    """Only under `accelerate`, and with the summed channels first in both operands, may a call be one."""
    x, w = np.ones((8, 2, 8), np.float32), {"W": 2, "I": 8, "O": 8}
    x[0, 0, 0] = np.nan
    function = jaxconv.accelerate(lax.conv_general_dilated) if accelerated else jaxconv.conv_general_dilated
    for layout in (each for each in FILTER_LAYOUTS if not (accelerated and each[0] == "I")):
        arguments = {"padding": [(0, 2 - spread)], "lhs_dilation": (spread,)}
        case = Layer(x.shape, tuple(map(w.get, layout)), arguments | {"dimension_numbers": ("CWN", layout, "NWC")})
        operands = x, np.ones(case.rhs_shape, np.float32)
        with anywhere():
            got = jax.jit(partial(function, **case.arguments))(*operands)
        wanted = oracle.passes(case, *operands, np.zeros(case.out_shape))[0]
        assert np.isnan(wanted).sum() == 8
        np.testing.assert_array_equal(got, wanted, layout)
