"""Lists the large operations that a program leaves to XLA, for `explain`."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from math import prod
from typing import Any

from jax import lax
from jax.extend.core import JaxprEqn
from tabulate import tabulate

from jaxconv.api.tracing import source_line
from jaxconv.fusion.assign.totals import pixel_sum
from jaxconv.fusion.indexing.frames import renaming
from jaxconv.fusion.jaxprs.atoms import is_viewable, variables
from jaxconv.fusion.jaxprs.bodies import bodies, primitives_in
from jaxconv.fusion.jaxprs.notes import MARK as NOTE
from jaxconv.fusion.jaxprs.pointwise import is_pointwise, operation_name
from jaxconv.ops.fused import FUSED
from jaxconv.ops.group import GROUP
from jaxconv.ops.primitives import PRIMITIVES

_OURS = frozenset(each.name for each in (GROUP, FUSED, *PRIMITIVES.values(), lax.conv_general_dilated_p))
_LARGE_BYTES, _SHOWN = 2**20, 12


@dataclass(frozen=True)
class Left:
    """One operation. A chain of pointwise ones counts once, by its last. `tensor` is the largest that it touches."""

    operation: str
    tensor: str
    bytes: int
    reason: str
    source: str = field(default="", compare=False)


def left_to_xla(jaxpr: Any, fuses: bool) -> Iterator[Left]:
    read_whole = set(variables(jaxpr.outvars))
    for equation in reversed(jaxpr.eqns):
        if _is_transparent(equation):
            read_whole.update(variables(equation.invars) if equation.outvars[0] in read_whole else ())
        elif not is_pointwise(equation) and not _is_sum(equation):
            read_whole.update(variables(equation.invars))
    for equation in jaxpr.eqns:
        name, notes = equation.primitive.name, _notes(equation)
        if not equation.outvars or name in _OURS or _is_transparent(equation):
            continue
        is_fusible = is_pointwise(equation) or _is_sum(equation)
        if not _OURS.isdisjoint(primitives_in(equation.params)):
            yield from (each for body in bodies(equation.params) for each in left_to_xla(body, fuses))
            continue
        read = () if is_pointwise(equation) or name in ("slice", "dynamic_slice", "gather") else equation.invars
        tensors = [atom.aval for atom in (*equation.outvars, *read) if is_viewable(atom)]
        is_last = notes or not is_pointwise(equation) or equation.outvars[0] in read_whole
        if is_last and tensors and _bytes(largest := max(tensors, key=_bytes)) >= _LARGE_BYTES:
            unreached = (
                "it does not follow pointwise from a pass under accelerate" if fuses else "the option fuse is off"
            )
            reason = notes[-1] if notes else unreached if is_fusible else "no epilogue can do it"
            yield Left(
                operation_name(equation), largest.str_short(True), _bytes(largest), reason, source_line(equation)
            )


def table_of(operations: Iterable[Left]) -> str:
    """Equal operations share a line, and those with the most bytes come first."""
    counts = Counter((each, each.source) for each in operations)
    cells = [(left.operation, left.tensor, n, n * left.bytes, left.reason, at) for (left, at), n in counts.items()]
    cells.sort(key=lambda cell: -cell[3])
    table = tabulate(cells[:_SHOWN], ("left to XLA", "tensor", "times", "bytes", "why", "source"), intfmt=",")
    return table + f"\nand {sum(cell[2] for cell in cells[_SHOWN:])} smaller ones" * (len(cells) > _SHOWN)


def _notes(equation: JaxprEqn) -> list[str]:
    names = (each.name for each in equation.source_info.name_stack.stack)
    return [name.removeprefix(NOTE) for name in names if name.startswith(NOTE)]


def _is_sum(equation: JaxprEqn) -> bool:
    return operation_name(equation) in ("reduce_sum", pixel_sum.__name__)


def _is_transparent(equation: JaxprEqn) -> bool:
    is_marker = equation.primitive.name in ("broadcast_in_dim", "optimization_barrier", "sharding_constraint", "iota")
    return is_marker or renaming(equation) is not None


def _bytes(aval: Any) -> int:
    return prod(aval.shape) * aval.dtype.itemsize
