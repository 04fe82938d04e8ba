"""The family that serves every float problem: an implicit GEMM on FMAs."""

from collections.abc import Iterator
from math import gcd, prod
from typing import NamedTuple

from jaxconv.gpu import BYTES_PER_US, CYCLES_PER_US, Gpu
from jaxconv.kernels.geometry import Gemm, ceil_div, round_up
from jaxconv.kernels.source import CType, kernel_source
from jaxconv.kernels.split_sum import split_cost_us, split_counts, stored_dtype, sum_dtype, with_split_sum
from jaxconv.plan import Launch, Plan
from jaxconv.problem import ITEMSIZE, Pass, Problem

SHORTLIST = 2
_LAUNCH_US = 3.0


class Tile(NamedTuple):
    rows: int
    columns: int
    thread_rows: int
    thread_columns: int

    @property
    def threads(self) -> int:
        return self.rows * self.columns // (self.thread_rows * self.thread_columns)


_TILES = (
    Tile(128, 128, 8, 8),
    Tile(128, 64, 8, 4),
    Tile(64, 64, 4, 4),
    Tile(128, 32, 4, 4),
    Tile(32, 32, 4, 2),
    Tile(128, 16, 4, 4),
    Tile(128, 4, 1, 4),
    Tile(32, 4, 1, 4),
    Tile(128, 1, 1, 1),
    Tile(32, 1, 1, 1),
)


def candidates(problem: Problem, gpu: Gpu) -> Iterator[Plan]:
    gemm = Gemm.of(problem)
    # 64 sums of 8 bytes would leave no registers for the operands.
    tiles = [tile for tile in _TILES if tile.thread_rows * tile.thread_columns * ITEMSIZE[sum_dtype(problem)] <= 256]
    priced = [min((_cost_us(gemm, gpu, tile, n), tile, n) for n in _split_counts(gemm, gpu, tile)) for tile in tiles]
    for cost_us, tile, splits in sorted(priced)[:SHORTLIST]:
        plan = Plan("simt", f"{tile.rows}x{tile.columns}x{_depth(gemm, tile)}", cost_us, (_launch(gemm, tile, splits),))
        yield with_split_sum(plan, problem, gpu, splits)


def _vector(gemm: Gemm, channels: int, extent: int) -> int:
    return gcd(channels, extent, 16 // ITEMSIZE[gemm.problem.dtype])


def _depth(gemm: Gemm, tile: Tile) -> int:
    """Each gathered vector holds its coordinates in registers, so narrow vectors get a shallower tile."""
    vectors = tile.rows * 16 // (tile.threads * _vector(gemm, gemm.source_channels, 16))
    return 16 if vectors <= 4 and tile.thread_rows * tile.thread_columns < 64 and gemm.depth > 8 else 8


def _tile_count(gemm: Gemm, tile: Tile) -> int:
    return gemm.problem.groups * gemm.phases * ceil_div(gemm.rows, tile.rows) * ceil_div(gemm.columns, tile.columns)


def _slots(gpu: Gpu, tile: Tile) -> int:
    return gpu.sms * 512 // tile.threads


def _split_counts(gemm: Gemm, gpu: Gpu, tile: Tile) -> list[int]:
    tiles = gemm.problem.instances * _tile_count(gemm, tile)
    return split_counts(tiles, ceil_div(gemm.depth, _depth(gemm, tile)), _slots(gpu, tile))


def _cost_us(gemm: Gemm, gpu: Gpu, tile: Tile, splits: int) -> float:
    """Counts instructions. An SM issues 128 a cycle, and a step cannot be shorter than a trip to memory."""
    problem, depth = gemm.problem, _depth(gemm, tile)
    products = tile.rows * tile.columns * depth * ITEMSIZE[sum_dtype(problem)] // 4
    reads = 4 * tile.threads * depth * (ceil_div(tile.thread_rows, 4) + ceil_div(tile.thread_columns, 4))
    gathered = tile.rows / _vector(gemm, gemm.source_channels, depth) + tile.columns / _vector(gemm, gemm.columns, 8)
    step = (products + reads + 40 * depth * gathered) / 128
    steps = ceil_div(ceil_div(gemm.depth, depth), splits) + 2
    blocks = problem.instances * _tile_count(gemm, tile) * splits
    cycles = steps * max(ceil_div(blocks, gpu.sms) * step, ceil_div(blocks, _slots(gpu, tile)) * 600)
    return _LAUNCH_US + max(cycles / CYCLES_PER_US, problem.least_bytes / BYTES_PER_US) + split_cost_us(problem, splits)


def _index_type(gemm: Gemm) -> CType:
    """32 bits if they hold every offset in one instance, those of the padding and of the tiles' tails too."""
    problem = gemm.problem
    padded = prod(axis.size + abs(axis.low) + abs(axis.high) + axis.reach + axis.stride for axis in problem.axes)
    pixels = (problem.batch + 1 + ceil_div(128 * problem.batch, gemm.positions)) * padded
    widest = problem.groups * max(problem.channels, problem.features)
    return CType.int32 if max(pixels * widest, 2 * problem.elements("w") + 256 * widest) < 2**31 else CType.int64


def _launch(gemm: Gemm, tile: Tile, splits: int) -> Launch:
    problem, depth = gemm.problem, _depth(gemm, tile)
    first, second = problem.kind.operands
    itemsize = ITEMSIZE[sum_dtype(problem)]
    shared_bytes = 2 * sum(round_up(depth * (breadth + 4) * itemsize, 16) for breadth in (tile.rows, tile.columns))
    blocks = _tile_count(gemm, tile) * splits
    backward = problem.kind is Pass.BACKWARD_DATA
    config = gemm.config() | {
        "Sum": CType[sum_dtype(problem)],
        "Out": CType[stored_dtype(problem, splits)],
        "Index": _index_type(gemm),
        "rows": gemm.rows,
        "first_elements": problem.elements(first),
        "second_elements": problem.elements(second),
        "tile_rows": tile.rows,
        "tile_columns": tile.columns,
        "tile_depth": depth,
        "thread_rows": tile.thread_rows,
        "thread_columns": tile.thread_columns,
        "first_vector": _vector(gemm, gemm.source_channels, tile.rows if gemm.is_weight else depth),
        "second_vector": _vector(gemm, gemm.source_channels, depth)
        if backward
        else _vector(gemm, gemm.columns, tile.columns),
        "result_vector": gcd(gemm.columns, tile.thread_columns, 4),
        "splits": splits,
        "blocks": blocks,
        "threads": tile.threads,
        "shared_bytes": shared_bytes,
    }
    name = f"jaxconv_simt_{problem.kind}"
    return Launch(name, kernel_source("simt/simt.cuh", "simt", name, config), blocks, tile.threads, shared_bytes)
