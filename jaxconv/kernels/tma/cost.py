"""Estimates the time of a Hopper kernel from what bounds a step, what a tile's results add, and the rounds of tiles."""

from math import prod

from jaxconv.kernels.cost import kernel_us, overlap
from jaxconv.kernels.geometry import ceil_div
from jaxconv.kernels.split_sum import split_cost_us
from jaxconv.kernels.tma.layout import Layout, Slab
from jaxconv.problem import ITEMSIZE

# Cycles, fitted to an H100.
_SHARED_BYTE = 0.0065
_BOX_ROW = 1.8  # TMA takes about as long for a narrow row as for a wide one.
_RAGGED_ROW = 2.9  # More, for a row that runs past the last channel.
_SPLIT_BYTE = 0.034  # For each part.
_LOAD_LATENCY = 2100
_STEP = 14
_FINISH = 130
_RESULT_BYTE = 0.043
_UNBUFFERED_BYTE = 0.03  # More, for results that wait for a staging buffer.
_RESIDENT_BYTE = 0.015

_MULTICAST_SHARE = 0.59  # Of a shared row's time.
_CLUSTER_SLOWDOWN = 0.071  # Each block waits for the slower one.
_IDLE_GAIN = 0.15  # The busy SMs run faster, by this power of the share that they are.
_UNEVEN_PHASES = 1.1


def cost_us(layout: Layout) -> float:
    gemm, groups, problem = layout.gemm, layout.tiling.groups, layout.gemm.problem
    multiply = _step_cycles(layout) * layout.steps / layout.splits
    unbuffered = 0 if layout.scatters else max(0, 1 - layout.patch_buffers / layout.patches)
    result_bytes = groups.tile_rows * groups.tile_columns * ITEMSIZE[layout.stored_dtype]
    finish = _FINISH + result_bytes * (_RESULT_BYTE + _UNBUFFERED_BYTE * unbuffered)
    tile = overlap(6, multiply, (multiply + finish) / 2) if groups.teams > 1 else multiply + finish

    rounds = ceil_div(problem.instances * layout.clusters, layout.slots) * ceil_div(layout.tiles, layout.clusters)
    # Blocks go through the phases in turn. If the last turn is cut short, some get the heavy ones.
    heaviest = prod(ceil_div(walk.taps, walk.phases) * walk.phases / walk.taps for walk in gemm.walks)
    uneven = _UNEVEN_PHASES * (heaviest - 1) * multiply * (rounds % gemm.phases > 0)
    cycles = rounds * tile + uneven + finish * (groups.teams > 1) + layout.resident_bytes * _RESIDENT_BYTE
    busy = problem.instances * layout.tiles / (layout.slots * rounds)
    cycles = cycles * (1 + _CLUSTER_SLOWDOWN * (layout.tiling.cluster > 1)) * busy**_IDLE_GAIN
    return kernel_us(cycles, problem.least_bytes) + split_cost_us(problem, layout.splits)


def _step_cycles(layout: Layout) -> float:
    gemm, tiling, groups = layout.gemm, layout.tiling, layout.tiling.groups
    m, n = (groups.columns, groups.rows) if groups.swapped else (groups.rows, groups.columns)
    wgmmas = groups.count // groups.teams * m // 64 * tiling.depth * layout.itemsize // 32
    wgmmas *= (1 if gemm.is_weight else tiling.shifts) * layout.parts * (layout.parts + 1) // 2

    def box_rows(slab: Slab) -> float:
        rows = slab.panels * slab.rows * ceil_div(layout.raw_scale * slab.row_bytes, 128)
        return rows * _MULTICAST_SHARE if slab.sharers > 1 else rows

    ragged = (gemm.source_channels % tiling.width > 0) / layout.chunks
    loads = box_rows(layout.row_slab) * (_BOX_ROW + _RAGGED_ROW * ragged)
    loads = loads + layout.column_slabs * box_rows(layout.column_slab) * _BOX_ROW
    shared = (wgmmas * (2048 + 32 * n) + layout.loaded_bytes) * _SHARED_BYTE
    splitting = (layout.parts > 1) * layout.parts * layout.loaded_bytes * _SPLIT_BYTE
    latency = _LOAD_LATENCY / (layout.stages + layout.split_stages - 1)
    return overlap(8, wgmmas * n / 2, shared, loads, splitting, latency) + _STEP
