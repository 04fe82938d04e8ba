"""Finds the equations that an epilogue can compute, and writes them as operations of its record."""

from collections.abc import Sequence
from math import prod
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from jaxconv.builder import Builder, Input
from jaxconv.fusion.jaxprs.atoms import dtype_name, has_views, type_of
from jaxconv.fusion.jaxprs.bodies import bodies
from jaxconv.fusion.jaxprs.primitives import Kind, Trait, has_trait, name_of, rounded, row_of
from jaxconv.internals import placement
from jaxconv.problem import FLOATS, RECORD_TYPES


def is_pointwise(equation: JaxprEqn) -> bool:
    """Activations with derivatives of their own are calls, which count if all in them does."""
    name, parameters = equation.primitive.name, equation.params
    if name != "custom_jvp_call" and row_of(equation).kind is not Kind.POINTWISE:
        return False
    if len(equation.outvars) != 1 or equation.effects or any(placement(equation)):
        return False
    if not all(map(_has_record_type, (*equation.invars, *equation.outvars))):
        return _is_int8_cast(equation)
    if name == "round":
        return parameters["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN
    if name == "reduce_precision":  # Only one that keeps the bits of its type, and so just insists on that rounding.
        own = jnp.finfo(type_of(equation.outvars[0]).dtype)
        return parameters["exponent_bits"] >= own.nexp and parameters["mantissa_bits"] >= own.nmant
    if name != "custom_jvp_call":
        return name != "select_n" or len(equation.invars) == 3
    rank = type_of(equation.outvars[0]).ndim
    return all(type_of(atom).ndim in (0, rank) for atom in equation.invars) and _has_pointwise_body(equation)


def operation_name(equation: JaxprEqn) -> str:
    """For people."""
    if row_of(equation).kind is Kind.CALL:
        return next(bodies(equation.params)).debug_info.func_name
    return equation.primitive.name.removesuffix("_any").removesuffix("_n")


def translated(builder: Builder, equation: JaxprEqn, inputs: Sequence[Input]) -> list[Input]:
    """The results of a pointwise equation. A number stands for a constant."""
    if (row := row_of(equation)).kind is not Kind.CALL:
        return [row.operation(builder, equation, *inputs) if row.operation else inputs[0]]  # Or else a broadcast.
    (body,) = bodies(equation.params)
    values: dict[Any, Input] = {}
    is_guarded = has_trait(equation, Trait.JUMPS) and has_trait(equation, Trait.SENSITIVE)  # See guards.py.

    def read(atoms: Sequence[Any]) -> list[Input]:
        return [float(atom.val) if isinstance(atom, Literal) else values[atom] for atom in atoms]

    def write(variables: Sequence[Any], given: Sequence[Input]) -> None:
        for variable, value in zip(variables, given, strict=True):
            is_narrow = type_of(variable).dtype.name in ("bfloat16", "float16")
            values[variable] = rounded(builder, value, variable) if is_guarded and is_narrow else value

    write(body.invars, inputs)
    for inner in body.eqns:
        write(inner.outvars, translated(builder, inner, read(inner.invars)))
    return read(body.outvars)


def _has_record_type(atom: Any) -> bool:
    """A record holds a constant as a float64. It cannot compute in int8, which wraps around."""
    name = dtype_name(atom)
    if isinstance(atom, Literal):
        return type_of(atom).shape == () and (name in RECORD_TYPES or ("int" in name and abs(int(atom.val)) < 2**24))
    return name in RECORD_TYPES and name != "int8" and has_views(type_of(atom).shape)


def _is_int8_cast(equation: JaxprEqn) -> bool:
    """Whether it is one between int8 and a float."""
    if equation.primitive.name != "convert_element_type":
        return False
    one, other = sorted(str(type_of(atom).dtype) for atom in (*equation.invars, *equation.outvars))
    return one in FLOATS and other == "int8" and has_views(type_of(equation.outvars[0]).shape)


def has_pointwise_equations(jaxpr: Any) -> bool:
    def counts(inner: JaxprEqn) -> bool:
        if inner.primitive.name == "jit":
            return _has_pointwise_body(inner)
        if name_of(inner) == "broadcast_in_dim":
            shape = type_of(inner.invars[0]).shape
            return prod(shape) == 1 or inner.params["broadcast_dimensions"] == tuple(
                range(type_of(inner.outvars[0]).ndim)
            )
        if name_of(inner) == "convert_element_type" and type_of(inner.invars[0]).shape == ():
            return _has_record_type(inner.outvars[0])  # It may be of a literal that the call was given.
        return is_pointwise(inner)

    return not jaxpr.constvars and all(map(counts, jaxpr.eqns))


def _has_pointwise_body(equation: JaxprEqn) -> bool:
    (body,) = bodies(equation.params)
    return len(body.invars) == len(equation.invars) and has_pointwise_equations(body)
