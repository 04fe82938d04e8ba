"""Reads files of layers.

workloads.csv is the suite. held_out.csv has layers of published models that no cost was fitted to, and unseen.csv
others that nothing was changed for either. cliffs.csv has layers of awkward kinds, and close.csv those from sweep.py on
which lax has come closest, or won.

`tf32` is float32 at default precision, and `f32` at the highest. `2:0/1:1` gives low:high padding for each axis. Layout
`last` is NHWC with HWIO, and `first` is NCHW with OIHW. `both:16` maps every pass over 16 inputs and 16 filters.
`input:512` maps over 512 inputs with one filter, so its weight gradient is per example.
"""

import csv
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax

import jaxconv
from jaxconv.api.autotune import served_problems
from jaxconv.problem import FP8, Pass, Problem
from tests.oracle import Layer

_DTYPES = {"bf16": "bfloat16", "f16": "float16", "tf32": "float32", "f32": "float32", "f64": "float64", "i8": "int8"}
_DTYPES |= {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}


@dataclass(frozen=True)
class Workload:
    """`mapped` names those of "x", "w" and "y" that have a leading axis of `count`."""

    family: str
    name: str
    dtype: str
    layer: Layer
    mapped: str
    count: int

    @property
    def label(self) -> str:
        return f"{self.family}/{self.name}"

    @property
    def passes(self) -> list[Pass]:
        return [Pass.FORWARD] if jax.numpy.dtype(self.dtype).itemsize == 1 else list(Pass)

    def own_shape(self, tensor: str) -> tuple[int, ...]:
        return {"x": self.layer.lhs_shape, "w": self.layer.rhs_shape, "y": self.layer.out_shape}[tensor]

    def abstract(self, tensor: str) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.count,) * (tensor in self.mapped) + self.own_shape(tensor), self.dtype)

    def function(self, kind: Pass, convolve: Callable[..., jax.Array]) -> Callable[[jax.Array, jax.Array], jax.Array]:
        """One pass alone, as differentiating `convolve` gives it. It takes the tensors of `kind.operands`."""
        forward = partial(convolve, **self.layer.arguments)

        def zeros(tensor: str) -> jax.Array:
            return jax.numpy.zeros(self.own_shape(tensor), self.dtype)

        passes: dict[Pass, Any] = {
            Pass.FORWARD: lambda x, w: forward(x, w),
            Pass.BACKWARD_DATA: lambda y, w: jax.vjp(lambda x: forward(x, w), zeros("x"))[1](y)[0],
            Pass.BACKWARD_WEIGHT: lambda x, y: jax.vjp(lambda w: forward(x, w), zeros("w"))[1](y)[0],
        }
        if not self.mapped:
            return passes[kind]
        return jax.vmap(passes[kind], [0 if tensor in self.mapped else None for tensor in kind.operands])

    def problem(self, kind: Pass) -> Problem:
        """What the planner gets for a pass."""
        (problem,) = served_problems(
            self.function(kind, jaxconv.conv_general_dilated), [*map(self.abstract, kind.operands)], {}
        )
        return problem


def read(name: str = "workloads") -> list[Workload]:
    return from_file(Path(__file__).with_name(f"{name}.csv"))


def from_file(path: Path) -> list[Workload]:
    return [*map(from_row, csv.DictReader(path.read_text().splitlines()))]


def from_row(row: dict[str, str]) -> Workload:
    sizes = [int(size) for size in row["size"].split("x")]
    rank, (batch, channels, features, groups) = (
        len(sizes),
        (int(row[key]) for key in ("batch", "cin", "cout", "groups")),
    )

    def per_axis(text: str, separator: str = "x") -> list[str]:
        parts = text.split(separator)
        return parts * rank if len(parts) == 1 else parts

    taps, strides, lhs_dilation, rhs_dilation = (
        tuple(map(int, per_axis(row[key]))) for key in ("kernel", "stride", "lhs_dilation", "rhs_dilation")
    )
    padding: Any = row["padding"]
    if ":" in padding:
        padding = [tuple(map(int, pair.split(":"))) for pair in per_axis(padding, "/")]
    space = "DHW"[-rank:]
    if row["layout"] == "last":
        shapes, numbers = (
            ((batch, *sizes, channels), (*taps, channels // groups, features)),
            (f"N{space}C", f"{space}IO"),
        )
    else:
        shapes, numbers = (
            ((batch, channels, *sizes), (features, channels // groups, *taps)),
            (f"NC{space}", f"OI{space}"),
        )
    arguments = {
        "window_strides": strides,
        "padding": padding,
        "lhs_dilation": lhs_dilation,
        "rhs_dilation": rhs_dilation,
        "dimension_numbers": (*numbers, numbers[0]),
        "feature_group_count": groups,
        "precision": "highest" if row["dtype"] == "f32" else None,
    }
    if _DTYPES[row["dtype"]] in FP8:
        arguments["preferred_element_type"] = "bfloat16"
    over, _, count = row["vmap"].partition(":")
    mapped = {"": "", "both": "xwy", "input": "xy"}[over]
    return Workload(
        row["family"], row["name"], _DTYPES[row["dtype"]], Layer(*shapes, arguments), mapped, int(count or 1)
    )
