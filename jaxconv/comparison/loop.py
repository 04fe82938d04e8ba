"""Calls a compiled step again and again, as a training loop does."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

import jax


class Leaf(NamedTuple):
    """An input or a result. `key` is the last of its path in its tree."""

    shape: tuple[int, ...]
    dtype: Any
    key: str


def feedback(donated: Sequence[Sequence[int]], inputs: Sequence[Leaf], results: Sequence[Leaf]) -> dict[int, int]:
    """For each donated input, the result that takes its place in the next call. `donated` has those of each argument.

    A step returns its state as it got it, so an argument goes to a run of like results if there is one. Otherwise each
    array goes to the first result of its type. One that none fits is left out, as JAX could not reuse its memory.
    """
    found: dict[int, int] = {}
    wholes = sorted(donated, key=len, reverse=True)
    for groups, fields in ((wholes, 3), (wholes, 2), ([[index] for each in donated for index in each], 2)):
        free: list[Any] = [each[:fields] for each in results]
        for place in found.values():
            free[place] = None
        for group in (each for each in groups if each[0] not in found):
            wanted = [inputs[index][:fields] for index in group]
            starts = (at for at, each in enumerate(free) if each == wanted[0] and free[at : at + len(group)] == wanted)
            if (start := next(starts, None)) is not None:
                found.update(zip(group, count(start)))
                free[start : start + len(group)] = [None] * len(group)
    return found


class Loop:
    """`function` takes the arrays one by one, and returns a list. The inputs that are `fed` back are donated.

    Each run starts from copies of those, so the arrays that it was given stay whole.
    """

    def __init__(self, function: Callable[..., Any], arrays: Sequence[jax.Array], fed: Mapping[int, int]) -> None:
        self.arrays, self.fed, start = arrays, fed, time.perf_counter()
        self.compiled = jax.jit(function, donate_argnums=tuple(fed)).lower(*arrays).compile()
        self.compile_s = time.perf_counter() - start

    @property
    def peak_bytes(self) -> int:
        return peak_bytes(self.compiled)

    def once(self, arrays: Sequence[jax.Array] | None = None) -> list[jax.Array]:
        return jax.block_until_ready(self.compiled(*self._copies(arrays or self.arrays)))

    def calls_in(self, seconds: float) -> int:
        """It also warms up: XLA records its CUDA graphs in the second call, and again as buffers move."""
        self.step_ms(4)
        return max(3, round(1e3 * seconds / self.step_ms(3)))

    def runner(self, calls: int) -> Callable[[], None]:
        """A function that makes so many calls in a row, once, and waits for the last."""
        arrays = self._copies(self.arrays)

        def run() -> None:
            for _ in range(calls):
                results = self._step(arrays)
            jax.block_until_ready(results)

        return run

    def step_ms(self, calls: int) -> float:
        run, start = self.runner(calls), time.perf_counter()
        run()
        return 1e3 * (time.perf_counter() - start) / calls

    def waiting_ms(self, calls: int, fresh: Sequence[int] = ()) -> float:
        """For a caller that waits for each step, and holds its results until the next are there.

        The inputs that are `fresh` come in new buffers each time, as from a data loader.
        """
        arrays, times = self._copies(self.arrays), []
        for _ in range(calls):
            for index in fresh:
                arrays[index] = jax.block_until_ready(jax.device_put(self.arrays[index], may_alias=False))
            start = time.perf_counter()
            _results = jax.block_until_ready(self._step(arrays))
            times.append(time.perf_counter() - start)
        return 1e3 * statistics.mean(times)

    def _step(self, arrays: list[jax.Array]) -> list[jax.Array]:
        results = self.compiled(*arrays)
        for index, place in self.fed.items():
            arrays[index] = results[place]
        return results

    def _copies(self, arrays: Sequence[jax.Array]) -> list[jax.Array]:
        copies = jax.device_put({index: arrays[index] for index in self.fed}, may_alias=False)
        return jax.block_until_ready([copies.get(index, each) for index, each in enumerate(arrays)])


def peak_bytes(compiled: Any) -> int:
    """XLA's figure for the program's arguments, results and temporaries."""
    memory = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return held + memory.temp_size_in_bytes
