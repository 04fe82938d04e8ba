"""Estimates the time of a Hopper kernel from its FLOPs, its bytes and its waves."""

from jaxconv.gpu import BYTES_PER_US, CYCLES_PER_US
from jaxconv.kernels.geometry import ceil_div
from jaxconv.kernels.split_sum import split_cost_us
from jaxconv.kernels.tma.layout import Layout
from jaxconv.problem import ITEMSIZE


def cost_us(layout: Layout) -> float:
    gemm, tiling, groups, problem = layout.gemm, layout.tiling, layout.tiling.groups, layout.gemm.problem
    team = groups.count // groups.teams
    m, n = (groups.columns, groups.rows) if groups.swapped else (groups.rows, groups.columns)
    wgmmas = team * m // 64 * tiling.depth * layout.itemsize // 32 * (1 if gemm.is_weight else tiling.shifts)
    wgmmas *= layout.parts * (layout.parts + 1) // 2
    tensor = wgmmas * n / 4
    shared = (wgmmas * (2048 + 32 * n) + layout.loaded_bytes * (1 + (layout.parts > 1) * (1 + layout.parts / 2))) / 128
    fetched = layout.row_slab.loaded_bytes / tiling.cluster_columns
    fetched += layout.column_slabs * layout.column_slab.loaded_bytes / tiling.cluster_rows
    step = max(tensor * 2, shared, layout.raw_scale * fetched / 40, 200) + 20
    tile_bytes = groups.tile_rows * groups.tile_columns * ITEMSIZE[layout.stored_dtype]
    main, finish = step * layout.steps / layout.splits, 400 + tile_bytes / 48
    tile = max(main, (main + finish) / 2) if groups.teams > 1 else main + finish
    waves = ceil_div(problem.instances * layout.clusters, layout.slots) * ceil_div(layout.tiles, layout.clusters)
    cycles = waves * tile + finish * (groups.teams > 1) + layout.resident_bytes / 40
    busy, memory = cycles / CYCLES_PER_US, problem.least_bytes / BYTES_PER_US
    return 3 + (busy**4 + memory**4) ** 0.25 + split_cost_us(problem, layout.splits)
