"""Layers with one channel of x in each group, which leave tensor cores nothing to do. Windows slide in registers."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from math import gcd, prod

from jaxconv.gpu import Gpu
from jaxconv.kernels.depthwise.cost import cost_us
from jaxconv.kernels.depthwise.slide import Slide, slide
from jaxconv.kernels.depthwise.tiling import Tiling
from jaxconv.kernels.epilogue import epilogue_config
from jaxconv.kernels.family import Family
from jaxconv.kernels.geometry import ceil_div, even_extents
from jaxconv.kernels.second_launch import completed
from jaxconv.kernels.source import CType, kernel_source
from jaxconv.plan import MAX_GRID, Launch, Plan, UnservedError
from jaxconv.problem import ITEMSIZE, Pass, Problem

_MOST_MULTIPLIER = 8
_MOST_PRODUCTS = 4096  # They are all unrolled, and more would take seconds to compile.
_MOST_ROWS = 15  # Streamed ones, beyond those of a single window.


def tilings(problem: Problem, gpu: Gpu) -> Iterator[Tiling]:
    if problem.channels > 1 or problem.features > _MOST_MULTIPLIER:
        raise UnservedError(f"a group must have one channel of x, and up to {_MOST_MULTIPLIER} of y")
    itemsize = ITEMSIZE[problem.dtype]
    widest = gcd(problem.groups, 16 // itemsize)
    for vector in (count for count in (1, 2, 4, 8) if min(widest, 4 // itemsize) <= count <= widest):
        for slides, products in _windows(problem, vector):
            tiling = Tiling(problem, slides, products, vector)
            rows = prod(each.streamed.count for each in slides[:-1]) - prod(each.chunk for each in slides[:-1])
            if tiling.registers <= 240 and products * tiling.features <= _MOST_PRODUCTS and rows <= _MOST_ROWS:
                yield from _with_blocks(tiling, gpu)


def _windows(problem: Problem, vector: int) -> Iterator[tuple[tuple[Slide, ...], int]]:
    """Takes as many taps as registers hold, innermost axis first, with each shape of tile."""
    room = 128 * 4 // ITEMSIZE[problem.sum_dtype] // (vector * problem.features)
    options: list[list[tuple[Slide, int]]] = []
    for axis in reversed(problem.axes):
        extent = axis.size if problem.kind is Pass.BACKWARD_DATA else axis.out
        multiple = axis.stride if problem.kind is Pass.BACKWARD_DATA else 1
        counts = even_extents(extent, (1, 2, 4, 8, 16) if options else (1, 2, 4, 8, 16, 32), multiple)
        for chunk in (taps for taps in range(min(axis.taps, max(1, room)), 0, -1) if axis.taps % taps == 0):
            # Along an outer axis whose taps come one at a time, a tile's windows would share nothing.
            useful = counts[:1] if options and chunk == 1 < axis.taps else counts
            if found := [each for count in useful if (each := slide(axis, problem.kind, count, chunk))]:
                room //= chunk
                break
        options.insert(0, found)
    for chosen in product(*options):
        if prod(each.held.count for each, _ in chosen) * vector <= 128:
            yield tuple(each for each, _ in chosen), prod(products for _, products in chosen)


def _with_blocks(tiling: Tiling, gpu: Gpu) -> Iterator[Tiling]:
    """Shapes the blocks to leave few threads idle. Each takes one round of tiles, or its share of them all."""
    problem = tiling.problem
    vectors, threads = problem.groups // tiling.vector, 256 if tiling.is_weight else 128

    def merit(lanes: int) -> tuple[float, bool, int]:
        busy = threads // lanes * vectors / ceil_div(vectors, lanes) / threads
        return round(busy, 1), lanes * tiling.vector % 16 == 0, -abs(lanes - 32)

    lanes = max(range(min(vectors, 64 // (tiling.vector * ITEMSIZE[problem.dtype])), min(vectors, 64) + 1), key=merit)
    tiling = replace(tiling, lanes=lanes, threads=threads)
    others, rounds = problem.instances * tiling.other_blocks, ceil_div(tiling.tiles, tiling.slots)
    capacity = gpu.sms * tiling.blocks_an_sm(gpu)
    options = (1, 2) if tiling.is_weight else (1, 4, 8) if problem.epilogue.statistics else (1, 2**31)
    counts = {min(rounds, max(1, waves * capacity // others)) for waves in options}
    for count in sorted(counts):
        if tiling.tiles < 2**30 and others * count <= MAX_GRID:
            yield replace(tiling, tile_blocks=count)


def build(tiling: Tiling, gpu: Gpu) -> Plan:
    problem, (held_piece, streamed_piece) = tiling.problem, tiling.pieces
    fields = (
        "slides",
        "vector",
        "chunks",
        "chunk_taps",
        "tiles",
        "lanes",
        "slots",
        "threads",
        "tile_blocks",
        "shared_bytes",
    )
    config = (
        epilogue_config(problem, tiling.splits, tiling.tile_blocks)
        | {
            "pass": problem.kind,
            "In": CType[problem.dtype],
            "rank": len(problem.axes),
            "batch": problem.batch,
            "groups": problem.groups,
            "multiplier": problem.features,
            "held_piece": held_piece,
            "streamed_piece": streamed_piece,
            "lead": tiling.slides[-1].start % ceil_div(streamed_piece, tiling.widths[1]),
            "filter_piece": gcd(tiling.features, 16 // ITEMSIZE[problem.dtype]),
        }
        | {field: getattr(tiling, field) for field in fields}
    )
    name = f"jaxconv_depthwise_{problem.kind}"
    source = kernel_source("depthwise/depthwise.cuh", "depthwise", name, config, tiling.blocks_an_sm(gpu))
    launch = Launch(name, source, tiling.other_blocks * tiling.tile_blocks, tiling.threads, tiling.shared_bytes)
    size = "x".join(str(count) for count in (*(each.held.count for each in tiling.slides), tiling.vector))
    chunks = f" chunks {tiling.chunks}" * (tiling.chunks > 1)
    return completed("depthwise", size + chunks, launch, problem, gpu, tiling.splits, tiling.tile_blocks)


FAMILY = Family(tilings, cost_us, build, kind=lambda tiling: tiling.vector)
