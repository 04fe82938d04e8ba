"""Estimates the time of a thin kernel from the instructions, the shared-memory reads and the bytes of a tile."""

from jaxconv.gpu import Gpu, kernel_us
from jaxconv.kernels.geometry import ceil_div, round_up
from jaxconv.kernels.split_sum import split_cost_us
from jaxconv.kernels.thin.tiling import Tiling


def cost_us(tiling: Tiling, gpu: Gpu) -> float:
    problem, patch, resident = tiling.problem, tiling.patch, tiling.blocks_an_sm(gpu)
    items = patch.packs * tiling.row_parts * tiling.column_parts
    steps = tiling.slices * (items if tiling.is_weight else round_up(items, tiling.warps))
    by_element = patch.pack_channels * patch.itemsize % 16 != 0
    reads = tiling.warp_down * (16 // patch.itemsize if by_element else 4) + 2 * tiling.warp_across + 2
    copies = patch.lines * patch.line / patch.vector
    accesses = patch.positions * patch.packs * tiling.column_parts * 8 * tiling.warp_across / tiling.target_vector
    tile = steps * max(1.6 * tiling.warp_down * tiling.warp_across, reads) + (copies + accesses) / 6
    start = tiling.filter_bytes / 4 + 2000
    rounds, blocks = ceil_div(patch.tiles, tiling.tile_blocks), problem.instances * tiling.other_blocks * tiling.tile_blocks
    alone = start + rounds * (tile * max(1, 8 / tiling.warps) + (1500 if tiling.stages == 1 else 300))
    cycles = max(ceil_div(blocks, gpu.sms) * (start / 2 + rounds * tile), ceil_div(blocks, gpu.sms * resident) * alone)
    return kernel_us(cycles, problem.least_bytes) + split_cost_us(problem, tiling.splits)
