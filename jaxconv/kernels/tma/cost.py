"""Estimates the time of a Hopper kernel from what bounds a step, what a tile's results add, and the rounds of tiles."""

from math import gcd, prod

from jaxconv.gpu import Gpu
from jaxconv.kernels.cost import kernel_us, overlap
from jaxconv.kernels.epilogue import instructions
from jaxconv.kernels.geometry import ceil_div
from jaxconv.kernels.second_launch import second_launch_us
from jaxconv.kernels.tma.layout import Layout, Slab
from jaxconv.problem import ITEMSIZE

# Cycles, fitted to an H100.
_SHARED_BYTE = 0.0058
_BOX_ROW = 1.6  # TMA takes about as long for a narrow row as for a wide one.
_RAGGED_ROW = 1.6  # More, for a row that runs past the last channel.
_CROSSING_ROW = 1  # More, for one that crosses a cache line.
_SPLIT_BYTE = 0.022  # For each part.
_LOAD_LATENCY = 1800
_START = 330
_CLUSTER_START = 490
_STEP = 49
_FINISH = 53
_RESULT_BYTE = 0.033
_UNBUFFERED_BYTE = 0.043  # More, for results that wait for a staging buffer.
_CROSSING_BYTE = 0.029  # More, for results whose rows cross a cache line.
_RESIDENT_BYTE = 0.012

_MULTICAST_SHARE = 0.54  # Of a shared row's time.
_SHALLOW_RING = 0.26  # The slowdown with one stage. More stages even out late loads.
_CLUSTER_SLOWDOWN = 0.024  # Each block waits for the slower one.
_IDLE_GAIN = 0.095  # The busy SMs run faster, by this power of the share that they are.
_UNEVEN_PHASES = 0.61


def cost_us(layout: Layout, gpu: Gpu) -> float:
    gemm, groups, problem = layout.gemm, layout.tiling.groups, layout.gemm.problem
    multiply = _step_cycles(layout) * layout.steps / layout.splits
    unbuffered = 0 if layout.scatters else max(0, 1 - layout.patch_buffers / layout.patches)
    result_bytes = groups.tile_rows * groups.tile_columns * ITEMSIZE[layout.stored_dtype]
    crossing = _crossing(gemm.columns * ITEMSIZE[layout.stored_dtype], 128)
    byte_cycles = _RESULT_BYTE + _UNBUFFERED_BYTE * unbuffered + _CROSSING_BYTE * crossing
    finish = _FINISH + result_bytes * byte_cycles + _epilogue_cycles(layout)
    tile = overlap(6, multiply, (multiply + finish) / 2) if groups.teams > 1 else multiply + finish

    rounds = ceil_div(problem.instances * layout.clusters, layout.slots) * ceil_div(layout.tiles, layout.clusters)
    # Blocks go through the phases in turn. If the last turn is cut short, some get the heavy ones.
    heaviest = prod(ceil_div(walk.taps, walk.phases) * walk.phases / walk.taps for walk in gemm.walks)
    uneven = _UNEVEN_PHASES * (heaviest - 1) * multiply * (rounds % gemm.phases > 0)
    cycles = rounds * tile + uneven + finish * (groups.teams > 1) + layout.resident_bytes * _RESIDENT_BYTE
    busy = problem.instances * layout.tiles / (layout.slots * rounds)
    cycles = cycles * (1 + _CLUSTER_SLOWDOWN * (layout.tiling.cluster > 1)) * busy**_IDLE_GAIN
    cycles = cycles + _START + _CLUSTER_START * (layout.tiling.cluster > 1)
    return kernel_us(cycles, problem.least_bytes) + second_launch_us(problem, layout.splits, layout.moment_parts)


def _crossing(pitch: int, row_bytes: int) -> float:
    """The share of rows of this length, `pitch` bytes apart, that cross from one cache line into the next."""
    return max(0, min(pitch, row_bytes) - gcd(pitch, 128)) / 128


def _epilogue_cycles(layout: Layout) -> float:
    """A residual is read as the sums lie in registers, which for `swapped` ones is a value at a time."""
    groups, epilogue = layout.tiling.groups, layout.gemm.problem.epilogue
    each = instructions(epilogue) + bool(epilogue.residual) * (8 if groups.swapped else 4)
    return (layout.splits == 1) * groups.tile_rows * groups.tile_columns / 128 * each


def _step_cycles(layout: Layout) -> float:
    gemm, tiling, groups = layout.gemm, layout.tiling, layout.tiling.groups
    m, n = (groups.columns, groups.rows) if groups.swapped else (groups.rows, groups.columns)
    wgmmas = groups.warpgroups // groups.teams * m // 64 * tiling.depth * layout.itemsize // 32
    wgmmas *= (1 if gemm.is_weight else tiling.shifts) * layout.parts * (layout.parts + 1) // 2

    def box_rows(slab: Slab) -> float:
        rows = slab.panels * slab.rows * ceil_div(layout.raw_scale * slab.row_bytes, 128)
        return rows * _MULTICAST_SHARE if slab.sharers > 1 else rows

    def row_cycles(slab: Slab, channels: int) -> float:
        pitch = channels * ITEMSIZE[gemm.problem.dtype]
        return _BOX_ROW + _CROSSING_ROW * _crossing(pitch, min(128, layout.raw_scale * slab.row_bytes))

    ragged = (gemm.source_channels % tiling.width > 0) / layout.chunks
    loads = box_rows(layout.row_slab) * (row_cycles(layout.row_slab, gemm.source_channels) + _RAGGED_ROW * ragged)
    inner = gemm.source_channels if layout.column_slab.k_major else gemm.columns
    loads = loads + layout.column_slabs * box_rows(layout.column_slab) * row_cycles(layout.column_slab, inner)
    shared = (wgmmas * (2048 + 32 * n) + layout.loaded_bytes) * _SHARED_BYTE
    splitting = (layout.parts > 1) * layout.parts * layout.loaded_bytes * _SPLIT_BYTE
    stages = layout.stages + layout.split_stages
    return (
        overlap(8, wgmmas * n / 2, shared, loads, splitting, _LOAD_LATENCY / (stages - 1))
        * (1 + _SHALLOW_RING / stages)
        + _STEP
    )
