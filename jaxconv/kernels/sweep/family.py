"""The tilings of a sweep, their cost and its plans."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import gcd

from jaxconv.epilogue import Varies
from jaxconv.gpu import Gpu
from jaxconv.kernels.cost import kernel_us
from jaxconv.kernels.epilogue import (
    EpilogueConfig,
    epilogue_config,
    instructions,
    moments_count,
    operand_buffer,
    reduction_shared_bytes,
)
from jaxconv.kernels.family import Family
from jaxconv.kernels.geometry import ceil_div, round_up
from jaxconv.kernels.second_launch import completed, second_launch_us
from jaxconv.kernels.source import Config, CType, launch_of
from jaxconv.plan import Buffer, Plan, require
from jaxconv.problem import ITEMSIZE, Problem

_THREADS, _RESIDENT = 256, 2  # That leaves each thread 128 registers.
_MOST_KEPT = 56  # Registers for what a thread keeps for its channels.
_LOADING_BYTES = 96  # Of one thread at a time. Together they cover the latency of memory.
_FEWEST_ROWS = 8  # Of one thread, for which it loads its channels' operands.
_WAVES = 4  # With reductions each block leaves partial results, so there are only enough to keep the GPU full.
_ACCESS = 6  # Instructions, for a load or a store with its address.


@dataclass(frozen=True, kw_only=True)
class Tiling:
    """A thread takes `vector` channels of `depth` pixels, in each of `rounds`."""

    vector: int
    depth: int
    rounds: int


@dataclass(frozen=True, kw_only=True)
class Layout(Tiling):
    problem: Problem
    gpu: Gpu

    @property
    def row_vectors(self) -> int:
        return self.problem.groups // self.vector

    @property
    def across(self) -> int:
        return ceil_div(self.row_vectors, _THREADS)

    @property
    def lanes(self) -> int:
        return ceil_div(self.row_vectors, self.across)

    @property
    def slots(self) -> int:
        return _THREADS // self.lanes

    @property
    def threads(self) -> int:
        return round_up(self.lanes * self.slots, 32)

    @property
    def down(self) -> int:
        return ceil_div(self.problem.elements("x") // self.problem.groups, self.rounds * self.depth * self.slots)

    @property
    def shared_bytes(self) -> int:
        return reduction_shared_bytes(self.problem, 1, self.threads)


@dataclass(frozen=True, kw_only=True)
class SweepConfig(Config):
    epilogue: EpilogueConfig
    In: CType
    vector: int
    row_vectors: int
    lanes: int
    slots: int
    depth: int
    rounds: int
    threads: int
    shared_bytes: int


def layouts(problem: Problem, gpu: Gpu) -> Iterator[Layout]:
    epilogue, words = problem.finish, ITEMSIZE[problem.sum_dtype] // 4
    loaded = [ITEMSIZE[problem.dtype], *(ITEMSIZE[each.dtype] for each in epilogue.varying(Varies.ALL))]
    kept = len(epilogue.varying(Varies.CHANNEL, Varies.EXAMPLE_CHANNEL)) + len(epilogue.reductions)
    vector = gcd(problem.groups, 16 // max(2, min(loaded)), 8 // words)
    while vector > 1 and vector * words * (kept + moments_count(epilogue)) > _MOST_KEPT:
        vector //= 2
    depth = max(1, min(_LOADING_BYTES // (vector * sum(loaded)), 32 // vector, _FEWEST_ROWS))
    layout = Layout(problem=problem, gpu=gpu, vector=vector, depth=depth, rounds=1)
    blocks = problem.instances * layout.across * layout.down
    rounds = max(ceil_div(_FEWEST_ROWS, depth), bool(epilogue.reductions) * blocks // (_WAVES * _RESIDENT * gpu.sms))
    yield replace(layout, rounds=ceil_div(layout.down, ceil_div(layout.down, rounds)))


def lay_out(problem: Problem, gpu: Gpu, tiling: Tiling) -> Layout:
    require(tiling.vector in (1, 2, 4, 8) and problem.groups % tiling.vector == 0, "vector must divide the channels")
    require(1 <= tiling.depth <= _FEWEST_ROWS and 1 <= tiling.rounds < 2**19, "depth or rounds is out of range")
    return Layout(problem=problem, gpu=gpu, **vars(tiling))


def cost_us(layout: Layout) -> float:
    problem = layout.problem
    each = 2 + instructions(problem) + _ACCESS * (1 + len(problem.finish.full_dtypes)) / layout.vector
    values = layout.across * layout.down * layout.threads * layout.rounds * layout.depth * layout.vector
    cycles = problem.instances * values * each / (128 * layout.gpu.sms)
    return kernel_us(cycles, problem.least_bytes) + second_launch_us(problem, 1, layout.down)


def build(layout: Layout) -> Plan:
    problem = layout.problem
    config = SweepConfig.of(layout, epilogue=epilogue_config(problem, partials=layout.down), In=CType[problem.dtype])
    full = (operand_buffer(i) for i, each in enumerate(problem.finish.operands) if each.varies is Varies.ALL)
    launch = launch_of("sweep/sweep", "sweep", config, layout.across * layout.down, _RESIDENT)
    launch = replace(launch, in_place=(Buffer.FIRST.value, *full))
    return completed(launch, problem, layout.gpu, 1, layout.down)


FAMILY = Family(
    name="sweep",
    tiling_type=Tiling,
    layouts=layouts,
    lay_out=lay_out,
    cost_us=cost_us,
    describe=lambda layout: f"{layout.rounds}x{layout.depth}x{layout.slots} pixels, vectors of {layout.vector}",
    build=build,
    kind=lambda layout: layout.vector,
)
