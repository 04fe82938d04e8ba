"""The tilings of the mma family, and its plans."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import product

from jaxconv.gpu import Gpu
from jaxconv.kernels.family import Family
from jaxconv.kernels.gather import GatherConfig, sharing_taps
from jaxconv.kernels.geometry import Gemm
from jaxconv.kernels.mma.cost import cost_us, least_us
from jaxconv.kernels.mma.layout import Layout, Shape, Tiling
from jaxconv.kernels.prologue import OperandsConfig, check_stored, operands_config
from jaxconv.kernels.second_launch import completed, split_counts, split_words
from jaxconv.kernels.source import Config, launch_of
from jaxconv.kernels.truncation import check_terms
from jaxconv.plan import Plan, require
from jaxconv.problem import ITEMSIZE, Pass, Problem

_SHAPES: tuple[Shape, ...] = (
    *((128, 256, 64, 64), (256, 128, 64, 64), (128, 128, 64, 64), (128, 160, 32, 80)),
    *((192, 128, 48, 64), (96, 256, 48, 64), (96, 128, 48, 64), (256, 96, 64, 48)),
    *((256, 48, 64, 48), (128, 128, 64, 32), (256, 32, 64, 32), (128, 64, 64, 32), (64, 128, 32, 64)),
    *((128, 64, 32, 32), (128, 48, 32, 48), (128, 32, 32, 32), (64, 64, 32, 32), (128, 16, 32, 16)),
    *((64, 32, 16, 32), (64, 16, 16, 16), (32, 32, 16, 16)),
    *((192, 64, 48, 64), (384, 64, 48, 64), (192, 96, 48, 48), (96, 64, 48, 32), (160, 128, 80, 32), (256, 64, 64, 64)),
    *((192, 32, 48, 32), (96, 32, 48, 16)),
)
_PIPELINES = ((128, 2), (128, 3), (64, 2), (64, 3), (64, 4))  # The bytes of depth in a step, and the stages.


@dataclass(frozen=True, kw_only=True)
class MmaConfig(Config):
    gather: GatherConfig
    images: OperandsConfig
    warp_rows: int
    warp_columns: int
    stages: int
    result_vector: int
    rereads: bool
    promotes: bool
    in_parts: bool
    threads: int
    shared_bytes: int


def _check(problem: Problem, gpu: Gpu) -> None:
    check_stored(Gemm.of(problem))
    if problem.dtype != "int8" and not (problem.dtype == "float64" and gpu.has_fast_tensor_cores):
        gpu.check_mma(problem)
        check_terms(problem)


def _may_share(layout: Layout) -> bool:
    """In a weight gradient, each warp has all the shared taps."""
    tile = layout.tile
    fits = not layout.gemm.is_weight or layout.warp_rows % (16 * tile.shared_taps) == 0
    return (
        fits and 1 < tile.shared_taps <= 12 and tile.patch_positions <= 512 and layout.gemm.problem.dtype != "float64"
    )


def layouts(problem: Problem, gpu: Gpu, shapes: Iterable[Shape] = _SHAPES) -> Iterator[Layout]:
    _check(problem, gpu)
    gemm = Gemm.of(problem)
    for rows, columns, warp_rows, warp_columns in shapes:
        if rows > max(64, 2 * gemm.rows) or columns > max(32, 2 * gemm.columns):
            continue
        shape = {"rows": rows, "columns": columns, "warp_rows": warp_rows, "warp_columns": warp_columns}
        for (row_bytes, stages), shares in product(_PIPELINES, (False, True)[: sharing_taps(gemm)]):
            depth = row_bytes // ITEMSIZE[problem.dtype]
            whole = Layout(gemm=gemm, gpu=gpu, depth=depth, stages=stages, shares_patch=shares, **shape)
            if (shares and not _may_share(whole)) or whole.shared_bytes > gpu.shared_bytes or whole.registers > 255:
                continue
            tiles, slots = problem.instances * whole.tile.tiles, gpu.sms * whole.blocks_an_sm
            for splits in split_counts(tiles, whole.most_splits, slots):
                if (layout := replace(whole, splits=splits)).shared_bytes <= gpu.shared_bytes:
                    yield layout


def search(problem: Problem, gpu: Gpu, ceiling_us: float) -> Iterator[tuple[float, Layout]]:
    """Most shapes cannot win, and on Hopper often none, which is quick to see."""
    for bound_us, shape in sorted(zip(least_us(problem, gpu, _SHAPES), _SHAPES, strict=True)):
        if bound_us > ceiling_us:
            return
        for layout in layouts(problem, gpu, [shape]):
            yield (own_us := cost_us(layout)), layout
            ceiling_us = min(ceiling_us, own_us)


def lay_out(problem: Problem, gpu: Gpu, tiling: Tiling) -> Layout:
    _check(problem, gpu)
    shape = (tiling.rows, tiling.columns, tiling.warp_rows, tiling.warp_columns)
    require(shape in _SHAPES, f"rows, columns, warp_rows and warp_columns must be one of {_SHAPES}")
    pipeline = (tiling.depth * ITEMSIZE[problem.dtype], tiling.stages)
    require(pipeline in _PIPELINES, f"the bytes of depth, and stages, must be one of {_PIPELINES}")
    layout = Layout(gemm=Gemm.of(problem), gpu=gpu, **vars(tiling))
    require(
        not tiling.shares_patch or _may_share(layout), "the taps of the last axis cannot share a patch in this tile"
    )
    require(1 <= tiling.splits <= layout.most_splits, f"splits must be from 1 to {layout.most_splits}")
    gpu.check_shared(layout.shared_bytes)
    return layout


def describe(layout: Layout) -> str:
    size = f"{layout.rows}x{layout.columns}x{layout.depth}"
    size += " patch" * layout.shares_patch
    return f"{size} warps {layout.threads // 32} stages {layout.stages}{split_words(layout.splits)}"


def build(layout: Layout) -> Plan:
    tile, problem = layout.tile, layout.gemm.problem
    config = MmaConfig.of(layout, gather=tile.config(layout.splits), images=operands_config(problem))
    launch = launch_of("mma/mma", f"mma_{problem.kind}", config, tile.tiles * layout.splits, layout.blocks_an_sm)
    swaps_filter = problem.dtype == "int8" and problem.kind is Pass.FORWARD
    return completed(launch, problem, layout.gpu, layout.splits, tile.partials, swaps_filter=swaps_filter)


FAMILY = Family(
    name="mma",
    tiling_type=Tiling,
    layouts=layouts,
    search=search,
    lay_out=lay_out,
    cost_us=cost_us,
    describe=describe,
    build=build,
    kind=lambda layout: (layout.rows, layout.columns, layout.shares_patch),
    takes_prologues=True,
    takes_int8=True,
    takes_pieces=True,
    stores_source=True,
    takes_wide_filter=True,
)
