"""Applies a pointwise equation to arrays of another shape. An activation keeps its custom derivative."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal

from jaxconv.fusion.jaxprs.atoms import shape_of, type_of
from jaxconv.fusion.jaxprs.bodies import bodies
from jaxconv.fusion.jaxprs.pointwise import has_pointwise_equations, operation_name

_CUSTOM = "custom_jvp_call"


@dataclass(frozen=True)
class Resized:
    """`run` takes scalars and arrays of this `shape`. Equations with the same `key` are traced once."""

    key: Hashable
    shape: tuple[int, ...]
    equation: JaxprEqn = field(compare=False)

    @staticmethod
    def of(equation: JaxprEqn, shape: tuple[int, ...]) -> "Resized":
        return Resized((equation.primitive, *equation.params.items()), shape, equation)

    def run(self, *arrays: jax.Array) -> list[jax.Array]:
        return _applied(self.equation, self.shape, arrays)


def can_resize(equation: JaxprEqn, checked: frozenset[str] = frozenset()) -> bool:
    """A custom derivative's rule must be pointwise too, and so must those of the calls in it.

    It is traced with a tangent for every operand, so it must not ask which of them are zero.
    """
    if equation.params.get("symbolic_zeros") and len(equation.invars) > 1:
        return False
    if equation.primitive.name == _CUSTOM and (name := operation_name(equation)) not in checked:
        try:
            rule = _rule(equation)
        except Exception:
            return False
        if rule.consts or not has_pointwise_equations(rule.jaxpr):
            return False
        if not all(can_resize(each, checked | {name}) for each in rule.jaxpr.eqns):
            return False
    return all(can_resize(each, checked) for body in bodies(equation.params) for each in body.eqns)


def _rule(equation: JaxprEqn) -> Any:
    """A jaxpr from the operands and their tangents to the result and its tangent."""
    avals = [*map(type_of, equation.invars)]
    with equation.ctx.manager:
        return jax.make_jaxpr(partial(jax.jvp, partial(_bound, equation)))(avals, avals)


def _bound(equation: JaxprEqn, *arrays: Any) -> Any:
    return equation.primitive.bind(*arrays, **equation.primitive.get_bind_params(equation.params))


def _applied(equation: JaxprEqn, shape: tuple[int, ...], arrays: Sequence[Any]) -> list[jax.Array]:
    name, body = equation.primitive.name, next(bodies(equation.params), None)
    if name == "broadcast_in_dim":
        return [jnp.broadcast_to(arrays[0], shape if shape_of(equation.outvars[0]) else ())]
    if name != _CUSTOM:
        given = {key: None if key == "sharding" else value for key, value in equation.params.items()}
        return _evaluated(body, shape, arrays) if body else [equation.primitive.bind(*arrays, **given)]

    def function(*primals: Any) -> jax.Array:
        return _evaluated(body, shape, primals)[0]

    function.__name__ = operation_name(equation)
    custom: Any = jax.custom_jvp(function)
    custom.defjvp(lambda primals, tangents: tuple(_evaluated(_rule(equation).jaxpr, shape, [*primals, *tangents])))
    return [custom(*arrays)]


def _evaluated(jaxpr: Any, shape: tuple[int, ...], arrays: Sequence[Any]) -> list[jax.Array]:
    values = dict(zip(jaxpr.invars, arrays, strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for equation in jaxpr.eqns:
        values.update(zip(equation.outvars, _applied(equation, shape, read(equation.invars)), strict=True))
    return read(jaxpr.outvars)
