"""Prints a device's peak memory and the collectives of the unet3d step, with its pixels sharded. It needs no GPU.

The figures are XLA's, for programs that JAX's CUDA plugin compiles for 4 and for 64 H100s that are not there.
"""

import re
from collections.abc import Iterator
from functools import partial
from itertools import product
from math import prod
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType

import jaxconv
from benchmarks import absent, tables
from benchmarks.steps.catalog import STEPS
from jaxconv.comparison.loop import peak_bytes
from jaxconv.gpu import H100

_COLLECTIVES = ("collective-permute", "all-reduce", "all-gather", "all-to-all")


def _on(mesh: jax.sharding.Mesh, spec: jax.P, like: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=jax.NamedSharding(mesh, spec))


def _rows(shape: tuple[int, ...], axis_type: AxisType) -> Iterator[list[Any]]:
    step, names = STEPS["unet3d"](), ("depth", "height", "width")[: len(shape)]
    mesh = jax.sharding.Mesh(np.reshape(absent.devices(prod(shape)), shape), names, (axis_type,) * len(shape))
    inputs = jax.tree.map(partial(_on, mesh, jax.P()), step.parameters), _on(mesh, jax.P(None, *names), *step.inputs)
    for name, function in (("lax", step.function), ("jaxconv", jaxconv.accelerate(step.function))):
        with jaxconv.options(target=H100.architecture):
            compiled = jax.jit(function, compiler_options={"xla_gpu_autotune_level": 0}).lower(*inputs).compile()
        counts = [len(re.findall(rf" {each}(?:-start)?\(", compiled.as_text() or "")) for each in _COLLECTIVES]
        yield ["x".join(map(str, shape)), axis_type.name, name, round(peak_bytes(compiled) / 1e6), *counts]


def main() -> None:
    cases = product([(4,), (4, 4, 4)], [AxisType.Explicit, AxisType.Auto])
    print(
        tables.table(("Mesh", "Axes", "On", "Peak MB", *_COLLECTIVES), (row for each in cases for row in _rows(*each)))
    )


if __name__ == "__main__":
    main()
