"""The one table of the primitives that the fuser understands.

An equation is left to XLA if its primitive has no row, or if it has a value for a parameter that its row lacks. So a
newer JAX cannot change a meaning unnoticed. A new pointwise primitive takes one row here, and one in
`jaxconv/operations.py` unless those operations can express it.
"""

from collections.abc import Callable, Sequence
from enum import Enum, Flag, auto
from math import inf
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jaxconv.builder import Builder, Input, Value
from jaxconv.fusion.jaxprs.atoms import type_of
from jaxconv.fusion.jaxprs.bodies import primitives_in
from jaxconv.ops.primitives import KINDS
from jaxconv.problem import RECORD_TYPES

Translation = Callable[..., Input]  # From the builder, the equation and its inputs.


class Kind(Enum):
    POINTWISE = auto()
    MOVE = auto()  # Each element of a result is an element of an operand.
    REDUCTION = auto()
    WINDOW = auto()  # A reduction of windows, or its gradient. All its arrays have the same axes.
    PURE = auto()  # It may be merged with an equal one, or dropped, and that is all.
    CALL = auto()  # It is whatever its body is.
    UNKNOWN = auto()  # `rng_uniform`, callbacks and foreign calls declare no effect, yet are not pure.


class Trait(Flag):
    NONE = 0
    EXACT = auto()  # It never rounds.
    COMPARES = auto()
    JUMPS = auto()  # A last bit of its input can change its result by far.
    SENSITIVE = auto()  # It has a limited domain, or soon overflows.
    SILENT = auto()  # People would not call it work.
    RENAMES = auto()  # If its result has as many elements as its operand, it only names them anew.
    STREAMS = auto()  # XLA computes its operand as it goes. Not so for a maximum, whose gradient compares the operand.


class Row(NamedTuple):
    """`operation` is what an epilogue does for it, and `on_numbers` what NumPy does, if indices can take it."""

    kind: Kind
    parameters: frozenset[str] = frozenset()
    operation: Translation | None = None
    traits: Trait = Trait.NONE
    on_numbers: Callable[..., Any] | None = None


def rounded(builder: Builder, value: Input, atom: Any) -> Input:
    """The value in the atom's type."""
    if isinstance(value, Value):
        return builder.apply(f"to_{type_of(atom).dtype}", value)
    with np.errstate(over="ignore"):
        return float(np.asarray(value).astype(type_of(atom).dtype))


def is_widening(equation: JaxprEqn) -> bool:
    """Whether it is a cast that changes no value."""
    if name_of(equation) != "convert_element_type":
        return False
    old, new = (type_of(atom).dtype for atom in (*equation.invars, *equation.outvars))
    return old == new or (old.name in RECORD_TYPES and old.itemsize < new.itemsize)


def _as(operation: str) -> Translation:
    return lambda builder, _, *inputs: builder.apply(operation, *inputs)


def _rough_in_16_bits(operation: str) -> Translation:
    """The rough one errs by far less than the rounding that it drops."""

    def translated(builder: Builder, equation: JaxprEqn, value: Input) -> Input:
        return builder.apply("rough_" * (type_of(equation.outvars[0]).dtype.itemsize == 2) + operation, value)

    return translated


def _after_rounding(operation: str) -> Translation:
    return lambda builder, equation, a: builder.apply(operation, rounded(builder, a, equation.invars[0]))


def _comparison(operation: str, *, swaps: bool = False) -> Translation:
    """Values stay wide between operations, but they are compared in their own type. Rounding keeps their signs."""

    def translated(builder: Builder, equation: JaxprEqn, *inputs: Input) -> Input:
        if 0 not in inputs or type_of(equation.invars[0]).dtype == "float16":
            inputs = tuple(rounded(builder, each, equation.invars[0]) for each in inputs)
        return builder.apply(operation, *inputs[:: -1 if swaps else 1])

    return translated


def _cast(builder: Builder, equation: JaxprEqn, value: Input) -> Input:
    if type_of(equation.outvars[0]).dtype == "int8":
        return _after_rounding("to_int8")(builder, equation, value)
    return value if is_widening(equation) else rounded(builder, value, equation.outvars[0])


def _power(builder: Builder, equation: JaxprEqn, base: Input) -> Input:
    return (base if isinstance(base, Value) else builder.constant(base)) ** equation.params["y"]


def _is_finite(builder: Builder, equation: JaxprEqn, value: Input) -> Input:
    return builder.apply("less", _after_rounding("abs")(builder, equation, value), inf)


def _signbit(builder: Builder, equation: JaxprEqn, value: Input) -> Input:
    """Only a quotient tells -0 from 0."""
    below = (builder.apply("less", each, 0) for each in (value, builder.apply("divide", 1, value)))
    return builder.apply("logical_or", *below)


def _same(*given: Any) -> Any:
    return given[-1]


def _quotient(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a - np.fmod(a, b)) // b if jnp.issubdtype(a.dtype, np.integer) else a / b


def _pointwise(
    operation: str | Translation, traits: Trait = Trait.NONE, parameters: str = "", on_numbers: Any = None
) -> Row:
    translation = _as(operation) if isinstance(operation, str) else operation
    return Row(Kind.POINTWISE, frozenset(parameters.split()), translation, traits, on_numbers)


def _other(kind: Kind, parameters: str = "", traits: Trait = Trait.NONE, on_numbers: Any = None) -> Row:
    return Row(kind, frozenset(parameters.split()), None, traits, on_numbers)


_TEST, _COPY = Trait.EXACT | Trait.COMPARES, Trait.EXACT | Trait.SILENT
_INDEXED = "dimension_numbers unique_indices indices_are_sorted mode"
_WINDOWS = "window_dimensions window_strides padding base_dilation window_dilation"
ROWS: dict[str, Row] = {
    "add": _pointwise("add", on_numbers=np.add),
    "add_any": _pointwise("add"),
    "sub": _pointwise("subtract", on_numbers=np.subtract),
    "mul": _pointwise("multiply", on_numbers=np.multiply),
    "div": _pointwise("divide", Trait.SENSITIVE, on_numbers=_quotient),
    "neg": _pointwise("negate", Trait.EXACT),
    "abs": _pointwise("abs", Trait.EXACT, on_numbers=np.abs),
    "max": _pointwise("maximum", Trait.EXACT, on_numbers=np.maximum),
    "min": _pointwise("minimum", Trait.EXACT, on_numbers=np.minimum),
    "pow": _pointwise("power", Trait.SENSITIVE),
    "integer_pow": _pointwise(_power, Trait.SENSITIVE, "y"),
    "square": _pointwise(lambda builder, _, a: builder.apply("multiply", a, a)),
    "one_minus_square": _pointwise(lambda builder, _, a: builder.apply("add", 1, a) * builder.apply("subtract", 1, a)),
    "fmuladd": _pointwise(lambda builder, _, a, b, c: builder.apply("multiply", a, b) + c),
    **{name: _pointwise(name) for name in ("sign", "clamp", "tanh", "logistic", "erf", "sin", "cos")},
    "erfc": _pointwise(_rough_in_16_bits("erfc")),
    "exp": _pointwise(_rough_in_16_bits("exp"), Trait.SENSITIVE),
    **{name: _pointwise(name, Trait.SENSITIVE) for name in ("sqrt", "rsqrt", "exp2", "expm1", "log", "log1p")},
    "floor": _pointwise(_after_rounding("floor"), Trait.JUMPS, on_numbers=np.floor),
    "ceil": _pointwise(_after_rounding("ceil"), Trait.JUMPS),
    "round": _pointwise(_after_rounding("round"), Trait.JUMPS, "rounding_method"),
    "eq": _pointwise(_comparison("equal"), _TEST, on_numbers=np.equal),
    "ne": _pointwise(_comparison("not_equal"), _TEST, on_numbers=np.not_equal),
    "lt": _pointwise(_comparison("less"), _TEST | Trait.JUMPS, on_numbers=np.less),
    "le": _pointwise(_comparison("less_equal"), _TEST | Trait.JUMPS, on_numbers=np.less_equal),
    "gt": _pointwise(_comparison("less", swaps=True), _TEST | Trait.JUMPS, on_numbers=np.greater),
    "ge": _pointwise(_comparison("less_equal", swaps=True), _TEST | Trait.JUMPS, on_numbers=np.greater_equal),
    "jaxconv_signbit": _pointwise(_signbit, Trait.EXACT),
    "is_finite": _pointwise(_is_finite),
    "and": _pointwise("logical_and", Trait.EXACT, on_numbers=np.bitwise_and),
    **{name: _pointwise(f"logical_{name}", Trait.EXACT) for name in ("or", "xor", "not")},
    "select_n": _pointwise(
        lambda builder, _, which, no, yes: builder.apply("select", which, yes, no),
        Trait.EXACT,
        on_numbers=lambda which, *cases: np.choose(which, cases),
    ),
    "convert_element_type": _pointwise(_cast, Trait.SILENT, "new_dtype weak_type sharding", _same),
    "reduce_precision": _pointwise(
        lambda builder, equation, a: rounded(builder, a, equation.invars[0]),
        _COPY,
        "exponent_bits mantissa_bits",
    ),
    "copy": _pointwise(_same, _COPY),
    "name": _pointwise(_same, _COPY, "name"),
    "stop_gradient": _pointwise(_same, _COPY),
    "pvary": _pointwise(_same, _COPY, "axes", _same),
    "reshape": _other(Kind.MOVE, "new_sizes dimensions sharding", Trait.RENAMES, _same),
    "squeeze": _other(Kind.MOVE, "dimensions", Trait.RENAMES, _same),
    "transpose": _other(Kind.MOVE, "permutation", Trait.RENAMES),
    "rev": _other(Kind.MOVE, "dimensions", Trait.RENAMES),
    "broadcast_in_dim": _other(Kind.MOVE, "shape broadcast_dimensions sharding", Trait.RENAMES | Trait.EXACT),
    "reshard": _other(Kind.MOVE, "dst_sharding concrete_mesh", on_numbers=_same),
    "slice": _other(Kind.MOVE, "start_indices limit_indices strides"),
    "split": _other(Kind.MOVE, "sizes axis"),
    "pad": _other(Kind.MOVE, "padding_config"),
    "concatenate": _other(Kind.MOVE, "dimension"),
    "gather": _other(Kind.MOVE, f"{_INDEXED} slice_sizes fill_value"),
    "reduce_sum": _other(Kind.REDUCTION, "axes out_sharding", Trait.RENAMES | Trait.STREAMS),
    **{f"reduce_{name}": _other(Kind.REDUCTION, "axes", Trait.STREAMS) for name in ("prod", "and", "or")},
    **{f"reduce_{name}": _other(Kind.REDUCTION, "axes out_sharding") for name in ("max", "min")},
    "scatter-add": _other(Kind.PURE, f"{_INDEXED} update_jaxpr update_consts"),
    **{f"reduce_window_{name}": _other(Kind.WINDOW, _WINDOWS) for name in ("sum", "max", "min")},
    "dot_general": _other(Kind.PURE, "dimension_numbers precision preferred_element_type out_sharding"),
    "select_and_scatter_add": _other(Kind.WINDOW, "select_prim window_dimensions window_strides padding"),
    "rem": _other(Kind.PURE, on_numbers=np.fmod),
    "iota": _other(Kind.PURE, "dtype shape dimension sharding"),
    "conv_general_dilated": _other(
        Kind.PURE,
        "window_strides padding lhs_dilation rhs_dilation dimension_numbers feature_group_count batch_group_count "
        "precision preferred_element_type out_sharding",
    ),
    **{each.name: _other(Kind.PURE, "convolution out_dtype") for each in KINDS},
    **dict.fromkeys(("jaxconv_pending", "jaxconv_pending_sum"), _other(Kind.PURE, "function settings")),
    "jaxconv_pending_window": _other(Kind.WINDOW, "function settings"),
    **dict.fromkeys(("jit", "custom_jvp_call"), _other(Kind.CALL, traits=Trait.EXACT)),
}
_UNKNOWN = Row(Kind.UNKNOWN)
RENAMINGS = frozenset(name for name, row in ROWS.items() if Trait.RENAMES in row.traits)
_PURE = frozenset(name for name, row in ROWS.items() if row.kind is not Kind.CALL)


def unknown_parameters(equation: JaxprEqn) -> list[str]:
    row = ROWS.get(equation.primitive.name)
    if not row or row.kind is Kind.CALL:
        return []
    return [key for key, value in equation.params.items() if value is not None and key not in row.parameters]


def name_of(equation: JaxprEqn) -> str:
    """The primitive's name, or nothing if the equation has a parameter whose meaning we do not know."""
    name, given = equation.primitive.name, equation.params
    is_usual = not given or given.keys() <= ROWS.get(name, _UNKNOWN).parameters
    return name if is_usual or not unknown_parameters(equation) else ""


def row_of(equation: JaxprEqn) -> Row:
    return ROWS.get(name_of(equation), _UNKNOWN)


def is_pure(equation: JaxprEqn) -> bool:
    """Whether it may be merged with an equal one, or dropped."""
    return equation.primitive.name in _PURE


def traits_in(equation: JaxprEqn) -> list[Trait]:
    """The traits of each primitive in a call's body, or else of the equation's own."""
    is_call = ROWS.get(equation.primitive.name, _UNKNOWN).kind in (Kind.CALL, Kind.UNKNOWN)
    names = (is_call and primitives_in(equation.params)) or [equation.primitive.name]
    return [ROWS.get(name, _UNKNOWN).traits for name in names]


def has_trait(equation: JaxprEqn, trait: Trait) -> bool:
    return any(trait in each for each in traits_in(equation))


def sensitive_operands(equation: JaxprEqn) -> Sequence[Any]:
    """Those whose last bits it can magnify without bound."""
    if equation.primitive.name == "div":
        return equation.invars[1:]
    return equation.invars if has_trait(equation, Trait.SENSITIVE) and equation.params.get("y", -1) < 0 else ()
