"""The ways to divide a GEMM among Hopper's warpgroups."""

from collections.abc import Iterator
from typing import NamedTuple

from jaxconv.kernels.geometry import ceil_div, round_up

# Accumulators a thread, by the number of consumer warpgroups. More would spill.
MOST_SUMS = {2: 192, 3: 96}


class Warpgroups(NamedTuple):
    """Each of `teams` has row_groups x column_groups warpgroups, and each of those sums `rows` x `columns`.

    Rows are wgmma's M and columns its N, unless `swapped`.
    """

    swapped: bool
    teams: int
    row_groups: int
    column_groups: int
    rows: int
    columns: int

    @property
    def warpgroups(self) -> int:
        return self.teams * self.row_groups * self.column_groups

    @property
    def tile_rows(self) -> int:
        return self.row_groups * self.rows

    @property
    def tile_columns(self) -> int:
        return self.column_groups * self.columns

    def fit(self, copies: int = 1, more: int = 0) -> bool:
        """Whether the registers hold so many copies of the sums, and `more` for each thread."""
        return copies * self.rows * self.columns / 128 + more <= MOST_SUMS[self.warpgroups]


class Tiling(NamedTuple):
    """`depth` is the part of the sum in one step, and `width` the source channels in one row of shared memory.

    `shifts` taps of the last axis share one load. A `resident` filter stays in shared memory.
    """

    groups: Warpgroups
    depth: int
    width: int
    shifts: int = 1
    cluster_rows: int = 1
    cluster_columns: int = 1
    resident: bool = False

    @property
    def cluster(self) -> int:
        return self.cluster_rows * self.cluster_columns


def tight_extents(total: int, multiple: int, most: int, count: int = 2) -> list[int]:
    """The least extents that cover `total` in the fewest tiles, in one more, and so on, and the powers of two."""
    fewest = ceil_div(total, most)
    extents = {round_up(ceil_div(total, tiles), multiple) for tiles in range(fewest, fewest + count)}
    return sorted(extents | {extent for extent in (64, 128, 192, 256) if extent <= min(total, most)})


def arrangements(rows: int, columns: int) -> Iterator[Warpgroups]:
    """Two warpgroups on a GEMM of this size, side by side or as teams. Tiles much larger than the GEMM are left out."""
    for teams in (1, 2):
        side = 2 // teams
        for n in tight_extents(columns, 32 if columns > 48 else 16, 256):
            for m in (64, 128, 192, 256, 320):
                groups = Warpgroups(False, teams, side, 1, m, n)
                if groups.fit() and (m == 64 or side * (m - 64) < rows):
                    yield groups
        for m in (64, 128):
            for n in {*tight_extents(rows, 32, 256, count=1), *(n for n in (160, 224) if n < rows)}:
                for row_groups, column_groups in {(side, 1), (1, side)}:
                    groups = Warpgroups(True, teams, row_groups, column_groups, n, m)
                    if groups.fit() and groups.tile_columns - 64 < columns and groups.tile_rows - n < rows:
                        yield groups
