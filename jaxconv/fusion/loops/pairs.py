"""Finds a loop that reads the stacks of an earlier one, and fuses their bodies together.

Each iteration of the second reads the slices that one iteration of the first wrote. So their bodies make a straight
program, and whatever the fuser stores before its seam and reads after it must be stacked.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from jaxconv.fusion.jaxprs.atoms import bytes_of, variables
from jaxconv.fusion.jaxprs.equations import Equations, Program, Readers, readers_of
from jaxconv.fusion.jaxprs.notes import noted
from jaxconv.fusion.jaxprs.primitives import name_of
from jaxconv.fusion.loops.joining import Joined
from jaxconv.fusion.loops.parting import Parted
from jaxconv.fusion.loops.primitive import held
from jaxconv.fusion.loops.scans import Scan, stacks_among
from jaxconv.ops.convolution import Options
from jaxconv.plan import UnservedError


def with_loops_joined(
    program: Program,
    loops: Sequence[JaxprEqn],
    together: Callable[[Any], Any],
    alone: Callable[[JaxprEqn], JaxprEqn],
    options_of: Callable[[JaxprEqn], Options],
) -> Program:
    """`together` fuses the jaxpr of two of the `loops`. Every other equation goes through `alone`.

    Each of the loops is then held for its lowering.
    """
    if not loops:
        return Program([*map(alone, program.equations)], program.results)
    readers, pairs, refusals = readers_of(*program), dict[JaxprEqn, Parted](), dict[JaxprEqn, str]()
    fills = {each.outvars[0]: each for each in program.equations if _is_fill(each)}
    for both in _linked(loops, readers):
        if pairs.keys().isdisjoint(both):
            try:
                joined = Joined(Scan.of(both[0]), Scan.of(both[1]), readers, fills)
                pairs |= dict.fromkeys(both, Parted(joined, together(joined.jaxpr)))
            except UnservedError as reason:
                refusals |= dict.fromkeys(both, f"JAX chose what is stacked, as {reason}")
    written, known = Equations(inlines=False, merges=False), set(loops)
    for equation in program.equations:
        start = len(written.list)
        if (pair := pairs.get(equation)) is None:
            written.add(noted(alone(equation), refusals.get(equation, "")))
        elif equation is pair.joined.first.equation:
            pair.write_first(written)
        else:
            pair.write_second(written)
        if equation in known:
            written.list[start:] = (each for own in written.list[start:] for each in held(own, options_of(equation)))
    return written.program(program.results)


def _linked(loops: Sequence[JaxprEqn], readers: Readers) -> Iterator[tuple[JaxprEqn, JaxprEqn]]:
    """Those with the most bytes of stacks between them come first."""
    links, known = Counter[tuple[JaxprEqn, JaxprEqn]](), set(loops)
    for first in loops:
        for stack, _ in stacks_among(first.outvars, first.params["jaxpr"].jaxpr.outvars):
            for second in (each for each in dict.fromkeys(readers[stack]) if each and each in known):
                if stack in dict(stacks_among(second.invars, second.params["jaxpr"].jaxpr.invars)):
                    links[first, second] += bytes_of(stack)
    return (both for both, _ in links.most_common())


def _is_fill(equation: JaxprEqn) -> bool:
    """JAX moves one out of a loop, where the body would have to read it."""
    return name_of(equation) == "broadcast_in_dim" and not variables(equation.invars)
