"""Times unmodified steps by the wall clock, on lax and under `accelerate` in turn, as `compare` does."""

import argparse
import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax

import jaxconv
from benchmarks import held, results, tables
from benchmarks.steps.catalog import STEPS
from jaxconv.api.compare import ROUND_S, Pair, first_call_s, in_turn
from jaxconv.api.tracing import Flat, is_users
from jaxconv.comparison.loop import Loop
from jaxconv.comparison.profile import profiled
from jaxconv.gpu import Gpu
from jaxconv.runtime import device


def measure(name: str, options: argparse.Namespace, cards: Mapping[str, Gpu]) -> results.Row:
    """A side is the prefix of its figures: lax's, none for ours, or a card's."""
    step, row = STEPS[name](), dict[str, Any](model=name)
    function = jax.jit(step.function, donate_argnums=0) if step.donates else step.function
    pair = Pair(Flat(function, step.arguments(), {}))
    with jaxconv.options(strict=True):
        loops = {side: pair.loop(is_ours=not side) for side in ("lax_", "")[options.no_lax :]}
        for side, gpu in cards.items():
            with held.planning_for(gpu):
                loops[side] = pair.loop(is_ours=True)
    results.await_turn(options)
    if not options.untimed:
        row |= timed(pair, loops, has_first_calls=not (options.no_lax or options.in_turn))
    if options.torch:
        row["torch_ms"] = torch_ms(name)
    if not (options.no_lax or options.unchecked):
        judged = ((side, pair.differences(loops["lax_"], loops[side])) for side in ("", *cards))
        row["disagree"] = [side + each.name for side, found in judged for each in found if not each.agrees]
    return row


def timed(pair: Pair, loops: Mapping[str, Loop], *, has_first_calls: bool) -> results.Row:
    row, timers, inputs = dict[str, Any](), {}, [index for each in pair.flat.arguments[1:] for index in each]
    for side, loop in loops.items():
        first_s, calls = first_call_s(loop), loop.calls_in(ROUND_S)
        timers[f"{side}ms"] = partial(loop.step_ms, calls)
        if side in ("lax_", ""):
            row |= {f"{side}first_call_s": round(first_s, 1)} if has_first_calls else {}
            row[f"{side}peak_bytes"] = loop.peak_bytes
            timers[f"{side}waiting_ms"] = partial(loop.waiting_ms, max(3, calls // 2))
            timers[f"{side}fresh_ms"] = partial(loop.waiting_ms, max(3, calls // 2), inputs)
    row |= {key: round(ms, 2) for key, ms in zip(timers, in_turn([*timers.values()]), strict=True)}
    profile = profiled(loops[""], is_users)
    times = {"busy_ms": round(profile.busy_ms, 2), "kernels_ms": round(profile.kernels_ms, 2)}
    return row | times | {"launches": profile.launches}


def torch_ms(name: str) -> float | None:
    from benchmarks.steps import torch_peer

    if name not in torch_peer.STEPS:
        return None
    call = torch_peer.compiled(torch_peer.STEPS[name])
    return round(in_turn([partial(torch_peer.step_ms, call)])[0], 2)


def main(argv: Sequence[str] | None = None) -> None:
    parser = results.parser(__doc__, "steps")
    parser.add_argument("--held", action="store_true", help=f"also run within the limits of {' and '.join(held.CARDS)}")
    parser.add_argument("--no-lax", action="store_true", help="leave lax out")
    parser.add_argument("--torch", action="store_true", help="also time torch.compile, on the steps that have a port")
    parser.add_argument(
        "--unchecked", action="store_true", help="do not judge the results, which takes a third program"
    )
    parser.add_argument("--untimed", action="store_true", help="only judge the results")
    arguments, rows = parser.parse_args(argv), []
    if arguments.untimed and (arguments.no_lax or arguments.unchecked):
        parser.error("--untimed leaves nothing to do with --no-lax or --unchecked")
    if arguments.torch:
        results.make_room_for_torch(parser)
    names = results.chosen(parser, arguments.patterns, STEPS)
    cards = {f"{each}_": held.stand_in(device.target_gpu(None), each) for each in held.CARDS * arguments.held}
    with tempfile.TemporaryDirectory() as folder:
        if not (arguments.no_lax or arguments.in_turn or arguments.untimed):
            # First calls start with every cache empty. The driver keeps one too, which NVRTC also uses.
            os.environ |= {"JAXCONV_CACHE_DIR": folder, "CUDA_CACHE_DISABLE": "1"}
            jax.config.update("jax_enable_compilation_cache", False)
        for name in names:
            rows.append(measure(name, arguments, cards))
            shown = [] if arguments.untimed else results.write(arguments.json, "steps", rows)
    if shown:
        print(
            tables.steps(shown),
            tables.first_calls(shown),
            tables.waiting(shown),
            *[tables.held(shown)] * arguments.held,
            sep="\n\n",
        )
    if wrong := {row["model"]: row["disagree"] for row in rows if row.get("disagree")}:
        sys.exit(f"these results differ from lax's: {wrong}")


if __name__ == "__main__":
    main()
