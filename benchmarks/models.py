"""Times whole training steps by the wall clock, on lax and on jaxconv in turn, and gives their peak memory."""

import statistics
import sys
import time
from collections.abc import Sequence
from typing import Any

import jax

import jaxconv
from benchmarks import results, tables
from benchmarks.training import MODELS, Model

_ROUNDS, _ROUND_S = 3, 1.0
_LOSS_TOLERANCE = 0.01  # Between two ways of rounding to bfloat16.


class Run:
    """One variant of a model, compiled and with its state on the GPU."""

    def __init__(self, model: Model, variant: str) -> None:
        self.state, *self.batch = model.arguments(variant)
        with jaxconv.options(strict=True):
            self.step = model.step(variant).lower(self.state, *self.batch).compile()
        self.losses = [self.advance(1) for _ in range(3)]
        self.times_ms: list[float] = []

    def advance(self, steps: int) -> float:
        for _ in range(steps):
            self.state, loss = self.step(self.state, *self.batch)
        jax.block_until_ready(self.state)
        return float(loss)

    def time(self) -> None:
        """Steps follow one another for about a second, so that the GPU settles at the clock that training gets."""
        start = time.perf_counter()
        self.advance(1)
        steps, start = max(2, round(_ROUND_S / (time.perf_counter() - start))), time.perf_counter()
        self.advance(steps)
        self.times_ms.append((time.perf_counter() - start) / steps * 1e3)

    @property
    def peak_bytes(self) -> int:
        memory: Any = self.step.memory_analysis()
        held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
        return held + memory.temp_size_in_bytes


def measure(name: str, runs: dict[str, Run]) -> list[results.Row]:
    for _ in range(_ROUNDS):
        for run in runs.values():
            run.time()
    return [
        {
            "model": name,
            "variant": variant,
            "ms": round(statistics.median(run.times_ms), 2),
            "peak_bytes": run.peak_bytes,
        }
        | {"losses": [round(loss, 4) for loss in run.losses]}
        for variant, run in runs.items()
    ]


def main(argv: Sequence[str] | None = None) -> None:
    parser = results.parser(__doc__, "models")
    arguments, rows = parser.parse_args(argv), []
    for name, model in results.chosen(parser, arguments.patterns, MODELS).items():
        rows += measure(name, {variant: Run(model, variant) for variant in model.variants})
    results.write(arguments.json, "models", rows)
    print(tables.models(rows))
    on_lax = {row["model"]: row["losses"] for row in rows if row["variant"] == "lax"}
    for row in rows:
        if not all(abs(a / b - 1) < _LOSS_TOLERANCE for a, b in zip(row["losses"], on_lax[row["model"]], strict=True)):
            sys.exit(f"the losses of {row} differ from lax's, {on_lax[row['model']]}")


if __name__ == "__main__":
    main()
