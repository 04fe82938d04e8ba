"""How the warps of a block share a tile, and the memory and registers that this takes."""

from dataclasses import dataclass
from functools import cached_property
from math import gcd

from jaxconv.gpu import Gpu
from jaxconv.kernels.epilogue import channel_values, first_epilogue, reduction_shared_bytes, stored_bytes
from jaxconv.kernels.gather import GemmTile, index_type, sharing_taps
from jaxconv.kernels.geometry import Gemm
from jaxconv.kernels.prologue import Load, load_of
from jaxconv.kernels.source import CType
from jaxconv.kernels.truncation import longest_run, may_split
from jaxconv.problem import ITEMSIZE

Shape = tuple[int, int, int, int]  # Rows and columns of a block's tile, then of a warp's.


@dataclass(frozen=True, kw_only=True)
class Tiling:
    """A block sums `rows` x `columns`, and takes `depth` of the sum in a step.

    If it `shares_patch`, it loads the source once for all taps of the last axis.
    """

    rows: int
    columns: int
    depth: int
    warp_rows: int
    warp_columns: int
    stages: int
    shares_patch: bool = False
    splits: int = 1


@dataclass(frozen=True, kw_only=True)
class Layout(Tiling):
    gemm: Gemm
    gpu: Gpu

    @cached_property
    def tile(self) -> GemmTile:
        return GemmTile(
            self.gemm, self.rows, self.columns, self.depth, sharing_taps(self.gemm) if self.shares_patch else 1
        )

    @cached_property
    def prologues(self) -> tuple[Load, Load]:
        return load_of(self.gemm.problem, 0), load_of(self.gemm.problem, 1)

    @property
    def rereads(self) -> bool:
        """Whether copies go through L1. That pays where a tap reads only part of a cache line."""
        problem = self.gemm.problem
        return problem.taps > self.tile.shared_taps and self.gemm.source_channels * ITEMSIZE[problem.dtype] < 128

    @property
    def in_parts(self) -> bool:
        return self.gemm.problem.is_exact_float32

    @property
    def promotes(self) -> bool:
        """Whether the sum is too long for tensor cores to keep."""
        gemm = self.gemm
        instructions = gemm.depth * gemm.heaviest_phase * ITEMSIZE[gemm.problem.dtype] / 32 / self.splits
        return self.in_parts or instructions > longest_run(gemm.problem)

    @property
    def most_splits(self) -> int:
        return self.tile.steps if may_split(self.gemm.problem) else 1

    @property
    def threads(self) -> int:
        return 32 * self.rows * self.columns // (self.warp_rows * self.warp_columns)

    @property
    def step_bytes(self) -> int:
        problem = self.gemm.problem
        operands = zip(self.tile.elements, (problem.dtype, problem.filter_dtype), self.prologues, strict=True)
        return 128 * self.shares_patch + sum(n * (ITEMSIZE[dtype] + load.image_bytes) for n, dtype, load in operands)

    @property
    def result_vector(self) -> int:
        return gcd(self.gemm.columns, 16 // stored_bytes(self.gemm.problem, self.splits))

    @cached_property
    def shared_bytes(self) -> int:
        """A plain result is staged as it is stored. For an epilogue the wide sums are, half of them at a time."""
        problem = self.gemm.problem
        is_plain = first_epilogue(problem, self.splits).is_plain
        itemsize = stored_bytes(problem, self.splits) if is_plain else ITEMSIZE[problem.sum_dtype] // 2
        staged = self.rows * (self.columns + 8) * itemsize
        return max(self.stages * self.step_bytes, staged, reduction_shared_bytes(problem, self.splits, self.threads))

    @cached_property
    def registers(self) -> int:
        """An estimate: the sums, and two sets of fragments and what each copy keeps, or else the epilogue's values."""
        gemm, gpu, width = self.gemm, self.gpu, ITEMSIZE[self.gemm.problem.sum_dtype] // 4
        sums = width * self.warp_rows * self.warp_columns / 32
        words = 1 + (index_type(gemm) is CType.int64) + (gpu.capability < 80) * 3
        copies = self.tile.loads / self.threads * words
        tile = self.tile
        rows = tile.patch_channels if gemm.is_weight else tile.patch_positions
        lines = rows * min(8, self.depth // tile.vectors[0]) / self.threads * (len(gemm.walks) + 1 - self.shares_patch)
        lines += self.shares_patch * tile.second_tiles * self.warp_rows / 16
        lines += max(
            bool(load.record) * vector * (1.5 + load.channel_values + load.further_images)
            for load, vector in zip(self.prologues, tile.vectors, strict=True)
        )
        rest = (28 if gpu.capability >= 100 else 24) + 16 * self.promotes
        rest += self.in_parts * (self.warp_rows + self.warp_columns + 24)
        finishing = sums / 2 + width * self.result_vector * channel_values(first_epilogue(gemm.problem, self.splits))
        return int(max(sums + (self.warp_rows + self.warp_columns) / 2 + copies + lines, finishing) + rest)

    @property
    def blocks_an_sm(self) -> int:
        return self.gpu.resident_blocks(self.threads, min(255, self.registers + 48), self.shared_bytes)
