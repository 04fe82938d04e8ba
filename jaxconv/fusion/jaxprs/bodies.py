"""Walks the jaxprs that a program nests in the parameters of its equations."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from types import NoneType
from typing import Any
from weakref import WeakKeyDictionary

import jax
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from jaxconv.internals import check_high_primitive, is_high_primitive, is_root_finder
from jaxconv.ops.widths import evaluated

_PLAIN = (NoneType, int, str, np.dtype, jax.sharding.Sharding)
# Outside jit, an inner jit is compiled again unless it gets the same jaxpr as before.
_rewritten: WeakKeyDictionary[Any, dict["Walk", Any]] = WeakKeyDictionary()
_primitives: WeakKeyDictionary[Any, frozenset[str]] = WeakKeyDictionary()


def bodies(value: Any) -> Iterator[Any]:
    """The jaxprs in a parameter of an equation, or in a dictionary of them."""
    if isinstance(value, Jaxpr | ClosedJaxpr):
        yield getattr(value, "jaxpr", value)
    elif isinstance(value, jax.stages.Traced):
        yield from bodies(value.jaxpr)
    elif is_high_primitive(value):
        yield from bodies(value.params)
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from bodies(item)


def primitives_in(value: Any) -> frozenset[str]:
    """The names of those in a parameter's jaxprs, at any depth."""
    parameters = [each for each in (value.values() if isinstance(value, dict) else [value]) if not _is_plain(each)]
    if not parameters:
        return frozenset()
    hidden = [lax.conv_general_dilated_p.name] * any(map(is_root_finder, parameters))  # It may have one.
    return frozenset(hidden).union(*map(_primitives_of, bodies(parameters)))


def _primitives_of(jaxpr: Any) -> frozenset[str]:
    if (found := _primitives.get(jaxpr)) is None:
        for each in jaxpr.eqns:
            check_high_primitive(each)
        inner = (primitives_in(each.params) for each in jaxpr.eqns if each.params)
        found = _primitives[jaxpr] = frozenset(each.primitive.name for each in jaxpr.eqns).union(*inner)
    return found


def _is_plain(parameter: Any) -> bool:
    """Most parameters are sizes and names, and this is asked of every equation many times."""
    first = parameter[0] if type(parameter) is tuple and parameter else parameter
    return isinstance(first, _PLAIN) and (first is parameter or all(isinstance(each, _PLAIN) for each in parameter))


@dataclass(frozen=True)
class Walk:
    """Rewrites each jaxpr in a parameter that has one of the `wanted` primitives. Anything else is returned itself."""

    wanted = frozenset[str]()

    def rewritten(self, jaxpr: Any) -> Any:
        raise NotImplementedError

    def parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        return {name: self(value) for name, value in parameters.items()}

    def with_bodies(self, equation: JaxprEqn) -> JaxprEqn:
        """A Pallas kernel is no place for a custom call."""
        parameters = equation.params if equation.primitive.name == "pallas_call" else self(equation.params)
        return equation if parameters is equation.params else equation.replace(params=parameters)

    def __call__(self, value: Any) -> Any:
        if self.wanted.isdisjoint(primitives_in(value)):
            return value
        if isinstance(value, tuple | list):
            return getattr(value, "_make", type(value))(map(self, value))
        if isinstance(value, dict):
            return self.parameters(value)
        if isinstance(value, jax.stages.Traced):
            return self._traced(value)
        if is_high_primitive(value):
            rewritten, parameters = copy.copy(value), self(value.params)
            if is_root_finder(value):
                functions = {name: each for name, each in parameters.items() if callable(each)}
                parameters = parameters | {name: partial(self._called, each) for name, each in functions.items()}
            vars(rewritten).update(parameters, params=parameters)
            return rewritten
        known = _rewritten.setdefault(value, {})
        if self not in known:
            is_open = isinstance(value, Jaxpr)
            known[self] = self.rewritten(value) if is_open else value.replace(jaxpr=self.rewritten(value.jaxpr))
        return known[self]

    def _called(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        jaxpr, shapes = jax.make_jaxpr(lambda: function(*args, **kwargs), return_shape=True)()
        return jax.tree.unflatten(jax.tree.structure(shapes), evaluated(self(jaxpr)))

    def _traced(self, traced: Any) -> Any:
        args, kwargs = jax.tree.unflatten(traced.in_tree, traced.jaxpr.in_avals)
        return jax.jit(partial(self._called, traced)).trace(*args, **kwargs)
