"""Layers with few channels in a group, on one side or on both: stems, heads, and grouped layers such as ResNeXt's.

Gathering their operands tap by tap would move a few bytes at a time. Here a block loads a patch of the source once, as
it lies in memory, and builds mma's fragments from shared memory.
"""

from collections.abc import Iterator
from dataclasses import replace

from jaxconv.gpu import Gpu
from jaxconv.kernels.epilogue import epilogue_config
from jaxconv.kernels.family import Family
from jaxconv.kernels.geometry import Gemm, ceil_div, round_up
from jaxconv.kernels.second_launch import completed
from jaxconv.kernels.source import kernel_source
from jaxconv.kernels.thin.cost import cost_us
from jaxconv.kernels.thin.patch import Patch
from jaxconv.kernels.thin.tiling import Tiling
from jaxconv.plan import MAX_GRID, Launch, Plan, UnservedError
from jaxconv.problem import Pass, Problem

_MOST_CHANNELS = 32
_MOST_SUMS = 32  # Fragments of 16 x 8 in a warp.


def tilings(problem: Problem, gpu: Gpu) -> Iterator[Tiling]:
    gpu.check_mma(problem)
    if min(problem.channels, problem.features) > _MOST_CHANNELS:
        raise UnservedError(f"a group must have at most {_MOST_CHANNELS} channels on one side")
    if problem.channels == problem.features == 1:
        raise UnservedError("a depthwise layer leaves tensor cores nothing to do")
    for patch in _patches(problem, gpu):
        if patch.bytes > gpu.shared_bytes or patch.tiles >= 2**30:
            continue
        for whole in (_weight_warps if problem.kind is Pass.BACKWARD_WEIGHT else _convolve_warps)(problem, patch):
            for stages in (1, 2, 3):
                tiling = replace(whole, stages=stages)
                if tiling.shared_bytes > gpu.shared_bytes or not (resident := tiling.blocks_an_sm(gpu)):
                    break
                others = problem.instances * tiling.other_blocks
                if others <= MAX_GRID:
                    yield replace(tiling, tile_blocks=min(patch.tiles, max(1, gpu.sms * resident // others)))


def _patches(problem: Problem, gpu: Gpu) -> Iterator[Patch]:
    kind = problem.kind
    if kind is Pass.BACKWARD_WEIGHT:
        # The patch is on the narrower image. That can be y only if each of its pixels has a window of its own.
        on_y = problem.features < problem.channels and all(axis.stride == 1 for axis in problem.axes)
        kind = Pass.BACKWARD_DATA if on_y else Pass.FORWARD
    gemm = Gemm.of(replace(problem, kind=kind))
    # A pack has up to 16 channels on its wider side, and a block enough packs to read whole cache lines.
    divisors = [count for count in range(1, 33) if problem.groups % count == 0]
    pack = max(count for count in divisors if count == 1 or count * max(problem.channels, problem.features) <= 16)
    counts = [count for count in range(1, 17) if problem.groups // pack % count == 0]
    for packs in [count for count in counts if count == 1 or count * pack * gemm.source_channels <= 128][-2:]:
        yield from Patch(gemm, pack, packs, gpu.capability >= 80).with_tiles((32, 64, 128, 256, 512, 1024))


def _columns(patch: Patch, widest: int) -> Iterator[tuple[int, int]]:
    """The channels that a block may take, each with the eights of columns that a warp may take of them."""
    sliced = [most for most in (64, 128) if most < patch.pack_columns and patch.pack * patch.packs == 1]
    widths = {round_up(ceil_div(patch.pack_columns, ceil_div(patch.pack_columns, most)), 8) for most in sliced}
    for width in sorted(widths | ({patch.pack_columns} if patch.pack_columns <= 256 or not widths else set())):
        eights = ceil_div(patch.gemm.phases * width, 8)
        for across in sorted({ceil_div(eights, ceil_div(eights, most)) for most in (4, 8, widest)}):
            yield width, across


def _convolve_warps(problem: Problem, patch: Patch) -> Iterator[Tiling]:
    for width, across in _columns(patch, 12):
        for down in (1, 2, 4):
            one = Tiling(problem, patch, width, down, across, 1, 1)
            shares = patch.packs * one.column_parts
            fewest, most = (round_up(warps, shares if problem.epilogue.statistics else 1) for warps in (4, 8))
            for warps in sorted({count for count in (fewest, most) if count <= 16}):
                tiling, items = replace(one, warps=warps), shares * one.row_parts
                # With phases, the place of each of a row's stores takes registers too.
                places = (patch.gemm.phases > 1) * 8 * across // tiling.target_vector
                fits = down * across <= _MOST_SUMS and tiling.registers + places <= 264
                if fits and (2 * items > warps or (down, warps) == (1, fewest)):
                    yield tiling


def _weight_warps(problem: Problem, patch: Patch) -> Iterator[Tiling]:
    sixteens = ceil_div(patch.depth, 16)
    for width, across in _columns(patch, 12):
        for down in sorted({ceil_div(sixteens, ceil_div(sixteens, most)) for most in (2, 3, 5, 9)}):
            one = Tiling(problem, patch, width, down, across, 1, 1)
            team = patch.packs * one.row_parts * one.column_parts
            for teams in sorted({ceil_div(warps, team) for warps in (4, 8)}):
                if down * across <= _MOST_SUMS + 4 and team * teams <= 16:
                    yield replace(one, warps=team * teams, teams=teams)


def build(tiling: Tiling, gpu: Gpu) -> Plan:
    problem, patch = tiling.problem, tiling.patch
    config = patch.config() | {name: getattr(tiling, name) for name in _MEMBERS}
    config |= epilogue_config(problem, tiling.splits, tiling.moment_parts)
    config["result_vector"] = 1 if config["backward"] or problem.features % 2 else 2
    name, kernel = f"jaxconv_thin_{problem.kind}", "weight" if tiling.is_weight else "convolve"
    source = kernel_source(f"thin/{kernel}.cuh", f"thin_{kernel}", name, config, tiling.blocks_an_sm(gpu))
    launch = Launch(name, source, tiling.other_blocks * tiling.tile_blocks, tiling.threads, tiling.shared_bytes)
    size = f"{'x'.join(map(str, patch.tile))} warps {tiling.warps} of {16 * tiling.warp_down}x{8 * tiling.warp_across}"
    packs = f" groups {patch.packs}x{patch.pack}" * (problem.groups > 1)
    tile = f"{size} stages {tiling.stages}{packs}"
    return completed("thin", tile, launch, problem, gpu, tiling.splits, tiling.moment_parts)


_MEMBERS = (
    *("slice", "warp_down", "warp_across", "row_parts", "column_parts", "teams", "unrolled", "promotes", "threads"),
    *("stages", "stage_bytes", "shared_bytes", "target_vector", "target_pitch", "tile_blocks"),
)

FAMILY = Family(tilings, cost_us, build, kind=lambda tiling: tiling.stages)
