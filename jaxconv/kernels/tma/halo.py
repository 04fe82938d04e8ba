"""Hopper's family for narrow layers, where loading the source once for each tap would be bound by L2.

A tile is loaded once for all taps of the last axis, with the halo that they reach, and each tap is the same wgmma
descriptor moved by whole pixels. That takes rows which lie end to end with their padding, so the last axis gets a few
more positions than the target has pixels.
"""

from collections.abc import Iterator
from dataclasses import replace

from jaxconv.kernels.geometry import Gemm, ceil_div, round_up
from jaxconv.kernels.tma.family import family, source_widths, weight_depths
from jaxconv.kernels.tma.tiling import Tiling, Warpgroups, arrangements
from jaxconv.plan import UnservedError, require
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


def shapes(gemm: Gemm) -> Iterator[Tiling]:
    taps = gemm.walks[-1].taps
    for width in source_widths(gemm):
        if not gemm.is_weight:
            for warpgroups in arrangements(gemm.positions, gemm.columns):
                yield Tiling(warpgroups=warpgroups, depth=width, width=width, shifts=taps)
            continue
        for shifts in {ceil_div(taps, ceil_div(taps, most // width)) for most in (192, 256)}:
            for warpgroups in _weight_arrangements(shifts, width):
                if warpgroups.fit() and warpgroups.tile_columns - 64 < gemm.columns:
                    for depth in {min(depth, round_up(gemm.positions, 16)) for depth in weight_depths(gemm)}:
                        yield Tiling(warpgroups=warpgroups, depth=depth, width=width, shifts=shifts)


def check_shape(gemm: Gemm, tiling: Tiling) -> None:
    taps = gemm.walks[-1].taps
    if gemm.is_weight:
        most = min(taps, 256 // tiling.width)
        require(2 <= tiling.shifts <= most, f"shifts must be from 2 to {most}")
        require(tiling.warpgroups in _weight_arrangements(tiling.shifts, tiling.width), "a warpgroup takes one panel")
    else:
        require(
            tiling.warpgroups.is_legal and tiling.shifts == taps,
            f"it takes two warpgroups of wgmma's shapes, and {taps} shifts",
        )


def _weight_arrangements(shifts: int, width: int) -> list[Warpgroups]:
    """Each warpgroup's N is the taps of one panel."""
    return [
        Warpgroups(swapped=True, down=down, across=across, rows=shifts * width, columns=columns)
        for down, across, columns in ((2, 1, 64), (3, 1, 64), (2, 1, 128), (1, 2, 64), (1, 2, 128))
    ]


FAMILY = family("halo", with_halo, shapes, check_shape)
