"""NaN and Inf reach the results whose sums hold them, and spread no further than docs/numerics.md says."""

import numpy as np
import pytest

from jaxconv.problem import Pass
from tests.harness import describe, draw, every_candidate, mapped_oracle, passes
from tests.layers import LAYERS

NAMES = ["3x3", "pointwise", "strided", "causal_3d", "grouped", "depthwise", "odd_channels", "instances"]
NAMES += ["tf32", "exact_instances"]


def allowed(kind, tensor, required, rank):
    """Where a result may be non-finite, if it must be at `required`. Leading axes are instances."""
    if kind is Pass.BACKWARD_WEIGHT:
        spread = range(-2 - rank, -2)  # Other taps.
    elif tensor == "w":
        spread = range(-2 - rank, -1)  # Other pixels of the channel, where the tap meets padding.
    else:
        return required
    return np.broadcast_to(required.any(tuple(spread), keepdims=True), required.shape)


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
            for kind, want in zip(Pass, wanted, strict=True):
                label = f"{kind} with a bad {tensor} ({describe(plans)})"
                got, required = np.float64(results[kind]), ~np.isfinite(want)
                assert required.any() or tensor not in kind.operands or name == "strided", label
                assert not np.isfinite(got[required]).any(), label
                free = allowed(kind, tensor, required, case.rank)
                sure = ~free | np.isfinite(got)
                np.testing.assert_array_equal(got[sure], np.float64(want.astype(results[kind].dtype))[sure], label)
