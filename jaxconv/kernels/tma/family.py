"""What the Hopper families share. Each lists the shapes of its tiles, and this varies, checks and builds them."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from itertools import chain
from operator import itemgetter

from jaxconv.gpu import Gpu
from jaxconv.kernels.epilogue import operand_buffer
from jaxconv.kernels.family import Family
from jaxconv.kernels.geometry import Gemm, is_flat
from jaxconv.kernels.second_launch import completed, split_counts, split_words
from jaxconv.kernels.source import kernel_source
from jaxconv.kernels.tma import transposed
from jaxconv.kernels.tma.config import convolve_config, weight_config
from jaxconv.kernels.tma.cost import cost_us, estimate, least_us
from jaxconv.kernels.tma.layout import Layout, operand_dtype, parts, swaps_filter
from jaxconv.kernels.tma.maps import check_addressable, tensor_maps
from jaxconv.kernels.tma.tiling import Tiling
from jaxconv.plan import MAX_GRID, Launch, Plan, require
from jaxconv.problem import ITEMSIZE, Problem

_OPERAND_STAGES = (1, 2, 4)
_SHARING_GAIN = 1.2  # The factor by which a cluster, or a resident 1x1 filter, may cut a shape's cycles.


def family(
    name: str,
    as_gemm: Callable[[Problem], Gemm],
    shapes: Callable[[Gemm], Iterable[Tiling]],
    check_shape: Callable[[Gemm, Tiling], None],
) -> Family[Layout]:
    """Its candidates differ in their warpgroups, or in their way of getting the operands."""

    def plain_layouts(problem: Problem, gpu: Gpu) -> Iterator[Layout]:
        check_addressable(gemm := as_gemm(problem), gpu)
        every = chain(shapes(gemm), () if gemm.stack else transposed.shapes(gemm, has_halo=name == "halo"))
        counts = range(len(problem.prologues), 3) if problem.prologues else [0]
        staffed = (each.but(prologue_warpgroups=n) if n else each for each in every for n in counts)
        return (Layout(gemm, gpu, each) for each in staffed if each.spare_registers(gemm.is_weight) >= 0)

    def layouts(problem: Problem, gpu: Gpu) -> Iterator[Layout]:
        return (each for plain in plain_layouts(problem, gpu) for each in _variants(plain, _ways(plain)))

    def lay_out(problem: Problem, gpu: Gpu, tiling: Tiling) -> Layout:
        check_addressable(gemm := as_gemm(problem), gpu)
        if tiling.transposes and not gemm.stack:
            transposed.check_shape(gemm, tiling, has_halo=name == "halo")
            return _checked(gemm, gpu, tiling)
        require(tiling.width in (widths := _legal_widths(gemm)), f"width must be one of {widths}")
        depths = list(range(16, 129, 16)) if gemm.is_weight else [tiling.width]
        require(tiling.depth in depths, f"depth must be one of {depths}")
        check_shape(gemm, tiling)
        return _checked(gemm, gpu, tiling)

    def kind(layout: Layout) -> Hashable:
        tiling = layout.tiling
        return (
            tiling.warpgroups.swapped,
            tiling.warpgroups.teams,
            tiling.cluster,
            tiling.resident,
            tiling.prologue_warpgroups,
            tiling.transposes,
        )

    return Family(
        name=name,
        tiling_type=Tiling,
        layouts=layouts,
        search=lambda problem, gpu, ceiling_us: _search(plain_layouts(problem, gpu), ceiling_us),
        lay_out=lay_out,
        cost_us=cost_us,
        describe=_describe,
        build=partial(_build, name),
        kind=kind,
        offered=4,
        takes_prologues=True,
        takes_int8=True,
        takes_fp8=True,
        takes_pieces=True,
        takes_gradient=name == "im2col",
        stores_source=name == "im2col",
        fusion_fields=("operand_stages", "flushes", "prologue_warpgroups"),
    )


def source_widths(gemm: Gemm, count: int = 2) -> list[int]:
    """The channels that one row of shared memory is worth holding, widest first."""
    widths = _legal_widths(gemm)
    useful = [width for width in widths if width < 2 * gemm.source_channels]
    # Split operands take five times the room, so they also try the narrowest.
    return useful[: 3 if parts(gemm) == 3 else count] or widths[-1:]


def weight_depths(gemm: Gemm) -> tuple[int, int]:
    """The positions that a step of the weight gradient may take."""
    return (64, 128) if parts(gemm) == 1 else (32, 64)


def _legal_widths(gemm: Gemm) -> list[int]:
    widths = [row_bytes // ITEMSIZE[operand_dtype(gemm)] for row_bytes in (128, 64, 32)]
    if gemm.problem.groups > 1 and not gemm.is_weight and not is_flat(gemm):
        # Past its group's end an im2col load reads the next group, whose NaN would survive the filter's zeros.
        widths = [width for width in widths if gemm.source_channels % width == 0]
        require(widths, "the channels of a group must come in multiples of 32 bytes")
    widths = [width for width in widths if not any(piece % width for piece in gemm.problem.pieces[:-1])]
    require(widths, "the channels of a piece must come in multiples of 32 bytes")
    return widths


def _search(plain_layouts: Iterable[Layout], ceiling_us: float) -> Iterator[tuple[float, Layout]]:
    """The ways to share operands that gain little are tried only on shapes that they could make the best."""
    tried: list[tuple[float, Layout, list[Tiling]]] = []
    for bound_us, plain in sorted(((least_us(each), each) for each in plain_layouts), key=itemgetter(0)):
        if bound_us >= ceiling_us:
            break
        ways, has_taps = _ways(plain), plain.gemm.problem.taps > 1
        first, hopes = [way for way in ways if way.cluster == 1 and (has_taps or not way.resident)], []
        for layout in _variants(plain, first):
            yield (time_us := (found := estimate(layout)).us()), layout
            ceiling_us = min(ceiling_us, time_us)
            hopes.append(found.us(_SHARING_GAIN))
        tried.append((min(hopes, default=0), plain, [way for way in ways if way not in first]))
    for hope_us, plain, others in sorted(tried, key=itemgetter(0)):
        for layout in _variants(plain, others) if hope_us < ceiling_us else ():
            yield (time_us := cost_us(layout)), layout
            ceiling_us = min(ceiling_us, time_us)


def _ways(alone: Layout) -> list[Tiling]:
    """A shape with every way to share operands."""
    gemm, gpu, shape = alone.gemm, alone.gpu, alone.tiling
    ways = [shape]
    may_share = gpu.sms > 1 and not alone.is_chained
    if may_share and alone.row_tiles > 1:
        ways.append(shape.but(cluster_rows=2))
    if may_share and alone.column_tiles > 1:
        ways.append(shape.but(cluster_columns=2))
    if not gemm.is_weight and alone.parts == 1 and alone.row_tiles * gemm.phases > 1:
        ways.append(shape.but(resident=True))
    return ways


def _variants(alone: Layout, ways: Iterable[Tiling]) -> Iterator[Layout]:
    """Each of these with every way to split the sum and to run the epilogue."""
    gemm, gpu, shape = alone.gemm, alone.gpu, alone.tiling
    for way in ways:
        whole = alone if way is shape else Layout(gemm, gpu, way)
        # Splits may make the sums short enough for one set of registers, or float32. A gradient may need to flush.
        if not (whole.is_legal or whole.run_steps or whole.epilogue.gradient or gemm.stack):
            continue
        tiles = gemm.problem.instances * whole.tiles
        may_split = not (way.resident or whole.is_chained) and (gemm.is_weight or tiles < whole.slots)
        for splits in split_counts(tiles, int(whole.steps), whole.slots) if may_split else [1]:
            if shape.warpgroups.teams == 1 or tiles * splits > whole.slots:
                varied = epilogue_variants(whole) if splits == 1 else [Layout(gemm, gpu, way.but(splits=splits))]
                yield from (layout for layout in varied if layout.fits)


def epilogue_variants(layout: Layout) -> list[Layout]:
    """Threads load an operand only if TMA has no room for it."""

    def with_stages(count: int) -> list[Layout]:
        ways = (False, True)[: 1 + layout.may_flush]
        return [layout.with_epilogue(count, flushes=each) if count or each else layout for each in ways]

    fetching = [each for count in _OPERAND_STAGES if layout.fetchable for each in with_stages(count) if each.is_legal]
    return fetching or with_stages(0)


def _checked(gemm: Gemm, gpu: Gpu, tiling: Tiling) -> Layout:
    cluster = (tiling.cluster_rows, tiling.cluster_columns)
    require(cluster in ((1, 1), (2, 1), (1, 2)) and tiling.cluster <= gpu.sms, "a cluster has one or two blocks")
    require(
        tiling.splits >= 1 and tiling.operand_stages in range(9), "splits must be positive, and operand_stages 0 to 8"
    )
    counts = [*range(len(gemm.problem.prologues), 5 - tiling.warpgroups.count)] if gemm.problem.prologues else [0]
    require(tiling.prologue_warpgroups in counts, f"prologue_warpgroups must be one of {counts}")
    layout = Layout(gemm, gpu, tiling)
    require(tiling.splits <= max(1, layout.steps), f"splits must be at most {max(1, int(layout.steps))}")
    may_stay = not gemm.is_weight and layout.parts == tiling.cluster == tiling.splits == 1
    require(may_stay or not tiling.resident, "a resident filter needs whole operands, no cluster and no splits")
    require(layout.fetchable or not tiling.operand_stages, "operand_stages must be 0, as TMA loads no operand")
    require(
        layout.may_flush or not tiling.flushes,
        "only swapped warpgroups with reductions and no resident filter can flush",
    )
    is_alone = tiling.warpgroups.swapped and tiling.cluster == tiling.splits == 1
    require(
        is_alone or not gemm.problem.finish.gradient, "both gradients need swapped warpgroups, no cluster and no splits"
    )
    require(layout.is_legal, "its stages do not fit in shared memory, or its sums in registers at the needed accuracy")
    return layout


def _describe(layout: Layout) -> str:
    tiling, warpgroups = layout.tiling, layout.tiling.warpgroups
    traits = {
        "swapped": warpgroups.swapped,
        "teams": warpgroups.teams > 1,
        f"cluster {tiling.cluster_rows}x{tiling.cluster_columns}": tiling.cluster > 1,
        "resident": tiling.resident,
        f"{layout.parts} parts": layout.parts > 1,
        f"operand stages {tiling.operand_stages}": tiling.operand_stages > 0,
        "flushes": tiling.flushes,
        "transposes": tiling.transposes,
        f"prologue warpgroups {tiling.prologue_warpgroups}": tiling.prologue_warpgroups > 0,
    }
    size = f"{warpgroups.tile_rows}x{warpgroups.tile_columns}x{tiling.depth} stages {layout.stages}"
    return " ".join([size, *(trait for trait, holds in traits.items() if holds)]) + split_words(tiling.splits)


def _build(family: str, layout: Layout) -> Plan:
    gemm, tiling, name = layout.gemm, layout.tiling, f"jaxconv_{family}_{layout.gemm.problem.kind}"
    if gemm.is_weight:
        source = kernel_source("tma/weight.cuh", "weight_gradient", name, weight_config(layout).members())
    else:
        source = kernel_source("tma/convolve.cuh", "convolve", name, convolve_config(layout).members())
    launch = Launch(
        name=name,
        source=source,
        blocks=layout.clusters * tiling.cluster,
        threads=tiling.threads,
        shared_bytes=layout.shared_bytes,
        max_blocks=MAX_GRID if layout.keeps_filter else layout.slots * tiling.cluster,
        cluster=tiling.cluster,
        maps=tensor_maps(layout),
        in_place=tuple(map(operand_buffer, layout.fetched)),  # Threads load the others as if memory were constant.
    )
    return completed(
        launch,
        gemm.problem,
        layout.gpu,
        layout.splits,
        layout.partials,
        swaps_filter=swaps_filter(gemm),
        gradient_partials=layout.gradient_partials,
    )
