"""The equations that an epilogue can compute, each as operations of its record."""

from collections.abc import Callable, Sequence
from math import inf, prod
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from jaxconv.epilogue import Builder, Input, Value
from jaxconv.fusion.jaxprs.atoms import has_views, placement, type_of
from jaxconv.fusion.jaxprs.bodies import bodies, primitives_in
from jaxconv.problem import FLOATS, RECORD_TYPES

Translation = Callable[..., Input]  # From the builder, the equation and its inputs.


def _as(operation: str) -> Translation:
    return lambda builder, _, *inputs: builder.apply(operation, *inputs)


def rounded(builder: Builder, value: Input, atom: Any) -> Input:
    if isinstance(value, Value):
        return builder.apply(f"to_{type_of(atom).dtype}", value)
    with np.errstate(over="ignore"):
        return float(np.asarray(value).astype(type_of(atom).dtype))


def _cast(builder: Builder, equation: JaxprEqn, value: Input) -> Input:
    if type_of(equation.outvars[0]).dtype == "int8":
        return _whole("to_int8")(builder, equation, value)
    return value if is_widening(equation) else rounded(builder, value, equation.outvars[0])


def _comparison(operation: str, *, swaps: bool = False) -> Translation:
    """Values stay wide between operations, but they are compared in their own type. Rounding keeps their signs."""

    def translated(builder: Builder, equation: JaxprEqn, *inputs: Input) -> Input:
        if 0 not in inputs or type_of(equation.invars[0]).dtype == "float16":
            inputs = tuple(rounded(builder, each, equation.invars[0]) for each in inputs)
        return builder.apply(operation, *inputs[:: -1 if swaps else 1])

    return translated


def _whole(operation: str) -> Translation:
    return lambda builder, equation, a: builder.apply(operation, rounded(builder, a, equation.invars[0]))


def _power(builder: Builder, equation: JaxprEqn, base: Input) -> Input:
    return (base if isinstance(base, Value) else builder.constant(base)) ** equation.params["y"]


_SAME_NAMES = "abs sign clamp sqrt rsqrt exp exp2 expm1 log log1p tanh logistic erf erfc sin cos"
_OTHER_NAMES = {"add": "add", "add_any": "add", "sub": "subtract", "mul": "multiply", "div": "divide", "neg": "negate"}
_OTHER_NAMES |= {"max": "maximum", "min": "minimum", "pow": "power"}
COMPARISONS = {
    "eq": _comparison("equal"),
    "ne": _comparison("not_equal"),
    "lt": _comparison("less"),
    "le": _comparison("less_equal"),
    "gt": _comparison("less", swaps=True),
    "ge": _comparison("less_equal", swaps=True),
}
_TRANSLATIONS: dict[str, Translation] = {
    **{name: _as(name) for name in _SAME_NAMES.split()},
    **{name: _as(operation) for name, operation in _OTHER_NAMES.items()},
    **{name: _as(f"logical_{name}") for name in ("and", "or", "xor", "not")},
    **dict.fromkeys(("copy", "name", "stop_gradient", "pvary"), lambda builder, _, a: a),
    **COMPARISONS,
    "convert_element_type": _cast,
    "reduce_precision": lambda builder, equation, a: rounded(builder, a, equation.invars[0]),
    **{name: _whole(name) for name in ("floor", "ceil", "round")},
    "integer_pow": _power,
    "square": lambda builder, _, a: builder.apply("multiply", a, a),
    "one_minus_square": lambda builder, _, a: builder.apply("add", 1.0, a) * builder.apply("subtract", 1.0, a),
    "fmuladd": lambda builder, _, a, b, c: builder.apply("multiply", a, b) + c,
    "select_n": lambda builder, _, which, no, yes: builder.apply("select", which, yes, no),
    "is_finite": lambda builder, equation, a: builder.apply(
        "less", builder.apply("abs", rounded(builder, a, equation.invars[0])), inf
    ),
}
_CALLS = ("custom_jvp_call", "jit")
# The parameters that the translations read or may ignore. With a value for any other, an equation stays with XLA.
_PARAMETERS = frozenset(
    ["exponent_bits", "mantissa_bits", "new_dtype", "rounding_method", "sharding", "weak_type", "y", "name", "axes"]
)
_DECISIONS = frozenset(["lt", "le", "gt", "ge", "floor", "ceil", "round"])
# These have a limited domain, or soon overflow.
SENSITIVE = frozenset(["div", "exp", "exp2", "expm1", "integer_pow", "log", "log1p", "pow", "rsqrt", "sqrt"])


def is_pointwise(equation: JaxprEqn) -> bool:
    """Activations with derivatives of their own are calls, which count if all in them does."""
    name, parameters = equation.primitive.name, equation.params
    if len(equation.outvars) != 1 or equation.effects or any(placement(equation)):
        return False
    if name not in _CALLS and any(value is not None for key, value in parameters.items() if key not in _PARAMETERS):
        return False
    if not all(map(_has_record_type, (*equation.invars, *equation.outvars))):
        return _is_int8_cast(equation)
    if name == "round":
        return parameters["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN
    if name == "reduce_precision":  # Only one that keeps the bits of its type, and so just insists on that rounding.
        own = jnp.finfo(type_of(equation.outvars[0]).dtype)
        return parameters["exponent_bits"] >= own.nexp and parameters["mantissa_bits"] >= own.nmant
    if name != "custom_jvp_call":
        return name in _TRANSLATIONS and (name != "select_n" or len(equation.invars) == 3)
    rank = type_of(equation.outvars[0]).ndim
    return all(type_of(atom).ndim in (0, rank) for atom in equation.invars) and _has_pointwise_body(equation)


def is_widening(equation: JaxprEqn) -> bool:
    """Whether it is a cast that changes no value."""
    if equation.primitive.name != "convert_element_type":
        return False
    old, new = (type_of(atom).dtype for atom in (*equation.invars, *equation.outvars))
    return old == new or (old.name in RECORD_TYPES and old.itemsize < new.itemsize)


def operation_name(equation: JaxprEqn) -> str:
    """For people."""
    if equation.primitive.name in _CALLS:
        return next(bodies(equation.params)).debug_info.func_name
    return equation.primitive.name.removesuffix("_any").removesuffix("_n")


def translated(builder: Builder, equation: JaxprEqn, inputs: Sequence[Input]) -> list[Input]:
    """The results of a pointwise equation. A number stands for a constant."""
    name = equation.primitive.name
    if name not in _CALLS:
        return [inputs[0] if name == "broadcast_in_dim" else _TRANSLATIONS[name](builder, equation, *inputs)]
    (body,) = bodies(equation.params)
    values: dict[Any, Input] = {}
    names = primitives_in(body)
    is_guarded = not (_DECISIONS.isdisjoint(names) or SENSITIVE.isdisjoint(names))  # See guards.py.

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
    name = str(getattr(atom.aval, "dtype", None))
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
        if inner.primitive.name == "broadcast_in_dim":
            shape = type_of(inner.invars[0]).shape
            return prod(shape) == 1 or inner.params["broadcast_dimensions"] == tuple(
                range(type_of(inner.outvars[0]).ndim)
            )
        if inner.primitive.name == "convert_element_type" and type_of(inner.invars[0]).shape == ():
            return _has_record_type(inner.outvars[0])  # It may be of a literal that the call was given.
        return is_pointwise(inner)

    return not jaxpr.constvars and all(map(counts, jaxpr.eqns))


def _has_pointwise_body(equation: JaxprEqn) -> bool:
    (body,) = bodies(equation.params)
    return len(body.invars) == len(equation.invars) and has_pointwise_equations(body)
