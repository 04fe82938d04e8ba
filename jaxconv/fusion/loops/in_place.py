"""Writes a loop whose calls read and write their slices of its stacks in place.

A stack that it writes is part of its carry. Each iteration writes one slice of it, once, and reads only that one.
"""

from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Var

from jaxconv.fusion.jaxprs.atoms import bytes_of, dtype_name, is_viewable, type_of
from jaxconv.fusion.jaxprs.equations import Equations, readers_of
from jaxconv.fusion.jaxprs.splicing import inlined, typed_like
from jaxconv.fusion.loops.opening import Bases, opened
from jaxconv.fusion.loops.scans import Operands, Scan
from jaxconv.gpu import Gpu
from jaxconv.ops.custom_call import CALL
from jaxconv.ops.stacks import OnStacks, unfilled
from jaxconv.problem import ITEMSIZE


class InPlace:
    """`taken` are the loop's operands whose slice a call reads, and its results whose slice a call writes."""

    def __init__(self, scan: Scan) -> None:
        self.scan, self.taken = scan, set[Var]()
        self._inner, carried = scan.operands.arranged(scan.body.invars), len(scan.operands.carry)
        equations, results = opened(scan.body, self._inner)
        self._bases, self._written = Bases(equations), Equations(inlines=False, merges=False)
        self._index = Var(ShapedArray((), jnp.dtype("int32")))
        slices = dict(zip(scan.stacked, results[carried:], strict=True))
        pairs = zip(self._inner.stacks, scan.operands.stacks, strict=True)
        read = {own: each for own, each in pairs if _is_plain(each)}
        self._carried = [each for each, own in slices.items() if _is_plain(each) and isinstance(own, Var)]
        self._first = {each: Var(each.aval) for each in (*read.values(), *self._carried)}  # As an iteration starts.
        self._latest = dict(self._first)
        self._homes = dict(read)  # The stack that holds a base by now.
        self._due = defaultdict[Var, list[Var]](list)  # The stacks that are to get a base.
        for stack in self._carried:
            self._due[self._bases[slices[stack]]].append(stack)

        for value in scan.body.invars:
            self._store(value)
        for equation in equations:
            self._add(equation)
        self._others = [each for each in scan.stacked if each not in self._carried]
        stacks = *map(self._latest.get, self._carried), *map(slices.get, self._others)
        self._body = self._written.program([*results[:carried], *stacks])
        needed = readers_of(*self._body)
        self._whole = [each for each in dict.fromkeys(read.values()) if needed[self._first[each]]]

    def write(self, written: Equations, gpu: Gpu) -> None:
        scan, outer, inner = self.scan, self.scan.operands, self._inner
        after = max(filter(_is_plain, outer.carry + outer.stacks), key=bytes_of, default=None)
        settings = scan.length, tuple(map(type_of, self._carried)), gpu
        indices, *empty = inlined(written, scan.equation, _start, settings, written.read([after] if after else []))
        outer = Operands([*outer.constants, *self._whole], [*outer.carry, *empty], [*outer.stacks, indices])
        whole, carried = ([*map(self._first.get, each)] for each in (self._whole, self._carried))
        inner = Operands([*inner.constants, *whole], [*inner.carry, *carried], [*inner.stacks, self._index])
        results = [*scan.equation.outvars[: len(scan.operands.carry)], *self._carried, *self._others]
        written.replace(results, scan.like(written, outer, inner, self._body))

    def _add(self, equation: JaxprEqn) -> None:
        if equation.primitive is CALL:
            self._add_call(equation)
        elif equation.primitive is lax.optimization_barrier_p:
            self._add_barrier(equation)
        else:
            self._written.add(equation)
        for value in equation.outvars:
            self._store(value)

    def _add_call(self, equation: JaxprEqn) -> None:
        call = OnStacks(equation.params, len(equation.invars), self.scan.length)
        read = {at: home for at, each in enumerate(equation.invars) if (home := self._home(each)) and call.can_read(at)}
        due = [at for at, each in enumerate(equation.outvars) if self._due[each] and call.can_write(at)]
        stored = {at: self._due[equation.outvars[at]].pop() for at in due[: max(0, call.room - 1)]}
        if not (read or stored):
            return self._written.add(equation)
        operands = [self._latest[read[at]] if at in read else each for at, each in enumerate(equation.invars)]
        operands += inlined(self._written, equation, _for_each, call.instances, [self._index])
        operands += map(self._latest.__getitem__, stored.values())
        self._latest.update({stack: Var(stack.aval) for stack in stored.values()})
        results = [self._latest[stored[at]] if at in stored else each for at, each in enumerate(equation.outvars)]
        parameters = call.parameters(read, {at: stack.aval for at, stack in stored.items()})
        self._written.add(equation.replace(invars=operands, outvars=results, params=parameters))
        self.taken.update({*read.values()} - {*self._carried}, stored.values())
        for at, stack in stored.items():
            self._homes[equation.outvars[at]] = stack
            self._load(equation.outvars[at], equation)

    def _add_barrier(self, equation: JaxprEqn) -> None:
        """A stack keeps a value's bits as a barrier does, and XLA would copy the slice out for one."""
        pairs = [*zip(equation.invars, equation.outvars, strict=True)]
        for new in (new for old, new in pairs if self._home(old)):
            self._load(new, equation)
        if rest := [pair for pair in pairs if not self._home(pair[0])]:
            self._written.add(equation.replace(invars=[old for old, _ in rest], outvars=[new for _, new in rest]))

    def _home(self, atom: Any) -> Var | None:
        return self._homes.get(self._bases[atom]) if isinstance(atom, Var) else None

    def _load(self, value: Var, place: JaxprEqn) -> None:
        atoms = [self._latest[self._homes[self._bases[value]]], self._index]
        self._written.replace([value], inlined(self._written, place, _slice, value.aval, atoms))

    def _store(self, value: Var) -> None:
        """XLA writes a value into the stack as it computes it. Our calls read it there, so it needs no other place."""
        for stack in self._due.pop(value, ()):
            atoms = [self._latest[stack], *self._written.read([value]), self._index]
            (self._latest[stack],) = inlined(self._written, self.scan.bare.equation, _updated, (), atoms)
            self._homes.setdefault(value, stack)


def _is_plain(atom: Any) -> bool:
    return is_viewable(atom) and dtype_name(atom) in ITEMSIZE


def _start(settings: Any, *after: jax.Array) -> list[jax.Array]:
    length, types, gpu = settings
    indices = lax.iota("int32", length)
    return [indices, *unfilled(types, (*after, indices)[0], gpu)]


def _for_each(instances: tuple[int, ...], index: jax.Array) -> jax.Array:
    return lax.broadcast(index, instances)


def _slice(aval: Any, stack: jax.Array, index: jax.Array) -> jax.Array:
    return typed_like(lax.dynamic_index_in_dim(stack, index, allow_negative_indices=False).reshape(aval.shape), aval)


def _updated(_: Any, stack: jax.Array, value: jax.Array, index: jax.Array) -> jax.Array:
    """Without the barrier, XLA could give the slice's readers the value itself."""
    own = value.reshape(stack.shape[1:])
    return lax.optimization_barrier(lax.dynamic_update_index_in_dim(stack, own, index, 0, allow_negative_indices=False))
