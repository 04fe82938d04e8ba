"""The tilings of the TF32 weight gradient that transposed.cuh describes."""

from collections.abc import Iterator

from jaxconv.kernels.geometry import Gemm, ceil_div
from jaxconv.kernels.tma.tiling import Tiling, Warpgroups, tight_extents
from jaxconv.plan import require

_WIDTH, _DEPTHS = 32, (24, 40, 56)
_MOST_BLOCKS = 6
_MOST_PANELS = 8  # The producer has registers for the coordinates of only so many.


def shapes(gemm: Gemm, *, has_halo: bool) -> Iterator[Tiling]:
    problem, taps = gemm.problem, gemm.walks[-1].taps
    if not gemm.is_weight or problem.dtype != "float32" or problem.exact:
        return
    for shifts in sorted({ceil_div(taps, ceil_div(taps, most)) for most in (3, 4, 6)}) if has_halo else [1]:
        panels = problem.taps // taps * ceil_div(taps, shifts) * ceil_div(gemm.source_channels, _WIDTH)
        for columns in sorted({*tight_extents(gemm.columns, 32, 256), *tight_extents(gemm.columns, 32, 128, count=1)}):
            for warpgroups in _arrangements(shifts, columns):
                if warpgroups.rows == 64 * shifts or warpgroups.tile_rows < 2 * panels * _WIDTH * shifts:
                    for depth in _DEPTHS:
                        yield Tiling(warpgroups=warpgroups, depth=depth, width=_WIDTH, shifts=shifts, transposes=True)


def check_shape(gemm: Gemm, tiling: Tiling, *, has_halo: bool) -> None:
    problem, columns = gemm.problem, tiling.warpgroups.columns
    require(
        gemm.is_weight and problem.dtype == "float32" and not problem.exact, "only a TF32 weight gradient transposes"
    )
    require(tiling.width == _WIDTH and tiling.depth in _DEPTHS, f"width must be {_WIDTH}, and depth one of {_DEPTHS}")
    allowed = [*range(2, min(gemm.walks[-1].taps, _MOST_BLOCKS) + 1)] if has_halo else [1]
    require(tiling.shifts in allowed, f"shifts must be one of {allowed}")
    is_legal = columns in range(32, 257, 32) and tiling.warpgroups in _arrangements(tiling.shifts, columns)
    require(is_legal, "a warpgroup takes one or two pairs of panels, and all of a tile's columns")


def _arrangements(shifts: int, columns: int) -> list[Warpgroups]:
    found = (
        Warpgroups(swapped=False, down=down, rows=64 * shifts * pairs, columns=columns)
        for down, pairs in ((2, 1), (3, 1), (2, 2))
        if shifts * pairs <= _MOST_BLOCKS and 2 * down * pairs <= _MOST_PANELS
    )
    # Each block's operand takes registers too, and more than three leave no room for the most sums.
    return [
        each
        for each in found
        if each.fit(more=8 * max(0, each.rows // 64 - 3) + 8 * (columns > 160 and each.rows > 64))
    ]
