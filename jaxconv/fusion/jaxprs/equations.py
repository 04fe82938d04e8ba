"""One list of equations, with calls inlined, equal equations merged and dead ones dropped."""

import os
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from operator import is_
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, primitives

from jaxconv.fusion.jaxprs.atoms import variables
from jaxconv.fusion.jaxprs.primitives import is_pure
from jaxconv.internals import is_unspecified, placement

_PACKAGE = f"{Path(__file__).parents[2]}{os.sep}"

Readers = dict[Var, list[JaxprEqn | None]]  # None stands for the caller.


class Program(NamedTuple):
    """What goes from one stage to the next: equations in order, and the atoms that the caller gets."""

    equations: list[JaxprEqn]
    results: list[Any]


class Equations:
    """Collects equations in order. A variable whose equation was inlined or merged is replaced wherever it is read."""

    def __init__(self, *, inlines: bool, merges: bool = True) -> None:
        self.inlines, self.merges = inlines, merges
        self.list: list[JaxprEqn] = []
        self._replaced: dict[Var, Any] = {}
        self._known: dict[Hashable, JaxprEqn] = {}

    def read(self, atoms: Iterable[Any]) -> list[Any]:
        return [atom if isinstance(atom, Literal) else self._replaced.get(atom, atom) for atom in atoms]

    def replace(self, variables: Iterable[Var], atoms: Iterable[Any]) -> None:
        self._replaced.update(zip(variables, atoms, strict=True))

    def add(self, equation: JaxprEqn) -> None:
        equation = reading(equation, self.read(equation.invars))
        if self.inlines and _is_plain_call(equation):
            source = equation.source_info
            if not is_ours(equation):
                source = source.replace(name_stack=source.name_stack.extend(f"jit({equation.params['name']})"))
            self.open(equation.replace(source_info=source), equation.params["jaxpr"].jaxpr)
        elif not self.merges or (first := self._first_like(equation)) is equation:
            self.list.append(equation)
        else:
            self.replace(equation.outvars, first.outvars)

    def _first_like(self, equation: JaxprEqn) -> JaxprEqn:
        return self._known.setdefault(_key(equation), equation) if is_pure(equation) else equation

    def open(self, call: JaxprEqn, body: Any) -> None:
        """Adds the equations of a call's body in its place."""
        self.replace(call.outvars, self.inline(body, self.read(call.invars), call.source_info))

    def program(self, results: Iterable[Any]) -> Program:
        """What has been collected, as far as these results need it."""
        atoms = self.read(results)
        return Program(leading_to(self.list, atoms), atoms)

    def inline(self, jaxpr: Any, inputs: Sequence[Any], source: Any) -> list[Any]:
        """Adds a copy of the jaxpr's equations as if called from `source`, and returns its results."""
        renamed = dict(zip(jaxpr.invars, inputs, strict=True))

        def read(atoms: Iterable[Any]) -> list[Any]:
            return [atom if isinstance(atom, Literal) else renamed[atom] for atom in atoms]

        for equation in jaxpr.eqns:
            renamed.update((variable, Var(variable.aval)) for variable in equation.outvars)
            own = equation.source_info
            traceback = own.traceback + source.traceback if own.traceback and source.traceback else source.traceback
            joined = own.replace(name_stack=source.name_stack + own.name_stack, traceback=traceback)
            self.add(equation.replace(invars=read(equation.invars), outvars=read(equation.outvars), source_info=joined))
        return self.read(read(jaxpr.outvars))


def closed(operands: Sequence[Var], program: Program) -> ClosedJaxpr:
    information = jax.api_util.debug_info("jaxconv", closed, (), {}).with_unknown_names()
    return ClosedJaxpr(Jaxpr((), operands, program.results, program.equations, debug_info=information), ())


def reading(equation: JaxprEqn, atoms: list[Any]) -> JaxprEqn:
    """The equation with these operands. Most keep theirs, and copies of those would only busy the garbage collector."""
    return equation if all(map(is_, atoms, equation.invars)) else equation.replace(invars=atoms)


def leading_to(equations: Sequence[JaxprEqn], results: Iterable[Any]) -> list[JaxprEqn]:
    """The equations, less the pure ones that nothing needs."""
    needed, kept = set(variables(results)), []
    for equation in reversed(equations):
        if not is_pure(equation) or not needed.isdisjoint(equation.outvars):
            needed.update(variables(equation.invars))
            kept.append(equation)
    return kept[::-1]


def between(known: Iterable[Any], equations: Sequence[JaxprEqn], results: Iterable[Any]) -> list[JaxprEqn]:
    """The equations that lead from the known values to the results. None may have an effect."""
    at_hand, kept = set(variables(known)), []
    needed = set(variables(results)) - at_hand
    for equation in reversed(equations):
        if not needed.isdisjoint(equation.outvars):
            needed.update(set(variables(equation.invars)) - at_hand)
            kept.append(equation)
    return kept[::-1]


def retyped(chain: Iterable[JaxprEqn], operands: Sequence[Any], dtype: np.dtype) -> list[JaxprEqn]:
    """Copies that give this type, of equations that each read only the one before. The first reads the `operands`."""
    copies = []
    for equation in chain:
        aval: Any = equation.outvars[0].aval
        copies.append(equation.replace(invars=[*operands], outvars=[Var(aval.update(dtype=dtype, weak_type=False))]))
        operands = copies[-1].outvars
    return copies


def readers_of(equations: Sequence[JaxprEqn], results: Sequence[Any]) -> Readers:
    readers: Readers = defaultdict(list)
    for reader, atoms in (*((each, each.invars) for each in equations), (None, results)):
        for variable in variables(atoms):
            readers[variable].append(reader)
    return readers


def is_ours(call: JaxprEqn) -> bool:
    """Whether it is a `jit` of one of our own functions, whose names mean nothing to users."""
    return (call.params["jaxpr"].jaxpr.debug_info.func_filename or "").startswith(_PACKAGE)


def _is_plain_call(equation: JaxprEqn) -> bool:
    """Whether it is a `jit` that only groups equations: one with no effect, constant, sharding, layout or placement."""
    if equation.primitive is not primitives.jit_p:
        return False
    parameters, body = equation.params, equation.params["jaxpr"]
    shardings = (*parameters["in_shardings"], *parameters["out_shardings"])
    return (
        all(map(is_unspecified, shardings))
        and all(each is None for each in (*parameters["in_layouts"], *parameters["out_layouts"]))
        and not (body.effects or body.consts or body.jaxpr.is_high or parameters["compiler_options_kvs"])
        and not any(placement(equation))
    )


def _key(equation: JaxprEqn) -> Hashable:
    """A constant counts by its bytes, which tell -0 from 0. It is one tuple, as each busies the garbage collector."""
    inputs = [
        (atom.aval, np.asarray(atom.val).tobytes()) if isinstance(atom, Literal) else atom for atom in equation.invars
    ]
    given = equation.params
    return equation.primitive, equation.outvars[0].aval, *placement(equation), *inputs, *given, *given.values()
