"""Checks a call's arguments, and brings them to one form.

lax does the normalising: the call is traced through it on shapes alone, so every form that it takes is taken and means
the same. The checks here come first. They cover what lax finds only when it compiles, or reports without naming the
argument, and they raise the exception types that it does.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxconv.ops.call import Call

PADDING_NAMES = ("SAME", "SAME_LOWER", "VALID")


def trace_lax(function: Callable[..., jax.Array], lhs: Any, rhs: Any, **arguments: Any) -> Call:
    """Normalises a call of `function`, which is lax.conv_general_dilated or lax.conv_transpose."""
    rank = _spatial_rank(lhs, rhs)
    for name, value in arguments.items():
        if name in ("window_strides", "strides", "lhs_dilation", "rhs_dilation"):
            arguments[name] = _per_axis(name, value, rank)
        elif name.endswith("group_count"):
            arguments[name] = _integer(name, value, "an integer")
    _check_dimension_numbers(arguments["dimension_numbers"], rank)
    if function is lax.conv_general_dilated:
        _check_padding(arguments["padding"], rank)

    jaxpr = jax.make_jaxpr(lambda lhs, rhs: function(lhs, rhs, **arguments))(lhs, rhs)
    (equation,) = (each for each in jaxpr.eqns if each.primitive is lax.conv_general_dilated_p)
    return Call.of(equation.params, [each.aval for each in equation.invars], equation.outvars[0].aval)


def _spatial_rank(lhs: Any, rhs: Any) -> int:
    for name, operand in (("lhs", lhs), ("rhs", rhs)):
        if not (hasattr(operand, "shape") and hasattr(operand, "dtype")):
            raise TypeError(f"{name} must be an array, got a {type(operand).__name__}")
    if len(lhs.shape) != len(rhs.shape) or len(lhs.shape) < 2:
        raise TypeError(f"lhs and rhs must have the same number of axes, 2 or more, got {lhs.shape} and {rhs.shape}")
    lhs_dtype, rhs_dtype = (jax.dtypes.canonicalize_dtype(operand.dtype) for operand in (lhs, rhs))
    if lhs_dtype != rhs_dtype:
        raise TypeError(f"lhs and rhs must have the same dtype, got {lhs_dtype} and {rhs_dtype}; cast one of them")
    return len(lhs.shape) - 2


def _integer(name: str, value: Any, allowed: str, whole: Any = None) -> Any:
    try:
        return value if jax.export.is_symbolic_dim(value) else operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be {allowed}, got {value if whole is None else whole!r}") from None


def _per_axis(name: str, values: Any, rank: int) -> tuple[int, ...] | None:
    optional = name.endswith("dilation")
    if values is None and optional:
        return None
    allowed = f"a sequence of {rank} positive integers, one for each spatial axis"
    if not isinstance(values, Iterable) or getattr(values, "ndim", 1) != 1:
        raise TypeError(f"{name} must be {allowed}, got {values!r}")
    steps = tuple(_integer(name, value, allowed, values) for value in values)
    if optional and not steps:
        return (1,) * rank
    if len(steps) != rank:
        raise ValueError(f"{name} must be {allowed}, got {values!r}")
    if any(step < 1 for step in steps):
        raise (ValueError if name == "window_strides" else TypeError)(f"{name} must be {allowed}, got {values!r}")
    return steps


def _check_padding(padding: Any, rank: int) -> None:
    allowed = f"one of {', '.join(PADDING_NAMES)}, or a sequence of {rank} (low, high) pairs"
    if isinstance(padding, str):
        if padding.upper() not in PADDING_NAMES:
            raise RuntimeError(f"padding must be {allowed}, got {padding!r}")
    elif isinstance(padding, list | tuple | np.ndarray) and np.ndim(padding[:1]) == 2 and len(padding) != rank:
        raise TypeError(f"padding must be {allowed}, got {padding!r}")


def _check_dimension_numbers(numbers: Any, rank: int) -> None:
    if isinstance(numbers, lax.ConvDimensionNumbers) and any(sorted(spec) != [*range(rank + 2)] for spec in numbers):
        raise ValueError(f"dimension_numbers must hold three permutations of 0 to {rank + 1}, got {numbers!r}")
