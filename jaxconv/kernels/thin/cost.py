"""Estimates the time of a thin kernel from the products, the shared-memory reads and the copies of a tile."""

from jaxconv.kernels.cost import kernel_us, overlap, parts_cycles, waves_cycles
from jaxconv.kernels.epilogue import instructions
from jaxconv.kernels.geometry import ceil_div, round_up
from jaxconv.kernels.second_launch import second_launch_us
from jaxconv.kernels.thin.layout import Layout

# All constants are fitted to timings on an H100, by `benchmarks.fit`.
# The cycles that an SM spends on:
_MMA = 1.5  # One mma instruction.
_READ = 0.81  # Reading 128 bytes of shared memory at once.
_ELEMENT_READ = 1.1  # One read of a warp that gathers its fragment element by element.
_CONFLICT = 0.29  # Each further turn that such a read takes, if lanes want the same bank.
_COPY = 0.07  # One copy into the patch.
_TARGET_ACCESS = 0.26  # One load or store of the image that is not the patch's.
_INSTRUCTION = 1.5  # One instruction of the epilogue, for 128 values.
_PROLOGUE = 1.0  # One instruction of a prologue, for 128 values.
_WARP_TURN = 21  # Starting one warp on a tile.
_FILTER_BYTE = 0.2  # Bringing one byte of the filter into shared memory.

# The cycles that a block waits, unless another block hides them:
_BLOCK = 670  # At its start.
_BARRIER = 290  # At each tile's barriers.
_PROLOGUE_WAIT = 1100  # For each four loads of a thread, which a prologue takes through registers.
_UNHIDDEN_LOAD = 350  # For a patch to start arriving, if there is only one stage.
_UNHIDDEN_BYTE = 0.035  # For each byte of that patch.
_UNHIDDEN_COPY = 7.5  # For each of a warp's 2-byte copies, which cannot be asynchronous.

_LONE_WARP = 2.8  # The time that one warp takes for a block's work, over the time that it keeps the SM busy.

# What adds to the time of memory:
_SEGMENT_BYTES = 8.4  # These bytes for each run of a pixel's channels, if other blocks take its other channels.
_BROKEN_SECTORS = 0.11  # This share, if such a run is no multiple of 32 bytes.
_BROKEN_STORES = 2  # This share of a result in phases, if a warp's run of a pixel's channels is no such multiple.
_PATCH_TRAFFIC = 0.019  # This share of all bytes that patches load. Most of those come from a cache.


def cost_us(layout: Layout) -> float:
    gpu = layout.gpu
    problem, patch, resident = layout.problem, layout.patch, max(1, layout.blocks_an_sm)
    copies = patch.lines * patch.line / patch.vector
    accesses = patch.positions * patch.packs * layout.column_sections * 8 * layout.warp_across / layout.target_vector
    tile = _product_cycles(layout, resident) + copies * _COPY + accesses * _TARGET_ACCESS + layout.warps * _WARP_TURN
    tile = tile + accesses * layout.target_vector * instructions(problem) / 128 * _INSTRUCTION
    waits = _BARRIER + (layout.stages == 1) * (_UNHIDDEN_LOAD + layout.stage_bytes * _UNHIDDEN_BYTE)
    waits = waits + (patch.vector * patch.itemsize == 2) * copies / layout.warps * _UNHIDDEN_COPY
    for load, count, vector in zip(layout.loads, (copies, accesses), (patch.vector, layout.target_vector), strict=True):
        if load.record:
            tile = tile + count * vector * load.unshared / 128 * _PROLOGUE
            waits = waits + ceil_div(int(count), 4 * layout.threads) * _PROLOGUE_WAIT
    rounds, others = ceil_div(patch.tiles, layout.tile_blocks), problem.instances * layout.other_blocks
    busy = layout.filter_bytes * _FILTER_BYTE + rounds * tile
    alone = _BLOCK + busy * _LONE_WARP / layout.warps + rounds * waits
    cycles = waves_cycles(gpu, others * layout.tile_blocks, resident, busy, alone)

    segment = patch.packs * layout.slice * patch.itemsize
    waste = (layout.other_blocks > 1) * (_SEGMENT_BYTES / segment + _BROKEN_SECTORS * (segment % 32 > 0))
    loaded = others * patch.tiles * patch.lines * patch.line * patch.itemsize
    memory_bytes = problem.least_bytes * (1 + waste) + loaded * _PATCH_TRAFFIC
    breaks_sectors = problem.groups > patch.pack and patch.pack_columns * patch.itemsize % 32
    if breaks_sectors and patch.phases > 1 and not layout.is_weight:
        stored = problem.instances * problem.elements(problem.kind.result) * patch.itemsize
        memory_bytes = memory_bytes + stored * _BROKEN_STORES
    return kernel_us(gpu, cycles, memory_bytes) + second_launch_us(gpu, problem, layout.splits, layout.partials)


def _product_cycles(layout: Layout, resident: int) -> float:
    patch = layout.patch
    items = patch.packs * layout.row_sections * layout.column_sections
    slices = layout.slices * (items if layout.is_weight else round_up(items, layout.warps))
    if patch.pack_channels * patch.itemsize % 16 or (layout.is_weight and patch.itemsize == 4):
        fragment = (4 if patch.paired else 16 // patch.itemsize) * (
            _ELEMENT_READ + (patch.bank_conflicts - 1) * _CONFLICT
        )
    else:
        fragment = 4 * patch.bank_conflicts * _READ
    uneven = round_up(layout.warps * resident, 4) / (layout.warps * resident)  # An SM has four tensor cores.
    reads = layout.warp_down * fragment + (2 * layout.warp_across + 2) * _READ
    pieces = layout.warp_down * layout.warp_across * uneven
    cutting = layout.in_parts * parts_cycles(4 * layout.warp_down + 2 * layout.warp_across, pieces)
    mma = (_MMA + layout.gpu.rates.mma_delay(patch.itemsize)) * (3 if layout.in_parts else 1)
    return slices * (overlap(2, pieces * mma, reads) + cutting)
