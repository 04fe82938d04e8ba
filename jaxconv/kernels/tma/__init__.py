"""What the Hopper families share: two kernels on one TMA and wgmma pipeline, and the planning around them.

A family lists its tilings. This package prices them and builds the plans.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from math import prod

from jaxconv.gpu import Gpu
from jaxconv.kernels.epilogue import epilogue_config
from jaxconv.kernels.family import Family
from jaxconv.kernels.geometry import Gemm, ceil_div
from jaxconv.kernels.second_launch import completed, split_counts
from jaxconv.kernels.source import CType, kernel_source
from jaxconv.kernels.tma.cost import cost_us
from jaxconv.kernels.tma.layout import Layout, has_k_major_filter, is_dense, is_flat, operand_dtype, parts
from jaxconv.kernels.tma.maps import check_addressable, tensor_maps
from jaxconv.kernels.tma.tiling import Tiling
from jaxconv.plan import MAX_GRID, Launch, Plan, UnservedError
from jaxconv.problem import ITEMSIZE, Pass, Problem


def source_widths(gemm: Gemm) -> list[int]:
    """The channels that one row of shared memory may hold, widest first."""
    itemsize, channels = ITEMSIZE[operand_dtype(gemm)], gemm.source_channels
    widths = [row_bytes // itemsize for row_bytes in (128, 64, 32)]
    if gemm.problem.groups > 1 and not gemm.is_weight and not is_flat(gemm):
        # Past its group's end an im2col load reads the next group, whose NaN would survive the filter's zeros.
        widths = [width for width in widths if channels % width == 0]
        if not widths:
            raise UnservedError("the channels of a group must come in multiples of 32 bytes")
    # Split operands take five times the room, so they also try the narrowest.
    return [width for width in widths if width < 2 * channels][: 3 if parts(gemm) == 3 else 2] or widths[-1:]


def weight_depths(gemm: Gemm) -> tuple[int, int]:
    """The positions that a step of the weight gradient may take."""
    return (64, 128) if parts(gemm) == 1 else (32, 64)


def family(
    name: str, as_gemm: Callable[[Problem], Gemm], tilings: Callable[[Gemm], Iterable[Tiling]]
) -> Family[Layout]:
    """Its candidates differ in their warpgroups, or in their way of getting the operands."""

    def all_layouts(problem: Problem, gpu: Gpu) -> Iterator[Layout]:
        check_addressable(gemm := as_gemm(problem), gpu)
        return layouts(gemm, gpu, tilings(gemm))

    def kind(layout: Layout) -> Hashable:
        return layout.tiling.groups.swapped, layout.tiling.groups.teams, layout.tiling.cluster, layout.tiling.resident

    return Family(all_layouts, cost_us, partial(build, name), kind, offered=4)


def layouts(gemm: Gemm, gpu: Gpu, tilings: Iterable[Tiling]) -> Iterator[Layout]:
    """Each tiling with every way to share operands and to split the sum."""
    for tiling in tilings:
        alone = Layout(gemm, gpu, tiling)
        variants = [tiling]
        if gpu.sms > 1 and alone.row_tiles > 1:
            variants.append(tiling._replace(cluster_rows=2))
        if gpu.sms > 1 and alone.column_tiles > 1:
            variants.append(tiling._replace(cluster_columns=2))
        if not gemm.is_weight and alone.parts == 1 and alone.row_tiles * gemm.phases > 1:
            variants.append(tiling._replace(resident=True))
        for variant in variants:
            whole = alone if variant is tiling else Layout(gemm, gpu, variant)
            if not (whole.fits or whole.run_steps):  # Splits may make the sums short enough for one set of registers.
                continue
            tiles = gemm.problem.instances * whole.tiles
            may_split = not variant.resident and (gemm.is_weight or tiles < whole.slots)
            for splits in split_counts(gemm.problem, tiles, int(whole.steps), whole.slots) if may_split else [1]:
                layout = whole if splits == 1 else Layout(gemm, gpu, variant, splits)
                if layout.fits and (tiling.groups.teams == 1 or tiles * splits > layout.slots):
                    yield layout


def build(family: str, layout: Layout, gpu: Gpu) -> Plan:
    gemm, tiling, groups = layout.gemm, layout.tiling, layout.tiling.groups
    name = f"jaxconv_{family}_{gemm.problem.kind}"
    header, function = ("tma/weight.cuh", "weight_gradient") if gemm.is_weight else ("tma/convolve.cuh", "convolve")
    launch = Launch(
        name,
        kernel_source(header, function, name, _config(layout)),
        blocks=layout.clusters * tiling.cluster,
        threads=128 * (groups.warpgroups + 1),
        shared_bytes=layout.shared_bytes,
        max_blocks=MAX_GRID if layout.keeps_filter else layout.slots * tiling.cluster,
        cluster=tiling.cluster,
        maps=tensor_maps(layout),
    )
    traits = {
        "swapped": groups.swapped,
        "teams": groups.teams > 1,
        f"cluster {tiling.cluster_rows}x{tiling.cluster_columns}": tiling.cluster > 1,
        "resident": tiling.resident,
        f"{layout.parts} parts": layout.parts > 1,
    }
    size = f"{groups.tile_rows}x{groups.tile_columns}x{tiling.depth} stages {layout.stages}"
    tile = " ".join([size, *(trait for trait, holds in traits.items() if holds)])
    swaps_filter = gemm.problem.kind is Pass.FORWARD and has_k_major_filter(gemm)
    plan = completed(family, tile, launch, gemm.problem, gpu, layout.splits, layout.moment_parts)
    return replace(plan, swapped_shape=gemm.problem.shape("w")) if swaps_filter else plan


def _config(layout: Layout) -> dict[str, object]:
    gemm, tiling, groups = layout.gemm, layout.tiling, layout.tiling.groups
    config = (
        gemm.config()
        | epilogue_config(gemm.problem, layout.splits, layout.moment_parts)
        | {
            "In": CType[operand_dtype(gemm)],
            "lower": tuple(walk.span[0] for walk in gemm.walks),
            "flat_source": is_flat(gemm),
            "threads": 128 * (groups.warpgroups + 1),
            "group_rows": groups.rows,
            "group_columns": groups.columns,
            **{name: getattr(groups, name) for name in ("swapped", "teams", "row_groups", "column_groups")},
            **{name: getattr(tiling, name) for name in ("depth", "cluster_rows", "cluster_columns")},
            **{name: getattr(layout, name) for name in _LAYOUT_MEMBERS},
        }
    )
    if gemm.is_weight:
        at_once = max(1, layout.slots * layout.splits // layout.tiles)
        config["turns"] = min(layout.splits, at_once) if layout.panels > layout.chunks else 1
        return config | {"panels": layout.panels, "flat_target": is_dense(gemm), "may_be_empty": False}

    skips_padding = _skips_padding(layout)
    fewest_taps = prod(walk.taps // walk.stride if walk.tap_step < 0 else walk.taps for walk in gemm.walks)
    has_gaps = any(walk.tap_step < 0 and -walk.tap_step != walk.stride for walk in gemm.walks)
    # Tiles are dealt out `stride` apart, which by itself moves a block on by stride / filters phases a round.
    stride = layout.clusters if layout.keeps_filter else layout.slots
    return config | {
        "skips_padding": skips_padding,
        "may_be_empty": skips_padding or has_gaps or fewest_taps // tiling.shifts * layout.chunks < layout.splits,
        "round_tiles": ceil_div(stride, layout.filters * gemm.phases),
        "rotation": (1 - stride // layout.filters) % gemm.phases,
    }


_LAYOUT_MEMBERS = (
    *("row_slab", "column_slab", "parts", "run_steps", "stages", "split_stages"),
    *("plane_bytes", "loaded_bytes", "resident_bytes", "shared_bytes"),
    *("scatters", "patch_rows", "patch_columns", "patch_row_bytes", "patch_buffers"),
    *("row_tiles", "column_tiles", "tiles", "clusters", "keeps_filter"),
)


def _skips_padding(layout: Layout) -> bool:
    """Whether some tiles lie wholly where a tap of the outermost axis sees only padding."""
    gemm, walk = layout.gemm, layout.gemm.walks[0]
    if len(gemm.walks) == 1 and layout.tiling.shifts > 1:
        return False
    lowest, highest = walk.span
    padded = max(-lowest, (walk.positions - 1) * walk.step + highest - walk.source + 1) // walk.step
    slice_positions = prod(walk.positions for walk in gemm.walks[1:])
    return padded * slice_positions >= layout.tiling.groups.tile_rows * layout.tiling.cluster_rows
