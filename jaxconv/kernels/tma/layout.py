"""All that follows from a tiling: the slabs, the map of shared memory and the count of tiles."""

from copy import copy
from dataclasses import dataclass, replace
from functools import cache, cached_property
from math import gcd, prod

from jaxconv.epilogue import Action, Varies
from jaxconv.gpu import Gpu
from jaxconv.kernels.epilogue import first_epilogue, moments_count, stored_bytes
from jaxconv.kernels.geometry import Gemm, ceil_div, round_up
from jaxconv.kernels.prologue import Load, load_of
from jaxconv.kernels.tma.tiling import PROLOGUE_REGISTERS, Tiling
from jaxconv.kernels.truncation import longest_run, may_split, partial_run
from jaxconv.plan import MAX_MAPS
from jaxconv.problem import ITEMSIZE, Pass

_MOST_STAGES = 12
_SPLIT_STAGES = 2
_MOST_STAGED = 4  # Stores through shared memory. The epilogue's operands get the rest of the tensor maps.

STACK_COLUMNS = 32  # A weight gradient's stacked taps each start at a multiple of so many columns.

_MOST_KEPT = 32  # Registers for a prologue's operands that do not vary with the pixel, less 8 for each further image.

# The bits of each corner and each tap offset of an im2col map, by the number of spatial axes.
CORNER_BITS = {1: 16, 2: 8, 3: 5}


@dataclass(frozen=True, kw_only=True)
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
    @cache
    def of(
        panels: int, rows: int, row_bytes: int, sharers: int, k_major: bool, shifts: int = 1, apart: int = 0
    ) -> "Slab":
        """Cuts the rows into boxes of whole swizzle atoms, at most 256 rows each, and enough for every sharer."""
        rows += (shifts - 1) * apart
        slices = round_up(ceil_div(rows, 256), sharers if panels == 1 else 1)
        box_rows = round_up(ceil_div(rows, slices), 8)
        return Slab(
            panels=panels,
            rows=slices * box_rows,
            row_bytes=row_bytes,
            box_rows=box_rows,
            sharers=sharers,
            shifts=shifts,
            shift_rows=apart,
            k_major=k_major,
        )

    @cached_property
    def loaded_bytes(self) -> int:
        return self.panels * self.rows * self.row_bytes

    @cached_property
    def bytes(self) -> int:
        return round_up(self.loaded_bytes, 1024)


@dataclass(frozen=True, kw_only=True)
class PrologueSlabs:
    """tma/prologue.cuh describes it. A thread takes `vector` channels."""

    images: int
    offset: int
    map: int
    vector: int


def is_dense(gemm: Gemm) -> bool:
    """Whether the positions are the target's pixels in order."""
    return not gemm.stack and all(walk.positions == walk.target and walk.phases == 1 for walk in gemm.walks)


def parts(gemm: Gemm) -> int:
    """Into how many bfloat16 parts the operands are split. wgmma's TF32 is neither exact nor MN-major."""
    return 1 if gemm.problem.dtype != "float32" else 3 if gemm.problem.exact else 2 if gemm.is_weight else 1


def operand_dtype(gemm: Gemm) -> str:
    """What wgmma reads. float32 stands for TF32."""
    return gemm.problem.dtype if parts(gemm) == 1 else "bfloat16"


def swaps_filter(gemm: Gemm) -> bool:
    """Whether the kernel takes w with its last two axes swapped."""
    return gemm.problem.kind is Pass.FORWARD and has_k_major_filter(gemm)


def has_k_major_filter(gemm: Gemm) -> bool:
    """wgmma takes TF32 and bytes only K-major, so the forward pass wants its filter's channel axes swapped."""
    return gemm.problem.kind is Pass.BACKWARD_DATA or ITEMSIZE[operand_dtype(gemm)] != 2


def has_addressable_target(gemm: Gemm) -> bool:
    """Whether an im2col map can walk the target's pixels in the order of the positions."""
    limit = 2 ** (CORNER_BITS[len(gemm.walks)] - 1)
    return all(w.phases <= 8 and (w.positions - 1) * w.phases - (w.target - 1) < limit for w in gemm.walks)


class Layout:
    """The kernel can be built if it `is_legal`. It is worth pricing if it `fits` in registers too."""

    def __init__(self, gemm: Gemm, gpu: Gpu, tiling: Tiling) -> None:
        self.gemm, self.gpu, self.tiling, self.splits = gemm, gpu, tiling, tiling.splits
        self.parts, self.dtype = (1, "float32") if tiling.transposes else (parts(gemm), operand_dtype(gemm))
        self.itemsize = ITEMSIZE[self.dtype]
        self.raw_scale = ITEMSIZE[gemm.problem.dtype] // self.itemsize
        self.epilogue = first_epilogue(gemm.problem, self.splits)
        self.scatters = not gemm.is_weight and not is_dense(gemm)
        # The taps whose sums a consumer holds side by side, and carries from one plane's tile to the next.
        self.carried = 1 if gemm.is_weight else gemm.stacked_taps
        self.is_chained = self.carried > 1 or bool(self.epilogue.gradient)
        self._count_tiles()
        self._limit_runs()
        self._shape_slabs()
        self._add_prologues()
        self._shape_subtiles()
        self._assign_maps()
        self._follow_epilogue()

    def with_epilogue(self, operand_stages: int, *, flushes: bool) -> "Layout":
        """The layout of a tiling that differs only in these. Most of this one still holds."""
        varied = copy(self)
        varied.tiling = self.tiling.but(operand_stages=operand_stages, flushes=flushes)
        varied._follow_epilogue()
        return varied

    def _follow_epilogue(self) -> None:
        self._assign_tiles()
        self.fetched = self.fetchable if self.tiling.operand_stages else []
        itemsizes = sum(ITEMSIZE[self.epilogue.operands[index].dtype] for index in self.fetched)
        self.fetched_bytes = self.subtile_rows * self.subtile_columns * itemsizes
        self._divide_shared_memory()

    def _count_tiles(self) -> None:
        gemm, tiling, problem = self.gemm, self.tiling, self.gemm.problem
        self.chunks = ceil_div(gemm.source_channels, tiling.width)
        last_taps = gemm.walks[-1].taps
        self.panels = problem.taps // gemm.stacked_taps // last_taps * ceil_div(last_taps, tiling.shifts) * self.chunks
        rows = self.panels * tiling.width * tiling.shifts if gemm.is_weight else gemm.positions
        # These count the tiles of clusters.
        self.row_tiles = ceil_div(rows, tiling.warpgroups.tile_rows * tiling.cluster_rows)
        columns = (
            gemm.stack.taps * round_up(gemm.columns, STACK_COLUMNS) if gemm.stack and gemm.is_weight else gemm.columns
        )
        self.column_tiles = ceil_div(columns, tiling.warpgroups.tile_columns * tiling.cluster_columns)
        self.filters = self.column_tiles * problem.groups
        self.tiles = self.filters * gemm.phases * self.row_tiles * self.splits
        self.steps = ceil_div(gemm.positions, tiling.depth) if gemm.is_weight else self.panels / gemm.phases
        self.plane_tiles = self.segments = self.segment_tiles = 1
        if self.carried > 1:
            self._cut_segments()

    def _cut_segments(self) -> None:
        """A team goes through a *segment* of the planes at one place in them. Its first tiles only start the sums."""
        gemm, warpgroups, (stack, last) = self.gemm, self.tiling.warpgroups, (self.gemm.stack, self.gemm.walks[-1])
        assert stack
        used = prod(walk.positions for walk in gemm.walks[1:]) - (last.positions - last.target)
        self.plane_tiles = ceil_div(used, warpgroups.tile_rows)
        places = gemm.problem.batch * stack.tap_distance * self.plane_tiles
        planes, lanes = ceil_div(stack.target, stack.tap_distance), max(1, self.gpu.sms // gemm.problem.instances)

        def rounds(segments: int) -> int:
            own = ceil_div(planes, segments) + stack.taps - 1
            return ceil_div(places * segments, lanes * warpgroups.teams) * warpgroups.teams * own

        self.segments = min(range(1, min(planes, 64) + 1), key=rounds)
        self.segment_tiles = ceil_div(planes, self.segments) + stack.taps - 1
        self.tiles = lanes * rounds(self.segments)

    def _assign_tiles(self) -> None:
        """A block with a resident filter, or with reductions under way, keeps to the tiles of one filter."""
        gemm, tiling, problem = self.gemm, self.tiling, self.gemm.problem
        has_gradient, warpgroups = bool(self.epilogue.gradient), tiling.warpgroups
        self.keeps_filter = (
            tiling.resident or self.is_chained or (bool(self.epilogue.reductions) and not tiling.flushes)
        )
        self.slots = self.gpu.sms // tiling.cluster
        # The blocks that add up a filter's gradient go through all its siblings.
        self.span = problem.siblings if has_gradient else 1
        lanes = max(1, self.slots // (problem.instances // self.span * self.filters))
        self.clusters = min(self.span * self.tiles, lanes * self.filters) if self.keeps_filter else self.tiles
        own_turns = self.clusters // self.filters * warpgroups.teams
        turns = gemm.phases * self.row_tiles if tiling.flushes else own_turns
        self.partials = turns * tiling.cluster_rows * warpgroups.down
        self.gradient_partials = has_gradient * own_turns * warpgroups.down

    @property
    def kept_sums(self) -> int:
        """Those that a thread keeps while an epilogue runs: of a filter's gradient, or of later planes."""
        columns = self.tiling.warpgroups.columns * bool(self.epilogue.gradient)
        return columns * self.chunks * self.tiling.depth // 128 + (self.carried - 1) * self.tiling.warpgroups.sums

    @property
    def may_flush(self) -> bool:
        """A resident filter may be another instance's than the next tile's."""
        is_free = not self.tiling.resident or bool(self.epilogue.gradient)
        return bool(self.epilogue.reductions) and self.tiling.warpgroups.swapped and is_free

    def _keeps_gradient(self) -> bool:
        """Whether the stages hold a whole tile, and tensor cores may keep a consumer's share of the sum."""
        tiling, whole = (
            self.tiling,
            replace(self.gemm.problem.weight_gradient, batch=self.gemm.problem.batch * self.span),
        )
        rounds = ceil_div(self.span * self.tiles, self.clusters * tiling.warpgroups.teams)
        is_short = rounds * tiling.warpgroups.rows * self.itemsize / 32 <= longest_run(whole)
        has_sums_apart = self.span == 1 or tiling.flushes or not self.epilogue.reductions
        return self.stages > self.chunks and is_short and has_sums_apart and not self.run_steps

    def _limit_runs(self) -> None:
        """After `run_steps` steps the sums are added to a second set of registers. 0 means that none is needed."""
        gemm, tiling, bits = self.gemm, self.tiling, 11 if self.parts == 1 else 16
        products = self.parts * (self.parts + 1) // 2 * (1 if gemm.is_weight else tiling.shifts)
        step, longest = self.carried * products * tiling.depth * self.itemsize / 32, longest_run(gemm.problem, bits)
        self.is_accurate = self.parts == 3 or step <= longest
        if self.parts == 3:
            self.run_steps = 1
        elif step * self.steps * gemm.heaviest_phase / self.splits > longest:
            self.run_steps = max(1, int(partial_run(gemm.problem, bits) / step))
        else:
            self.run_steps = 0

    def _shape_slabs(self) -> None:
        gemm, tiling, warpgroups = self.gemm, self.tiling, self.tiling.warpgroups
        row_bytes, halo = (
            tiling.width * self.itemsize,
            (tiling.shifts, gemm.walks[-1].tap_distance * (tiling.shifts > 1)),
        )
        if gemm.is_weight:
            panels = warpgroups.tile_rows // (tiling.width * tiling.shifts)
            self.row_slab = Slab.of(panels, tiling.depth, row_bytes, tiling.cluster_columns, False, *halo)
        else:
            self.row_slab = Slab.of(1, warpgroups.tile_rows, row_bytes, tiling.cluster_columns, True, *halo)
        if not gemm.is_weight and has_k_major_filter(gemm):
            one = Slab.of(1, warpgroups.tile_columns, row_bytes, tiling.cluster_rows, True)
            self.column_slab = replace(one, rows=self.carried * one.rows) if self.carried > 1 else one
        else:
            width = STACK_COLUMNS if gemm.stack and gemm.is_weight else gcd(warpgroups.columns, 128 // self.itemsize)
            panels = self.carried * warpgroups.tile_columns // width
            self.column_slab = Slab.of(panels, tiling.depth, width * self.itemsize, tiling.cluster_rows, False)

        self.column_slabs = 0 if tiling.resident else 1 if gemm.is_weight else tiling.shifts
        self.plane_bytes = self.row_slab.bytes + self.column_slabs * self.column_slab.bytes
        self.loaded_bytes = self.raw_scale * (
            self.row_slab.loaded_bytes + self.column_slabs * self.column_slab.loaded_bytes
        )
        self.resident_bytes = tiling.resident * gemm.problem.taps // self.carried * self.chunks * self.column_slab.bytes

    def _add_prologues(self) -> None:
        problem, slabs = self.gemm.problem, (self.row_slab, self.column_slab)
        self.loads, self.further_slabs, self.has_threads = (Load(), Load()), [], True
        if problem.prologues:
            self.loads = load_of(problem, 0), load_of(problem, 1)
            self.has_threads = all(self.round_rows(index) for index in (0, 1) if self.loads[index].record)
            self.further_slabs = [
                slab for each, slab in zip(self.loads, slabs, strict=True) for _ in range(each.further_images)
            ]
            self.plane_bytes += sum(slab.bytes for slab in self.further_slabs)
            self.loaded_bytes += sum(slab.loaded_bytes for slab in self.further_slabs)

    @property
    def registers(self) -> tuple[int, int]:
        """Those of a consumer's thread, and of one that applies a prologue."""
        warpgroups = self.tiling.warpgroups
        if self.tiling.prologue_warpgroups:
            return PROLOGUE_REGISTERS[warpgroups.count, self.tiling.prologue_warpgroups]
        has_many_sums = warpgroups.sums * (1 + bool(self.run_steps)) + 2 * self.kept_sums > 160
        if warpgroups.count == 3:
            return 152, 0
        if self.epilogue.gradient and self.kept_sums > 160:  # The producer's loop over a flat image needs few.
            return 240, 0
        return 216 + has_many_sums * (16 if self.parts == 1 else 8), 0

    def vector(self, index: int) -> int:
        """The channels that a thread takes of an operand that has a prologue."""
        load, widest = self.loads[index], 16 // self.itemsize
        return widest if widest * load.channel_values + 8 * load.further_images <= _MOST_KEPT else widest // 2

    def round_rows(self, index: int) -> int:
        """The rows of its slab that a warpgroup takes at a time."""
        slab = (self.row_slab, self.column_slab)[index]
        return self.vector(index) * self.itemsize // slab.panels * 128 // slab.row_bytes

    @property
    def map_count(self) -> int:
        return 2 + len(self.fetched) + (0 if self.scatters else len(self.staged)) + self._image_maps

    @property
    def _image_maps(self) -> int:
        """Those of prologues' images, or of the later pieces. They end the list."""
        return len(self.further_slabs) + len(self.gemm.problem.pieces[1:])

    @property
    def prologues(self) -> tuple[PrologueSlabs, ...]:
        """Their slabs end a stage, and their maps the list."""
        found, later = [], self.further_slabs
        for index, load in enumerate(self.loads):
            offset, first_map = self.plane_bytes - sum(slab.bytes for slab in later), self.map_count - len(later)
            found.append(
                PrologueSlabs(images=load.further_images, offset=offset, map=first_map, vector=self.vector(index))
            )
            later = later[load.further_images :]
        return tuple(found)

    def _shape_subtiles(self) -> None:
        """A subtile of the widest store is about 8 KiB: large enough for TMA, small enough to leave room for stages."""
        warpgroups, itemsize = self.tiling.warpgroups, min(4, stored_bytes(self.gemm.problem, self.splits))
        if warpgroups.swapped:
            self.subtile_rows, self.subtile_columns = gcd(warpgroups.rows, 128 // itemsize), 64
        else:
            row_bytes = gcd(warpgroups.columns * itemsize, 128)
            self.subtile_rows, self.subtile_columns = gcd(warpgroups.rows, 8192 // row_bytes), row_bytes // itemsize
        self.staging_bytes = self.subtile_rows * self.subtile_columns * itemsize * (not self.tiling.transposes)
        self.subtiles = warpgroups.rows * warpgroups.columns // (self.subtile_rows * self.subtile_columns)

    def _suits_tma(self, dtype: str) -> bool:
        itemsize = ITEMSIZE[dtype]
        return (
            self.staging_bytes > 0
            and itemsize <= 4
            and self.gemm.columns * itemsize % 16 == 0
            and self.subtile_columns * itemsize >= 32
        )

    def _assign_maps(self) -> None:
        """These list the sinks that leave through shared memory, and the operands that TMA can bring there.

        Threads store and load the others where they have the sums. Split operands leave no warp free to drive TMA.
        """
        sinks, operands = enumerate(self.epilogue.sinks), enumerate(self.epilogue.operands)
        self.staged = [i for i, sink in sinks if sink.action is Action.STORE and self._suits_tma(str(sink.dtype))]
        self.fetchable = [i for i, each in operands if each.varies is Varies.ALL and self._suits_tma(each.dtype)]
        if self.fetchable and (self.parts > 1 or (self.scatters and not has_addressable_target(self.gemm))):
            self.fetchable = []
        room = MAX_MAPS - 2 - self._image_maps
        del self.staged[min(room, _MOST_STAGED) :], self.fetchable[room - len(self.staged) :]

    def _divide_shared_memory(self) -> None:
        warpgroups = self.tiling.warpgroups
        table_bytes = self.scatters * round_up(4 * warpgroups.rows, 1024)
        own_bytes = table_bytes + self.tiling.operand_stages * (self.fetched_bytes + 16)
        most_stages = _MOST_STAGES + 2 * self.chunks * bool(self.epilogue.gradient)
        barrier_bytes = 16 * (most_stages + _SPLIT_STAGES) + 8
        free = self.gpu.shared_bytes - self.resident_bytes - warpgroups.count * own_bytes - barrier_bytes
        free -= 8 * most_stages * bool(self.tiling.prologue_warpgroups)
        self.split_stages = _SPLIT_STAGES * (self.parts > 1 or self.tiling.transposes)
        free -= self.split_stages * (
            self.column_slab.bytes if self.tiling.transposes else self.parts * self.plane_bytes
        )
        stage_bytes = self.raw_scale * self.plane_bytes
        buffer_bytes = warpgroups.count * self.staging_bytes
        self.stages = min(most_stages, (free - 2 * buffer_bytes) // stage_bytes)
        # Two warpgroups that take turns at one prologue keep to their own stages. If a stage passes from one to the
        # other, compute-sanitizer's racecheck reports a hazard.
        if self.tiling.prologue_warpgroups > len(self.gemm.problem.prologues):
            self.stages -= self.stages % 2
        free -= self.stages * stage_bytes
        self.staging_buffers = 2 if self.scatters else min(free // max(1, buffer_bytes), max(2, self.subtiles))
        self.shared_bytes = self.gpu.shared_bytes - (free - self.staging_buffers * buffer_bytes)
        spare = self.tiling.spare_registers(self.gemm.is_weight) - bool(self.run_steps) * warpgroups.sums
        spare -= self.kept_sums - (self.registers[0] == 240) * 16
        self.is_legal = (
            self.stages >= (2 if self.parts > 1 else 3)
            and self.is_accurate
            and (self.splits == 1 or may_split(self.gemm.problem))
            and not (self.run_steps and self.tiling.transposes)
            and self.has_threads
            and not (
                self.gemm.stack
                and (stored_bytes(self.gemm.problem, self.splits) < 4 if self.gemm.is_weight else self.run_steps)
            )
            and (not self.epilogue.gradient or self._keeps_gradient())
            and spare >= 0
            and self.gemm.problem.instances * self.tiles < 2**31
        )
        self.fits = self.is_legal and spare >= self._epilogue_registers()

    def _epilogue_registers(self) -> int:
        """Loads under way, what is kept for each of a thread's channels, and the values of any further moments."""
        epilogue, warpgroups = self.epilogue, self.tiling.warpgroups
        if epilogue.is_plain:
            return 0
        is_direct = len(epilogue.varying(Varies.ALL, Varies.POSITION, Varies.PIXEL)) > len(self.fetched)
        loading = 64 if is_direct else min(64, 24 * len(self.fetched))
        if epilogue.gradient:  # Its tiles are short, so few loads are under way.
            loading = loading * min(64, warpgroups.rows) // 128 - 8
        channels = warpgroups.columns // (32 if warpgroups.swapped else 4)
        kept = channels * (len(epilogue.reductions) + moments_count(epilogue))
        kept = max(0, kept - 8) if warpgroups.swapped else 2 * kept
        if not warpgroups.swapped:  # The compiler starts these loads early, and only a few find room without spills.
            loading += channels * max(0, len(epilogue.varying(Varies.CHANNEL, Varies.EXAMPLE_CHANNEL)) - 3)
        return loading + kept + max(0, moments_count(epilogue) - 1) * warpgroups.sums
