"""Reads a `scan` equation, and writes one. Its parameters differ between versions of JAX, so both go by types."""

from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Var
from jax.extend.source_info_util import new_name_stack

from jaxconv.fusion.jaxprs.atoms import is_viewable, type_of
from jaxconv.fusion.jaxprs.equations import Equations, Program, closed
from jaxconv.internals import placement
from jaxconv.ops.widths import evaluated, keeping
from jaxconv.plan import require

_PARAMETERS = frozenset(("jaxpr", "length", "reverse", "unroll", "num_consts", "num_carry", "ft_in", "ft_out"))


def stacks_among(atoms: Sequence[Any], parts: Sequence[Any]) -> list[tuple[Any, Any]]:
    """Those of a loop's operands or results that are stacks with elements, each with its slice among the body's."""
    return [pair for pair in zip(atoms, parts, strict=True) if is_viewable(pair[0]) and _is_stack(*pair)]


def _is_stack(atom: Any, part: Any) -> bool:
    return type_of(atom).ndim > type_of(part).ndim


class Operands(NamedTuple):
    """A loop's, as the program has them or as its body does. The body has a slice of each of the `stacks`."""

    constants: list[Any]
    carry: list[Any]
    stacks: list[Any]

    @property
    def all(self) -> list[Any]:
        return [*self.constants, *self.carry, *self.stacks]

    def arranged(self, atoms: Sequence[Any]) -> "Operands":
        """As many of each kind as these have."""
        rest = iter(atoms)
        return Operands(*([*islice(rest, len(each))] for each in self))


class Scan(NamedTuple):
    equation: JaxprEqn
    operands: Operands

    @staticmethod
    def of(equation: JaxprEqn) -> "Scan":
        """Raises UnservedError unless it is a plain loop over arrays."""
        given, body = equation.params, equation.params["jaxpr"]
        unknown = sorted(key for key, value in given.items() if value and key not in _PARAMETERS)
        require(not unknown, f"jaxconv does not know the loop's parameter {', '.join(unknown)}")
        require(isinstance(given["length"], int) and given["length"], "the loop's length is 0 or symbolic")
        require(not body.effects, "the loop has effects")
        require(not any(placement(equation)), "the loop has a placement")
        has_arrays = all(isinstance(each, ShapedArray) for each in (*body.in_avals, *body.out_avals))
        require(has_arrays and not (body.consts or body.jaxpr.is_high), "the loop holds more than arrays")
        spaces = {each.memory_space for each in (*body.in_avals, *body.out_avals)}
        require(spaces <= {jax.memory.Space.Device}, "the loop keeps arrays in the host's memory")
        sides = (equation.invars, body.jaxpr.invars), (equation.outvars, body.jaxpr.outvars)
        whole, carried = (len(atoms) - sum(map(_is_stack, atoms, parts)) for atoms, parts in sides)
        atoms = equation.invars
        return Scan(equation, Operands(atoms[: whole - carried], atoms[whole - carried : whole], atoms[whole:]))

    @property
    def body(self) -> Any:
        return self.equation.params["jaxpr"].jaxpr

    @property
    def length(self) -> int:
        return self.equation.params["length"]

    @property
    def bare(self) -> "Scan":
        """Without the names of its scopes, for equations that have those already or are inside it."""
        source = self.equation.source_info.replace(name_stack=new_name_stack())
        return self._replace(equation=self.equation.replace(source_info=source))

    @property
    def stacked(self) -> list[Var]:
        """The results that follow the carry."""
        return self.equation.outvars[len(self.operands.carry) :]

    def like(self, written: Equations, outer: Operands, inner: Operands, body: Program) -> list[Any]:
        """Adds a loop of this length and direction, and returns its results."""
        jaxpr, carried, atoms = closed(inner.all, body), len(inner.carry), written.read(outer.all)

        def run(*arrays: jax.Array) -> list[jax.Array]:
            given = inner.arranged(arrays)

            def step(carry: list[jax.Array], slices: list[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
                results = evaluated(jaxpr, *given.constants, *carry, *slices)
                return results[:carried], results[carried:]

            settings = {key: self.equation.params[key] for key in ("length", "reverse", "unroll")}
            carry, stacks = lax.scan(step, given.carry, given.stacks, **settings)
            return [*carry, *stacks]

        with self.equation.ctx.manager, jax.disable_jit(False), keeping([*jaxpr.in_avals, *jaxpr.out_avals]):
            loop = jax.make_jaxpr(run)(*map(type_of, atoms)).jaxpr
        return written.inline(loop, atoms, self.equation.source_info)
