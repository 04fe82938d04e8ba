"""Tensor cores on every GPU since Turing, for any channel count: an implicit GEMM on cp.async and mma.sync."""

from collections.abc import Iterator
from math import gcd

from jaxconv.gpu import Gpu
from jaxconv.kernels.epilogue import stored_dtype
from jaxconv.kernels.family import Family
from jaxconv.kernels.gather import GemmTile
from jaxconv.kernels.geometry import Gemm
from jaxconv.kernels.mma.cost import cost_us
from jaxconv.kernels.mma.tiling import Tiling
from jaxconv.kernels.second_launch import completed, split_counts
from jaxconv.kernels.source import kernel_source
from jaxconv.plan import Launch, Plan
from jaxconv.problem import ITEMSIZE, Problem

# Rows and columns of a block's tile, then of a warp's.
_SHAPES = (
    *((128, 256, 64, 64), (256, 128, 64, 64), (128, 128, 64, 64), (128, 160, 32, 80)),
    *((192, 128, 48, 64), (96, 256, 48, 64), (96, 128, 48, 64), (256, 96, 64, 48)),
    *((256, 48, 64, 48), (128, 128, 64, 32), (256, 32, 64, 32), (128, 64, 64, 32), (64, 128, 32, 64)),
    *((128, 64, 32, 32), (128, 48, 32, 48), (128, 32, 32, 32), (64, 64, 32, 32), (128, 16, 32, 16)),
    *((64, 32, 16, 32), (64, 16, 16, 16), (32, 32, 16, 16)),
)


def tilings(problem: Problem, gpu: Gpu) -> Iterator[Tiling]:
    gpu.check_mma(problem)
    gemm = Gemm.of(problem)
    for rows, columns, warp_rows, warp_columns in _SHAPES:
        if rows > max(64, 2 * gemm.rows) or columns > max(32, 2 * gemm.columns):
            continue
        for row_bytes, stages in ((128, 2), (128, 3), (64, 3), (64, 4)):
            tile = GemmTile(gemm, rows, columns, row_bytes // ITEMSIZE[gemm.problem.dtype])
            whole = Tiling(tile, warp_rows, warp_columns, stages)
            if whole.registers(gpu) > 255 or whole.shared_bytes > gpu.shared_bytes:
                continue
            slots = gpu.sms * whole.blocks_an_sm(gpu)
            for splits in split_counts(gemm.problem, gemm.problem.instances * tile.tiles, tile.steps, slots):
                if (tiling := whole._replace(splits=splits)).shared_bytes <= gpu.shared_bytes:
                    yield tiling


def build(tiling: Tiling, gpu: Gpu) -> Plan:
    tile, problem = tiling.tile, tiling.tile.gemm.problem
    fields = ("warp_rows", "warp_columns", "stages", "rereads", "promotes", "threads", "shared_bytes")
    config = tile.config(tiling.splits) | {field: getattr(tiling, field) for field in fields}
    config["result_vector"] = gcd(tile.gemm.columns, 16 // ITEMSIZE[stored_dtype(problem, tiling.splits)])
    name = f"jaxconv_mma_{problem.kind}"
    source = kernel_source("mma/mma.cuh", "mma", name, config, tiling.blocks_an_sm(gpu))
    launch = Launch(name, source, tile.tiles * tiling.splits, tiling.threads, tiling.shared_bytes)
    size = f"{tile.rows}x{tile.columns}x{tile.depth} warps {tiling.threads // 32} stages {tiling.stages}"
    return completed("mma", size, launch, problem, gpu, tiling.splits, tile.moment_parts)


FAMILY = Family(tilings, cost_us, build, kind=lambda tiling: tiling.tile[1:3])
