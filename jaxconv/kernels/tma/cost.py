"""Estimates the time of a Hopper kernel from what bounds a step, what a tile's results add, and the rounds of tiles."""

from math import gcd, prod
from typing import NamedTuple

from jaxconv.epilogue import Varies
from jaxconv.gpu import Gpu
from jaxconv.kernels.cost import kernel_us, overlap
from jaxconv.kernels.epilogue import instructions
from jaxconv.kernels.geometry import ceil_div, is_flat
from jaxconv.kernels.second_launch import second_launch_us
from jaxconv.kernels.tma.layout import Layout, Slab, is_dense
from jaxconv.problem import ITEMSIZE

# All constants are fitted to timings on an H100, by `benchmarks.fit`.
# The cycles of a step, which multiplies one stage of the pipeline:
_STEP = 41  # For its barriers.
_SHARED_BYTE = 0.006  # For each byte that moves through shared memory.
_BOX_ROW = 1.6  # For each row that TMA loads. A narrow row takes about as long as a wide one.
_RAGGED_ROW = 1.3  # Added if that row runs past the last channel.
_CROSSING_ROW = 0.73  # Added if it crosses a cache line.
_SPLIT_BYTE = 0.026  # For each byte of float32 and each bfloat16 part that it is cut into.
_LOAD_LATENCY = 1800  # The wait for a load, which the stages in flight share.
_PROMOTION = 110  # For moving a long sum into ordinary additions, which the steps of one run share.

# The cycles of a launch:
_START = 240  # For filling the pipeline.
_CLUSTER_START = 360  # Added if blocks form clusters.
_NEXT_WAVE = 8400  # For each further wave of blocks that keep their filter, as each starts with an empty pipeline.
_RESIDENT_BYTE = 0.013  # For each byte of a filter that stays in shared memory.

# The cycles for a tile's results:
_FINISH = 43  # For each tile.
_PLANE = 500  # Added if it is one plane of a stack.
_RESULT_BYTE = 0.023  # For each byte that is staged in shared memory and stored.
_UNBUFFERED_BYTE = 0.046  # Added if that byte waits for a staging buffer.
_CROSSING_BYTE = 0.023  # Added if its row crosses a cache line.
_FLUSH = 76  # For each reduction, if its partial results are written after every tile.

# The cycles of an epilogue, for 128 values:
_INSTRUCTION = 0.8  # For each of its instructions.
_DIRECT_ACCESS = 24  # For each operand or result that threads move themselves, without TMA.
_SCATTERED_REDUCTION = 0.76  # For each reduction, if a table says which of the tile's rows exist.
_UNSWAPPED_REDUCTION = 0.25  # For each reduction, if pixels are wgmma's rows.
_SWAPPED_BORDER = 27  # For each border, if pixels are wgmma's columns. A thread then has many, and a branch for each.

# The cycles for an epilogue's operands that TMA fetches:
_FETCHED_BYTE = 0.0022  # For each byte.
_LATE_BYTE = 0.0097  # Added if no stage is free for it until the epilogue has begun.
_FETCH_LATENCY = 1500  # The wait for such a late load.
_REFILL = 950  # From the release of an operand's stage until it is full again, when memory is busy.

# The cycles of a prologue. In one round, each of its threads transforms one vector.
_PROLOGUE_START = 1600  # For each launch.
_PROLOGUE_STEP = 160  # For each step.
_PROLOGUE_LOAD = 5.9  # For each value per channel that a step loads again.
_PROLOGUE_BYTE = 0.0065  # For each byte that it moves through shared memory.
_PROLOGUE_ROUND = 14  # For each round.
_PROLOGUE_INSTRUCTION = 1.2  # For each instruction and each value of a round's vector.
_PROLOGUE_BY_PIXEL = 38  # In each round, for each operand that varies with the pixel or the example.
_PROLOGUE_PADDING = 12  # In each round, for each axis on which it must find the padding.

# The cycles of the TF32 weight gradient, which transposes y in shared memory:
_TRANSPOSED_STEP = 41  # For each step.
_TRANSPOSED_BYTE = 0.0076  # For each byte that moves through shared memory.
_TRANSPOSED_ROUND = 130  # For each round of the warps that transpose.
_TRANSPOSED_SLICE = 22  # For each slice of 8 pixels.
_TRANSPOSED_WAIT = 71  # Added if the sums leave no registers to load the next slice ahead.
_TRANSPOSED_RESULT = 0.39  # For each sum, which threads store themselves.

# The cycles of a filter's gradient beside the data gradient, for each tile:
_GRADIENT_WAIT = 96  # For its products to end.
_GRADIENT_PRODUCT = 0.44  # For each cycle of its wgmmas.
_GRADIENT_MMA = 9.3  # For each mma.sync of a warp, in TF32.

_MULTICAST_SHARE = 0.56  # The time of a row that a cluster's blocks share, over that of a row of one block.
_IDLE_GAIN = 0.11  # With SMs idle, the others run faster. The time scales by this power of the busy share.

# Shares by which a time grows:
_SHALLOW_RING = 0.25  # A step's, divided by the number of stages, since more stages even out late loads.
_CLUSTER_SLOWDOWN = 0.029  # The kernel's in a cluster, where each block waits for the slower one.
_UNEVEN_PHASES = 0.62  # The last round's, as a share of what the heaviest phase has over the mean.
_PROLOGUE_PARTNER = 0.44  # A prologue's, if a second warpgroup shares its schedulers.
_PROLOGUE_SLOWDOWN = 0.27  # A step's, as a share of its prologue's time. Both take issue slots and power.
_LONE_TEAM = 1.1  # The epilogue's with teams, where one warp of each scheduler runs it and waits for its own results.
_FEW_REGISTERS = 0.35  # The epilogue's, if a second warpgroup for prologues has taken some of its registers.
_UNEVEN_TEAMS = 0.38  # Added if there are phases, as a short product hides little of the other team's epilogue.
_SCATTER_A_SUM = 0.0013  # Memory's, for each sum of a thread. A larger tile's operands and stores lie further apart.
_GRADIENT_SCATTER = 0.25  # The share of this and the next that remains beside a filter's gradient.
_NARROW_ROWS = 0.055  # Memory's, if a tile has only one cache line of each row of an epilogue's operands.


def cost_us(layout: Layout) -> float:
    return estimate(layout).us()


class Estimate(NamedTuple):
    gpu: Gpu
    cycles: float
    memory_bytes: float
    second_launch_us: float

    def us(self, gain: float = 1) -> float:
        """The time if the SMs' part were faster by this factor."""
        return kernel_us(self.gpu, self.cycles / gain, self.memory_bytes) + self.second_launch_us


def estimate(layout: Layout) -> Estimate:
    gemm, warpgroups, problem = layout.gemm, layout.tiling.warpgroups, layout.gemm.problem
    multiply = _step_cycles(layout) * layout.steps / layout.splits
    finish = _FINISH + _store_cycles(layout) + _epilogue_cycles(layout)
    finish = finish + layout.tiling.transposes * warpgroups.tile_rows * warpgroups.tile_columns * _TRANSPOSED_RESULT
    finish = finish + _gradient_cycles(layout) + (layout.carried > 1) * _PLANE
    tile = _tile_cycles(layout, multiply, finish)
    if layout.fetched:  # Stages for more than one tile gain nothing.
        tile = overlap(6, tile, (_REFILL + finish) / warpgroups.teams)

    waves = ceil_div(problem.instances // layout.span * layout.clusters, layout.slots)
    rounds = waves * ceil_div(layout.span * layout.tiles, layout.clusters)
    # Blocks go through the phases in turn. If the last turn is cut short, some get the heavy ones.
    heaviest = prod(ceil_div(walk.taps, walk.phases) * walk.phases / walk.taps for walk in gemm.walks)
    uneven = _UNEVEN_PHASES * (heaviest - 1) * multiply * (rounds % gemm.phases > 0)
    cycles = rounds * tile + uneven + finish * (warpgroups.teams > 1) + layout.resident_bytes * _RESIDENT_BYTE
    busy = problem.instances * layout.tiles / (layout.slots * rounds)
    cycles = cycles * (1 + _CLUSTER_SLOWDOWN * (layout.tiling.cluster > 1)) * busy**_IDLE_GAIN
    cycles = cycles + _START + _CLUSTER_START * (layout.tiling.cluster > 1) + _PROLOGUE_START * bool(problem.prologues)
    cycles = cycles + layout.keeps_filter * (waves - 1) * _NEXT_WAVE
    lines = warpgroups.tile_columns * ITEMSIZE[problem.out_dtype] / 128
    narrow = (warpgroups.tile_columns < gemm.columns) * _NARROW_ROWS / lines
    scatter = bool(layout.epilogue.varying(Varies.ALL)) * (warpgroups.sums * _SCATTER_A_SUM + narrow)
    scatter = scatter * (_GRADIENT_SCATTER if layout.epilogue.gradient else 1)
    return Estimate(
        layout.gpu,
        cycles,
        problem.least_bytes * (1 + scatter),
        second_launch_us(layout.gpu, problem, layout.splits, layout.partials, layout.gradient_partials),
    )


def least_us(plain: Layout) -> float:
    """A bound for every layout of this shape, however it shares operands, splits its sum and fetches operands."""
    gemm, tiling, warpgroups, (wgmmas, n) = plain.gemm, plain.tiling, plain.tiling.warpgroups, _wgmmas(plain)
    rows = plain.row_slab.panels * (tiling.depth if gemm.is_weight else warpgroups.tile_rows)
    loads = rows * _BOX_ROW * (_MULTICAST_SHARE if plain.column_tiles > 1 else 1) * (1 + plain.loads[0].further_images)
    shared = 0 if tiling.transposes else (wgmmas * (2048 + 32 * n) + rows * plain.row_slab.row_bytes) * _SHARED_BYTE
    prologues, moved_bytes = _prologue_cycles(plain) if gemm.problem.prologues and plain.has_threads else (0, 0)
    step = overlap(8, wgmmas * n / 2, shared + moved_bytes * _PROLOGUE_BYTE, loads, prologues)
    multiply = plain.steps * (step + prologues * _PROLOGUE_SLOWDOWN + min(_STEP, _TRANSPOSED_STEP))
    tiles, finish = gemm.problem.instances * plain.tiles, 0.0
    if tiles >= plain.slots and not gemm.is_weight:  # Its sum is never split.
        stored = sum(ITEMSIZE[str(plain.epilogue.sinks[index].dtype)] for index in plain.staged) * _RESULT_BYTE
        work = (not plain.epilogue.is_plain) * instructions(gemm.problem) * _INSTRUCTION / 128
        finish = warpgroups.tile_rows * warpgroups.tile_columns * (stored + work)
    cycles = tiles * _tile_cycles(plain, multiply, finish) / plain.gpu.sms + _START
    return kernel_us(plain.gpu, cycles, gemm.problem.least_bytes)


def _tile_cycles(layout: Layout, multiply: float, finish: float) -> float:
    """One team's products hide the other's results."""
    return overlap(6, multiply, (multiply + finish) / 2) if layout.tiling.warpgroups.teams > 1 else multiply + finish


def _crossing(pitch: int, row_bytes: int) -> float:
    """The share of rows of this length, `pitch` bytes apart, that cross from one cache line into the next."""
    return max(0, min(pitch, row_bytes) - gcd(pitch, 128)) / 128


def _store_cycles(layout: Layout) -> float:
    warpgroups, cycles = layout.tiling.warpgroups, 0.0
    waiting = (
        0 if layout.scatters else max(0, 1 - layout.staging_buffers / (layout.subtiles * max(1, len(layout.staged))))
    )
    for itemsize in (ITEMSIZE[str(layout.epilogue.sinks[index].dtype)] for index in layout.staged):
        crossing = _crossing(layout.gemm.columns * itemsize, 128)
        cycles = cycles + itemsize * (_RESULT_BYTE + _UNBUFFERED_BYTE * waiting + _CROSSING_BYTE * crossing)
    return warpgroups.tile_rows * warpgroups.tile_columns * cycles


def _epilogue_cycles(layout: Layout) -> float:
    """What TMA does not move is moved as the sums lie in registers, which for `swapped` ones is a value at a time."""
    tiling, warpgroups, epilogue = layout.tiling, layout.tiling.warpgroups, layout.epilogue
    if epilogue.is_plain:
        return 0
    direct = len(epilogue.varying(Varies.ALL)) - len(layout.fetched) + len(epilogue.stores) - len(layout.staged)
    each = instructions(layout.gemm.problem) * _INSTRUCTION + direct * _DIRECT_ACCESS * (1 + warpgroups.swapped)
    each = each + layout.scatters * len(epilogue.reductions) * _SCATTERED_REDUCTION
    each = each + (not warpgroups.swapped) * len(epilogue.reductions) * _UNSWAPPED_REDUCTION
    each = each + warpgroups.swapped * len(epilogue.varying(Varies.BORDER)) * _SWAPPED_BORDER
    slowdown = (warpgroups.teams > 1) * (_LONE_TEAM + (layout.gemm.phases > 1) * _UNEVEN_TEAMS)
    slowdown = slowdown + (tiling.prologue_warpgroups > 1) * _FEW_REGISTERS
    cycles = warpgroups.tile_rows * warpgroups.tile_columns / 128 * each * (1 + slowdown)
    if layout.fetched:
        late = max(0, layout.subtiles - tiling.operand_stages)
        fetched_bytes = warpgroups.count / warpgroups.teams * layout.fetched_bytes
        cycles = cycles + fetched_bytes * (layout.subtiles * _FETCHED_BYTE + late * _LATE_BYTE)
        cycles = cycles + late / tiling.operand_stages * _FETCH_LATENCY
    return cycles + tiling.flushes * len(epilogue.reductions) * _FLUSH


def _gradient_cycles(layout: Layout) -> float:
    if not layout.epilogue.gradient:
        return 0
    warpgroups, features = layout.tiling.warpgroups, layout.chunks * 64  # Fewer take as long.
    if layout.itemsize == 4:
        return (
            _GRADIENT_WAIT + warpgroups.rows * warpgroups.columns * layout.gemm.source_channels / 4096 * _GRADIENT_MMA
        )
    return _GRADIENT_WAIT + warpgroups.tile_rows * warpgroups.tile_columns * features / 2048 * _GRADIENT_PRODUCT


def _prologue_cycles(layout: Layout) -> tuple[float, int]:
    """Those of one step, and the bytes that it moves through shared memory."""
    gemm, tiling, times, moved = layout.gemm, layout.tiling, [], 0
    for index, (load, slab) in enumerate(zip(layout.loads, (layout.row_slab, layout.column_slab), strict=True)):
        if load.record:
            rows = (tiling.depth if gemm.is_weight else tiling.warpgroups.tile_rows) + (
                slab.shifts - 1
            ) * slab.shift_rows
            padded_axes = len(gemm.walks) * (not (is_dense if index else is_flat)(gemm))
            one = layout.vector(index) * load.instructions * _PROLOGUE_INSTRUCTION + _PROLOGUE_ROUND
            one = one + load.by_pixel * _PROLOGUE_BY_PIXEL
            reloads = (not gemm.is_weight and layout.chunks > 1) * load.channel_values * _PROLOGUE_LOAD
            rounds = ceil_div(rows, layout.round_rows(index))
            times.append(rounds * (one + padded_axes * _PROLOGUE_PADDING) + reloads)
            moved += (2 + load.further_images) * slab.panels * rows * slab.row_bytes
    steps = tiling.prologue_warpgroups / len(times)  # Those that are under way at once.
    partner = (tiling.prologue_warpgroups > 1) * _PROLOGUE_PARTNER * overlap(-8, *times)
    return (overlap(8, *times) + partner + _PROLOGUE_STEP) / steps, moved


def _wgmmas(layout: Layout) -> tuple[int, int]:
    """Those of a step, and their N."""
    tiling, warpgroups = layout.tiling, layout.tiling.warpgroups
    m, n = (
        (warpgroups.columns, warpgroups.rows)
        if warpgroups.swapped
        else (warpgroups.rows, layout.carried * warpgroups.columns)
    )
    count = warpgroups.count // warpgroups.teams * m // 64 * tiling.depth * layout.itemsize // 32
    return count * (1 if layout.gemm.is_weight else tiling.shifts) * layout.parts * (layout.parts + 1) // 2, n


def _step_cycles(layout: Layout) -> float:
    gemm, tiling, warpgroups, (wgmmas, n) = layout.gemm, layout.tiling, layout.tiling.warpgroups, _wgmmas(layout)

    def box_rows(slab: Slab) -> float:
        rows = slab.panels * slab.rows * ceil_div(layout.raw_scale * slab.row_bytes, 128)
        return rows * _MULTICAST_SHARE if slab.sharers > 1 else rows

    def row_cycles(slab: Slab, channels: int) -> float:
        pitch = channels * ITEMSIZE[gemm.problem.dtype]
        return _BOX_ROW + _CROSSING_ROW * _crossing(pitch, min(128, layout.raw_scale * slab.row_bytes))

    ragged = (gemm.source_channels % tiling.width > 0) / layout.chunks
    pitch = min(gemm.problem.pieces, default=gemm.source_channels)
    loads = box_rows(layout.row_slab) * (row_cycles(layout.row_slab, pitch) + _RAGGED_ROW * ragged)
    loads = loads * (1 + layout.loads[0].further_images)
    inner = gemm.source_channels if layout.column_slab.k_major else gemm.columns
    column_slabs = layout.column_slabs + layout.loads[1].further_images
    loads = loads + column_slabs * box_rows(layout.column_slab) * row_cycles(layout.column_slab, inner)
    shared = (wgmmas * (2048 + 32 * n) + layout.loaded_bytes) * _SHARED_BYTE
    splitting = (layout.parts > 1) * layout.parts * layout.loaded_bytes * _SPLIT_BYTE
    stages, prologues = float(layout.stages + layout.split_stages), 0.0
    if tiling.transposes:
        halo = (layout.row_slab.shift_rows != 1) * tiling.depth * (tiling.shifts - 1) + 4 * (tiling.shifts - 1)
        read = layout.row_slab.panels * 128 * (tiling.depth + halo) + 2 * layout.column_slab.bytes
        shared = (wgmmas * 32 * n + layout.loaded_bytes + read) * _TRANSPOSED_BYTE
        splitting = ceil_div(layout.column_slab.panels * tiling.depth, 48) * _TRANSPOSED_ROUND
        busy = overlap(8, wgmmas * n / 2, shared, loads, splitting, _LOAD_LATENCY / (layout.stages - 1))
        waits = _TRANSPOSED_SLICE + (warpgroups.sums > 160) * _TRANSPOSED_WAIT
        return busy + tiling.depth / 8 * waits + _TRANSPOSED_STEP
    if layout.epilogue.gradient:  # Those of a tile are not free until its end.
        stages = max(2.0, stages - layout.chunks * warpgroups.teams + 1)
    if gemm.problem.prologues:
        prologues, moved_bytes = _prologue_cycles(layout)
        shared, stages = shared + moved_bytes * _PROLOGUE_BYTE, stages - 0.5
    return (
        overlap(8, wgmmas * n / 2, shared, loads, splitting + prologues, _LOAD_LATENCY / (stages - 1))
        * (1 + _SHALLOW_RING / stages)
        + _STEP
        + prologues * _PROLOGUE_SLOWDOWN
        + (_PROMOTION / layout.run_steps if layout.run_steps and layout.parts < 3 else 0)
    )
