"""Estimates the time of a thin kernel from the products, the shared-memory reads and the copies of a tile."""

from math import gcd

from jaxconv.gpu import Gpu
from jaxconv.kernels.cost import kernel_us, overlap, waves_cycles
from jaxconv.kernels.epilogue import instructions
from jaxconv.kernels.geometry import ceil_div, round_up
from jaxconv.kernels.second_launch import second_launch_us
from jaxconv.kernels.thin.tiling import Tiling

# Cycles, fitted to an H100.
_MMA = 1.5
_READ = 0.81  # Of 128 bytes of shared memory.
_ELEMENT_READ = 1.4  # The same, element by element.
_COPY = 0.07
_TARGET_ACCESS = 0.26
_WARP_TURN = 21
_FILTER_BYTE = 0.26
_BLOCK = 1700
_BARRIER = 410
_UNHIDDEN_LOAD = 350  # With one stage, and then for each byte of it.
_UNHIDDEN_BYTE = 0.035
_UNHIDDEN_COPY = 7.5  # Of 2 bytes, for each in a warp.

_LONE_WARP = 2.8  # The time that one warp takes for a block's work, over the time that it keeps the SM busy.
_SEGMENT_BYTES = 8.4  # What it adds to a run of a pixel's bytes that other blocks take the rest.
_BROKEN_SECTORS = 0.11  # More, if that run is no multiple of 32 bytes.
_PATCH_TRAFFIC = 0.019  # The share of the patches' bytes that adds to the time of memory.


def cost_us(tiling: Tiling, gpu: Gpu) -> float:
    problem, patch, resident = tiling.problem, tiling.patch, tiling.blocks_an_sm(gpu)
    copies = patch.lines * patch.line / patch.vector
    accesses = patch.positions * patch.packs * tiling.column_parts * 8 * tiling.warp_across / tiling.target_vector
    tile = _product_cycles(tiling, resident) + copies * _COPY + accesses * _TARGET_ACCESS + tiling.warps * _WARP_TURN
    tile = tile + accesses * tiling.target_vector * instructions(problem.epilogue) / 128
    waits = _BARRIER + (tiling.stages == 1) * (_UNHIDDEN_LOAD + tiling.stage_bytes * _UNHIDDEN_BYTE)
    waits = waits + (patch.vector * patch.itemsize == 2) * copies / tiling.warps * _UNHIDDEN_COPY
    rounds, others = ceil_div(patch.tiles, tiling.tile_blocks), problem.instances * tiling.other_blocks
    busy = tiling.filter_bytes * _FILTER_BYTE + rounds * tile
    alone = _BLOCK + busy * _LONE_WARP / tiling.warps + rounds * waits
    cycles = waves_cycles(gpu, others * tiling.tile_blocks, resident, busy, alone)

    segment = patch.packs * tiling.slice * patch.itemsize
    waste = (tiling.other_blocks > 1) * (_SEGMENT_BYTES / segment + _BROKEN_SECTORS * (segment % 32 > 0))
    loaded = others * patch.tiles * patch.lines * patch.line * patch.itemsize
    memory_bytes = problem.least_bytes * (1 + waste) + loaded * _PATCH_TRAFFIC
    return kernel_us(cycles, memory_bytes) + second_launch_us(problem, tiling.splits, tiling.moment_parts)


def _product_cycles(tiling: Tiling, resident: int) -> float:
    patch = tiling.patch
    items = patch.packs * tiling.row_parts * tiling.column_parts
    slices = tiling.slices * (items if tiling.is_weight else round_up(items, tiling.warps))
    if patch.pack_channels * patch.itemsize % 16 or (tiling.is_weight and patch.itemsize == 4):
        fragment = 16 // patch.itemsize * _ELEMENT_READ
    else:
        fragment = 4 * gcd(patch.pitches[-1] * patch.itemsize * patch.windows[-1].walk.step // 16, 8) * _READ
    uneven = round_up(tiling.warps * resident, 4) / (tiling.warps * resident)  # An SM has four tensor cores.
    reads = tiling.warp_down * fragment + (2 * tiling.warp_across + 2) * _READ
    return slices * overlap(2, tiling.warp_down * tiling.warp_across * uneven * _MMA, reads)
