"""Chooses a plan. The choice is a pure function of the problem and the GPU: nothing is timed."""

from collections.abc import Hashable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from itertools import product
from operator import itemgetter
from typing import Any

from jaxconv.epilogue import Varies
from jaxconv.gpu import OLDEST_CAPABILITY, Gpu
from jaxconv.kernels.cost import kernel_us
from jaxconv.kernels.depthwise import family as depthwise
from jaxconv.kernels.family import Family
from jaxconv.kernels.mma import family as mma
from jaxconv.kernels.simt import family as simt
from jaxconv.kernels.sweep import family as sweep
from jaxconv.kernels.thin import family as thin
from jaxconv.kernels.tma import halo, im2col
from jaxconv.kernels.toeplitz import family as toeplitz
from jaxconv.plan import MAX_BUFFERS, Plan, UnservedError, require
from jaxconv.problem import FLOATS, ITEMSIZE, MAX_EXTENT, Axis, Pass, Problem

FAMILIES: dict[str, Family[Any]] = {
    module.FAMILY.name: module.FAMILY for module in (im2col, halo, thin, depthwise, toeplitz, mma, simt)
}
_TOO_LARGE = "the epilogue does not fit in the GPU's shared memory"


def candidates(problem: Problem, gpu: Gpu) -> list[Plan]:
    """Every family's plans, cheapest first."""
    check_served(problem, gpu)
    plans: list[Plan] = []
    for view in views(problem).values():
        for family in _families(problem):
            with suppress(UnservedError):
                plans.extend(family.candidates(view, gpu))
    require(plans, _TOO_LARGE)
    return sorted(plans, key=lambda plan: plan.cost_us)


def built(problem: Problem, gpu: Gpu, family: str, tiling: Hashable, *, by_example: bool = False) -> Plan:
    """The plan with this tiling, whatever it costs. Raises UnservedError unless that is legal."""
    check_served(problem, gpu)
    view = views(problem).get(by_example)
    if view is None:
        raise UnservedError(f"by_example must be {str(not by_example).lower()} for this pass")
    return FAMILIES[family].plan(view, gpu, tiling)


def views(problem: Problem) -> dict[bool, Problem]:
    """The problems that the families get, by whether each example is an instance.

    That keeps every tile within one example, which sums per example need and which operands per example can gain from.
    """
    problem, epilogue = _with_windows_merged(problem), problem.finish
    must = problem.batch > 1 and any(sink.per_example for sink in epilogue.sinks)
    found = {} if must else {False: problem}
    gains = problem.kind.result != "w" and any(each.varies is Varies.EXAMPLE_CHANNEL for _, each in problem.further)
    if must or (gains and 1 < problem.batch <= MAX_EXTENT // problem.instances):
        found[True] = replace(problem, instances=problem.instances * problem.batch, batch=1, siblings=problem.batch)
    return found


@lru_cache(maxsize=1024)
def cheapest(problem: Problem, gpu: Gpu) -> Plan:
    """The first of the candidates. The others are only priced, as a step has hundreds of passes to plan."""
    check_served(problem, gpu)
    bests = []
    for view in views(problem).values():
        for family in _families(problem):
            with suppress(UnservedError):
                # Keeping no other layout alive spares Python's collector its sweeps.
                if layout := min(family.layouts(view, gpu), key=family.cost_us, default=None):
                    bests.append((family.cost_us(layout), partial(family.plan, view, gpu, family.tiling(layout))))
    require(bests, _TOO_LARGE)
    return min(bests, key=itemgetter(0))[1]()


@lru_cache(maxsize=1024)
def takes_at_most(problem: Problem, gpu: Gpu, time_us: float) -> bool:
    """Whether the cheapest plan does. Most answers need no layout or only a few, where `cheapest` prices hundreds."""
    check_served(problem, gpu)
    if time_us >= kernel_us(0, problem.least_bytes):
        for view, family in product(views(problem).values(), _families(problem)):
            with suppress(UnservedError):
                if any(family.cost_us(layout) <= time_us for layout in family.layouts(view, gpu)):
                    return True
    return False


def check_worthwhile(problem: Problem, gpu: Gpu) -> None:
    """Raises UnservedError where lax is known to be faster."""
    is_plain = problem.instances == problem.groups == 1 and len(problem.axes) <= 2
    is_wide = min(problem.channels, problem.features) >= 128 and all(axis.stride == 1 for axis in problem.axes)
    if 100 <= gpu.capability < 120 and is_plain and is_wide and problem.dtype != "float64":
        raise UnservedError(f"cuDNN runs wide dense layers on {gpu.architecture}'s newer tensor cores, and we do not")


def _families(problem: Problem) -> Iterable[Family[Any]]:
    families = [sweep.FAMILY] if problem.is_sweep else FAMILIES.values()
    return [each for each in families if each.takes_prologues or not problem.prologues]


def _with_windows_merged(problem: Problem) -> Problem:
    """Windows that tile the last axis are pixels of more channels. The tensors' bytes are the same."""
    *outer, last = problem.axes
    tiles = last.taps == last.stride and last.dilation == 1 and last.low == 0 and last.size == last.out * last.taps
    if problem.groups > 1 or not tiles or problem.prologue("x") or problem.channels * last.taps > MAX_EXTENT:
        return problem
    pixels = last.taps if problem.kind is Pass.BACKWARD_DATA else 1
    return replace(
        problem, channels=problem.channels * last.taps, axes=(*outer, Axis(last.out, 1)), merged_pixels=pixels
    )


def check_served(problem: Problem, gpu: Gpu) -> None:
    for dtype in (problem.dtype, problem.out_dtype):
        require(dtype in FLOATS, f"the kernels take {', '.join(FLOATS)}, not {dtype}")
    require(not problem.epilogue or problem.kind is not Pass.BACKWARD_WEIGHT, "the weight gradient takes no epilogue")
    for dtype in (*problem.finish.dtypes, *(operand.dtype for _, operand in problem.further)):
        require(dtype in ITEMSIZE, f"an epilogue takes {', '.join(ITEMSIZE)}, not {dtype}")
    count, most = len(problem.further) + len(problem.finish.sinks), MAX_BUFFERS - 3
    require(count <= most, f"an epilogue takes up to {most} operands and sinks, not {count}")
    for each in problem.prologues:
        is_operand = each.tensor in problem.kind.operands and each.record.sinks[0].dtype == problem.dtype
        require(is_operand, f"a prologue must give an operand of the pass, in {problem.dtype}")
    if len(problem.axes) > 3:
        raise UnservedError(f"the kernels take up to 3 spatial axes, not {len(problem.axes)}")
    sizes = (problem.instances, *problem.shape("x"), *problem.shape("w"), *problem.shape("y"))
    if not all(isinstance(size, int) for size in sizes):
        raise UnservedError("the kernels need constant sizes, not symbolic ones")
    examples = problem.batch * (problem.instances if any(sink.per_example for sink in problem.finish.sinks) else 1)
    counts = (problem.instances, examples, problem.groups * max(problem.channels, problem.features))
    if max(counts) > MAX_EXTENT:
        raise UnservedError(f"the kernels take up to 2**30 instances, examples and channels, but vmap makes {counts}")
    if gpu.capability < OLDEST_CAPABILITY:
        raise UnservedError(f"the kernels need sm_{OLDEST_CAPABILITY} or newer, not {gpu.architecture}")
