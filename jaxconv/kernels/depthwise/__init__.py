"""Layers with one channel of x in each group, which leave tensor cores nothing to do. Windows slide in registers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from math import gcd, prod

from jaxconv.gpu import Gpu, kernel_us
from jaxconv.kernels.depthwise.slide import Slide, slide
from jaxconv.kernels.geometry import ceil_div, even_extents
from jaxconv.kernels.shortlist import shortlist
from jaxconv.kernels.source import CType, kernel_source
from jaxconv.kernels.split_sum import split_cost_us, stored_dtype, sum_dtype, with_split_sum
from jaxconv.plan import MAX_GRID, Launch, Plan, UnservedError
from jaxconv.problem import ITEMSIZE, Pass, Problem

_MOST_MULTIPLIER = 8
_MOST_PRODUCTS = 4096  # They are all unrolled, and more would take seconds to compile.
_MOST_ROWS = 48


@dataclass(frozen=True)
class Tiling:
    """`products` counts those of one feature, for one tile and one chunk of taps."""

    problem: Problem
    slides: tuple[Slide, ...]
    products: int
    vector: int
    lanes: int = 1
    threads: int = 128
    tile_blocks: int = 1

    @property
    def is_weight(self) -> bool:
        return self.problem.kind is Pass.BACKWARD_WEIGHT

    @property
    def features(self) -> int:
        return self.vector * self.problem.features

    @property
    def widths(self) -> tuple[int, int]:
        """The channels in a pixel of the held window, and of the streamed one."""
        return (self.vector, self.features) if self.problem.kind is Pass.BACKWARD_DATA else (self.features, self.vector)

    @cached_property
    def chunk_taps(self) -> int:
        return prod(each.chunk for each in self.slides)

    @property
    def chunks(self) -> int:
        return self.problem.taps // self.chunk_taps

    @cached_property
    def pixels(self) -> tuple[int, int]:
        return prod(each.held.count for each in self.slides), prod(len(each.streamed.touched) for each in self.slides)

    @cached_property
    def tiles(self) -> int:
        return self.problem.batch * prod(each.tiles for each in self.slides)

    @property
    def slots(self) -> int:
        return self.threads // self.lanes

    @property
    def other_blocks(self) -> int:
        """An instance's blocks for each one along the tiles."""
        return ceil_div(self.problem.groups, self.lanes * self.vector) * (self.chunks if self.is_weight else 1)

    @property
    def splits(self) -> int:
        return self.tile_blocks if self.is_weight else 1

    @cached_property
    def pieces(self) -> tuple[int, int]:
        """The elements in one access to each window. With all the channels in a thread, it may take several pixels."""
        last, most = self.slides[-1], 16 // ITEMSIZE[self.problem.dtype]
        held, streamed = self.widths
        if self.vector < self.problem.groups or last.held.spacing > 1:
            return gcd(held, most), gcd(streamed, most)
        moves = (last.held.count * (last.tiles > 1), last.chunk * last.dilation * (last.chunk < last.taps))
        if self.problem.kind is Pass.BACKWARD_DATA:
            steps = (moves[0] // last.stride, moves[1] // last.stride)
        else:
            steps = (moves[0] * last.stride, moves[1])
        runs = (gcd(last.held.extent, last.held.count), gcd(last.streamed.extent, *steps))
        first, second = (
            gcd(width * run if most % width == 0 else width, most) for width, run in zip(self.widths, runs, strict=True)
        )
        return first, second

    @cached_property
    def registers(self) -> int:
        """An estimate: the taps, the held tile, and enough of the streamed rows to hide their loads."""
        held, streamed = self.widths
        kept = self.chunk_taps * self.features + self.pixels[0] * held + min(self.slides[-1].streamed.count, 16) * streamed
        return kept * ITEMSIZE[sum_dtype(self.problem)] // 4 + 32

    @property
    def shared_bytes(self) -> int:
        return self.is_weight * 32 * (self.threads + 1) * ITEMSIZE[sum_dtype(self.problem)]

    def blocks_an_sm(self, gpu: Gpu) -> int:
        return gpu.resident_blocks(self.threads, min(255, self.registers + 24), self.shared_bytes)


def candidates(problem: Problem, gpu: Gpu) -> Iterator[Plan]:
    if problem.channels > 1 or problem.features > _MOST_MULTIPLIER:
        raise UnservedError(f"a group must have one channel of x, and up to {_MOST_MULTIPLIER} of y")
    priced = ((cost_us(tiling, gpu), tiling.vector, tiling) for tiling in tilings(problem, gpu))
    return (build(tiling, gpu) for tiling in shortlist(priced, 2))


def tilings(problem: Problem, gpu: Gpu) -> Iterator[Tiling]:
    widest = gcd(problem.groups, 16 // ITEMSIZE[problem.dtype])
    for vector in (count for count in (1, 2, 4, 8) if count <= widest and (count > 1 or widest < 2 or problem.dtype[-2:] != "16" or problem.taps > 49)):
        for slides, products in _windows(problem, vector):
            tiling = Tiling(problem, slides, products, vector)
            rows = prod(each.streamed.count for each in slides[:-1])
            if tiling.registers <= 240 and products * tiling.features <= _MOST_PRODUCTS and rows <= _MOST_ROWS:
                yield from _with_blocks(tiling, gpu)


def _windows(problem: Problem, vector: int) -> Iterator[tuple[tuple[Slide, ...], int]]:
    """Takes as many taps as registers hold, innermost axis first, with each shape of tile."""
    room, options = 128 * 4 // ITEMSIZE[sum_dtype(problem)] // (vector * problem.features), []
    for axis in reversed(problem.axes):
        extent = axis.size if problem.kind is Pass.BACKWARD_DATA else axis.out
        multiple = axis.stride if problem.kind is Pass.BACKWARD_DATA else 1
        counts = even_extents(extent, (1, 2, 4, 8, 16) if options else (1, 2, 4, 8, 16, 32), multiple)
        for chunk in (taps for taps in range(min(axis.taps, max(1, room)), 0, -1) if axis.taps % taps == 0):
            if found := [each for count in counts if (each := slide(axis, problem.kind, count, chunk))]:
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
    least = min(vectors, 64 // (tiling.vector * ITEMSIZE[problem.dtype]))
    lanes = max(
        (count for count in range(least, min(vectors, 64) + 1)),
        key=lambda count: (round(threads // count * vectors / ceil_div(vectors, count) / threads, 1), count * tiling.vector % 16 == 0, -abs(count - 32)),
    )
    tiling = replace(tiling, lanes=lanes, threads=threads)
    others, rounds = problem.instances * tiling.other_blocks, ceil_div(tiling.tiles, tiling.slots)
    capacity = gpu.sms * tiling.blocks_an_sm(gpu)
    counts = {min(rounds, max(1, waves * capacity // others)) for waves in ((1, 2) if tiling.is_weight else (1, 2**31))}
    for count in sorted(counts):
        if tiling.tiles < 2**30 and others * count <= MAX_GRID:
            yield replace(tiling, tile_blocks=count)


def cost_us(tiling: Tiling, gpu: Gpu) -> float:
    problem, resident = tiling.problem, tiling.blocks_an_sm(gpu)
    widening = problem.dtype[-2:] == "16"
    held, streamed = (pixels * width for pixels, width in zip(tiling.pixels, tiling.widths, strict=True))
    taps = tiling.chunk_taps * tiling.features
    turns = 1 if tiling.is_weight else tiling.chunks
    turn = tiling.products * tiling.features + streamed * (widening + 3 / tiling.pieces[1]) + 40 + 2 * taps * (turns > 1)
    instructions = turns * turn + held * (1 + 2 / tiling.pieces[0]) + 40
    rounds = ceil_div(tiling.tiles, tiling.slots * tiling.tile_blocks)
    block = rounds * instructions + taps * (8 if tiling.is_weight else 2) + 100
    blocks = problem.instances * tiling.other_blocks * tiling.tile_blocks
    cycles = max(
        ceil_div(blocks, gpu.sms) * block * tiling.threads / 128,
        ceil_div(blocks, gpu.sms * resident) * (block + rounds * turns * 1200),
    )
    return kernel_us(cycles, problem.least_bytes) + split_cost_us(problem, tiling.splits)


def build(tiling: Tiling, gpu: Gpu) -> Plan:
    problem, (held_piece, streamed_piece) = tiling.problem, tiling.pieces
    fields = ("slides", "vector", "chunks", "chunk_taps", "tiles", "lanes", "slots", "threads", "tile_blocks", "splits")
    config = {
        "pass": problem.kind,
        "In": CType[problem.dtype],
        "Sum": CType[sum_dtype(problem)],
        "Out": CType[stored_dtype(problem, tiling.splits)],
        "rank": len(problem.axes),
        "batch": problem.batch,
        "groups": problem.groups,
        "multiplier": problem.features,
        "result_elements": problem.elements(problem.kind.result),
        "held_piece": held_piece,
        "streamed_piece": streamed_piece,
        "lead": tiling.slides[-1].start % ceil_div(streamed_piece, tiling.widths[1]),
        "filter_piece": gcd(tiling.features, 16 // ITEMSIZE[problem.dtype]),
    } | {field: getattr(tiling, field) for field in fields}
    name = f"jaxconv_depthwise_{problem.kind}"
    source = kernel_source("depthwise/depthwise.cuh", "depthwise", name, config, tiling.blocks_an_sm(gpu))
    launch = Launch(name, source, tiling.other_blocks * tiling.tile_blocks, tiling.threads, tiling.shared_bytes)
    size = "x".join(str(count) for count in (*(each.held.count for each in tiling.slides), tiling.vector))
    chunks = f" chunks {tiling.chunks}" * (tiling.chunks > 1)
    return with_split_sum(Plan("depthwise", size + chunks, cost_us(tiling, gpu), (launch,)), problem, gpu, tiling.splits)
