"""Cuts the fused bodies of two loops apart at their seam, and stacks the values that cross it."""

from collections.abc import Iterable
from typing import Any

from jax.extend.core import JaxprEqn, Var

from jaxconv.fusion.jaxprs.atoms import bytes_of, is_viewable, type_of, variables
from jaxconv.fusion.jaxprs.equations import Equations, Program, between
from jaxconv.fusion.jaxprs.pointwise import is_pointwise
from jaxconv.fusion.jaxprs.primitives import Kind, Trait, is_widening, row_of
from jaxconv.fusion.loops.joining import Joined
from jaxconv.fusion.loops.packing import packed
from jaxconv.fusion.loops.scans import Operands
from jaxconv.fusion.loops.seam import SEAM
from jaxconv.fusion.schedule.cut import fewest_bytes
from jaxconv.plan import require


class Parted:
    """Raises UnservedError if more would be stacked than was. So what a checkpoint did not save stays unsaved."""

    def __init__(self, joined: Joined, fused: Any) -> None:
        place = next(index for index, each in enumerate(fused.eqns) if each.primitive is SEAM)
        self.joined, self._seam, self._early = joined, fused.eqns[place], fused.eqns[:place]
        self._operands = joined.early.arranged(fused.invars)
        kept = self._seam.invars[len(joined.early.carry) :]
        # What the second loop can read of the first with no new stack, and the operand that gives it.
        self._constants = dict(zip(self._operands.constants, joined.early.constants, strict=True))
        self._slices = dict(zip(self._operands.stacks, joined.early.stacks, strict=True))
        self._slices |= {own: stack for own, stack in zip(kept, joined.kept, strict=True) if isinstance(own, Var)}

        late, at_hand = fused.eqns[place + 1 :], {*self._constants, *self._slices}
        read = variables((*(each for equation in late for each in equation.invars), *fused.outvars))
        made = {*fused.invars, *(each for equation in self._early for each in equation.outvars)}
        wanted = [each for each in dict.fromkeys(read) if each in made]
        self._crossing = fewest_bytes(wanted, self._early, at_hand, _is_repeatable)
        self._new = [each for each in self._crossing if each not in at_hand]
        self._late = Program([*between(self._crossing, self._early, wanted), *late], fused.outvars)

        before = _bytes({*joined.first.stacked} - {*joined.kept} & {*variables(joined.second.operands.stacks)})
        after = _bytes(self._new) * joined.first.length
        require(after <= before, f"ours would take {after / 1e6:.0f} MB, against {before / 1e6:.0f}")
        self._new, self._early, self._late = packed(self._new, self._early, self._late, joined.first.equation)

    def write_first(self, written: Equations) -> None:
        first, carried = self.joined.first, len(self.joined.early.carry)
        body = Program(self._early, [*self._seam.invars, *self._new])
        results = first.bare.like(written, self.joined.early, self._operands, body)
        known = [*first.equation.outvars[:carried], *self.joined.kept]
        written.replace(known, results[: len(known)])
        self._slices.update(zip(self._new, results[len(known) :], strict=True))

    def write_second(self, written: Equations) -> None:
        second, late = self.joined.second, self.joined.late
        constants = [each for each in self._crossing if each in self._constants]
        slices = [each for each in dict.fromkeys((*self._crossing, *self._new)) if each in self._slices]
        slices = [each for each in slices if each not in self._constants]
        own = late.arranged(self._seam.outvars)
        inner = Operands([*constants, *own.constants], own.carry, [*slices, *own.stacks])
        outer = Operands(
            [*map(self._constants.get, constants), *late.constants],
            late.carry,
            [*map(self._slices.get, slices), *late.stacks],
        )
        written.replace(second.equation.outvars, second.bare.like(written, outer, inner, self._late))


def _bytes(values: Iterable[Var]) -> int:
    return sum(map(bytes_of, filter(is_viewable, values)))


def _is_repeatable(equation: JaxprEqn) -> bool:
    """Whether the second loop may run it too. It gives the same bits anywhere, or XLA repeats it for each reader."""
    row = row_of(equation)
    if is_widening(equation) or (row.kind is Kind.MOVE and Trait.RENAMES in row.traits):
        return True
    return is_pointwise(equation) and max(type_of(e).size for e in equation.invars) < type_of(equation.outvars[0]).size
