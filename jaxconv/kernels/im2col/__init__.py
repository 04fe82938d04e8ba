"""Hopper's family for wide dense layers of any stride. TMA gathers each tap's pixels, and wgmma multiplies them."""

from collections.abc import Iterator

from jaxconv.kernels import tma
from jaxconv.kernels.geometry import Gemm, round_up
from jaxconv.kernels.tma.tiling import Tiling, arrangements


def tilings(gemm: Gemm) -> Iterator[Tiling]:
    for width in tma.source_widths(gemm):
        if not gemm.is_weight:
            yield from (Tiling(groups, width, width) for groups in arrangements(gemm.positions, gemm.columns))
            continue
        for groups in arrangements(gemm.problem.taps * round_up(gemm.source_channels, width), gemm.columns):
            # The producer has registers for the coordinates of only so many panels.
            if groups.rows % width == 0 and groups.tile_rows // width <= 10:
                # A step takes as many positions as leave room for four stages.
                breadth, shallow = groups.tile_rows + groups.tile_columns, tma.weight_depths(gemm)[0]
                depth = 2 * shallow if breadth <= 192 else shallow if breadth <= 448 else shallow // 2
                yield Tiling(groups, min(depth, round_up(gemm.positions, 16)), width)


FAMILY = tma.family("im2col", Gemm.of, tilings)
