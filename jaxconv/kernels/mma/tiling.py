"""How the warps of a block share a tile, and the memory and registers that this takes."""

from typing import NamedTuple

from jaxconv.gpu import Gpu
from jaxconv.kernels.epilogue import moments_shared_bytes, stored_dtype
from jaxconv.kernels.gather import GemmTile, index_type
from jaxconv.kernels.source import CType
from jaxconv.kernels.truncation import longest_run
from jaxconv.problem import ITEMSIZE


class Tiling(NamedTuple):
    tile: GemmTile
    warp_rows: int
    warp_columns: int
    stages: int
    splits: int = 1

    @property
    def rereads(self) -> bool:
        """Whether copies go through L1. That pays where a tap reads only part of a cache line."""
        problem = self.tile.gemm.problem
        return problem.taps > 1 and self.tile.gemm.source_channels * ITEMSIZE[problem.dtype] < 128

    @property
    def promotes(self) -> bool:
        """Whether the sum is too long for tensor cores to keep."""
        gemm = self.tile.gemm
        instructions = gemm.depth * gemm.heaviest_phase * ITEMSIZE[gemm.problem.dtype] / 32 / self.splits
        return instructions > longest_run(gemm.problem)

    @property
    def threads(self) -> int:
        return 32 * self.tile.rows * self.tile.columns // (self.warp_rows * self.warp_columns)

    @property
    def step_bytes(self) -> int:
        return (self.tile.rows + self.tile.columns) * self.tile.depth * ITEMSIZE[self.tile.gemm.problem.dtype]

    @property
    def shared_bytes(self) -> int:
        staged = self.tile.rows * (self.tile.columns + 8) * ITEMSIZE[stored_dtype(self.tile.gemm.problem, self.splits)]
        return max(self.stages * self.step_bytes, staged, moments_shared_bytes(self.tile.gemm.problem, self.threads))

    def registers(self, gpu: Gpu) -> int:
        """An estimate: the sums, two sets of fragments, and what each copy of a step keeps."""
        gemm = self.tile.gemm
        words = 1 + (index_type(gemm) is CType.int64) + (gpu.capability < 80) * 3
        copies = self.tile.loads / self.threads * words
        lines = self.tile.rows * min(8, self.tile.depth // self.tile.vectors[0]) / self.threads * (len(gemm.walks) + 1)
        rest = (28 if gpu.capability >= 100 else 24) + 16 * self.promotes
        return int(
            self.warp_rows * self.warp_columns / 32 + (self.warp_rows + self.warp_columns) / 2 + copies + lines + rest
        )

    def blocks_an_sm(self, gpu: Gpu) -> int:
        return gpu.resident_blocks(self.threads, min(255, self.registers(gpu) + 48), self.shared_bytes)
