"""Estimates the time of an mma kernel from the products, the shared-memory reads and the copies of a step."""

from jaxconv.gpu import Gpu
from jaxconv.kernels.cost import kernel_us, overlap, waves_cycles
from jaxconv.kernels.epilogue import stored_dtype
from jaxconv.kernels.geometry import ceil_div
from jaxconv.kernels.mma.tiling import Tiling
from jaxconv.kernels.second_launch import second_launch_us
from jaxconv.problem import ITEMSIZE

# Cycles, fitted to an H100.
_MMA = 1.3
_READ = 0.76  # Of 128 bytes of shared memory.
_ROUNDING = 0.54  # More, if they are TF32.
_COPY = 0.14
_PADDED_COPY = 0.024  # More, for the first operand, whose copies check the bounds.
_SHORT_COPY = 0.21  # More, for one of 2 bytes, which goes through a register.
_RESULT_BYTE = 0.06
_BLOCK = 380
_BARRIER = 340
# With two stages, or with copies that go through registers. A weight gradient's miss L2, and wait twice.
_UNHIDDEN_LOAD = 300

_LONE_WARP = 0.61  # The time that one warp takes for a block's work, over the time that it keeps the SM busy.
# The shares of narrow copies' bytes that add to the time of memory.
_KEPT_TRAFFIC = 0.26
_LOST_TRAFFIC = 0.33


def cost_us(tiling: Tiling, gpu: Gpu) -> float:
    tile, problem = tiling.tile, tiling.tile.gemm.problem
    itemsize, warps = ITEMSIZE[problem.dtype], tiling.threads // 32
    slices = tile.depth * itemsize // 32
    reads = slices * warps * (tiling.warp_rows + tiling.warp_columns) / 4
    step = overlap(3, slices * tile.rows * tile.columns / 128 * _MMA, (reads + tiling.step_bytes / 128) * _READ)
    step = step + tile.loads * _COPY + (itemsize == 4) * reads * _ROUNDING
    step = step + tile.depth * tile.rows / tile.vectors[0] * (
        _PADDED_COPY + (tile.vectors[0] * itemsize == 2) * _SHORT_COPY
    )
    is_hidden = tiling.stages > 2 and min(tile.vectors) * itemsize > 2
    steps, result_bytes = ceil_div(tile.steps, tiling.splits), ITEMSIZE[stored_dtype(problem, tiling.splits)]
    busy = steps * step + tile.rows * tile.columns * result_bytes * _RESULT_BYTE
    alone = (
        _BLOCK
        + busy * _LONE_WARP / warps
        + steps * (_BARRIER + (not is_hidden) * (1 + tile.gemm.is_weight) * _UNHIDDEN_LOAD)
    )
    blocks, resident = problem.instances * tile.tiles * tiling.splits, tiling.blocks_an_sm(gpu)
    cycles = waves_cycles(gpu, blocks, resident, busy, alone)
    # L1 is what shared memory leaves, and only with a third of it can it keep a line for the next tap.
    has_room = 3 * resident * tiling.shared_bytes <= 2 * gpu.shared_bytes
    reread = tiling.rereads * blocks * steps * tiling.step_bytes * (_KEPT_TRAFFIC if has_room else _LOST_TRAFFIC)
    return kernel_us(cycles, problem.least_bytes + reread) + second_launch_us(problem, tiling.splits, tile.moment_parts)
