"""The tilings of the banded family, and its plans."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from math import ceil

from jaxconv.gpu import Gpu
from jaxconv.kernels.banded.cost import cost_us
from jaxconv.kernels.banded.layout import Layout, Pitches, Tiling
from jaxconv.kernels.epilogue import EpilogueConfig, epilogue_config
from jaxconv.kernels.family import Family
from jaxconv.kernels.geometry import Gemm, GemmConfig, ceil_div
from jaxconv.kernels.mending import MendingConfig, mending_config
from jaxconv.kernels.prologue import OperandsConfig, operands_config
from jaxconv.kernels.second_launch import completed, split_words
from jaxconv.kernels.source import Config, launch_of
from jaxconv.kernels.truncation import longest_run
from jaxconv.plan import MAX_GRID, Plan, require
from jaxconv.problem import ITEMSIZE, MAX_EXTENT, Axis, Problem

_VECTORS, _WARPS, _LINE_PIXELS, _STAGES = (2, 4, 8), (4, 6, 8, 12, 16), (16, 32, 64, 128), (2, 3, 4, 5, 6)
_FEWEST_TAPS = 16  # With fewer, FMAs keep up with memory.


@dataclass(frozen=True, kw_only=True)
class BandedConfig(Config):
    gemm: GemmConfig
    epilogue: EpilogueConfig
    mending: MendingConfig
    images: OperandsConfig
    shares_planes: bool
    folds_bands: bool
    slices: int
    start: tuple[int, ...]
    source_pitches: Pitches
    target_pitches: Pitches
    vector: int
    block_channels: int
    bands: int
    line_pixels: int
    lines_across: int
    period: int
    rows: int
    shares: int
    stages: int
    stage_bytes: int
    threads: int
    shared_bytes: int


def _served_gemm(problem: Problem, gpu: Gpu) -> Gemm:
    gpu.check_mma(problem)
    is_in_eights = problem.is_depthwise and problem.groups % 8 == 0
    require(is_in_eights and ITEMSIZE[problem.dtype] == 2, "it takes 16-bit depthwise layers with channels in eights")
    require(all(axis.stride == 1 for axis in problem.axes), "it takes no stride")
    require(problem.taps >= _FEWEST_TAPS, f"it takes filters of {_FEWEST_TAPS} taps or more")
    gemm = Gemm.of(replace(problem, axes=(Axis(1, 1),) * (3 - len(problem.axes)) + problem.axes))
    reach = max(abs(end) + 256 * walk.dilation for walk in gemm.walks for end in walk.span)
    pixels = max(problem.elements("x"), problem.elements("y")) // problem.groups
    require(max(pixels, reach) <= MAX_EXTENT // 2, "its pixels are counted in 32 bits")
    return Gemm(problem, gemm.walks)


def _refusal(layout: Layout) -> str | None:
    """Why the kernel cannot run a layout whose fields all have values that it knows."""
    problem = layout.gemm.problem
    if layout.block_channels % 8:
        return "a block's channels must come in eights"
    if layout.shares_planes and (layout.gemm.walks[0].dilation > 1 or layout.slices == 1 or layout.lines == 1):
        return "only several lines can share planes, with several slices and no dilation between those"
    if layout.registers > 255 or not layout.blocks_an_sm:
        return "it does not fit in registers and shared memory"
    if (
        not layout.shares <= layout.rows <= MAX_EXTENT
        or problem.instances * layout.other_blocks * layout.shares > MAX_GRID
    ):
        return "each block needs a row, and rows and blocks are counted in 32 bits"
    additions = (
        layout.rows / layout.shares if layout.gemm.is_weight else layout.slices * layout.tap_rows * layout.bands / 2
    )
    return "its sums are too long for the accuracy of the result" if additions > longest_run(problem) else None


def _slice_shares(gemm: Gemm) -> list[int]:
    """The least count for each number of slices that a block could take."""
    slices = gemm.walks[0].taps
    return sorted({ceil_div(slices, own) for own in range(1, min(slices, 7) + 1)}) if gemm.is_weight else [1]


def layouts(problem: Problem, gpu: Gpu) -> Iterator[Layout]:
    """Lines are as long as wastes least, and the blocks fill the GPU once."""
    first = Layout(gemm=_served_gemm(problem, gpu), gpu=gpu, vector=2, warps=4, line_pixels=16, stages=2)
    shortest = []
    for is_shared in (False, True)[: first.slices]:
        lined = [replace(first, line_pixels=count, shares_planes=is_shared) for count in _LINE_PIXELS]
        shortest += sorted(lined, key=lambda each: each.rows * (each.source_pixels + 256 * each.slices))[:2]
    for line, vector, warps, stages, parts in product(shortest, _VECTORS, _WARPS, (2, 4, 6), _slice_shares(first.gemm)):
        layout = replace(line, vector=vector, warps=warps, stages=stages, slice_shares=parts)
        if layout.block_channels < 2 * problem.groups:
            shares = gpu.sms * layout.blocks_an_sm // (problem.instances * layout.other_blocks)
            fewest = ceil(layout.rows / longest_run(problem)) if layout.gemm.is_weight else 1
            if not _refusal(layout := replace(layout, shares=max(1, min(layout.rows, max(fewest, shares))))):
                yield layout


def lay_out(problem: Problem, gpu: Gpu, tiling: Tiling) -> Layout:
    layout = Layout(gemm=_served_gemm(problem, gpu), gpu=gpu, **vars(tiling))
    choices = {"vector": _VECTORS, "warps": _WARPS, "line_pixels": _LINE_PIXELS, "stages": _STAGES}
    for name, allowed in {**choices, "slice_shares": tuple(sorted({1, *_slice_shares(layout.gemm)}))}.items():
        require(getattr(tiling, name) in allowed, f"{name} must be one of {allowed}")
    require(tiling.shares >= 1, "shares must be positive")
    require(not (reason := _refusal(layout)), str(reason))
    return layout


def describe(layout: Layout) -> str:
    size = f"{layout.line_pixels}x{layout.block_channels}" + " planes" * layout.shares_planes
    size += f" slices {layout.slices}" * (layout.slice_shares > 1)
    return f"{size} warps {layout.warps} stages {layout.stages}{split_words(layout.splits)}"


def build(layout: Layout) -> Plan:
    gemm, problem = layout.gemm, layout.gemm.problem
    config = BandedConfig.of(
        layout,
        gemm=gemm.config(),
        epilogue=epilogue_config(problem, layout.splits, layout.shares),
        mending=mending_config(problem, layout.splits, adds_zeros=True),
        images=operands_config(problem),
        start=tuple(walk.span[0] for walk in gemm.walks),
    )
    blocks = layout.other_blocks * layout.shares
    launch = launch_of("banded/banded", f"banded_{problem.kind}", config, blocks, layout.blocks_an_sm)
    return completed(launch, problem, layout.gpu, layout.splits, layout.shares)


FAMILY = Family(
    name="banded",
    tiling_type=Tiling,
    layouts=layouts,
    lay_out=lay_out,
    cost_us=cost_us,
    describe=describe,
    build=build,
    kind=lambda layout: (layout.vector, layout.shares_planes),
    takes_prologues=True,
)
