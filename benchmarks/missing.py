"""Times layers on an image in which NaN marks 1% of the values as missing, at random."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import layers, results, tables, workloads
from jaxconv.problem import Pass
from jaxconv.runtime.timing import device_times_us, normal_operands

_SHARE = 0.01


def _with_nan(image: jax.Array) -> jax.Array:
    return jnp.where(jax.random.bernoulli(jax.random.key(1, impl="rbg"), _SHARE, image.shape), jnp.nan, image)


def main(argv: Sequence[str] | None = None) -> None:
    parser = results.parser(__doc__, "layers, as family/name,")
    parser.add_argument("--no-lax", action="store_true", help="leave lax out")
    arguments = parser.parse_args(argv)
    chosen = results.chosen(parser, arguments.patterns, {each.label: each for each in workloads.read("missing")})
    kinds, choice = (Pass.FORWARD, Pass.BACKWARD_WEIGHT), layers.Choice()
    trials = [
        layers.lower(each, kind, choice, with_lax=not arguments.no_lax) for each in chosen.values() for kind in kinds
    ]
    programs = [[each.lowered.compile() for each in trial.contenders] for trial in trials]
    shapes = [[*map(trial.workload.abstract, trial.kind.operands)] for trial in trials]
    spoilers, sets = [jax.jit(_with_nan).lower(x).compile() for x, _ in shapes], normal_operands(shapes)
    results.await_turn(arguments)

    def calls(own: Sequence[Any], spoil: Any, operands: Sequence[jax.Array]) -> list[Any]:
        spoilt = jax.block_until_ready(spoil(operands[0]))
        return [partial(own[0], *operands), *(partial(each, spoilt, operands[1]) for each in own)]

    times, keys = iter(device_times_us(map(calls, programs, spoilers, sets), 9)), ("clean_us", "us", "lax_us")
    rows = [
        {"name": trial.workload.name, "pass": trial.kind.value}
        | {key: round(next(times), 1) for key in keys[: 1 + len(trial.contenders)]}
        for trial in trials
    ]
    print(tables.missing(results.write(arguments.json, "missing", rows)))


if __name__ == "__main__":
    main()
