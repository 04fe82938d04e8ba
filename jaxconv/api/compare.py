"""Runs a function with and without jaxconv, and compares the times and the results."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Var
from tqdm import tqdm

from jaxconv.api import options
from jaxconv.api.accelerate import accelerate
from jaxconv.api.tracing import Flat, is_users
from jaxconv.comparison.agreement import Difference, differences
from jaxconv.comparison.loop import Leaf, Loop, feedback
from jaxconv.comparison.profile import profiled
from jaxconv.comparison.report import Comparison, Side
from jaxconv.comparison.widening import run_widened
from jaxconv.runtime import device

ROUNDS, ROUND_S = 3, 0.3


def compare(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Comparison:
    """Runs `fn(*args, **kwargs)` under jit, once on lax and once under `accelerate`. Print what it returns.

    It takes its arguments as `explain` does, and fills a `jax.ShapeDtypeStruct` with random values. If `fn` is jitted
    and donates its state, each step gets the state from the one before. Your arrays and modules stay as they are.

    `fn` runs many times, and so do its side effects. It uses JAX's profiler, so no other trace may be running.
    """
    flat = Flat(fn, args, kwargs)
    device.needed_gpu("compare", options.current().target)
    if not options.current().enabled:
        raise ValueError("compare needs the option enabled to be True and JAXCONV_DISABLE unset, but jaxconv is off")
    with tqdm(total=5, desc="jaxconv.compare", bar_format="{desc} {bar:10} {elapsed}", leave=False) as progress:

        def begin(stage: str) -> None:
            progress.update(stage != "compiling for lax")
            progress.set_description_str(f"jaxconv.compare: {stage}")

        pair, loops, first_calls_s = Pair(flat), [], []
        for is_ours, name in enumerate(("lax", "jaxconv")):
            begin(f"compiling for {name}")
            loops.append(pair.loop(is_ours=bool(is_ours)))
            first_calls_s.append(first_call_s(loops[-1]))
        begin("timing")
        steps_ms = in_turn([partial(each.step_ms, each.calls_in(ROUND_S)) for each in loops])
        begin("profiling")
        profiles = [profiled(each, is_users) for each in loops]
        begin("checking the results")
        found = pair.differences(*loops)
    sides = (
        Side(step_ms, profile.busy_ms, first_s, loop.peak_bytes)
        for step_ms, profile, first_s, loop in zip(steps_ms, profiles, first_calls_s, loops, strict=True)
    )
    return Comparison(next(sides), next(sides), profiles[1].kernels_ms, profiles[1].xla_kernels, found)


class Pair:
    """Makes the loops of one function, with and without jaxconv."""

    def __init__(self, flat: Flat) -> None:
        random = np.random.default_rng(0)
        self.flat, self.arrays = flat, [_on_device(each, random) for each in flat.arrays]
        with options.changed(enabled=False):
            self.plain = jax.make_jaxpr(flat.function())(*self.arrays)
        self.names = ["".join(map(str, path)) for path in flat.result_paths]
        donated, inputs = _donated(self.plain.jaxpr), self.plain.jaxpr.invars
        groups = [[index for index in each if inputs[index] in donated] for each in flat.arguments]
        leaves = (
            [Leaf(each.shape, each.dtype, str(path[-1])) for each, path in zip(*side, strict=True)]
            for side in ((self.arrays, flat.paths), (self.plain.out_avals, flat.result_paths))
        )
        self.fed = feedback([*filter(None, groups)], next(leaves), next(leaves))

    def loop(self, *, is_ours: bool) -> Loop:
        with options.options(enabled=is_ours):
            return Loop(accelerate(self.flat.function()), self.arrays, self.fed)

    @cached_property
    def widened(self) -> list[jax.Array]:
        """It runs once, so XLA need not look for its best kernels."""
        with options.changed(enabled=False):
            function = partial(run_widened, self.plain)
            return jax.jit(function, compiler_options={"xla_gpu_autotune_level": 0})(*self.arrays)

    def differences(self, on_lax: Loop, ours: Loop) -> tuple[Difference, ...]:
        return differences(self.names, ours.once(), self.arrays, on_lax.once, lambda: self.widened)


def first_call_s(loop: Loop) -> float:
    start = time.perf_counter()
    loop.once()
    return loop.compile_s + time.perf_counter() - start


def in_turn(timers: Sequence[Callable[[], float]]) -> list[float]:
    """The median of each. They take turns, so that they meet the same clock rates."""
    rounds = [[each() for each in timers] for _ in range(ROUNDS)]
    return [*map(statistics.median, zip(*rounds, strict=True))]


def _donated(jaxpr: Any) -> set[Var]:
    """What the jitted functions among its equations would donate, if they were not called under another jit."""
    pairs = (zip(each.invars, each.params.get("donated_invars", ()), strict=False) for each in jaxpr.eqns)
    return {atom for own in pairs for atom, is_donated in own if is_donated and isinstance(atom, Var)}


def _on_device(array: Any, random: np.random.Generator) -> jax.Array:
    """Random values suit any model if they are small, and positive in vectors, which may be variances."""
    if not isinstance(array, jax.ShapeDtypeStruct):
        return array if isinstance(array, jax.Array) else jax.device_put(array)
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        return jax.random.split(jax.random.key(0, dtype=array.dtype), array.shape)
    values = np.zeros(array.shape, np.float32)
    if jnp.issubdtype(array.dtype, jnp.inexact):
        values = np.resize(random.standard_normal(min(array.size, 999_983), np.float32), array.shape)
        values = values / 16 if array.ndim > 1 else 1 + abs(values) / 8
    return jax.device_put(np.asarray(values).astype(array.dtype), array.sharding)
