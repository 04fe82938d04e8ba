"""The family that serves every float problem: an implicit GEMM on FMAs."""

from collections.abc import Iterator
from math import gcd
from typing import NamedTuple

from jaxconv.gpu import Gpu
from jaxconv.kernels.cost import kernel_us
from jaxconv.kernels.epilogue import moments_shared_bytes
from jaxconv.kernels.family import Family
from jaxconv.kernels.gather import GemmTile
from jaxconv.kernels.geometry import Gemm, ceil_div, round_up
from jaxconv.kernels.second_launch import completed, second_launch_us, split_counts
from jaxconv.kernels.source import kernel_source
from jaxconv.plan import Launch, Plan
from jaxconv.problem import ITEMSIZE, Problem

# Rows and columns of a block's tile, then of a thread's.
_SHAPES = (
    *((128, 128, 8, 8), (128, 64, 8, 4), (64, 64, 4, 4), (128, 32, 4, 4), (32, 32, 4, 2)),
    *((128, 16, 4, 4), (128, 4, 1, 4), (32, 4, 1, 4), (128, 1, 1, 1), (32, 1, 1, 1)),
)


class Tiling(NamedTuple):
    tile: GemmTile
    thread_rows: int
    thread_columns: int
    splits: int = 1

    @property
    def threads(self) -> int:
        return self.tile.rows * self.tile.columns // (self.thread_rows * self.thread_columns)

    def slots(self, gpu: Gpu) -> int:
        return gpu.sms * 512 // self.threads


def tilings(problem: Problem, gpu: Gpu) -> Iterator[Tiling]:
    gemm = Gemm.of(problem)
    for rows, columns, thread_rows, thread_columns in _SHAPES:
        tiling, sums = (
            Tiling(GemmTile(gemm, rows, columns, 16), thread_rows, thread_columns),
            thread_rows * thread_columns,
        )
        # Each gathered vector holds its coordinates in registers, so narrow vectors get a shallower tile.
        if rows * 16 > 4 * tiling.threads * tiling.tile.vectors[0] or sums == 64 or gemm.depth <= 8:
            tiling = tiling._replace(tile=tiling.tile._replace(depth=8))
        # 64 sums of 8 bytes would leave no registers for the operands.
        if sums * ITEMSIZE[gemm.problem.sum_dtype] <= 256:
            counts = split_counts(problem, problem.instances * tiling.tile.tiles, tiling.tile.steps, tiling.slots(gpu))
            yield from (tiling._replace(splits=splits) for splits in counts)


def cost_us(tiling: Tiling, gpu: Gpu) -> float:
    """Counts instructions. An SM issues 128 a cycle, and a step cannot be shorter than a trip to memory."""
    tile, problem = tiling.tile, tiling.tile.gemm.problem
    products = tile.rows * tile.columns * tile.depth * ITEMSIZE[problem.sum_dtype] // 4
    reads = 4 * tiling.threads * tile.depth * (ceil_div(tiling.thread_rows, 4) + ceil_div(tiling.thread_columns, 4))
    step = (products + reads + 40 * tile.loads) / 128
    steps, blocks = ceil_div(tile.steps, tiling.splits) + 2, problem.instances * tile.tiles * tiling.splits
    cycles = steps * max(ceil_div(blocks, gpu.sms) * step, ceil_div(blocks, tiling.slots(gpu)) * 600)
    return kernel_us(cycles, problem.least_bytes) + second_launch_us(problem, tiling.splits, tile.moment_parts)


def build(tiling: Tiling, gpu: Gpu) -> Plan:
    tile, problem = tiling.tile, tiling.tile.gemm.problem
    itemsize = ITEMSIZE[problem.sum_dtype]
    shared_bytes = 2 * sum(round_up(tile.depth * (breadth + 4) * itemsize, 16) for breadth in (tile.rows, tile.columns))
    shared_bytes = max(shared_bytes, moments_shared_bytes(problem, tiling.threads))
    config = tile.config(tiling.splits) | {
        "thread_rows": tiling.thread_rows,
        "thread_columns": tiling.thread_columns,
        "result_vector": gcd(tile.gemm.columns, tiling.thread_columns, 4),
        "threads": tiling.threads,
        "shared_bytes": shared_bytes,
    }
    name = f"jaxconv_simt_{problem.kind}"
    source = kernel_source("simt/simt.cuh", "simt", name, config)
    launch = Launch(name, source, tile.tiles * tiling.splits, tiling.threads, shared_bytes)
    size = f"{tile.rows}x{tile.columns}x{tile.depth}"
    return completed("simt", size, launch, problem, gpu, tiling.splits, tile.moment_parts)


FAMILY = Family(tilings, cost_us, build, kind=lambda tiling: tiling.tile[1:3])
