"""Rewrites a program to compute in float32 at the highest precision, as a yardstick for narrower runs of it."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, no_effects

from jaxconv.ops.widths import evaluated

_NARROW, _WIDE = ("bfloat16", "float16"), np.dtype("float32")
# These depend on their operands' bits, or hold code that was written for their types. They keep those.
_OPAQUE = frozenset(["bitcast_convert_type", "call_exported", "call_hi_primitive", "nextafter", "pallas_call"])
_FOREIGN = ("callback", "ffi_call", "custom_partitioning", "dot_product_attention")


def run_widened(closed: Any, *arrays: jax.Array) -> list[jax.Array]:
    """The results of a closed jaxpr that has only lax's convolutions."""
    with jax.ensure_compile_time_eval():  # The constants of an inner jit must not become tracers.
        wide = _parameter(closed)
    return evaluated(wide, *map(_array, arrays))


def _is_narrow(typed: Any) -> bool:
    return str(getattr(typed, "dtype", None)) in _NARROW


def _array(array: Any) -> Any:
    return array.astype(_WIDE) if _is_narrow(array) else array


def _parameter(value: Any) -> Any:
    if isinstance(value, ClosedJaxpr):
        return ClosedJaxpr(_Widener().jaxpr(value.jaxpr), [*map(_array, value.consts)])
    if isinstance(value, Jaxpr):
        return _Widener().jaxpr(value)
    if isinstance(value, tuple | list):
        items = [*map(_parameter, value)]
        is_same = all(new is old for new, old in zip(items, value, strict=True))
        return value if is_same else getattr(value, "_make", type(value))(items)
    return _WIDE if isinstance(value, np.dtype) and value.name in _NARROW else value


class _Widener:
    def __init__(self) -> None:
        self._wide: dict[Var, Var] = {}

    def jaxpr(self, jaxpr: Any) -> Any:
        constants, inputs = self._atoms(jaxpr.constvars), self._atoms(jaxpr.invars)
        equations = [new for each in jaxpr.eqns for new in self._equations(each)]
        return jaxpr.replace(constvars=constants, invars=inputs, outvars=self._atoms(jaxpr.outvars), eqns=equations)

    def _atoms(self, atoms: Sequence[Any]) -> list[Any]:
        def wide(atom: Any) -> Any:
            narrow, aval = atom.aval.dtype, atom.aval.update(dtype=_WIDE)
            if isinstance(atom, Literal):
                return Literal(np.asarray(np.asarray(atom.val, narrow), _WIDE), aval)
            return self._wide.setdefault(atom, Var(aval))

        return [wide(atom) if _is_narrow(atom.aval) else atom for atom in atoms]

    def _equations(self, equation: JaxprEqn) -> list[JaxprEqn]:
        name, inputs, outputs = equation.primitive.name, self._atoms(equation.invars), self._atoms(equation.outvars)
        if name in _OPAQUE or any(word in name for word in _FOREIGN):
            narrow = [old if new is old else Var(old.aval) for old, new in zip(equation.invars, inputs, strict=True)]
            before, after = _casts(equation, inputs, narrow), _casts(equation, equation.outvars, outputs)
            return [*before, equation.replace(invars=narrow), *after]
        parameters = {key: _parameter(value) for key, value in equation.params.items()}
        if equation.primitive in (lax.conv_general_dilated_p, lax.dot_general_p):
            parameters["precision"] = (lax.Precision.HIGHEST,) * 2
        return [equation.replace(invars=inputs, outvars=outputs, params=parameters)]


def _casts(place: JaxprEqn, sources: Sequence[Any], targets: Sequence[Any]) -> list[JaxprEqn]:
    def cast(source: Any, target: Any) -> JaxprEqn:
        parameters = {"new_dtype": target.aval.dtype, "weak_type": False, "sharding": None}
        changes: dict[str, Any] = {"primitive": lax.convert_element_type_p, "effects": no_effects}
        return place.replace(invars=[source], outvars=[target], params=parameters, **changes)

    return [cast(source, target) for source, target in zip(sources, targets, strict=True) if source is not target]
