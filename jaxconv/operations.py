"""The pointwise operations of an epilogue. Each is one row: its CUDA, its JAX, and what it costs.

Every value has the type of the pass's sums, float32 or float64. A truth value is 1 or 0, and anything but 0 is true.
"""

from collections.abc import Callable
from enum import StrEnum
from functools import partial
from string import Formatter
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax


class Rule(NamedTuple):
    """In `cuda`, {a}, {b} and {c} are the inputs, and {run} is the whole run of values of which {a} is the i-th.

    `instructions` is roughly how many it takes for a float32 value. It only sets prices, so that of a like one will do.
    """

    cuda: str
    jax: Callable[..., jax.Array]
    instructions: float

    @property
    def arity(self) -> int:
        return len({name for _, name, _, _ in Formatter().parse(self.cuda) if name})


def _rounded(dtype: str, values: jax.Array) -> jax.Array:
    """Without the barrier, XLA drops a rounding that a widening follows."""
    return lax.optimization_barrier(values.astype(dtype))


RULES = {
    "add": Rule("{a} + {b}", lax.add, 1),
    "subtract": Rule("{a} - {b}", lax.sub, 1),
    "multiply": Rule("{a} * {b}", lax.mul, 1),
    "divide": Rule("ptx::quotient({a}, {b})", lax.div, 9),
    "negate": Rule("-{a}", lax.neg, 0),
    "maximum": Rule("ptx::maximum({a}, {b})", lax.max, 1),
    "minimum": Rule("ptx::minimum({a}, {b})", lax.min, 1),
    "clamp": Rule("ptx::minimum(ptx::maximum({a}, {b}), {c})", lax.clamp, 2),
    "abs": Rule("fabs({a})", lax.abs, 0),
    "sign": Rule("{a} > 0 ? 1 : {a} < 0 ? -1 : {a}", lax.sign, 4),
    "floor": Rule("floor({a})", lax.floor, 4),
    "ceil": Rule("ceil({a})", lax.ceil, 4),
    "round": Rule("rint({a})", jnp.rint, 4),
    "equal": Rule("{a} == {b}", lax.eq, 1),
    "not_equal": Rule("{a} != {b}", lax.ne, 1),
    "less": Rule("{a} < {b}", lax.lt, 1),
    "less_equal": Rule("{a} <= {b}", lax.le, 1),
    "select": Rule("{a} != 0 ? {b} : {c}", jnp.where, 1),
    "logical_and": Rule("({a} != 0) & ({b} != 0)", jnp.logical_and, 1),
    "logical_or": Rule("({a} != 0) | ({b} != 0)", jnp.logical_or, 1),
    "logical_xor": Rule("({a} != 0) ^ ({b} != 0)", jnp.logical_xor, 1),
    "logical_not": Rule("{a} == 0", jnp.logical_not, 0),
    "to_bool": Rule("{a} != 0", lambda a: a != 0, 0),
    "to_int8": Rule("rounded<i8, count>({run}, i)", partial(_rounded, "int8"), 8),
    "to_bfloat16": Rule("rounded<bf16, count>({run}, i)", partial(_rounded, "bfloat16"), 1),
    "to_float16": Rule("rounded<f16, count>({run}, i)", partial(_rounded, "float16"), 1),
    "to_float32": Rule("float({a})", lambda a: a if a.dtype == "float32" else _rounded("float32", a), 0),
    "to_float64": Rule("{a}", lambda a: a, 0),
    "power": Rule("pow({a}, {b})", lax.pow, 60),
    "sqrt": Rule("ptx::root({a})", lax.sqrt, 7),
    "rsqrt": Rule("ptx::reciprocal_root({a})", lax.rsqrt, 7),
    "exp": Rule("exp({a})", lax.exp, 11),
    "exp2": Rule("exp2({a})", lax.exp2, 7),
    "expm1": Rule("expm1({a})", lax.expm1, 24),
    "log": Rule("log({a})", lax.log, 24),
    "log1p": Rule("log1p({a})", lax.log1p, 28),
    "tanh": Rule("tanh({a})", lax.tanh, 22),
    "logistic": Rule("logistic({a})", lax.logistic, 10),
    "erf": Rule("erf({a})", lax.erf, 26),
    "erfc": Rule("erfc({a})", lax.erfc, 44),
    "sin": Rule("sin({a})", lax.sin, 30),
    "cos": Rule("cos({a})", lax.cos, 30),
    "rough_exp": Rule("rough_exp({a})", lax.exp, 4),
    "rough_erfc": Rule("rough_erfc({a})", lax.erfc, 16),
}

# The one operation that is not pointwise: the sum over a pixel's channels. Only a sweep can take it.
ACROSS = "channel_sum"

# The first three take no inputs: they are the pass's own sum, one of the epilogue's operands, and a number.
Operation = StrEnum("Operation", {name: name for name in ("sum", "operand", "constant", ACROSS, *RULES)})  # type: ignore[misc]
