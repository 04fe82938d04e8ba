"""Whole calls drawn by Hypothesis. One pass of each runs on every candidate plan of every family."""

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from jax import lax

from jaxconv.problem import Pass
from tests.harness import check_layer
from tests.oracle import Layer

# Shards, calls in each, and the first shard whose windows are tiled.
EFFORT = {"emulated": (5, 10, 4), "gpu": (34, 32, 32)}

ALIGNED = [32, 8, 16, 24, 40, 64, 72, 136]
ODD = [5, 1, 2, 3, 4, 6, 7, 13, 17, 33, 65]
# Channels of a group, and numbers of groups.
SHAPES = [
    (ALIGNED, ALIGNED, [1, 1, 1, 2]),
    (ODD, ODD, [1, 1, 2, 3]),
    ([1], [1, 1, 2, 3], [8, 1, 2, 7, 24, 54, 66]),
    ([1], [1], [8, 16, 40]),
    ([3, 1, 2, 4, 8], ALIGNED, [1]),
    (ALIGNED, [3, 1, 2, 4, 8], [1]),
    ([4, 2, 8, 12, 24], [4, 2, 8, 16], [4, 5, 8, 9]),
]
TYPES = [
    *[("bfloat16", {}), ("float16", {})] * 3,
    ("bfloat16", {"preferred_element_type": "float32"}),
    *[("float32", {}), ("float32", {"precision": "highest"})] * 2,
    ("float64", {}),
]


def mostly(usual, others, odds=3):
    return st.integers(0, odds).flatmap(lambda roll: others if roll == odds - 1 else st.just(usual))


@st.composite
def calls(draw, tiled):
    """With `tiled` the windows lie end to end, which chance would seldom give, and which the planner treats apart."""
    rank = draw(st.sampled_from([2, 1, 2, 3]))
    channels, features, groups = (draw(st.sampled_from(choices)) for choices in draw(st.sampled_from(SHAPES)))
    dtype, arguments = draw(st.sampled_from(TYPES))

    def per_axis(strategy):
        return tuple(draw(strategy) for _ in range(rank))

    taps = per_axis(st.sampled_from([3, 1, 2, 4, 3, 5, 7, 11][: (8, 8, 4)[rank - 1]]))
    if rank == 2 and channels == features == 1 and draw(st.booleans()):
        taps = (taps[0], draw(st.sampled_from([9, 13, 16, 31])))
    strides, lhs_dilation, rhs_dilation = (
        per_axis(st.sampled_from([2, 1, 3, 4, 9][: 6 - rank])) if draw(mostly(False, st.just(True), odds)) else None
        for odds in (2, 5, 4)
    )
    windows = [(count - 1) * (rhs_dilation or (1,) * rank)[i] for i, count in enumerate(taps)]
    spare = per_axis(st.sampled_from([[70, 1, 9, 33, 129, 290], [9, 1, 2, 5, 14, 21], [4, 1, 2, 3, 7]][rank - 1]))
    sizes = [more + draw(mostly(window, st.just(0), 5)) for more, window in zip(spare, windows, strict=True)]
    # A negative padding may not take more than there is.
    pairs = st.tuples(*(st.tuples(*[st.integers(-min(size // 2, 2), 4)] * 2) for size in sizes))
    padding = draw(pairs if lhs_dilation else st.sampled_from(["SAME", "SAME_LOWER", "VALID"]) | pairs)

    if tiled:
        strides, lhs_dilation, rhs_dilation, padding, groups = taps, None, None, "VALID", 1
        sizes = [count * (1 + more % 8) for count, more in zip(taps, spare, strict=True)]

    batch_groups, groups = (groups, 1) if draw(mostly(False, st.just(True), 9)) else (1, groups)
    lhs_shape = [draw(st.sampled_from([2, 1, 3, 5])) * batch_groups, channels * groups, *sizes]
    rhs_shape = [features * groups * batch_groups, channels, *taps]
    if draw(mostly(False, st.just(True), 60)):
        lhs_shape[0] = 0
    if draw(mostly(False, st.just(True), 60)):
        lhs_shape[2], padding = 0, [(2, 1)] * rank

    last = (0, rank + 1, *range(1, rank + 1))
    usual = (last, (rank + 1, rank, *range(rank)), last)
    specs = draw(mostly(usual, st.tuples(*[st.permutations(range(rank + 2)).map(tuple)] * 3), 4))
    shapes = (
        tuple(shape[i] for i in np.argsort(spec)) for shape, spec in zip((lhs_shape, rhs_shape), specs, strict=False)
    )
    arguments = arguments | {
        "window_strides": strides or (1,) * rank,
        "padding": padding,
        "lhs_dilation": lhs_dilation,
        "rhs_dilation": rhs_dilation,
        "dimension_numbers": lax.ConvDimensionNumbers(*specs),
        "feature_group_count": groups,
        "batch_group_count": batch_groups,
    }
    in_axes = st.sampled_from([(0, 0), (0, None), (None, 0), (1, 2), (2, None)])
    maps = draw(mostly((), st.lists(in_axes, min_size=1, max_size=2).map(tuple), 4))
    kinds = [draw(st.sampled_from(Pass))]
    return Layer(*shapes, arguments), {"dtype": dtype, "maps": maps, "kinds": kinds, "sms": draw(st.integers(1, 4))}


def shards():
    for backend, (count, *_) in EFFORT.items():
        for shard in range(count):
            marks = [getattr(pytest.mark, backend), *[pytest.mark.exhaustive] * (shard > 0)]
            yield pytest.param(backend, shard, marks=marks)


@pytest.mark.parametrize(("where", "shard"), list(shards()))
def test_generated_calls(where, shard):
    wanted, seen = EFFORT[where][1], set()

    # Hypothesis repeats itself and starts every shard with the same call, so only new ones run and count.
    @seed(shard)
    @settings(
        max_examples=20 * wanted,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(calls(tiled=shard >= EFFORT[where][2]))
    def check(call):
        case, how = call
        shapes = (case.lhs_shape, case.rhs_shape)
        if shapes not in seen and len(seen) <= wanted:
            if seen:
                check_layer(where, case, **how)
            seen.add(shapes)

    check()
    assert len(seen) > wanted
