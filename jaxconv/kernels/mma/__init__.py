"""Tensor cores on every GPU since Turing, for any channel count: an implicit GEMM on cp.async and mma.sync."""

from collections.abc import Iterator
from math import gcd
from typing import NamedTuple

from jaxconv.gpu import Gpu, kernel_us
from jaxconv.kernels.gather import GemmTile, index_type
from jaxconv.kernels.geometry import Gemm, ceil_div
from jaxconv.kernels.shortlist import shortlist
from jaxconv.kernels.source import CType, kernel_source
from jaxconv.kernels.split_sum import split_cost_us, split_counts, stored_dtype, with_split_sum
from jaxconv.plan import Launch, Plan
from jaxconv.problem import ITEMSIZE, Problem

# Rows and columns of a block's tile, then of a warp's.
_SHAPES = (
    *((256, 128, 64, 64), (128, 256, 64, 64), (128, 128, 64, 64), (256, 64, 64, 64), (128, 160, 32, 80)),
    *((128, 128, 64, 32), (256, 96, 64, 48), (128, 96, 64, 48), (256, 48, 64, 48), (256, 32, 64, 32)),
    *((128, 64, 64, 32), (64, 128, 32, 64), (128, 64, 32, 32), (128, 48, 32, 48), (128, 32, 32, 32)),
    *((64, 64, 32, 32), (128, 16, 32, 16), (64, 32, 16, 32), (64, 16, 16, 16), (32, 32, 16, 16)),
)


class Tiling(NamedTuple):
    """With `rereads`, copies go through L1, where neighbouring taps find them again."""

    tile: GemmTile
    warp_rows: int
    warp_columns: int
    stages: int
    splits: int = 1
    rereads: bool = False

    @property
    def threads(self) -> int:
        return 32 * self.tile.rows * self.tile.columns // (self.warp_rows * self.warp_columns)

    @property
    def step_bytes(self) -> int:
        return (self.tile.rows + self.tile.columns) * self.tile.depth * ITEMSIZE[self.tile.gemm.problem.dtype]

    @property
    def shared_bytes(self) -> int:
        staged = self.tile.rows * (self.tile.columns + 8) * ITEMSIZE[stored_dtype(self.tile.gemm.problem, self.splits)]
        return max(self.stages * self.step_bytes, staged)

    def registers(self, gpu: Gpu) -> int:
        """An estimate: the sums, two sets of fragments, and what each copy of a step keeps."""
        gemm = self.tile.gemm
        words = 1 + (index_type(gemm) is CType.int64) + (gpu.capability < 80) * 3
        copies = self.tile.loads / self.threads * words
        lines = self.tile.rows * min(8, self.tile.depth // self.tile.vectors[0]) / self.threads * (len(gemm.walks) + 1)
        return int(self.warp_rows * self.warp_columns / 32 + (self.warp_rows + self.warp_columns) / 2 + copies + lines + 24)

    def blocks_an_sm(self, gpu: Gpu) -> int:
        return gpu.resident_blocks(self.threads, min(255, self.registers(gpu) + 16), self.shared_bytes)


def candidates(problem: Problem, gpu: Gpu) -> Iterator[Plan]:
    gpu.check_mma(problem)
    priced = ((cost_us(tiling, gpu), tiling.tile[1:3], tiling) for tiling in tilings(Gemm.of(problem), gpu))
    return (build(tiling, gpu) for tiling in shortlist(priced, 2))


def tilings(gemm: Gemm, gpu: Gpu) -> Iterator[Tiling]:
    for rows, columns, *warp in _SHAPES:
        if rows > max(64, 2 * gemm.rows) or columns > max(32, 2 * gemm.columns):
            continue
        for row_bytes, stages in ((128, 2), (128, 3), (64, 2), (64, 3), (64, 4)):
            tile = GemmTile(gemm, rows, columns, row_bytes // ITEMSIZE[gemm.problem.dtype])
            whole = Tiling(tile, *warp, stages)
            if whole.registers(gpu) > 255 or whole.shared_bytes > gpu.shared_bytes:
                continue
            slots = gpu.sms * whole.blocks_an_sm(gpu)
            for splits in split_counts(gemm.problem.instances * tile.count, tile.steps, slots):
                if (tiling := whole._replace(splits=splits)).shared_bytes <= gpu.shared_bytes:
                    yield tiling


def cost_us(tiling: Tiling, gpu: Gpu) -> float:
    tile, problem, resident = tiling.tile, tiling.tile.gemm.problem, tiling.blocks_an_sm(gpu)
    slices, warps = tile.depth * ITEMSIZE[problem.dtype] // 32, tiling.threads // 32
    tensor = 1.6 * slices * tile.rows * tile.columns / 128
    shared = slices * warps * (tiling.warp_rows + tiling.warp_columns) / 4 + tiling.step_bytes / 128
    step = max(tensor, shared, tiling.step_bytes / 40) + tile.loads / 16
    steps, blocks = ceil_div(tile.steps, tiling.splits), problem.instances * tile.count * tiling.splits
    finish = tile.rows * tile.columns * ITEMSIZE[stored_dtype(problem, tiling.splits)] / 32
    alone = 2000 + finish + steps * max(step, 700 / (tiling.stages - 1))
    cycles = max(ceil_div(blocks, gpu.sms) * (steps * step + finish), ceil_div(blocks, gpu.sms * resident) * alone)
    return kernel_us(cycles, problem.least_bytes) + split_cost_us(problem, tiling.splits)


def build(tiling: Tiling, gpu: Gpu) -> Plan:
    tile, problem = tiling.tile, tiling.tile.gemm.problem
    fields = ("warp_rows", "warp_columns", "stages", "rereads", "threads", "shared_bytes")
    config = tile.config(tiling.splits) | {field: getattr(tiling, field) for field in fields}
    config["result_vector"] = gcd(tile.gemm.columns, 16 // ITEMSIZE[stored_dtype(problem, tiling.splits)])
    name = f"jaxconv_mma_{problem.kind}"
    source = kernel_source("mma/mma.cuh", "mma", name, config, tiling.blocks_an_sm(gpu))
    launch = Launch(name, source, tile.count * tiling.splits, tiling.threads, tiling.shared_bytes)
    size = f"{tile.rows}x{tile.columns}x{tile.depth} warps {tiling.threads // 32} stages {tiling.stages}"
    return with_split_sum(Plan("mma", size, cost_us(tiling, gpu), (launch,)), problem, gpu, tiling.splits)
