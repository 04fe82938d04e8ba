"""Estimates the time of an mma kernel from the products, the shared-memory reads and the copies of a step."""

from collections.abc import Iterable, Iterator

from jaxconv.gpu import Gpu
from jaxconv.kernels.cost import kernel_us, overlap, parts_cycles, waves_cycles
from jaxconv.kernels.epilogue import first_epilogue, instructions
from jaxconv.kernels.gather import sharing_taps
from jaxconv.kernels.geometry import Gemm, ceil_div, round_up
from jaxconv.kernels.mma.layout import Layout, Shape
from jaxconv.kernels.second_launch import second_launch_us
from jaxconv.problem import ITEMSIZE, Problem

# All constants are fitted to timings on an H100, by `benchmarks.fit`.
# The cycles that an SM spends on:
_MMA = 1.4  # One mma instruction.
_WIDE_MMA = 4.5  # The same piece of a tile in float64.
_READ = 0.83  # Moving 128 bytes through shared memory.
_ROUNDING = 0.45  # Rounding 128 bytes of float32 to TF32.
_COPY = 0.068  # One copy from global to shared memory.
_PADDED_COPY = 0.11  # Checking the bounds for one copy of the first operand.
_SHORT_COPY = 0.13  # Taking a copy of 1 or 2 bytes through a register.
_STRAY_COPY = 0.59  # Added to such a copy if no other shares its sector, as in narrow groups.
_PROMOTION = 0.36  # Moving the sums of one mma into ordinary additions.
_PATCH_ROW = 0.58  # Finding a fragment's rows in a weight gradient's patch.
_PROLOGUE = 0.013  # One instruction of a prologue on one value.
_LANDING = 0.2  # Finding, reading and writing back one copy for it.
_RESULT_BYTE = 0.069  # One byte that the epilogue loads or stores.

# The cycles that a block waits, unless another block hides them:
_BLOCK = 94  # At its start.
_BARRIER = 290  # At each step's barrier.
_PROLOGUE_WAIT = 250  # For each step's prologues.
_UNHIDDEN_LOAD = 520  # For each step's loads, with two stages or through registers. A weight gradient waits twice.

_LONE_WARP = 1.5  # The time that one warp takes for a block's work, over the time that it keeps the SM busy.

# Narrow copies read each cache line several times. This share of their bytes adds to the time of memory:
_KEPT_TRAFFIC = 0.28  # If L1 can keep a line for the next tap.
_LOST_TRAFFIC = 0.55  # If it cannot.


def least_us(problem: Problem, gpu: Gpu, shapes: Iterable[Shape]) -> Iterator[float]:
    """For each shape, a time that no estimate of its layouts is under."""
    gemm, least_bytes = Gemm.of(problem), problem.least_bytes
    slices, taps = gemm.depth * ITEMSIZE[problem.dtype] / 32, sharing_taps(gemm)
    moved = min(ITEMSIZE[problem.sum_dtype], sum(map(ITEMSIZE.__getitem__, problem.finish.full_dtypes)))
    for rows, columns, warp_rows, warp_columns in shapes:
        sums = problem.instances * problem.groups * gemm.phases * round_up(gemm.rows, rows)
        sums *= round_up(gemm.columns, columns)
        copies = 2 * min(1 / rows + 1 / columns / taps, 1 / rows / taps + 1 / columns)
        reads = (1 / warp_rows + 1 / warp_columns + copies / 2) / 4
        each = slices * (overlap(3, _MMA / 128, reads * _READ) + copies * _COPY) + moved * _RESULT_BYTE
        yield kernel_us(gpu, sums * each / gpu.sms, least_bytes)


def cost_us(layout: Layout) -> float:
    gpu = layout.gpu
    tile, problem = layout.tile, layout.tile.gemm.problem
    itemsize, warps = ITEMSIZE[problem.dtype], layout.threads // 32
    slices = tile.second_tiles * tile.depth * itemsize // 32
    reads = slices * warps * (layout.warp_rows + layout.warp_columns * (1 + problem.has_wide_filter)) / 4
    pieces = slices * tile.rows * tile.columns / 128
    mma = (_WIDE_MMA if itemsize == 8 else _MMA) + gpu.rates.mma_delay(itemsize)
    products = pieces * mma * (3 if layout.in_parts else 1)
    step = overlap(3, products, (reads + layout.step_bytes / 128) * _READ)
    rounding = (itemsize == 4 or problem.has_wide_filter) * reads * _ROUNDING + layout.promotes * pieces * _PROMOTION
    step = step + tile.loads * _COPY + (parts_cycles(reads, pieces) if layout.in_parts else rounding)
    is_stray = problem.groups > 1 and tile.gemm.source_channels * itemsize < 32
    step = step + tile.elements[0] / tile.vectors[0] * (
        _PADDED_COPY + is_stray * _STRAY_COPY + (tile.vectors[0] * itemsize <= 2) * _SHORT_COPY
    )
    step = step + layout.shares_patch * tile.gemm.is_weight * slices * warps * layout.warp_rows / 16 * _PATCH_ROW
    transforming = sum(
        elements * (load.instructions * _PROLOGUE + _LANDING / vector)
        for elements, vector, load in zip(tile.elements, tile.vectors, layout.prologues, strict=True)
        if load.record
    )
    step = step + transforming
    is_hidden = layout.stages > 2 and min(tile.vectors) * itemsize > 2
    steps, epilogue = ceil_div(tile.steps, layout.splits), first_epilogue(problem, layout.splits)
    moved = sum(map(ITEMSIZE.__getitem__, epilogue.full_dtypes))
    busy = steps * step + tile.rows * tile.columns * (moved * _RESULT_BYTE + instructions(problem, layout.splits) / 128)
    alone = (
        _BLOCK
        + busy * _LONE_WARP / warps
        + steps
        * (
            _BARRIER
            + bool(problem.prologues) * _PROLOGUE_WAIT
            + (not is_hidden) * (1 + tile.gemm.is_weight) * _UNHIDDEN_LOAD
        )
    )
    blocks, resident = problem.instances * tile.tiles * layout.splits, layout.blocks_an_sm
    cycles = waves_cycles(gpu, blocks, resident, busy, alone)
    # L1 is what shared memory leaves, and only with a third of it can it keep a line for the next tap.
    has_room = 3 * resident * layout.shared_bytes <= 2 * gpu.shared_bytes
    reread = layout.rereads * blocks * steps * layout.step_bytes * (_KEPT_TRAFFIC if has_room else _LOST_TRAFFIC)
    return kernel_us(gpu, cycles, problem.least_bytes + reread) + second_launch_us(
        gpu, problem, layout.splits, tile.partials
    )
