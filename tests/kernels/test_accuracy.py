"""Exact float32 is as accurate as float32 FMAs, within a factor of two, whichever family runs it."""

import numpy as np
import pytest

from jaxconv.problem import Pass
from tests import oracle
from tests.harness import describe, draw, every_candidate, layer, passes


def fma_error(first, second):
    """The root-mean-square error of `first @ second`, summed term by term with one float32 rounding each."""
    first, second = np.float64(first), np.float64(second)
    total = np.zeros((len(first), second.shape[1]), np.float32)
    for column, row in zip(first.T, second, strict=True):
        total = np.float32(total + np.outer(column, row))
    return np.sqrt(np.mean((total - first @ second) ** 2))


@pytest.mark.gpu
@pytest.mark.parametrize("channels", [32, 256, 1024])
@pytest.mark.parametrize("mean", [0, 3], ids=["centred", "positive"])
def test_error_at_the_highest_precision(channels, mean):
    """Positive terms show the bias of tensor cores, which truncate as they add."""
    case = layer(1, (channels,), channels, channels, (1,), precision="highest")
    inputs = [each + np.float32(mean) for each in draw(case, "float32", integers=False)]
    x, w, y = (each[0] for each in inputs)
    bounds = [fma_error(first[:64], second) for first, second in ((x, w), (y, w.T), (x.T, y))]
    wanted = oracle.passes(case, *inputs)
    program, runs = every_candidate("gpu", passes(case), inputs)
    for results, plans in zip(program(*inputs), runs, strict=True):
        for kind, want, bound in zip(Pass, wanted, bounds, strict=True):
            ratio = np.sqrt(np.mean((np.float64(results[kind]) - want) ** 2)) / bound
            print(f"{ratio:.2f} times the error of FMAs: {describe({p: plans[p] for p in plans if p.kind is kind})}")
            assert ratio <= 2, f"{kind} ({describe(plans)})"
