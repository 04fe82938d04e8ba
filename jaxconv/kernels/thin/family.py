"""The tilings of the thin family, and its plans."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from math import prod

from jaxconv.gpu import Gpu
from jaxconv.kernels.epilogue import EpilogueConfig, epilogue_config
from jaxconv.kernels.family import Family
from jaxconv.kernels.geometry import Gemm, ceil_div, round_up
from jaxconv.kernels.mending import MendingConfig, mending_config
from jaxconv.kernels.prologue import OperandsConfig, operands_config
from jaxconv.kernels.second_launch import completed, split_words
from jaxconv.kernels.source import Config, launch_of
from jaxconv.kernels.thin.cost import cost_us
from jaxconv.kernels.thin.layout import Layout, Tiling
from jaxconv.kernels.thin.patch import Patch, PatchConfig
from jaxconv.kernels.truncation import check_terms
from jaxconv.plan import MAX_GRID, Plan, require
from jaxconv.problem import Pass, Problem

_MOST_CHANNELS = 32
_FEWEST_DEPTHWISE_TAPS = 64
_MOST_SUMS = 32  # Fragments of 16 x 8 in a warp. A weight gradient may have 4 more.
_MOST_WARPS = 16
_SPREADS, _MOST_SPREAD_COLUMNS = (1, 2, 4, 8), 32
_VOLUMES = (32, 64, 128, 256, 512, 1024)


@dataclass(frozen=True, kw_only=True)
class ThinConfig(Config):
    patch: PatchConfig
    epilogue: EpilogueConfig
    mending: MendingConfig
    images: OperandsConfig
    slice: int
    warp_down: int
    warp_across: int
    row_sections: int
    column_sections: int
    teams: int
    unrolled: int
    promotes: bool
    in_parts: bool
    stages: int
    stage_bytes: int
    row_threads: int
    target_vector: int
    target_pitch: int
    result_vector: int
    tile_blocks: int
    threads: int
    shared_bytes: int


def layouts(problem: Problem, gpu: Gpu) -> Iterator[Layout]:
    arrangements = _weight_warps if problem.kind is Pass.BACKWARD_WEIGHT else _convolve_warps
    *narrower, widest = _packings(problem, gpu)[-2:]
    untiled = [*narrower, *[widest] * (widest.pack_columns * widest.pack_channels > 1), *_spread_out(widest)]
    for patch in (each for packed in untiled for each in packed.with_tiles(_VOLUMES)):
        if patch.bytes > gpu.shared_bytes or patch.tiles >= 2**30:
            continue
        for whole in arrangements(problem, gpu, patch):
            for stages in (1, 2, 3):
                layout = replace(whole, stages=stages)
                if layout.shared_bytes > gpu.shared_bytes or not (resident := layout.blocks_an_sm):
                    break
                others = problem.instances * layout.other_blocks
                if others <= MAX_GRID:
                    yield replace(layout, tile_blocks=min(patch.tiles, max(1, gpu.sms * resident // others)))


def lay_out(problem: Problem, gpu: Gpu, tiling: Tiling) -> Layout:
    packings = {(each.pack, each.packs): each for each in _packings(problem, gpu)}
    require((tiling.pack, tiling.packs) in packings, f"pack and packs must be one of {list(packings)}")
    packed = packings[tiling.pack, tiling.packs]
    require(tiling.spread in (spreads := [(), *_spreads(packed)]), f"spread must be one of {spreads}")
    patch = replace(packed, spread=tiling.spread, tile=tiling.tile)
    sizes = [window.walk.positions for window in patch.windows]
    is_inside = len(tiling.tile) == len(sizes) and all(
        1 <= n <= most for n, most in zip(tiling.tile, sizes, strict=True)
    )
    require(
        is_inside and prod(tiling.tile) <= _VOLUMES[-1],
        f"tile must be within {sizes}, of up to {_VOLUMES[-1]} positions",
    )
    require(tiling.slice in (slices := _slices(patch)), f"slice must be one of {slices}")
    layout = Layout(problem=problem, gpu=gpu, patch=patch, **vars(tiling))
    sides = (tiling.warp_down, tiling.warp_across)
    require(min(sides) >= 1 and prod(sides) <= _MOST_SUMS + 4, f"a warp must have 1 to {_MOST_SUMS + 4} fragments")
    require(
        1 <= tiling.warps <= _MOST_WARPS and 1 <= tiling.stages <= 3,
        f"it takes 1 to {_MOST_WARPS} warps and 1 to 3 stages",
    )
    if layout.is_weight:
        team = layout.shares * layout.row_sections
        require(tiling.warps == team * tiling.teams, f"warps must be {team} for each of the teams")
    else:
        multiple = layout.shares if problem.finish.reductions else 1
        require(
            tiling.teams == 1 and tiling.warps % multiple == 0, f"it takes one team, of a multiple of {multiple} warps"
        )
    blocks = problem.instances * layout.other_blocks * tiling.tile_blocks
    require(
        1 <= tiling.tile_blocks <= patch.tiles < 2**30 and blocks <= MAX_GRID,
        f"tile_blocks must be from 1 to {patch.tiles}",
    )
    gpu.check_shared(layout.shared_bytes)
    return layout


def _packings(problem: Problem, gpu: Gpu) -> list[Patch]:
    """Patches with no tile yet, by their rising number of packs."""
    gpu.check_mma(problem)
    check_terms(problem)
    narrow, wide = sorted((problem.channels, problem.features))
    require(narrow <= _MOST_CHANNELS, f"a group must have at most {_MOST_CHANNELS} channels on one side")
    require(wide > 1 or problem.taps >= _FEWEST_DEPTHWISE_TAPS, "a small depthwise filter runs faster on FMAs")
    kind = problem.kind
    if kind is Pass.BACKWARD_WEIGHT:
        # The patch is on the narrower image. That can be y only if each of its pixels has a window of its own.
        on_y = problem.features < problem.channels and all(axis.stride == 1 for axis in problem.axes)
        kind = Pass.BACKWARD_DATA if on_y else Pass.FORWARD
    gemm = Gemm.of(replace(problem, kind=kind))
    # A pack has up to 16 channels on its wider side, and a block enough packs to read whole cache lines.
    pack = max(count for count in range(1, 33) if problem.groups % count == 0 and (count == 1 or count * wide <= 16))
    counts = [count for count in range(1, 17) if problem.groups // pack % count == 0]
    return [
        Patch(gemm, pack=pack, packs=packs, may_skew=gpu.capability >= 80 and not problem.prologue(kind.operands[0]))
        for packs in counts
        if packs == 1 or packs * pack * gemm.source_channels <= 128
    ]


def _spreads(patch: Patch) -> list[tuple[int, ...]]:
    """Those that are legal. They fill the columns that a narrow target leaves empty."""
    room = _MOST_SPREAD_COLUMNS // (patch.phases * patch.pack_columns)
    options = (
        [
            count
            for count in _SPREADS
            if count == 1 or (window.distance == 1 < window.length and count <= window.walk.positions)
        ]
        for window in patch.windows[1:]
    )
    return [each for each in product(*options) if 1 < prod(each) <= room]


def _spread_out(patch: Patch) -> list[Patch]:
    """For each number of pixels, the spread that reads least from shared memory, if that saves much."""

    def reads(each: Patch) -> float:
        columns = ceil_div(each.phases * each.pack_columns, 8)
        positions = prod(window.walk.positions for window in each.windows)
        return positions * round_up(each.depth, 32 // each.itemsize) * (3 * each.bank_conflicts + columns)

    best: dict[int, Patch] = {}
    for each in sorted((replace(patch, spread=spread) for spread in _spreads(patch)), key=reads):
        best.setdefault(each.phases, each)
    return [each for each in best.values() if reads(each) < 0.8 * reads(patch)]


def _slices(patch: Patch) -> list[int]:
    """The channels that a block may take."""
    sliced = [most for most in (64, 128) if most < patch.pack_columns and patch.pack * patch.packs == 1]
    widths = {round_up(ceil_div(patch.pack_columns, ceil_div(patch.pack_columns, most)), 8) for most in sliced}
    return sorted(widths | ({patch.pack_columns} if patch.pack_columns <= 256 or not widths else set()))


def _lone_warps(problem: Problem, gpu: Gpu, patch: Patch, downs: list[int]) -> Iterator[Layout]:
    """Each slice, with the eights of columns and the sixteens of rows that a warp may take."""
    shared = {
        "problem": problem,
        "gpu": gpu,
        "patch": patch,
        "pack": patch.pack,
        "packs": patch.packs,
        "tile": patch.tile,
        "spread": patch.spread,
    }
    for width in _slices(patch):
        eights = ceil_div(patch.phases * width, 8)
        for across in sorted({ceil_div(eights, ceil_div(eights, most)) for most in (4, 8, 12)}):
            yield from (Layout(slice=width, warp_down=down, warp_across=across, **shared) for down in downs)  # type: ignore[arg-type]


def _convolve_warps(problem: Problem, gpu: Gpu, patch: Patch) -> Iterator[Layout]:
    for one in _lone_warps(problem, gpu, patch, [1, 2, 4]):
        # With phases, the place of each of a row's stores takes registers too.
        places = (patch.phases > 1) * 8 * one.warp_across // one.target_vector
        # The terms of further sums would take the registers of the epilogue's loads, which then wait for each other.
        places += 4 * one.warp_down * one.warp_across * max(0, len(problem.finish.reductions) - 2)
        if one.warp_down * one.warp_across > _MOST_SUMS or one.registers + places > 264:
            continue
        fewest, most = (round_up(warps, one.shares if problem.finish.reductions else 1) for warps in (4, 8))
        for warps in sorted({count for count in (fewest, most) if count <= _MOST_WARPS}):
            if 2 * one.shares * one.row_sections > warps or (one.warp_down, warps) == (1, fewest):
                yield replace(one, warps=warps)


def _weight_warps(problem: Problem, gpu: Gpu, patch: Patch) -> Iterator[Layout]:
    sixteens = ceil_div(patch.depth, 16)
    for one in _lone_warps(
        problem, gpu, patch, sorted({ceil_div(sixteens, ceil_div(sixteens, n)) for n in (2, 3, 5, 9)})
    ):
        if one.in_parts and one.registers > 264:
            continue
        team = one.shares * one.row_sections
        for teams in sorted({ceil_div(warps, team) for warps in (4, 8)}):
            if one.warp_down * one.warp_across <= _MOST_SUMS + 4 and team * teams <= _MOST_WARPS:
                yield replace(one, warps=team * teams, teams=teams)


def describe(layout: Layout) -> str:
    size = f"{'x'.join(map(str, layout.tile))} warps {layout.warps} of {16 * layout.warp_down}x{8 * layout.warp_across}"
    packs = f" groups {layout.packs}x{layout.pack}" * (layout.problem.groups > 1)
    spread = f" spread {'x'.join(map(str, layout.spread))}" * bool(layout.spread)
    return f"{size} stages {layout.stages}{packs}{spread}{split_words(layout.splits)}"


def build(layout: Layout) -> Plan:
    problem, patch = layout.problem, layout.patch.config()
    config = ThinConfig.of(
        layout,
        patch=patch,
        epilogue=epilogue_config(problem, layout.splits, layout.partials),
        mending=mending_config(problem, layout.splits, adds_zeros=layout.is_weight or layout.patch.adds_zeros),
        images=operands_config(problem),
        result_vector=1 if patch.backward or problem.features % 2 else 2,
    )
    kernel, blocks = "weight" if layout.is_weight else "convolve", layout.other_blocks * layout.tile_blocks
    resident = max(1, layout.blocks_an_sm)
    launch = launch_of(f"thin/{kernel}", f"thin_{problem.kind}", config, blocks, resident, f"thin_{kernel}")
    return completed(launch, problem, layout.gpu, layout.splits, layout.partials)


FAMILY = Family(
    name="thin",
    tiling_type=Tiling,
    layouts=layouts,
    lay_out=lay_out,
    cost_us=cost_us,
    describe=describe,
    build=build,
    kind=lambda layout: (layout.stages, bool(layout.spread)),
    takes_prologues=True,
)
