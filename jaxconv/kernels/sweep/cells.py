"""The cells into which a sweep's windows cut its pixels. cells.cuh describes them."""

from dataclasses import dataclass
from enum import StrEnum
from itertools import pairwise
from math import prod

from jaxconv import addressing
from jaxconv.addressing import Window
from jaxconv.kernels.geometry import ceil_div
from jaxconv.plan import require
from jaxconv.sweep import Sweep

Pick = StrEnum("Pick", {name: name for name in ("none", *(each.value for each in addressing.Pick))})  # type: ignore[misc]
_MOST_PIXELS = 32  # Of a cell.
_TAP_INSTRUCTIONS = (2, 4)  # For an extreme, and for a choice or its gradient.


def is_held(pooling: addressing.Pooling) -> bool:
    """Whether a thread can hold a cell, and work out which pixels the padding repeats."""
    sides = (side for each in pooling.windows for side in (each.before, each.after))
    are_lines = all(min(side, default=0) >= 0 and len({b - a for a, b in pairwise(side)}) <= 1 for side in sides)
    return are_lines and prod(max(each.taps, each.stride) for each in pooling.windows) <= _MOST_PIXELS


@dataclass(frozen=True, kw_only=True)
class Repeats:
    count: int = 0
    start: int = 0
    step: int = 0

    @staticmethod
    def of(indices: tuple[int, ...]) -> "Repeats":
        first, second, *_ = indices * 2 or (0, 0)
        return Repeats(count=len(indices), start=first, step=second - first)


@dataclass(frozen=True, kw_only=True)
class Tiles:
    count: int = 1
    taps: int = 1
    stride: int = 1
    low: int = 0
    before: Repeats = Repeats()
    after: Repeats = Repeats()
    cells: int = 1
    span: int = 1
    covers: int = 1


@dataclass(frozen=True)
class Cells:
    """Those of one example. `instructions` are what its windows add for each cell and channel."""

    tiles: tuple[Tiles, ...]
    pools: bool
    instructions: float

    @staticmethod
    def of(sweep: Sweep) -> "Cells":
        """Raises UnservedError unless the record has one kind of windows."""
        poolings, gathered, sizes = sweep.finish.poolings, sweep.finish.gathered, sweep.result_shape[1:-1]
        kinds = {each.windows for each in poolings} | {each.windows for each in gathered}
        require(len(kinds) <= 1 and not (poolings and gathered), "it would pool in two ways")
        windows = next(iter(kinds), tuple(map(Window, sizes)))
        tiles = tuple(
            Tiles(
                count=each.count,
                taps=each.taps,
                stride=each.stride,
                low=each.low,
                before=Repeats.of(each.before),
                after=Repeats.of(each.after),
                cells=max(each.count * bool(poolings), ceil_div(each.low + size, each.stride)),
                span=max(each.taps * bool(poolings), each.stride),
                covers=each.covers if gathered else 1,
            )
            for each, size in zip(windows, sizes, strict=True)
        )
        require(prod(each.span for each in tiles) <= _MOST_PIXELS, "its windows are too large for a thread")
        each_tap = sum(_TAP_INSTRUCTIONS[each.pick.is_choice] for each in poolings)
        each_tap += len(gathered) // 2 * _TAP_INSTRUCTIONS[1]
        return Cells(tiles, bool(kinds), each_tap * prod(each.taps for each in tiles))

    @property
    def count(self) -> int:
        return prod(each.cells for each in self.tiles)

    @property
    def span(self) -> int:
        return prod(each.span for each in self.tiles)

    @property
    def covers(self) -> int:
        return prod(each.covers for each in self.tiles)

    @property
    def overlap(self) -> bool:
        """Whether several threads read one pixel."""
        return any(each.span > each.stride or each.before.count or each.after.count for each in self.tiles)
