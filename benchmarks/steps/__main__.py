"""Times unmodified steps by the wall clock, as they are and under `accelerate`, in turn."""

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

_ROUNDS, _ROUND_S = 3, 0.4
_TOLERANCE = 0.1  # Between two ways of rounding to bfloat16, in the norm of all results.


class Run:
    """One way to run a step, compiled."""

    def __init__(self, function: Callable[..., Any], arguments: Sequence[Any], *, donates: bool) -> None:
        self.arguments, self.donates, start = arguments, donates, time.perf_counter()
        with jaxconv.options(strict=True):
            self.step = jax.jit(function, donate_argnums=(0,) * donates).lower(*arguments).compile()
        self.first = jax.block_until_ready(self.step(*self.fresh()))
        self.first_call_s = time.perf_counter() - start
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


def measure(name: str, *, donation: bool) -> list[results.Row]:
    step, rows = STEPS[name](), []
    functions = {"lax": step.function, "jaxconv": jaxconv.accelerate(step.function)}
    arguments = jax.block_until_ready(step.arguments())
    runs = {
        variant: [Run(function, arguments, donates=donates) for donates in (False, True)[: 1 + donation]]
        for variant, function in functions.items()
    }
    rounds = [{v: [each.times_ms() for each in own] for v, own in runs.items()} for _ in range(_ROUNDS)]
    for variant, (run, *_) in runs.items():
        merged = [{key: ms for times in each[variant] for key, ms in times.items()} for each in rounds]
        row = {key: round(statistics.median(each[key] for each in merged), 2) for key in merged[0]}
        rows.append(
            {
                "model": name,
                "variant": variant,
                **row,
                "first_call_s": round(run.first_call_s, 1),
                "peak_bytes": results.peak_bytes(run.step),
            }
        )
    (kernels_us,) = device_times_us([[partial(runs["jaxconv"][0].step, *arguments)]], 3, prefix="jaxconv_")
    rows[-1] |= {
        "kernels_ms": round(kernels_us / 1e3, 2),
        "difference": difference(*(own[0].first for own in runs.values())),
    }
    return rows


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
    arguments, rows = parser.parse_args(argv), []
    with tempfile.TemporaryDirectory() as folder:
        # First calls start with every cache empty. The driver keeps one too, which NVRTC also uses.
        os.environ |= {"JAXCONV_CACHE_DIR": folder, "CUDA_CACHE_DISABLE": "1"}
        jax.config.update("jax_enable_compilation_cache", False)
        for name in results.chosen(parser, arguments.patterns, STEPS):
            rows += measure(name, donation=arguments.donation)
            results.write(arguments.json, "steps", rows)
    print(tables.steps(rows), tables.waiting(rows), sep="\n\n")
    if wrong := [row["model"] for row in rows if not row.get("difference", 0) < _TOLERANCE]:
        sys.exit(f"the results of {', '.join(wrong)} differ from lax's")


if __name__ == "__main__":
    main()
