"""The layouts of a sweep, their cost and its plans."""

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
from jaxconv.kernels.geometry import ceil_div, round_up
from jaxconv.kernels.limits import check_job, ways_by_example
from jaxconv.kernels.second_launch import second_launch_us, with_merge
from jaxconv.kernels.source import Config, CType, launch_of
from jaxconv.plan import Buffer, Plan, require
from jaxconv.problem import FLOATS, ITEMSIZE
from jaxconv.sweep import Sweep

_THREADS, _RESIDENT = 256, 2  # That leaves each thread 128 registers.
_MOST_KEPT = 56  # Registers for what a thread keeps for its channels.
_LOADING_BYTES = 96  # Of one thread at a time. Together they cover the latency of memory.
_FEWEST_ROWS = 8  # Of one thread, for which it loads its channels' operands.
_WAVES = 4  # With reductions each block leaves partial results, so there are only enough to keep the GPU full.
_ACCESS = 6  # Instructions, for a load or a store with its address.


@dataclass(frozen=True, kw_only=True)
class Layout:
    """A thread takes `vector` channels of `depth` pixels, in each of `rounds`."""

    sweep: Sweep
    gpu: Gpu
    vector: int
    depth: int
    rounds: int

    @property
    def row_vectors(self) -> int:
        return self.sweep.channels // self.vector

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
        return ceil_div(self.sweep.pixels, self.rounds * self.depth * self.slots)

    @property
    def shared_bytes(self) -> int:
        return reduction_shared_bytes(self.sweep, 1, self.threads)


@dataclass(frozen=True, kw_only=True)
class SweepConfig(Config):
    epilogue: EpilogueConfig
    In: CType
    stores: bool
    vector: int
    row_vectors: int
    lanes: int
    slots: int
    depth: int
    rounds: int
    threads: int
    shared_bytes: int


def sweep_us(sweep: Sweep, gpu: Gpu) -> float:
    return _cost_us(_layouts(sweep, gpu)[0])


def sweep_plan(sweep: Sweep, gpu: Gpu, index: int = 0) -> Plan:
    """The cheapest. Tests also ask for the next, and get the last if there is none."""
    return _built(_layouts(sweep, gpu)[: index + 1][-1])


def _layouts(sweep: Sweep, gpu: Gpu) -> list[Layout]:
    """Raises UnservedError if there is none."""
    require(sweep.dtype in FLOATS, f"a sweep reads {', '.join(FLOATS)}, not {sweep.dtype}")
    check_job(sweep, gpu)
    apart = replace(sweep, instances=sweep.instances * sweep.batch, result_shape=(1, *sweep.result_shape[1:]))
    views = (replace(apart, siblings=sweep.batch) if each else sweep for each in ways_by_example(sweep))
    return sorted((_layout(each, gpu) for each in views), key=_cost_us)


def _layout(sweep: Sweep, gpu: Gpu) -> Layout:
    epilogue, words = sweep.finish, ITEMSIZE[sweep.sum_dtype] // 4
    loaded = [ITEMSIZE[sweep.dtype], *(ITEMSIZE[each.dtype] for each in epilogue.varying(Varies.ALL))]
    kept = len(epilogue.varying(Varies.CHANNEL, Varies.EXAMPLE_CHANNEL)) + len(epilogue.reductions)
    vector = gcd(sweep.channels, 16 // max(2, min(loaded)), 8 // words)
    while vector > 1 and vector * words * (kept + moments_count(epilogue)) > _MOST_KEPT:
        vector //= 2
    depth = max(1, min(_LOADING_BYTES // (vector * sum(loaded)), 32 // vector, _FEWEST_ROWS))
    layout = Layout(sweep=sweep, gpu=gpu, vector=vector, depth=depth, rounds=1)
    blocks = sweep.instances * layout.across * layout.down
    rounds = max(ceil_div(_FEWEST_ROWS, depth), bool(epilogue.reductions) * blocks // (_WAVES * _RESIDENT * gpu.sms))
    return replace(layout, rounds=ceil_div(layout.down, ceil_div(layout.down, rounds)))


def _cost_us(layout: Layout) -> float:
    sweep = layout.sweep
    each = 2 + instructions(sweep) + _ACCESS * (1 + len(sweep.finish.full_dtypes)) / layout.vector
    values = layout.across * layout.down * layout.threads * layout.rounds * layout.depth * layout.vector
    cycles = sweep.instances * values * each / (128 * layout.gpu.sms)
    return kernel_us(cycles, sweep.least_bytes) + second_launch_us(sweep, 1, layout.down)


def _built(layout: Layout) -> Plan:
    sweep = layout.sweep
    epilogue, stores = epilogue_config(sweep, partials=layout.down), bool(sweep.finish.stores)
    config = SweepConfig.of(layout, epilogue=epilogue, In=CType[sweep.dtype], stores=stores)
    full = (operand_buffer(i) for i, each in enumerate(sweep.finish.operands) if each.varies is Varies.ALL)
    launch = launch_of("sweep/sweep", "sweep", config, layout.across * layout.down, _RESIDENT)
    plan = with_merge([replace(launch, in_place=(Buffer.FIRST.value, *full))], sweep, layout.gpu, 1, layout.down)
    tile = f"{layout.rounds}x{layout.depth}x{layout.slots} pixels, vectors of {layout.vector}"
    return replace(plan, family="sweep", tile=tile + " by example" * (sweep.siblings > 1), cost_us=_cost_us(layout))
