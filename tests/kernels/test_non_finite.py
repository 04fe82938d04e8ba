"""NaN and Inf reach the results whose sums hold them, and spread no further than docs/numerics.md says."""

import numpy as np
import pytest
from scipy.ndimage import maximum_filter

from jaxconv.problem import Pass
from tests.harness import describe, draw, every_candidate, mapped_oracle, passes
from tests.layers import LAYERS

NAMES = ["3x3", "pointwise", "strided", "causal_3d", "grouped", "depthwise", "odd_channels", "instances"]
NAMES += [
    "tf32",
    "exact_instances",
    "stem",
    "odd_rows",
    "narrow_groups",
    "depthwise_strided",
    "stencil",
    "depthwise_large",
]


def allowed(problem, plan, tensor, required):
    """Where a result may be non-finite, if it must be at `required`. Leading axes are instances."""
    rank = len(problem.axes)
    if problem.kind is Pass.BACKWARD_WEIGHT:
        return required | required.any(tuple(range(-2 - rank, -2)), keepdims=True)  # Other taps.
    if tensor == "w":
        return required | required.any(tuple(range(-2 - rank, -1)), keepdims=True)  # Pixels where it meets padding.
    if plan.family == "toeplitz":
        return required | required.any(-2, keepdims=True)  # The rest of the row.
    if plan.family == "thin" and problem.groups > 1 and max(problem.channels, problem.features) <= 8:
        required = required | required.any(-1, keepdims=True)  # Other groups.
    if plan.family == "thin" and problem.kind is Pass.BACKWARD_DATA:
        size = [1] * (required.ndim - rank - 1) + [2 * axis.stride - 1 for axis in problem.axes] + [1]
        required = maximum_filter(required, size)  # Other phases.
    return required


@pytest.mark.parametrize("name", NAMES)
def test_non_finite_values_stay_in_their_windows(backend, name):
    case, settings = LAYERS[name]
    maps, count = settings.get("maps", ()), settings.get("count", 2)
    clean = draw(case, settings.get("dtype", "bfloat16"), integers=True, maps=maps, count=count)
    program, runs = every_candidate(backend, passes(case, maps=maps), clean)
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
                assert required.any() or tensor not in kind.operands or "strided" in name, label
                assert not np.isfinite(got[required]).any(), label
                free = allowed(problem, plan, tensor, required)
                sure = ~free | np.isfinite(got)
                np.testing.assert_array_equal(got[sure], np.float64(want.astype(results[kind].dtype))[sure], label)
