"""Hopper's family for narrow layers, where loading the source once for each tap would be bound by L2.

A tile is loaded once for all taps of the last axis, with the halo that they reach, and each tap is the same wgmma
descriptor moved by whole pixels. That takes rows which lie end to end with their padding, so the last axis gets a few
more positions than the target has pixels.
"""

from collections.abc import Iterator
from dataclasses import replace

from jaxconv.kernels import tma
from jaxconv.kernels.geometry import Gemm, ceil_div, round_up
from jaxconv.kernels.tma.tiling import Tiling, Warpgroups, arrangements
from jaxconv.plan import UnservedError
from jaxconv.problem import Problem

_MOST_TAPS = 16  # Their wgmmas are unrolled.
_MOST_REACH = 256


def with_halo(problem: Problem) -> Gemm:
    gemm = Gemm.of(problem)
    walk = gemm.walks[-1]
    lowest, highest = walk.span
    reach = highest - lowest
    if walk.stride != 1 or not 1 < walk.taps <= _MOST_TAPS or reach > _MOST_REACH:
        raise UnservedError(f"the last axis needs stride 1 and 2 to {_MOST_TAPS} taps within {_MOST_REACH} pixels")
    # The zeros after one row serve as those before the next.
    shared = max(0, min(reach, -lowest, walk.positions + highest - walk.source))
    return replace(gemm, walks=(*gemm.walks[:-1], replace(walk, positions=walk.positions + reach - shared)))


def tilings(gemm: Gemm) -> Iterator[Tiling]:
    taps = gemm.walks[-1].taps
    for width in tma.source_widths(gemm):
        if not gemm.is_weight:
            yield from (Tiling(groups, width, width, taps) for groups in arrangements(gemm.positions, gemm.columns))
            continue
        # Each warpgroup's N is the taps of one panel.
        for shifts in {ceil_div(taps, ceil_div(taps, most // width)) for most in (192, 256)}:
            for row_groups, column_groups, columns in ((2, 1, 64), (3, 1, 64), (2, 1, 128), (1, 2, 64), (1, 2, 128)):
                groups = Warpgroups(True, 1, row_groups, column_groups, shifts * width, columns)
                if groups.fit() and groups.tile_columns - 64 < gemm.columns:
                    for depth in {min(depth, round_up(gemm.positions, 16)) for depth in tma.weight_depths(gemm)}:
                        yield Tiling(groups, depth, width, shifts)


FAMILY = tma.family("halo", with_halo, tilings)
