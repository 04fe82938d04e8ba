"""A block's channels and its stream of rows, and what follows from them. The headers here describe both."""

from dataclasses import dataclass
from functools import cached_property

from jaxconv.gpu import Gpu
from jaxconv.kernels.epilogue import channel_values, reduction_shared_bytes
from jaxconv.kernels.geometry import Gemm, ceil_div, round_up
from jaxconv.kernels.prologue import Load, load_of

TILE_PIXELS = 128


@dataclass(frozen=True, kw_only=True)
class Tiling:
    """Each of `warps` takes `vector` channels. `shares` blocks divide the rows of those channels among them.

    A weight gradient's slices are divided among `slice_shares` blocks. cursor.cuh describes `shares_planes`.
    """

    vector: int
    warps: int
    line_pixels: int
    stages: int
    shares: int = 1
    shares_planes: bool = False
    slice_shares: int = 1


@dataclass(frozen=True, kw_only=True)
class Pitches:
    """In bytes."""

    pixel: int
    sixteen: int
    line: int
    bytes: int


@dataclass(frozen=True, kw_only=True)
class Layout(Tiling):
    """`gemm` has three axes."""

    gemm: Gemm
    gpu: Gpu

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def block_channels(self) -> int:
        return self.warps * self.vector

    @property
    def other_blocks(self) -> int:
        """An instance's blocks for each share."""
        return ceil_div(self.gemm.problem.groups, self.block_channels) * ceil_div(self.gemm.walks[0].taps, self.slices)

    @property
    def splits(self) -> int:
        return self.shares if self.gemm.is_weight else 1

    @property
    def slices(self) -> int:
        return ceil_div(self.gemm.walks[0].taps, self.slice_shares)

    @property
    def tap_rows(self) -> int:
        return self.gemm.walks[1].taps

    @property
    def bands(self) -> int:
        return ceil_div(self.gemm.walks[2].taps + 7, 8)

    @property
    def lines_across(self) -> int:
        return ceil_div(self.gemm.walks[2].target, self.gemm.walks[2].dilation * self.line_pixels)

    @property
    def source_pixels(self) -> int:
        """Those that a step loads."""
        return self.source_lines * (self.line_pixels + 8 * (self.bands - 1))

    @property
    def lines(self) -> int:
        return TILE_PIXELS // self.line_pixels

    @property
    def source_lines(self) -> int:
        return self.lines + self.slices - 1 if self.shares_planes else self.lines * self.slices

    @property
    def folds_bands(self) -> bool:
        """Whether a row of the filter takes one register. That costs two instructions for each product."""
        is_large = self.vector * self.slices * self.tap_rows > 64
        return is_large and not self.gemm.is_weight and 1 < self.gemm.walks[2].taps <= 7

    @cached_property
    def prologues(self) -> tuple[Load, Load]:
        return load_of(self.gemm.problem, 0), load_of(self.gemm.problem, 1)

    @cached_property
    def period(self) -> int:
        walk = self.gemm.walks[1]
        rows, start = ceil_div(walk.target, walk.dilation), walk.span[0]
        zeros_above = max(0, ceil_div(1 - start - min(walk.dilation, walk.target), walk.dilation))
        apart = rows + walk.taps - 1
        return min(apart, max(rows, apart - zeros_above, ceil_div(walk.source - start, walk.dilation)))

    @cached_property
    def rows(self) -> int:
        """Those of all tiles."""
        slices, rows, columns = self.gemm.walks
        planes = round_up(slices.target, self.lines if self.shares_planes else 1)
        lines = self.gemm.problem.batch * planes * min(columns.dilation, columns.target) * self.lines_across
        return ceil_div(lines * self.line_pixels, TILE_PIXELS) * min(rows.dilation, rows.target) * self.period

    @cached_property
    def source_pitches(self) -> Pitches:
        lines = self.source_lines if self.shares_planes else self.lines
        return self._pitches(2, self.line_pixels + 8 * (self.bands - 1), lines)

    @cached_property
    def target_pitches(self) -> Pitches:
        return self._pitches(2 if self.gemm.is_weight else 4, self.line_pixels, self.lines)

    def _pitches(self, itemsize: int, pixels: int, lines: int) -> Pitches:
        """Shared memory serves 8 lanes at once: 4 pixels of 2 sixteens or, in the weight gradient, 2 of 4."""
        pixel, sixteen = self.block_channels * itemsize | 16, 32 if self.gemm.is_weight else 16
        least = pixels * pixel + pixels // 16 * sixteen
        line = least + (self.line_pixels // 16 * sixteen - least) % 128
        return Pitches(pixel=pixel, sixteen=sixteen, line=line, bytes=lines * line)

    @property
    def stage_bytes(self) -> int:
        rows = self.source_lines * self.source_pitches.line, self.gemm.is_weight * self.target_pitches.bytes
        return sum(size // 2 * (2 + load.image_bytes) for size, load in zip(rows, self.prologues, strict=True))

    @property
    def shared_bytes(self) -> int:
        own = self.stages * self.stage_bytes + 2 * (not self.gemm.is_weight) * self.target_pitches.bytes
        return max(own, reduction_shared_bytes(self.gemm.problem, 1, self.threads))

    @cached_property
    def registers(self) -> int:
        """An estimate: the sums, the filter or the rows of y, a step's pixels, and where the thread's runs lie."""
        epilogue, pairs = self.gemm.problem.finish, ceil_div(self.bands, 2)
        held = self.slices * (1 if self.folds_bands else self.bands)
        row = 2 + 4 * self.slices * pairs if self.gemm.is_weight else 4 + held
        rows = 1 if self.shares_planes else self.slices
        places = (rows + 1) * ceil_div(self.source_pixels // rows * self.vector, 256) + self.vector
        places += sum(
            places + 8 * (1 + load.channel_values + load.further_images) for load in self.prologues if load.record
        )
        finishing = 4 * channel_values(epilogue) + 2 * self.vector * len(epilogue.full_dtypes[1:])
        return self.vector * (self.tap_rows * row + self.bands + 1) + places + finishing + 44

    @property
    def blocks_an_sm(self) -> int:
        return self.gpu.resident_blocks(self.threads, self.registers, self.shared_bytes)
