"""Times unmodified steps by the wall clock, on lax and under `accelerate` in turn, as `compare` does."""

import argparse
import os
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax

import jaxconv
from benchmarks import results, tables
from benchmarks.steps.catalog import STEPS
from jaxconv.api.compare import ROUND_S, Pair, first_call_s, in_turn
from jaxconv.api.tracing import Flat, is_users
from jaxconv.comparison.profile import profiled


def measure(name: str, options: argparse.Namespace) -> results.Row:
    step, row = STEPS[name](), dict[str, Any](model=name)
    function = jax.jit(step.function, donate_argnums=0) if step.donates else step.function
    pair = Pair(Flat(function, step.arguments(), {}))
    with jaxconv.options(strict=True):
        loops = {side: pair.loop(is_ours=not side) for side in ("lax_", "")[options.no_lax :]}
    results.await_turn(options)
    timers, inputs = {}, [index for each in pair.flat.arguments[1:] for index in each]
    for side, loop in loops.items():
        first_s, calls = first_call_s(loop), loop.calls_in(ROUND_S)
        if not (options.no_lax or options.in_turn):
            row[f"{side}first_call_s"] = round(first_s, 1)
        row[f"{side}peak_bytes"] = loop.peak_bytes
        timers[f"{side}ms"] = partial(loop.step_ms, calls)
        timers[f"{side}waiting_ms"] = partial(loop.waiting_ms, calls)
        timers[f"{side}fresh_ms"] = partial(loop.waiting_ms, calls, inputs)
    row |= {key: round(ms, 2) for key, ms in zip(timers, in_turn([*timers.values()]), strict=True)}
    profile = profiled(loops[""], is_users)
    row |= {
        "busy_ms": round(profile.busy_ms, 2),
        "kernels_ms": round(profile.kernels_ms, 2),
        "launches": profile.launches,
    }
    if not (options.no_lax or options.unchecked):
        row["disagree"] = [each.name for each in pair.differences(*loops.values()) if not each.agrees]
    return row


def main(argv: Sequence[str] | None = None) -> None:
    parser = results.parser(__doc__, "steps", limits=True)
    parser.add_argument("--no-lax", action="store_true", help="leave lax out")
    parser.add_argument(
        "--unchecked", action="store_true", help="do not judge the results, which takes a third program"
    )
    arguments, rows = parser.parse_args(argv), []
    with tempfile.TemporaryDirectory() as folder:
        if not (arguments.no_lax or arguments.in_turn):
            # First calls start with every cache empty. The driver keeps one too, which NVRTC also uses.
            os.environ |= {"JAXCONV_CACHE_DIR": folder, "CUDA_CACHE_DISABLE": "1"}
            jax.config.update("jax_enable_compilation_cache", False)
        for name in results.chosen(parser, arguments.patterns, STEPS):
            rows.append(measure(name, arguments))
            shown = results.write(arguments.json, "_".join(filter(None, ["steps", arguments.limits])), rows)
    print(tables.steps(shown), tables.waiting(shown), sep="\n\n")
    if wrong := {row["model"]: row["disagree"] for row in rows if row.get("disagree")}:
        sys.exit(f"these results differ from lax's: {wrong}")


if __name__ == "__main__":
    main()
