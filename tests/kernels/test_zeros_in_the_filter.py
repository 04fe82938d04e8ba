"""Seeded random layers for kernels whose filter has zeros: `banded`, `toeplitz`, and `thin` with margins or spreads."""

from random import Random

import pytest

from jaxconv.problem import Pass
from tests import covering
from tests.epilogues import check_epilogue, random_epilogue
from tests.harness import check_layer, layer
from tests.kernels.test_prologues import check_prologues, seeded
from tests.layers import BOTH, LAYERS


def geometry(random, taps, steps):
    """Images from one pixel on, and padding from a crop to more than the filter's reach."""
    dilations = [random.choice(steps) for _ in taps]
    reaches = [(count - 1) * dilation for count, dilation in zip(taps, dilations, strict=True)]
    sizes = [random.randint(1, most) for most in {1: [400], 2: [24, 70], 3: [6, 9, 24]}[len(taps)]]
    lows = [random.randint(-min(1, size - 1), reach + 2) for size, reach in zip(sizes, reaches, strict=True)]
    highs = [
        max(random.randint(-2, reach + 2), reach + 1 - size - low)
        for size, reach, low in zip(sizes, reaches, lows, strict=True)
    ]
    return sizes, {"rhs_dilation": dilations, "padding": list(zip(lows, highs, strict=True))}


@pytest.mark.parametrize("seed", covering.cases(range(40), lambda index, _: index < 2))
def test_banded(backend, seed):
    random = Random(seed)
    taps = random.choice([(16,), (41,), (7, 7), (2, 9), (4, 10), (9, 2), (5, 18), (3, 3, 3), (2, 8, 1), (4, 1, 5)])
    (sizes, arguments), groups = geometry(random, taps, (1, 1, 1, 2, 3)), random.choice((8, 24, 56))
    case = layer(random.randint(1, 5), sizes, groups, groups, taps, groups=groups, **arguments)
    check_layer(backend, case, family="banded", sms=random.choice((1, 3, 7)), maps=BOTH * (seed % 3 == 0))


@pytest.mark.parametrize("seed", covering.cases(range(24), lambda index, _: index < 2))
def test_toeplitz(backend, seed):
    random = Random(seed)
    taps = random.choice([(2, 9), (17, 13), (16, 31), (33, 10), (3, 27)])
    sizes, arguments = geometry(random, taps, (1,))
    check_layer(backend, layer(2, sizes, 8, 8, taps, groups=8, **arguments), family="toeplitz")


@pytest.mark.parametrize("seed", covering.cases(range(24), lambda index, _: index < 2))
def test_rows_that_are_read_as_words(backend, seed):
    """With an odd number of channels, each row of a window takes in a margin before it, after it, both or neither."""
    random = Random(seed)
    taps, channels = random.choice([(3, 3), (7, 7), (2, 4), (1, 6), (5, 5)]), random.choice((1, 3, 3, 5))
    sizes, padding = (9, 2 * random.randint(6, 20)), [(1, 1), (random.randint(-3, 4), random.randint(0, 3))]
    case = layer(2, sizes, channels, 24, taps, window_strides=(1, random.choice((2, 4))), padding=padding)
    check_layer(backend, case, family="thin", maps=BOTH * (seed % 3 == 0))


def spread(_, plans):
    return [plan for plan in plans if plan.family == "thin" and plan.tiling.spread][:1] or plans[:1]


@pytest.mark.parametrize("seed", covering.cases(range(40), lambda index, _: index < 2))
def test_spread(backend, seed):
    random = Random(seed)
    taps = random.choice([(7,), (12,), (3, 3), (5, 4), (1, 6), (7, 7), (3, 3, 3), (2, 1, 4)])
    (sizes, arguments), groups = geometry(random, taps, (1, 1, 1, 1, 2)), random.choice((1, 1, 1, 3))
    channels, features = (groups * each for each in random.choice([(1, 2), (2, 2), (3, 1), (3, 16), (24, 2), (5, 3)]))
    strides = [random.choice((1, 1, 2)) for _ in taps]
    case = layer(
        random.randint(1, 3), sizes, channels, features, taps, groups=groups, window_strides=strides, **arguments
    )
    check_layer(backend, case, random.choice(("bfloat16", "float32")), family="thin", maps=BOTH * (seed % 3 == 0))


CASES = [(name, kind) for name in ("two_channels", "large_stencil") for kind in Pass]


@pytest.mark.parametrize(("name", "kind"), covering.every(5, CASES))
def test_a_spread_with_a_prologue_or_an_epilogue(backend, name, kind):
    case, dtype, seed = LAYERS[name][0], LAYERS[name][1]["dtype"], CASES.index((name, kind))
    plans = check_prologues(backend, case, kind, seeded(kind, 0, dtype), dtype, family="thin", among=spread)
    assert any(plan.tiling.spread for plan in plans)
    if kind is not Pass.BACKWARD_WEIGHT:
        plans = check_epilogue(backend, case, kind, random_epilogue(seed, dtype), dtype, family="thin", among=spread)
        assert any(plan.tiling.spread for plan in plans)
