"""All that follows from a tiling: the slabs, the map of shared memory and the count of tiles."""

from dataclasses import dataclass
from math import gcd

from jaxconv.gpu import Gpu
from jaxconv.kernels.epilogue import stored_dtype
from jaxconv.kernels.geometry import Gemm, ceil_div, round_up
from jaxconv.kernels.tma.tiling import Tiling
from jaxconv.kernels.truncation import longest_run, partial_run
from jaxconv.problem import ITEMSIZE, Pass

_MOST_STAGES = 12
_SPLIT_STAGES = 2
_BARRIER_BYTES = 16 * (_MOST_STAGES + _SPLIT_STAGES) + 8


@dataclass(frozen=True)
class Slab:
    """An operand in shared memory. tma/slab.cuh describes it."""

    panels: int
    rows: int
    row_bytes: int
    box_rows: int
    sharers: int
    shifts: int
    shift_rows: int
    k_major: bool

    @staticmethod
    def of(
        panels: int, rows: int, row_bytes: int, sharers: int, k_major: bool, shifts: int = 1, apart: int = 0
    ) -> "Slab":
        """Cuts the rows into boxes of whole swizzle atoms, at most 256 rows each, and enough for every sharer."""
        rows += (shifts - 1) * apart
        slices = round_up(ceil_div(rows, 256), sharers if panels == 1 else 1)
        box_rows = round_up(ceil_div(rows, slices), 8)
        return Slab(panels, slices * box_rows, row_bytes, box_rows, sharers, shifts, apart, k_major)

    @property
    def loaded_bytes(self) -> int:
        return self.panels * self.rows * self.row_bytes

    @property
    def bytes(self) -> int:
        return round_up(self.loaded_bytes, 1024)


def is_flat(gemm: Gemm) -> bool:
    """Whether the source is a plain matrix, as in a 1x1 layer without stride or padding."""
    return all(w.taps == w.phases == w.step == 1 and w.low == 0 and w.source == w.positions for w in gemm.walks)


def is_dense(gemm: Gemm) -> bool:
    """Whether the positions are the target's pixels in order."""
    return all(walk.positions == walk.target and walk.phases == 1 for walk in gemm.walks)


def parts(gemm: Gemm) -> int:
    """Into how many bfloat16 parts the operands are split. wgmma's TF32 is neither exact nor MN-major."""
    return 1 if gemm.problem.dtype != "float32" else 3 if gemm.problem.exact else 2 if gemm.is_weight else 1


def operand_dtype(gemm: Gemm) -> str:
    """What wgmma reads. float32 stands for TF32."""
    return gemm.problem.dtype if parts(gemm) == 1 else "bfloat16"


def has_k_major_filter(gemm: Gemm) -> bool:
    """wgmma takes TF32 only K-major, so the forward pass asks for its filter with the channel axes swapped."""
    return gemm.problem.kind is Pass.BACKWARD_DATA or operand_dtype(gemm) == "float32"


class Layout:
    """`fits` says whether the kernel can be built."""

    def __init__(self, gemm: Gemm, gpu: Gpu, tiling: Tiling, splits: int = 1) -> None:
        self.gemm, self.gpu, self.tiling, self.splits = gemm, gpu, tiling, splits
        self.parts, self.itemsize = parts(gemm), ITEMSIZE[operand_dtype(gemm)]
        self.raw_scale = ITEMSIZE[gemm.problem.dtype] // self.itemsize
        self.stored_dtype = stored_dtype(gemm.problem, splits)
        self.scatters = not gemm.is_weight and not is_dense(gemm)
        self._count_tiles()
        self._limit_runs()
        self._shape_slabs()
        self._shape_patches()
        self._divide_shared_memory()

    def _count_tiles(self) -> None:
        gemm, tiling, problem = self.gemm, self.tiling, self.gemm.problem
        self.chunks = ceil_div(gemm.source_channels, tiling.width)
        last_taps = gemm.walks[-1].taps
        self.panels = problem.taps // last_taps * ceil_div(last_taps, tiling.shifts) * self.chunks
        rows = self.panels * tiling.width * tiling.shifts if gemm.is_weight else gemm.positions
        # These count the tiles of clusters.
        self.row_tiles = ceil_div(rows, tiling.groups.tile_rows * tiling.cluster_rows)
        self.column_tiles = ceil_div(gemm.columns, tiling.groups.tile_columns * tiling.cluster_columns)
        self.filters = self.column_tiles * problem.groups
        self.tiles = self.filters * gemm.phases * self.row_tiles * self.splits
        self.steps = ceil_div(gemm.positions, tiling.depth) if gemm.is_weight else self.panels / gemm.phases

        # A block with a resident filter, or with statistics, keeps to the tiles of one filter. Others take any tile.
        self.keeps_filter = tiling.resident or problem.epilogue.statistics
        self.slots = self.gpu.sms // tiling.cluster
        lanes = max(1, self.slots // (problem.instances * self.filters))
        self.clusters = min(self.tiles, lanes * self.filters) if self.keeps_filter else self.tiles
        groups = tiling.groups
        self.moment_parts = self.clusters // self.filters * tiling.cluster_rows * groups.teams * groups.row_groups

    def _limit_runs(self) -> None:
        """After `run_steps` steps the sums are added to a second set of registers. 0 means that none is needed."""
        gemm, tiling, bits = self.gemm, self.tiling, 11 if self.parts == 1 else 16
        products = self.parts * (self.parts + 1) // 2 * (1 if gemm.is_weight else tiling.shifts)
        step, longest = products * tiling.depth * self.itemsize / 32, longest_run(gemm.problem, bits)
        self.is_accurate = self.parts == 3 or step <= longest
        if self.parts == 3:
            self.run_steps = 1
        elif step * self.steps * gemm.heaviest_phase / self.splits > longest:
            self.run_steps = max(1, int(partial_run(gemm.problem, bits) / step))
        else:
            self.run_steps = 0

    def _shape_slabs(self) -> None:
        gemm, tiling, groups = self.gemm, self.tiling, self.tiling.groups
        row_bytes, halo = (
            tiling.width * self.itemsize,
            (tiling.shifts, gemm.walks[-1].tap_distance * (tiling.shifts > 1)),
        )
        if gemm.is_weight:
            panels = groups.tile_rows // (tiling.width * tiling.shifts)
            self.row_slab = Slab.of(panels, tiling.depth, row_bytes, tiling.cluster_columns, False, *halo)
        else:
            self.row_slab = Slab.of(1, groups.tile_rows, row_bytes, tiling.cluster_columns, True, *halo)
        if not gemm.is_weight and has_k_major_filter(gemm):
            self.column_slab = Slab.of(1, groups.tile_columns, row_bytes, tiling.cluster_rows, True)
        else:
            width = gcd(groups.columns, 64)
            panels = groups.tile_columns // width
            self.column_slab = Slab.of(panels, tiling.depth, width * self.itemsize, tiling.cluster_rows, False)

        self.column_slabs = 0 if tiling.resident else 1 if gemm.is_weight else tiling.shifts
        self.plane_bytes = self.row_slab.bytes + self.column_slabs * self.column_slab.bytes
        self.loaded_bytes = self.raw_scale * (
            self.row_slab.loaded_bytes + self.column_slabs * self.column_slab.loaded_bytes
        )
        self.resident_bytes = tiling.resident * gemm.problem.taps * self.chunks * self.column_slab.bytes

    def _shape_patches(self) -> None:
        """Patches are about 8 KiB: large enough for TMA, small enough to leave room for stages."""
        groups, itemsize = self.tiling.groups, ITEMSIZE[self.stored_dtype]
        self.patch_row_bytes = gcd(groups.columns * itemsize, 128)
        if groups.swapped:
            self.patch_rows, self.patch_columns = gcd(groups.rows, 128 // itemsize), 64
        else:
            self.patch_rows = gcd(groups.rows, 8192 // self.patch_row_bytes)
            self.patch_columns = self.patch_row_bytes // itemsize
        self.patch_bytes = self.patch_rows * self.patch_columns * itemsize
        self.patches = groups.rows * groups.columns // (self.patch_rows * self.patch_columns)

    def _divide_shared_memory(self) -> None:
        groups = self.tiling.groups
        table_bytes = self.scatters * round_up(4 * groups.rows, 1024)
        free = self.gpu.shared_bytes - self.resident_bytes - groups.warpgroups * table_bytes - _BARRIER_BYTES
        self.split_stages = _SPLIT_STAGES * (self.parts > 1)
        free -= self.split_stages * self.parts * self.plane_bytes
        stage_bytes = self.raw_scale * self.plane_bytes
        buffer_bytes = groups.warpgroups * self.patch_bytes
        self.stages = min(_MOST_STAGES, (free - 2 * buffer_bytes) // stage_bytes)
        free -= self.stages * stage_bytes
        self.patch_buffers = 2 if self.scatters else min(free // buffer_bytes, max(2, self.patches))
        self.shared_bytes = self.gpu.shared_bytes - (free - self.patch_buffers * buffer_bytes)
        self.fits = (
            self.stages >= (2 if self.split_stages else 3)
            and self.is_accurate
            and groups.fit(copies=2 if self.run_steps else 1, more=self._epilogue_registers())
            and self.gemm.problem.instances * self.tiles < 2**31
        )

    def _epilogue_registers(self) -> int:
        """A residual's loads under way and, unless the warpgroups are swapped, the moments of a thread's channels."""
        groups, epilogue = self.tiling.groups, self.gemm.problem.epilogue
        return bool(epilogue.residual) * 64 + (epilogue.statistics and not groups.swapped) * groups.columns
