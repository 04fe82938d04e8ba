"""A block's channels and its stream of rows, and what follows from them. The headers here describe both."""

from dataclasses import dataclass
from functools import cached_property

from jaxconv.gpu import Gpu
from jaxconv.kernels.epilogue import channel_values, reduction_shared_bytes
from jaxconv.kernels.geometry import Gemm, ceil_div

TILE_PIXELS = 128


@dataclass(frozen=True, kw_only=True)
class Tiling:
    """Each of `warps` takes `vector` channels. `shares` blocks divide the rows of those channels among them."""

    vector: int
    warps: int
    line_pixels: int
    stages: int
    shares: int = 1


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
        return ceil_div(self.gemm.problem.groups, self.block_channels)

    @property
    def splits(self) -> int:
        return self.shares if self.gemm.is_weight else 1

    @property
    def slices(self) -> int:
        return self.gemm.walks[0].taps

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
        """Those in a row of a tile."""
        return TILE_PIXELS // self.line_pixels * (self.line_pixels + 8 * (self.bands - 1))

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
        lines = self.gemm.problem.batch * slices.target * min(columns.dilation, columns.target) * self.lines_across
        return ceil_div(lines * self.line_pixels, TILE_PIXELS) * min(rows.dilation, rows.target) * self.period

    @cached_property
    def source_pitches(self) -> Pitches:
        return self._pitches(2, self.line_pixels + 8 * (self.bands - 1))

    @cached_property
    def target_pitches(self) -> Pitches:
        return self._pitches(2 if self.gemm.is_weight else 4, self.line_pixels)

    def _pitches(self, itemsize: int, pixels: int) -> Pitches:
        """Shared memory serves 8 lanes at once: 4 pixels of 2 sixteens or, in the weight gradient, 2 of 4."""
        pixel, sixteen = self.block_channels * itemsize | 16, 32 if self.gemm.is_weight else 16
        least = pixels * pixel + pixels // 16 * sixteen
        line = least + (self.line_pixels // 16 * sixteen - least) % 128
        return Pitches(pixel=pixel, sixteen=sixteen, line=line, bytes=TILE_PIXELS // self.line_pixels * line)

    @property
    def stage_bytes(self) -> int:
        return self.slices * self.source_pitches.bytes + self.gemm.is_weight * self.target_pitches.bytes

    @property
    def shared_bytes(self) -> int:
        own = self.stages * self.stage_bytes + 2 * (not self.gemm.is_weight) * self.target_pitches.bytes
        return max(own, reduction_shared_bytes(self.gemm.problem, 1, self.threads))

    @cached_property
    def registers(self) -> int:
        """An estimate: the sums, the filter or the rows of y, a step's pixels, and where the thread's runs lie."""
        epilogue, pairs = self.gemm.problem.finish, ceil_div(self.bands, 2)
        row = 2 + 4 * self.slices * pairs if self.gemm.is_weight else 4 + self.slices * self.bands
        places = (self.slices + 1) * ceil_div(self.source_pixels * self.vector, 256) + self.vector
        finishing = 4 * channel_values(epilogue) + 2 * self.vector * len(epilogue.full_dtypes[1:])
        return self.vector * (self.tap_rows * row + self.bands + 1) + places + finishing + 44

    @property
    def blocks_an_sm(self) -> int:
        return self.gpu.resident_blocks(self.threads, self.registers, self.shared_bytes)
