"""A *schedule* is the calls and the equations that are left to XLA, in the order in which they can run."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn, Var

from jaxconv.fusion.indexing.frames import renaming
from jaxconv.fusion.jaxprs.atoms import variables
from jaxconv.fusion.jaxprs.listing import Listing
from jaxconv.fusion.schedule.calls import Call


@dataclass(frozen=True, eq=False)
class Placed:
    """A call with its operands and results, as an equation has them. A result may overwrite the operands `spent`."""

    call: Call
    invars: list[Any]
    outvars: list[Var]
    spent: tuple[int, ...]


Step = Placed | JaxprEqn


class Schedule(NamedTuple):
    steps: list[Step]
    results: list[Any]

    def check(self) -> None:
        """Raises AssertionError unless each operand is made before it is read, and nothing live is overwritten."""
        made = {each: index for index, step in enumerate(self.steps) for each in step.outvars}
        ends = self.ends()
        for index, step in enumerate(self.steps):
            if any(made.get(each, -1) >= index for each in variables(step.invars)):
                raise AssertionError(f"step {index} of the schedule reads a value before it is made")
            if isinstance(step, Placed) and any(ends[step.invars[at]] > index for at in step.spent):
                raise AssertionError(f"step {index} of the schedule overwrites a value that is still needed")

    def ends(self) -> dict[Var, int]:
        """For each value, the last step that reads its memory under any name. The caller's arrays outlive them all."""
        arrays, last_reads, end = dict[Var, Var](), dict[Var, int](), len(self.steps)
        for index, step in enumerate(self.steps):
            for each in variables(step.invars):
                if each not in arrays:
                    arrays[each], last_reads[each] = each, end
            read = [arrays[each] for each in variables(step.invars)]
            if read and is_alias(step):
                arrays[step.outvars[0]] = read[0]
            else:
                last_reads.update({each: max(index, last_reads.get(each, 0)) for each in read})
                arrays.update({each: each for each in step.outvars})
        last_reads.update({arrays[each]: end for each in variables(self.results) if each in arrays})
        return {value: last_reads.get(array, 0) for value, array in arrays.items()}

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        listing = Listing()
        for step in self.steps:
            if isinstance(step, Placed):
                call = step.call
                words = [f"{call.kind.operands[i]}({each.epilogue.summary})" for i, each in call.prologues.items()]
                words += [call.expression.epilogue.summary] if call.expression else []
                name = call.kind if call.entry else "sweep"
                line = listing.line(step, f"{name}[{' '.join(words)}]" if words else name)
                yield line + "".join(f", may overwrite {listing.name(step.invars[at])}" for at in step.spent)
            else:
                yield listing.equation(step)
        yield listing.ending(self.results)


def is_alias(step: Step) -> bool:
    """Whether its result is its operand's memory under another name."""
    if isinstance(step, Placed) or len(step.outvars) != 1:
        return False
    return step.primitive.name == "optimization_barrier" or renaming(step) is not None
