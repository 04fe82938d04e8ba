"""The configs of the two Hopper kernels. Their headers describe the members."""

from dataclasses import dataclass
from itertools import accumulate
from math import prod

from jaxconv.kernels.epilogue import EpilogueConfig, epilogue_config
from jaxconv.kernels.geometry import GemmConfig, Walk, ceil_div, is_flat
from jaxconv.kernels.mending import MendingConfig, mending_config
from jaxconv.kernels.prologue import OperandsConfig, operands_config
from jaxconv.kernels.source import Config
from jaxconv.kernels.tma.layout import Layout, PrologueSlabs, Slab, is_dense, swaps_filter
from jaxconv.problem import ITEMSIZE


@dataclass(frozen=True, kw_only=True)
class TilingConfig(Config):
    swapped: bool
    teams: int
    warpgroups_down: int
    warpgroups_across: int
    warpgroup_rows: int
    warpgroup_columns: int
    depth: int
    cluster_rows: int
    cluster_columns: int
    operand_stages: int
    flushes: bool
    transposes: bool
    prologue_warpgroups: int
    threads: int


@dataclass(frozen=True, kw_only=True)
class PipelineConfig(Config):
    gemm: GemmConfig
    epilogue: EpilogueConfig
    mending: MendingConfig
    images: OperandsConfig
    tiling: TilingConfig
    prologues: tuple[PrologueSlabs, ...]
    consumer_registers: int
    prologue_registers: int
    lower: tuple[int, ...]
    stack: Walk
    carried: int
    target_lower: int
    flat_source: bool
    flat_target: bool
    row_slab: Slab
    column_slab: Slab
    parts: int
    run_steps: int
    may_be_empty: bool
    stages: int
    split_stages: int
    plane_bytes: int
    loaded_bytes: int
    resident_bytes: int
    shared_bytes: int
    scatters: bool
    subtile_rows: int
    subtile_columns: int
    staging_bytes: int
    staging_buffers: int
    fetched_bytes: int
    operand_maps: tuple[int, ...]
    sink_maps: tuple[int, ...]
    map_count: int
    row_tiles: int
    column_tiles: int
    tiles: int
    clusters: int
    keeps_filter: bool


@dataclass(frozen=True, kw_only=True)
class WeightConfig(Config):
    pipeline: PipelineConfig
    panels: int
    turns: int


@dataclass(frozen=True, kw_only=True)
class ConvolveConfig(Config):
    pipeline: PipelineConfig
    skips_padding: bool
    taps_first: bool
    round_tiles: int
    rotation: int
    pieces: int
    piece_starts: tuple[int, ...]
    plane_tiles: int
    segments: int
    segment_tiles: int


def weight_config(layout: Layout) -> WeightConfig:
    at_once = max(1, layout.slots * layout.splits // layout.tiles)
    turns = min(layout.splits, at_once) if layout.panels > layout.chunks else 1
    return WeightConfig(pipeline=_pipeline_config(layout, may_be_empty=False), panels=layout.panels, turns=turns)


def convolve_config(layout: Layout) -> ConvolveConfig:
    gemm, skips_padding = layout.gemm, _skips_padding(layout)
    fewest_taps = prod(walk.taps // walk.stride if walk.tap_step < 0 else walk.taps for walk in gemm.walks)
    has_gaps = any(walk.tap_step < 0 and -walk.tap_step != walk.stride for walk in gemm.walks)
    has_few_steps = fewest_taps // layout.tiling.shifts * layout.chunks < layout.splits
    # Tiles are dealt out `stride` apart, which by itself moves a block on by stride / filters phases a round.
    stride = layout.clusters if layout.keeps_filter else layout.slots
    starts = (0, *accumulate(gemm.problem.pieces[:-1]))
    return ConvolveConfig(
        pipeline=_pipeline_config(layout, may_be_empty=skips_padding or bool(gemm.stack) or has_gaps or has_few_steps),
        skips_padding=skips_padding,
        taps_first=_outgrows_l2(layout),
        round_tiles=ceil_div(stride, layout.filters * gemm.phases),
        rotation=(1 - stride // layout.filters) % gemm.phases,
        pieces=len(starts),
        piece_starts=starts,
        plane_tiles=layout.plane_tiles,
        segments=layout.segments,
        segment_tiles=layout.segment_tiles,
    )


def _pipeline_config(layout: Layout, *, may_be_empty: bool) -> PipelineConfig:
    gemm, epilogue, warpgroups = layout.gemm, layout.epilogue, layout.tiling.warpgroups

    def maps(chosen: list[int], count: int, first: int) -> tuple[int, ...]:
        return tuple(first + chosen.index(index) if index in chosen else 0 for index in range(count))

    return PipelineConfig.of(
        layout,
        gemm=gemm.config(layout.dtype),
        epilogue=epilogue_config(
            gemm.problem, layout.splits, layout.partials, gradient_partials=layout.gradient_partials
        ),
        mending=mending_config(
            gemm.problem,
            layout.splits,
            adds_zeros=gemm.is_weight and layout.tiling.shifts > 1,
            swaps_filter=swaps_filter(gemm),
        ),
        images=operands_config(gemm.problem),
        consumer_registers=layout.registers[0],
        prologue_registers=layout.registers[1],
        tiling=TilingConfig.of(
            layout.tiling,
            swapped=warpgroups.swapped,
            teams=warpgroups.teams,
            warpgroups_down=warpgroups.down,
            warpgroups_across=warpgroups.across,
            warpgroup_rows=warpgroups.rows,
            warpgroup_columns=warpgroups.columns,
            threads=layout.tiling.threads,
        ),
        lower=tuple(walk.span[0] for walk in gemm.walks),
        stack=gemm.stack or Walk(source=1, target=1, positions=1),
        target_lower=gemm.stack.span[0] if gemm.stack and gemm.is_weight else 0,
        flat_source=is_flat(gemm),
        flat_target=is_dense(gemm),
        may_be_empty=may_be_empty,
        operand_maps=maps(layout.fetched, len(epilogue.operands) + 1, 2),
        sink_maps=maps(layout.staged, len(epilogue.sinks), 2 + len(layout.fetched)),
    )


def _skips_padding(layout: Layout) -> bool:
    """Whether some tiles lie wholly where a tap of the outermost axis sees only padding."""
    gemm, walk = layout.gemm, layout.gemm.walks[0]
    if len(gemm.walks) == 1 and layout.tiling.shifts > 1:
        return False
    lowest, highest = walk.span
    padded = max(-lowest, (walk.positions - 1) * walk.step + highest - walk.source + 1) // walk.step
    slice_positions = prod(walk.positions for walk in gemm.walks[1:])
    return padded * slice_positions >= layout.tiling.warpgroups.tile_rows * layout.tiling.cluster_rows


def _outgrows_l2(layout: Layout) -> bool:
    """Whether the tiles in flight read so much for one tap that the next would have to get it from memory again."""
    gemm, problem, warpgroups = layout.gemm, layout.gemm.problem, layout.tiling.warpgroups
    sharers = layout.column_tiles * layout.tiling.cluster_columns * gemm.phases
    rows = min(layout.gpu.sms * warpgroups.tile_rows / sharers, problem.instances * problem.groups * gemm.positions)
    is_read_again = layout.steps > layout.chunks > 1
    room = 25.08e6 * layout.gpu.rates.l2_share  # Each of L2's two partitions keeps a copy of what its SMs read.
    return is_read_again and rows * gemm.source_channels * ITEMSIZE[problem.dtype] > room
