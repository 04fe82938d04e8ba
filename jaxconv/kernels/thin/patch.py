"""A tile of positions, and the patch of the source that their windows cover.

The batch is one more axis, so that a tile may take several small images. In backward-data all phases of the stride
share one window and become columns, with zeros in the filter where a phase has no tap. Narrow groups are packed side
by side, with zeros between them. If the target has few channels, a position can be *spread* over several neighbouring
pixels. These are more phases, which share a longer window.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import product, starmap, zip_longest
from math import gcd, prod
from typing import NamedTuple

from jaxconv.kernels.geometry import Gemm, Walk, ceil_div, even_extents, index_type, round_up
from jaxconv.kernels.source import Config, CType
from jaxconv.problem import ITEMSIZE


class Window(NamedTuple):
    """Along one axis, position i reads the source at i * step + start + j * distance, for each j below `length`."""

    walk: Walk
    length: int
    distance: int
    start: int

    @staticmethod
    @cache
    def of(walk: Walk, spread: int = 1) -> "Window":
        """Only a window with no gaps can be spread."""
        lowest, highest = walk.span
        distance = 1 if walk.tap_step < 0 and walk.stride > 1 else walk.dilation
        length = (highest - lowest) // distance + 1 + (spread - 1) * walk.step
        wider = replace(
            walk, positions=ceil_div(walk.positions, spread), phases=walk.phases * spread, step=walk.step * spread
        )
        return Window(wider, length=length, distance=distance, start=lowest)

    def extent(self, tile: int) -> int:
        return (tile - 1) * self.walk.step + (self.length - 1) * self.distance + 1


@dataclass(frozen=True)
class Patch:
    """A block takes `packs` packs of `pack` groups. Its windows are those of `gemm`, never a weight gradient."""

    gemm: Gemm
    pack: int
    packs: int
    may_skew: bool
    spread: tuple[int, ...] = ()
    tile: tuple[int, ...] = ()

    @cached_property
    def windows(self) -> list[Window]:
        batch = self.gemm.problem.batch
        spatial = starmap(Window.of, zip_longest(self.gemm.walks, self.spread, fillvalue=1))
        return [Window.of(Walk(source=batch, target=batch, positions=batch)), *spatial]

    @cached_property
    def phases(self) -> int:
        return self.gemm.phases * prod(self.spread)

    @property
    def adds_zeros(self) -> bool:
        """Whether the filter's matrix has any, for a pixel or a group that is in the window of another column."""
        gemm, pixels = self.gemm, prod(window.length for window in self.windows)
        lacks_phases = any(walk.tap_step < 0 and walk.phases < walk.stride for walk in gemm.walks)
        return lacks_phases or pixels * self.pack * gemm.phases > gemm.problem.taps

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.gemm.problem.dtype]

    @property
    def pack_channels(self) -> int:
        return self.pack * self.gemm.source_channels

    @property
    def pack_columns(self) -> int:
        return self.pack * self.gemm.columns

    @cached_property
    def _window_rows(self) -> tuple[int, int]:
        """The number of rows in a window, and a pack's elements in each."""
        *outer, last = (window.length for window in self.windows)
        return prod(outer), self.pack_channels * last

    @cached_property
    def margins(self) -> tuple[int, int]:
        """The elements before and after each row of a window that the depth takes in, so that it is whole words.

        That needs rows which all start alike, and room for those elements in the last slice of the depth.
        """
        (rows, length), start = self._window_rows, self.windows[-1].start
        before, after = start % 2, (start + length) % 2
        fits = rows * (before + length + after) <= round_up(rows * length, 16)
        return (before, after) if self.pack_channels % 2 and self._rows_start_alike and fits else (0, 0)

    @cached_property
    def paired(self) -> bool:
        """Whether each two 16-bit elements of the depth are one aligned word of the patch."""
        last = self.windows[-1]
        is_whole = self._rows_start_alike and (any(self.margins) or last.start % 2 == last.length % 2 == 0)
        return self.itemsize == 2 and (self.pack_channels % 2 == 0 or is_whole)

    @property
    def _rows_start_alike(self) -> bool:
        """Whether the rows of all windows are runs of 16-bit elements that start in the same half of a word."""
        last = self.windows[-1]
        is_run = self.pack == self.gemm.problem.groups and last.distance == 1
        return self.itemsize == 2 and is_run and last.walk.source % 2 == last.walk.step % 2 == 0

    @cached_property
    def depth(self) -> int:
        rows, length = self._window_rows
        return rows * (length + sum(self.margins))

    @cached_property
    def positions(self) -> int:
        return prod(self.tile)

    @cached_property
    def tiles(self) -> int:
        return prod(ceil_div(window.walk.positions, tile) for window, tile in zip(self.windows, self.tile, strict=True))

    @cached_property
    def extents(self) -> list[int]:
        return [window.extent(tile) for window, tile in zip(self.windows, self.tile, strict=True)]

    @property
    def channels(self) -> int:
        return self.packs * self.pack_channels

    @cached_property
    def merged(self) -> bool:
        """Whether whole rows are copied as they lie, because pixels are too narrow to be copied one by one."""
        return self.packs * self.pack == self.gemm.problem.groups and self.channels * self.itemsize % 16 != 0

    @cached_property
    def skewed(self) -> bool:
        """See thin/patch.cuh. A row's first copy also takes what lies before it, so no padding may be there."""
        return self.may_skew and self.merged and self.windows[-1].start >= 0 and self._aligned * self.itemsize <= 4

    @property
    def vector(self) -> int:
        """The elements in one copy."""
        return 16 // self.itemsize if self.skewed else self._aligned

    @cached_property
    def _aligned(self) -> int:
        """The elements to which all rows, and all tiles of a row, are aligned."""
        walk, tile = self.windows[-1].walk, self.tile[-1]
        pixels = gcd(walk.source, tile * walk.step * (tile < walk.positions)) if self.merged else 1
        return gcd(pixels * self.channels, 16 // self.itemsize)

    @property
    def lead(self) -> int:
        """The elements that a merged row starts early, to be aligned."""
        return 0 if self.skewed else self.windows[-1].start * self.channels % self.vector

    @cached_property
    def line(self) -> int:
        lead = self.vector - 1 if self.skewed else self.lead
        return round_up(lead + self.extents[-1] * self.channels, self.vector) if self.merged else self.channels

    @cached_property
    def lines(self) -> int:
        return prod(self.extents[:-1] if self.merged else self.extents)

    @property
    def pixel_pitch(self) -> int:
        """An odd number of 16 bytes keeps ldmatrix free of bank conflicts."""
        return self.channels + 16 // self.itemsize * (self.channels * self.itemsize % 32 == 0)

    @cached_property
    def pitches(self) -> list[int]:
        """In elements."""
        pitches, least = [self.pixel_pitch], self.line if self.merged else self.pixel_pitch * self.extents[-1]
        for a in reversed(range(len(self.tile) - 1)):
            source_pitch = self.channels * prod(window.walk.source for window in self.windows[a + 1 :])
            pitches.insert(0, round_up(least, self.vector) + self.skewed * (source_pitch % self.vector))
            least = pitches[0] * self.extents[a] + self.skewed * self.vector
        return pitches

    @cached_property
    def bytes(self) -> int:
        return round_up(self.pitches[0] * self.extents[0] * self.itemsize, 16) + 16 * self.skewed

    @cached_property
    def bank_conflicts(self) -> int:
        """The turns that shared memory takes for 16 bytes of each of 8 positions along the last axis."""
        return _most_in_a_bank(self.pixel_pitch * self.itemsize * self.windows[-1].walk.step)

    def with_tiles(self, volumes: tuple[int, ...]) -> Iterator["Patch"]:
        """For each volume, the tile of at most so many positions that loads and computes the least in vain."""
        options = [even_extents(window.walk.positions, [2**i for i in range(11)]) for window in self.windows]
        depth = prod(self._window_rows)
        best: dict[int, tuple[float, tuple[int, ...]]] = {}
        for inner in product(*options[1:]):
            size = prod(inner)
            whole = all(tile == each[-1] for tile, each in zip(inner, options[1:], strict=True))
            for volume in (volume for volume in volumes if size <= volume):
                tile = (min(volume // size, options[0][-1]) if whole else 1, *inner)
                extents = [window.extent(count) for window, count in zip(self.windows, tile, strict=True)]
                loaded = prod(extents[:-1]) * (extents[-1] * self.channels * self.itemsize + 64)
                computed = (round_up(prod(tile), 32) + volume / 4) * self.packs * (depth + self.pack_columns) / 2
                tiles = prod(ceil_div(w.walk.positions, count) for w, count in zip(self.windows, tile, strict=True))
                best[volume] = min(best.get(volume, (float("inf"), ())), (tiles * (loaded + computed), tile))
        return (replace(self, tile=tile) for tile in sorted({tile for _, tile in best.values()}))

    def config(self) -> "PatchConfig":
        gemm, problem = self.gemm, self.gemm.problem
        source = problem.kind.operands[0]
        axes = [
            PatchAxis(
                source=walk.source,
                target=walk.target,
                step=walk.step,
                window=length,
                distance=distance,
                start=start,
                phases=walk.phases,
                taps=walk.taps,
                stride=walk.stride,
                dilation=walk.dilation,
                low=walk.low,
                tile=tile,
                tiles=ceil_div(walk.positions, tile),
                extent=extent,
                pitch=pitch,
            )
            for (walk, length, distance, start), tile, extent, pitch in zip(
                self.windows, self.tile, self.extents, self.pitches, strict=True
            )
        ]
        tail = prod(window.walk.positions + tile for window, tile in zip(self.windows, self.tile, strict=True))
        tail *= prod(self.spread)
        roomy = Gemm.of(replace(problem, batch=problem.batch * ceil_div(tail, gemm.positions)))
        return PatchConfig.of(
            self,
            In=CType[problem.dtype],
            Index=index_type(roomy),
            backward=source == "y",
            rank=len(gemm.walks),
            axes=tuple(axes),
            groups=problem.groups,
            source_channels=gemm.source_channels,
            columns=gemm.columns,
            source_elements=problem.elements(source),
            filter_elements=problem.elements("w"),
            source_vector=self.vector,
            patch_bytes=self.bytes,
        )


@cache
def _most_in_a_bank(bytes_apart: int) -> int:
    words = {position * bytes_apart // 4 + word for position in range(8) for word in range(4)}
    return max(Counter(word % 32 for word in words).values())


@dataclass(frozen=True, kw_only=True)
class PatchAxis:
    """A `Window`, its `Walk`, and the patch's extent and pitch along them, as thin/patch.cuh takes them."""

    source: int
    target: int
    step: int
    window: int
    distance: int
    start: int
    phases: int
    taps: int
    stride: int
    dilation: int
    low: int
    tile: int
    tiles: int
    extent: int
    pitch: int


@dataclass(frozen=True, kw_only=True)
class PatchConfig(Config):
    In: CType
    Index: CType
    backward: bool
    rank: int
    axes: tuple[PatchAxis, ...]
    groups: int
    source_channels: int
    columns: int
    phases: int
    source_elements: int
    filter_elements: int
    source_vector: int
    patch_bytes: int
    pack: int
    packs: int
    depth: int
    margins: tuple[int, int]
    paired: bool
    positions: int
    tiles: int
    merged: bool
    skewed: bool
    lead: int
    line: int
    lines: int
