"""Makes one straight program of the bodies of two loops, of which the second reads stacks of the first."""

from collections.abc import Mapping
from typing import Any

from jax.extend.core import JaxprEqn, Literal, Var

from jaxconv.fusion.jaxprs.atoms import variables
from jaxconv.fusion.jaxprs.equations import Equations, Program, Readers, closed
from jaxconv.fusion.loops.scans import Operands, Scan
from jaxconv.fusion.loops.seam import seam


class Joined:
    """`jaxpr` takes the first body's operands, which stand for `early`, and gives the second body's results.

    Its seam reads the first's carry and the slices of the stacks that are `kept`, since others read them too. It gives
    what only the second loop has, which stands for `late`. The constants that are `fills` are made anew in the body.
    """

    def __init__(self, first: Scan, second: Scan, readers: Readers, fills: Mapping[Var, JaxprEqn]) -> None:
        self.first, self.second, self._fills = first, second, fills
        self._written = Equations(inlines=False, merges=False)
        self._constants, self._slices = dict[Var, Any](), dict[Var, Any]()
        whole = set(variables((*second.operands.constants, *second.operands.carry)))
        self.kept = [
            each for each in first.stacked if each in whole or any(own is not second.equation for own in readers[each])
        ]

        self.early, operands, atoms = self._operands(first)
        results = self._written.inline(first.body, atoms, first.equation.source_info)
        carried = len(first.operands.carry)
        self._slices.update(zip(first.stacked, results[carried:], strict=True))
        self.late, given, atoms = self._operands(second)
        self._written.add(seam(second.equation, [*results[:carried], *map(self._slices.get, self.kept)], given.all))
        results = self._written.inline(second.body, atoms, second.equation.source_info)
        jaxpr = closed(operands.all, Program(self._written.list, results)).jaxpr
        self.jaxpr = jaxpr.replace(debug_info=first.body.debug_info.with_unknown_names())

    def _operands(self, loop: Scan) -> tuple[Operands, Operands, list[Any]]:
        """The operands that are new, outside and inside, and then an atom for each that the loop's body takes."""
        outer, inner, types = Operands([], [], []), Operands([], [], []), iter(loop.body.invars)
        atoms: list[Any] = []
        for kind, known in enumerate((self._constants, None, self._slices)):
            for each, own in zip(loop.operands[kind], types, strict=False):
                if known is not None and isinstance(each, Literal):
                    atoms.append(each)
                elif known is not None and each in known:
                    atoms.append(known[each])
                elif known is self._constants and each in self._fills:
                    atoms.append(Var(own.aval))
                    self._written.add(self._fills[each].replace(outvars=atoms[-1:]))
                else:
                    atoms.append(Var(own.aval))
                    outer[kind].append(each)
                    inner[kind].append(atoms[-1])
                    if known is not None:
                        known[each] = atoms[-1]
        return outer, inner, atoms
