"""Times calls on the device's own clock."""

import bisect
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp

_LABEL = "timed call "
# Quiet time around a call, which is far more than the skew between the host's clock and the device's.
_MARGIN_S = 2e-4


class Event(NamedTuple):
    start_ns: float
    end_ns: float
    name: str


def normal_operands(sets: Sequence[Sequence[jax.ShapeDtypeStruct]]) -> Iterator[list[jax.Array]]:
    """Each set in turn. On normal values tensor cores draw more power, and run slower, than on integers.

    All compiling is done before this returns, and so before a trace starts. Nothing takes memory until then.
    """
    size = max(like.size for each in sets for like in each)
    draw = jax.jit(lambda seed: jax.random.normal(jax.random.key(seed, impl="rbg"), (size,), jnp.float32))
    drawn, like = draw.lower(0).compile(), draw.eval_shape(0)
    with ThreadPoolExecutor() as threads:
        makers = list(threads.map(lambda each: jax.jit(partial(_cut, each)).lower(like).compile(), sets))
    return (jax.block_until_ready(make(pool)) for pool in map(drawn, [0]) for make in makers)


def _cut(shapes: Sequence[jax.ShapeDtypeStruct], pool: jax.Array) -> list[jax.Array]:
    return [pool[: like.size].reshape(like.shape).astype(like.dtype) for like in shapes]


def device_times_us(batches: Iterable[Sequence[Callable[[], object]]], repeats: int) -> list[float]:
    """The median time of every call. The calls of a batch take turns, so that they meet the same conditions.

    A call's time is the union of its kernels, copies and memsets in a profiler trace. Their sum would count twice what
    runs on several streams at once.
    """

    def run() -> None:
        count = 0
        for batch in batches:
            for _ in range(repeats):
                for index, call in enumerate(batch, count):
                    with jax.profiler.TraceAnnotation(f"{_LABEL}{index}"):
                        time.sleep(_MARGIN_S)
                        jax.block_until_ready(call())
                        time.sleep(_MARGIN_S)
            count += len(batch)

    (calls, work), times = _traced(run), defaultdict(list)
    for call in calls:
        within = work[bisect.bisect(work, (call.start_ns,)) : bisect.bisect(work, (call.end_ns,))]
        if not within:
            raise RuntimeError(f"the profiler saw no device work in {call.name}")
        times[int(call.name.removeprefix(_LABEL))].append(union_length(each[:2] for each in within) / 1e3)
    return [statistics.median(times[index]) for index in range(len(times))]


def device_work(run: Callable[[], None]) -> list[Event]:
    """The kernels, copies and memsets of a function that waits for them."""
    return _traced(run)[1]


def _traced(run: Callable[[], None]) -> tuple[list[Event], list[Event]]:
    """The timed calls, and the first device's work in order."""
    profile = jax.profiler.ProfileOptions()
    profile.python_tracer_level, profile.host_tracer_level, profile.enable_hlo_proto = 0, 1, False
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=profile):
            run()
        (path,) = Path(folder).rglob("*.xplane.pb")
        calls, work = list[Event](), list[Event]()
        for plane in jax.profiler.ProfileData.from_file(str(path)).planes:
            is_device = plane.name.startswith("/device:")
            lines = (line for line in plane.lines if not is_device or line.name.startswith("Stream"))
            events = [Event(each.start_ns, each.end_ns, each.name) for line in lines for each in line.events]
            if is_device:
                work = work or sorted(events)
            else:
                calls += [each for each in events if each.name.startswith(_LABEL)]
    return calls, work


def union_length(intervals: Iterable[tuple[float, float]]) -> float:
    total, reached = 0.0, float("-inf")
    for start, end in sorted(intervals):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total
