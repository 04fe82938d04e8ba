"""Times unmodified steps by the wall clock, as they are and under `accelerate`, in turn."""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

import jaxconv
from benchmarks import results, tables
from benchmarks.steps.catalog import STEPS
from jaxconv.runtime.timing import device_times_us

_ROUNDS, _ROUND_S = 3, 0.3
_TOLERANCE = 0.1  # Between two ways of rounding to bfloat16, in the norm of all results.


class Run:
    """One way to run a step, compiled."""

    def __init__(self, function: Callable[..., Any], arguments: Sequence[Any], *, donates: bool) -> None:
        self.arguments, self.donates, start = arguments, donates, time.perf_counter()
        with jaxconv.options(strict=True):
            self.step = jax.jit(function, donate_argnums=(0,) * donates).lower(*arguments).compile()
        self.compile_s = time.perf_counter() - start

    def warm_up(self) -> None:
        start = time.perf_counter()
        self.first = jax.block_until_ready(self.step(*self.fresh()))
        self.first_call_s = self.compile_s + time.perf_counter() - start
        self.calls = max(3, round(_ROUND_S * 1e3 / min(self.waiting_ms(self.fresh, 1) for _ in range(3))))

    def fresh(self) -> Sequence[Any]:
        """The same values in new buffers: those of the inputs, as from a data loader, and any that are donated."""
        parameters, *inputs = self.arguments
        copies = jax.device_put((parameters if self.donates else None, inputs), may_alias=False)
        return jax.block_until_ready([copies[0] or parameters, *copies[1]])

    def in_a_row_ms(self) -> float:
        start = time.perf_counter()
        for _ in range(self.calls):
            result = self.step(*self.arguments)
        jax.block_until_ready(result)
        return (time.perf_counter() - start) / self.calls * 1e3

    def waiting_ms(self, arguments: Callable[[], Sequence[Any]], calls: int) -> float:
        """Each result is kept until the next is there, as in a loop that prints its loss."""
        times = []
        for _ in range(calls):
            given, start = arguments(), time.perf_counter()
            self.last = jax.block_until_ready(self.step(*given))
            times.append(time.perf_counter() - start)
        return statistics.mean(times) * 1e3

    def times_ms(self) -> dict[str, float]:
        if self.donates:
            return {"donated_ms": self.waiting_ms(self.fresh, self.calls)}
        waiting = {"waiting_ms": lambda: self.arguments, "fresh_ms": self.fresh}
        return {"ms": self.in_a_row_ms()} | {name: self.waiting_ms(each, self.calls) for name, each in waiting.items()}


def measure(name: str, options: argparse.Namespace) -> results.Row:
    step, row = STEPS[name](), dict[str, Any](model=name)
    functions = {"lax_": step.function, "": jaxconv.accelerate(step.function)}
    arguments = jax.block_until_ready(step.arguments())
    runs = {
        side: [Run(function, arguments, donates=donates) for donates in (False, True)[: 1 + options.donation]]
        for side, function in functions.items()
        if not (side and options.no_lax)
    }
    results.await_turn(options)
    for run in (run for own in runs.values() for run in own):
        run.warm_up()
    rounds = [
        {side + key: ms for side, own in runs.items() for run in own for key, ms in run.times_ms().items()}
        for _ in range(_ROUNDS)
    ]
    row |= {key: round(statistics.median(each[key] for each in rounds), 2) for key in rounds[0]}
    row |= {f"{side}peak_bytes": results.peak_bytes(own[0].step) for side, own in runs.items()}
    (kernels_us,) = device_times_us([[partial(runs[""][0].step, *arguments)]], 3, prefix="jaxconv_")
    row["kernels_ms"] = round(kernels_us / 1e3, 2)
    if not options.no_lax:
        row |= {f"{side}first_call_s": round(own[0].first_call_s, 1) for side, own in runs.items()}
        row["difference"] = difference(*(own[0].first for own in runs.values()))
    return row


def difference(wanted: Any, got: Any) -> float:
    """In the norm of all results together."""
    a, b = (
        np.concatenate([np.float32(each).ravel() for each in jax.tree.leaves(jax.device_get(tree))])
        for tree in (wanted, got)
    )
    return round(float(np.linalg.norm(a - b) / np.linalg.norm(a)), 4)


def main(argv: Sequence[str] | None = None) -> None:
    parser = results.parser(__doc__, "steps")
    parser.add_argument("--donation", action="store_true", help="also donate the parameters, which compiles twice")
    parser.add_argument("--no-lax", action="store_true", help="leave lax out")
    arguments, rows = parser.parse_args(argv), []
    with tempfile.TemporaryDirectory() as folder:
        if not arguments.no_lax:
            # First calls start with every cache empty. The driver keeps one too, which NVRTC also uses.
            os.environ |= {"JAXCONV_CACHE_DIR": folder, "CUDA_CACHE_DISABLE": "1"}
            jax.config.update("jax_enable_compilation_cache", False)
        for name in results.chosen(parser, arguments.patterns, STEPS):
            rows.append(measure(name, arguments))
            shown = results.write(arguments.json, "steps", rows)
    print(tables.steps(shown), tables.waiting(shown), sep="\n\n")
    if wrong := [row["model"] for row in rows if not row.get("difference", 0) < _TOLERANCE]:
        sys.exit(f"the results of {', '.join(wrong)} differ from lax's")


if __name__ == "__main__":
    main()
