"""Times the forward pass of the dense2d and depthwise layers with each epilogue, fused and on jitted lax."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from tqdm import tqdm

import jaxconv
from benchmarks import results, tables, workloads
from jaxconv.runtime.timing import device_times_us, normal_operands

ACTIVATIONS = ("relu", "leaky_relu", "gelu", "silu")  # Each follows a bias.
EPILOGUES = ("plain", *ACTIVATIONS, "statistics")


def fused(epilogue: str, arguments: dict[str, Any], x: jax.Array, w: jax.Array, bias: jax.Array) -> Any:
    activation = epilogue if epilogue in ACTIVATIONS else None
    return jaxconv.fused_conv(
        *(x, w, bias if activation else None),
        stride=arguments["window_strides"],
        padding=arguments["padding"],
        dilation=arguments["rhs_dilation"],
        groups=arguments["feature_group_count"],
        activation=activation,
        return_stats=epilogue == "statistics",
    )


def on_lax(epilogue: str, arguments: dict[str, Any], x: jax.Array, w: jax.Array, bias: jax.Array) -> Any:
    """The variance is Flax's, which takes one pass."""
    y = lax.conv_general_dilated(x, w, **arguments)
    if epilogue != "statistics":
        return getattr(jax.nn, epilogue)(y + bias)
    mean, square = (jnp.mean(jnp.float32(y) ** power, tuple(range(y.ndim - 1))) for power in (1, 2))
    return y, mean, square - mean**2


def main(argv: Sequence[str] | None = None) -> None:
    parser = results.parser(__doc__, "layers, as family/name,")
    parser.add_argument("--no-lax", action="store_true", help="leave lax out")
    arguments = parser.parse_args(argv)
    named = {each.label: each for each in workloads.read() if each.family in ("dense2d", "depthwise")}
    chosen = list(results.chosen(parser, arguments.patterns, named).values())
    shapes = [
        [*map(each.abstract, "xw"), jax.ShapeDtypeStruct(each.own_shape("y")[-1:], each.dtype)] for each in chosen
    ]

    def lowered(function: Callable[..., Any], epilogues: Sequence[str]) -> list[list[Any]]:
        return [
            [jax.jit(partial(function, epilogue, each.layer.arguments)).lower(*like) for epilogue in epilogues]
            for each, like in zip(chosen, shapes, strict=True)
        ]

    with jaxconv.options(strict=True), ThreadPoolExecutor(8) as threads:
        ours = list(threads.map(lambda each: [program.compile() for program in each], lowered(fused, EPILOGUES)))
    lax_epilogues = () if arguments.no_lax else EPILOGUES[1:]
    theirs = [[program.compile() for program in each] for each in tqdm(lowered(on_lax, lax_epilogues), "compiling lax")]
    sets = normal_operands(shapes)
    results.await_turn(arguments)
    batches: Iterator[list[Callable[[], Any]]] = (
        [partial(program, *operands) for program in (*own, *other)]
        for own, other, operands in zip(ours, theirs, sets, strict=True)
    )
    times, keys = iter(device_times_us(batches, 9)), [*EPILOGUES, *(f"lax_{each}" for each in lax_epilogues)]
    rows = [
        {"family": each.family, "name": each.name} | {key: round(next(times), 1) for key in keys} for each in chosen
    ]
    rows = results.write(arguments.json, "fusion", rows)
    print(tables.fusion_by_layer(rows), tables.fusion(rows), sep="\n\n")


if __name__ == "__main__":
    main()
