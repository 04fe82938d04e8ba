"""How the warps of a block share a patch, and what follows from that."""

from dataclasses import dataclass
from functools import cached_property
from math import gcd, prod

from jaxconv.gpu import Gpu
from jaxconv.kernels.epilogue import channel_values, moments_count, reduction_shared_bytes, stored_bytes
from jaxconv.kernels.geometry import ceil_div, round_up
from jaxconv.kernels.prologue import Load, load_of
from jaxconv.kernels.thin.patch import Patch
from jaxconv.kernels.truncation import longest_run
from jaxconv.problem import Pass, Problem

# What a copy into the patch spends on its address: for its column, and for each axis of its row.
_COLUMN_INSTRUCTIONS, _ROW_INSTRUCTIONS = 15, 7


@dataclass(frozen=True, kw_only=True)
class Tiling:
    """A block takes `slice` channels of a pack's target. `Patch` and the kernels' headers describe the rest."""

    pack: int
    packs: int
    tile: tuple[int, ...]
    slice: int
    warp_down: int
    warp_across: int
    stages: int = 1
    warps: int = 1
    teams: int = 1
    tile_blocks: int = 1
    spread: tuple[int, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Layout(Tiling):
    problem: Problem
    gpu: Gpu
    patch: Patch

    @property
    def is_weight(self) -> bool:
        return self.problem.kind is Pass.BACKWARD_WEIGHT

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @cached_property
    def row_sections(self) -> int:
        return ceil_div(self.patch.depth if self.is_weight else self.patch.positions, 16 * self.warp_down)

    @cached_property
    def column_sections(self) -> int:
        return ceil_div(self.patch.phases * self.slice, 8 * self.warp_across)

    @cached_property
    def slices(self) -> int:
        """Each is 32 bytes of the depth."""
        depth = self.patch.positions if self.is_weight else self.patch.depth
        return round_up(ceil_div(depth * self.patch.itemsize, 32), self.teams)

    @property
    def in_parts(self) -> bool:
        return self.problem.is_exact_float32

    @property
    def promotes(self) -> bool:
        """Whether the sum is too long for tensor cores to keep. A weight gradient's goes on through a block's tiles."""
        rounds = ceil_div(self.patch.tiles, self.tile_blocks) if self.is_weight else 1
        return self.in_parts or rounds * self.slices / self.teams > longest_run(self.problem)

    @property
    def unrolled(self) -> int:
        """Enough slices for the loads of one to overlap the products of another."""
        return max(
            1, min(self.slices // self.teams, (16 if self.in_parts else 64) // (self.warp_down * self.warp_across), 9)
        )

    @cached_property
    def target_vector(self) -> int:
        """The elements in one access to the target. With all its channels, that may cross the last axis's phases."""
        gemm, last = self.patch.gemm, self.patch.windows[-1].walk
        pixels = gcd(last.phases, last.target) if self.slice == gemm.problem.groups * gemm.columns else 1
        run = pixels * gcd(self.slice, self.patch.pack_columns)
        if self.is_weight:
            return gcd(run, 16 // self.patch.itemsize)
        return gcd(run, 2 * self.warp_across, 16 // stored_bytes(self.problem, 1))

    @cached_property
    def target_pitch(self) -> int:
        """An odd number of eights keeps the loads of both widths free of bank conflicts."""
        return 8 * (self.patch.packs * self.column_sections * self.warp_across | 1)

    @cached_property
    def stage_bytes(self) -> int:
        return self.patch.bytes + self.is_weight * 32 * self.slices * self.target_pitch

    @property
    def row_threads(self) -> int:
        """Those that copy a row of the patch side by side, or 0 if they do better to run on from row to row.

        Copies through registers always do, as they wait for memory once for each run of rounds.
        """
        patch = self.patch
        if self.loads[0].record or patch.vector * patch.itemsize < 4:
            return 0
        rows = prod(patch.extents[:-1])
        columns = patch.lines * patch.line // patch.vector // rows
        each_row = _ROW_INSTRUCTIONS * max(1, sum(extent > 1 for extent in patch.extents[:-1]))

        def instructions(span: int) -> int:
            if not span:
                return ceil_div(rows * columns, self.threads) * (_COLUMN_INSTRUCTIONS + each_row)
            return ceil_div(columns, span) * (_COLUMN_INSTRUCTIONS + ceil_div(rows, self.threads // span) * each_row)

        # Fewer than 32 threads on a part of a row would split its cache lines among instructions.
        spans = {min(columns, self.threads // count) for count in range(1, self.warps + 1)}
        return min((0, *sorted(spans, reverse=True)), key=instructions)

    @cached_property
    def filter_bytes(self) -> int:
        return 0 if self.is_weight else self.patch.packs * self.column_sections * self.slices * self.warp_across * 256

    @cached_property
    def shared_bytes(self) -> int:
        used = self.stages * self.stage_bytes + 128 // self.patch.itemsize * self.slices + self.filter_bytes
        return max(used, (self.teams > 1) * 16 * self.threads, reduction_shared_bytes(self.problem, 1, self.threads))

    @property
    def other_blocks(self) -> int:
        """An instance's blocks for each one along the tiles."""
        patch = self.patch
        return ceil_div(patch.pack_columns, self.slice) * self.problem.groups // (patch.pack * patch.packs)

    @property
    def splits(self) -> int:
        return self.partials if self.is_weight else 1

    @property
    def partials(self) -> int:
        return self.tile_blocks * self.patch.phases

    @property
    def shares(self) -> int:
        """The packs and their sections of columns. A weight gradient's team has a warp for each row section of each."""
        return self.packs * self.column_sections

    @cached_property
    def registers(self) -> int:
        """An estimate. Each column takes a fragment of the filter, and what the epilogue keeps for a channel."""
        column = 1 + channel_values(self.problem.finish) + moments_count(self.problem.finish)
        loading = sum(16 * (1 + each.further_images) + 8 * each.channel_values for each in self.loads if each.record)
        fragments = 12 * self.warp_down + self.in_parts * (8 * self.warp_down + 16)
        return 4 * self.warp_down * self.warp_across + fragments + 2 * self.warp_across * column + loading + 64

    @cached_property
    def loads(self) -> tuple[Load, Load]:
        """Those of the patch and of the other operand."""
        on_y = self.is_weight and self.patch.gemm.problem.kind is Pass.BACKWARD_DATA
        return load_of(self.problem, on_y), load_of(self.problem, not on_y)

    @cached_property
    def blocks_an_sm(self) -> int:
        return self.gpu.resident_blocks(self.threads, self.registers, self.shared_bytes)
