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
        arrays, last_reads = self._lives()
        for index, step in enumerate(self.steps):
            if any(made.get(each, -1) >= index for each in variables(step.invars)):
                raise AssertionError(f"step {index} of the schedule reads a value before it is made")
            for atom in (step.invars[at] for at in step.spent) if isinstance(step, Placed) else ():
                if (array := arrays.get(atom, atom)) not in made or last_reads[array] > index:
                    raise AssertionError(f"step {index} of the schedule overwrites a value that is still needed")

    def _lives(self) -> tuple[dict[Var, Var], dict[Var, int]]:
        """The array that each value is another name for, and the last step that reads each array."""
        arrays, last_reads = dict[Var, Var](), dict[Var, int]()
        for index, step in enumerate(self.steps):
            own = [arrays.get(each, each) for each in variables(step.invars)]
            if own and is_alias(step):
                arrays[step.outvars[0]] = own[0]
            else:
                last_reads.update(dict.fromkeys(own, index))
        return arrays, last_reads | {arrays.get(each, each): len(self.steps) for each in variables(self.results)}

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
    is_barrier = isinstance(step, JaxprEqn) and step.primitive.name == "optimization_barrier"
    return is_barrier or (isinstance(step, JaxprEqn) and renaming(step) is not None)
