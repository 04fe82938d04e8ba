"""Depthwise layers whose 2-D filters are too large for FMAs. Each row of the filter becomes a banded matrix."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from jaxconv.gpu import Gpu
from jaxconv.kernels.cost import kernel_us, waves_cycles
from jaxconv.kernels.epilogue import epilogue_config
from jaxconv.kernels.family import Family
from jaxconv.kernels.geometry import Gemm, ceil_div, even_extents, round_up
from jaxconv.kernels.second_launch import completed, second_launch_us
from jaxconv.kernels.source import kernel_source
from jaxconv.plan import MAX_GRID, Launch, Plan, UnservedError
from jaxconv.problem import ITEMSIZE, Problem

_THREADS = 256

# Cycles on an H100.
_MMA = 1.6
_PLANE_PIXEL = 0.6
_GLOBAL_PIXEL = 1.5
_TILE = 4000


class Tiling(NamedTuple):
    """toeplitz.cuh describes the patch, the kernel and the result."""

    gemm: Gemm
    tile_rows: int
    tile_columns: int

    @property
    def shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Of the kernel, and of the result."""
        taps, tile = tuple(walk.taps for walk in self.gemm.walks), (self.tile_rows, self.tile_columns)
        return (tile, taps) if self.gemm.is_weight else (taps, tile)

    @property
    def down(self) -> int:
        return ceil_div(self.shapes[1][0], 16)

    @property
    def across(self) -> int:
        return ceil_div(self.shapes[1][1], 8)

    @property
    def kernel_rows(self) -> int:
        return self.shapes[0][0]

    @property
    def kernel_pitch(self) -> int:
        return 8 + round_up(self.shapes[0][1] + 7, 8)

    @property
    def patch_rows(self) -> int:
        return 16 * self.down + self.kernel_rows - 1

    @property
    def patch_pitch(self) -> int:
        """An odd number of eights keeps ldmatrix free of bank conflicts."""
        return round_up(8 * self.across + self.kernel_pitch - 16, 16) + 8

    @property
    def shared_bytes(self) -> int:
        return 16 * (self.patch_rows * self.patch_pitch + self.kernel_rows * self.kernel_pitch)

    @property
    def tiles(self) -> int:
        rows, columns = (walk.target for walk in self.gemm.walks)
        return self.gemm.problem.batch * ceil_div(rows, self.tile_rows) * ceil_div(columns, self.tile_columns)

    def blocks_an_sm(self, gpu: Gpu) -> int:
        return gpu.resident_blocks(_THREADS, 4 * self.down * self.across + 88, self.shared_bytes)

    def tile_blocks(self, gpu: Gpu) -> int:
        others = self.gemm.problem.instances * self.gemm.problem.groups // 8
        return min(self.tiles, max(1, gpu.sms * self.blocks_an_sm(gpu) // others))


def tilings(problem: Problem, gpu: Gpu) -> Iterator[Tiling]:
    gpu.check_mma(problem)
    axes = problem.axes
    if (problem.channels, problem.features, problem.groups % 8) != (1, 1, 0):
        raise UnservedError("it takes depthwise layers whose channels come in eights")
    if len(axes) != 2 or not 9 <= axes[1].taps <= 64 or any(axis.stride * axis.dilation > 1 for axis in axes):
        raise UnservedError("it takes 2-D filters of 9 to 64 columns, with no stride or dilation")
    if ITEMSIZE[problem.dtype] > 2 or problem.out_dtype != problem.dtype:
        raise UnservedError("its operands and its result must have one 16-bit type")
    pixels = problem.batch * max(axes[0].size * axes[1].size, axes[0].out * axes[1].out)
    if max(pixels, problem.instances * problem.groups) > MAX_GRID:
        raise UnservedError("its pixels and its blocks are counted in 32 bits")
    gemm = Gemm.of(problem)
    rows, columns = (walk.target for walk in gemm.walks)
    for shape in product(even_extents(rows, (16, 32, 64)), even_extents(columns, (16, 32, 64), 8)):
        tiling = Tiling(gemm, *shape)
        if tiling.down * tiling.across <= 32 and tiling.shared_bytes <= gpu.shared_bytes:
            yield tiling


def cost_us(tiling: Tiling, gpu: Gpu) -> float:
    problem, blocks = tiling.gemm.problem, tiling.tile_blocks(gpu)
    products = 8 * tiling.kernel_rows * tiling.down * tiling.across * tiling.kernel_pitch / 16
    moved = tiling.shared_bytes / 16 * _PLANE_PIXEL + 2 * tiling.tile_rows * tiling.tile_columns * _GLOBAL_PIXEL
    rounds = ceil_div(tiling.tiles, blocks)
    busy, waits = rounds * (products * _MMA + moved), rounds * _TILE
    all_blocks = problem.instances * problem.groups // 8 * blocks
    cycles = waves_cycles(gpu, all_blocks, tiling.blocks_an_sm(gpu), busy, busy / 2 + waits)
    return kernel_us(cycles, 2 * problem.least_bytes) + second_launch_us(
        problem, blocks if tiling.gemm.is_weight else 1, blocks
    )


def build(tiling: Tiling, gpu: Gpu) -> Plan:
    gemm, problem, blocks = tiling.gemm, tiling.gemm.problem, tiling.tile_blocks(gpu)
    splits = blocks if gemm.is_weight else 1
    config = gemm.config() | {name: getattr(tiling, name) for name in _MEMBERS}
    config |= {name: tuple(getattr(walk, name) for walk in gemm.walks) for name in ("source", "target", "taps")}
    config |= epilogue_config(problem, splits, blocks) | {
        "start": tuple(walk.span[0] for walk in gemm.walks),
        "tile_blocks": blocks,
        "threads": _THREADS,
    }
    name = f"jaxconv_toeplitz_{problem.kind}"
    source = kernel_source("toeplitz/toeplitz.cuh", "toeplitz", name, config, tiling.blocks_an_sm(gpu))
    launch = Launch(name, source, problem.groups // 8 * blocks, _THREADS, tiling.shared_bytes)
    return completed("toeplitz", f"{tiling.tile_rows}x{tiling.tile_columns}x8", launch, problem, gpu, splits, blocks)


_MEMBERS = (
    *("tile_rows", "tile_columns", "tiles", "down", "across"),
    *("kernel_rows", "kernel_pitch", "patch_rows", "patch_pitch", "shared_bytes"),
)

FAMILY = Family(tilings, cost_us, build, kind=lambda tiling: tiling)
