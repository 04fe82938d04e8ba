"""Estimates the time of a banded kernel from the work of a step and from the bytes that it moves."""

from jaxconv.kernels.banded.layout import TILE_PIXELS, Layout
from jaxconv.kernels.cost import kernel_us, overlap, waves_cycles
from jaxconv.kernels.epilogue import instructions
from jaxconv.kernels.geometry import ceil_div
from jaxconv.kernels.second_launch import second_launch_us

# All constants are fitted to timings on an H100, by `benchmarks.fit`.
# The cycles that an SM spends on:
_MMA = 3.1  # One mma instruction.
_SHARED = 0.41  # Moving 128 bytes to or from shared memory.
_ISSUE = 0.11  # One instruction of a warp.
_PIXEL = 0.98  # Loading or storing a block's channels of one pixel, however few they are.

# The instructions, as `_ISSUE` counts them, for:
_FOLDED = 2.5  # Unfolding the bands of one product.
_PROLOGUE = 4.2  # One instruction of a prologue.
_LANDING = 3.4  # Finding, reading and writing back a value for it.

# The cycles that a block waits for:
_STEP_WAIT = 110  # A step's barrier and its first loads from shared memory.
_LOAD_WAIT = 660  # A row to arrive from memory.
_OPERAND_WAIT = 490  # A step's operands of the epilogue.
_BLOCK_WAIT = 330  # The filter and the first rows, or the sums of the diagonals.

_ALONE = 0.81  # The time that a block alone takes for a step's work, over the time that it keeps the SM busy.
_SEGMENT_BYTES = 7.1  # Memory takes as long as if a block's channels of a pixel were longer by so much.
_BROKEN_SECTORS = 0.85  # It grows by this share if those are no multiple of 32 bytes.
_TRAFFIC = 0.041  # Memory's time grows by this share of the bytes that are loaded. Many of those come from L2.


def cost_us(layout: Layout) -> float:
    problem, is_weight, warps, vector = layout.gemm.problem, layout.gemm.is_weight, layout.warps, layout.vector
    products = layout.block_channels * layout.slices * layout.tap_rows * ceil_div(layout.bands, 2)
    loaded_pixels = layout.source_pixels + is_weight * TILE_PIXELS
    # A lane's access takes as long as one of 16 bytes, whatever its size.
    reads = 2 * layout.slices * (layout.bands + 1) + (4 if is_weight else 4 * ceil_div(vector, 4) + vector)
    shared = 4 * warps * reads + loaded_pixels * layout.block_channels / 32
    own = 2 * vector * (layout.slices * (layout.bands + 1) + is_weight * layout.tap_rows) + loaded_pixels * vector / 40
    own = own + vector * (8 + 4 * instructions(problem)) + 20 * vector / layout.period + 40
    own = own + layout.folds_bands * vector * layout.slices * layout.tap_rows * _FOLDED
    for count, load in zip((layout.source_pixels, TILE_PIXELS), layout.prologues, strict=True):
        if load.record:
            own = own + count * vector / 32 * (load.instructions * _PROLOGUE + _LANDING)
            shared = shared + count * layout.block_channels / 32 * (1 + load.further_images)
    pixels = loaded_pixels + (not is_weight) * TILE_PIXELS
    busy = overlap(
        2,
        products * (_MMA + layout.gpu.rates.mma_delay(2)),
        shared * _SHARED,
        (warps * own + products) * _ISSUE,
        pixels * _PIXEL,
    )
    waits = _STEP_WAIT + _OPERAND_WAIT * bool(problem.finish.full_dtypes[1:])
    alone = overlap(3, busy * _ALONE + waits, _LOAD_WAIT / (layout.stages - 1))

    steps = ceil_div(layout.rows, layout.shares) + layout.tap_rows
    blocks = problem.instances * layout.other_blocks * layout.shares
    cycles = waves_cycles(layout.gpu, blocks, layout.blocks_an_sm, steps * busy, steps * alone + _BLOCK_WAIT)
    segment = 2 * layout.block_channels
    waste = (layout.block_channels < problem.groups) * (_SEGMENT_BYTES / segment + _BROKEN_SECTORS * (segment % 32 > 0))
    memory_bytes = problem.least_bytes * (1 + waste) + blocks * steps * loaded_pixels * segment * _TRAFFIC
    return kernel_us(layout.gpu, cycles, memory_bytes) + second_launch_us(
        layout.gpu, problem, layout.splits, layout.shares
    )
