"""Makes the passes of neighbouring pieces one pass, which reads them in turn into one accumulator.

It comes last, because a piece that is an upsampling has by then become a pass of another form, and stays apart.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jaxconv.costs import Costs, Decision
from jaxconv.fusion.assign.graph import takes_epilogue
from jaxconv.fusion.jaxprs.atoms import shape_of, type_of
from jaxconv.fusion.jaxprs.equations import Equations, Program, readers_of
from jaxconv.fusion.jaxprs.primitives import name_of
from jaxconv.fusion.jaxprs.splicing import inlined
from jaxconv.fusion.simplify.pieces import added_up_us, joined_us
from jaxconv.ops.convolution import Convolution
from jaxconv.ops.fused import Fusion
from jaxconv.ops.primitives import KINDS
from jaxconv.plan import UnservedError
from jaxconv.problem import Pass


class _Term(NamedTuple):
    """A pass whose filter is the channels from `start` to `end` of `w`, along the axis that it sums over."""

    equation: JaxprEqn
    w: Any
    start: int
    end: int

    def is_followed_by(self, other: "_Term") -> bool:
        """Their results must have one shape, since an addition also broadcasts."""
        own, theirs = (
            (each.primitive, each.params, type_of(each.invars[0]).dtype, type_of(each.outvars[0]))
            for each in (self.equation, other.equation)
        )
        return own == theirs and (self.w, self.end) == (other.w, other.start)


def with_one_accumulator(program: Program, costs: Costs) -> Program:
    """A sum of terms becomes the joined passes and the other terms, added in their order."""
    makers: dict[Any, JaxprEqn] = {each: equation for equation in program.equations for each in equation.outvars}
    readers, rewrites, inner = readers_of(*program), dict[Var, list[list[_Term] | Var]](), set[Var]()

    def terms_of(total: JaxprEqn) -> list[Any]:
        """Those of a sum that runs from left to right, as far as nothing else reads them."""
        terms: list[Any] = [*total.invars]
        while is_own(terms[0]) and name_of(maker := makers[terms[0]]) == "add":
            inner.add(terms[0])
            terms[:1] = maker.invars
        return terms

    def is_own(value: Any) -> bool:
        return isinstance(value, Var) and value in makers and len(readers[value]) == 1

    for equation in reversed(program.equations):
        if name_of(equation) == "add" and equation.outvars[0] not in inner and is_own(equation.invars[1]):
            found = [(is_own(each) and _term(makers[each], makers)) or each for each in terms_of(equation)]
            if len(groups := [*_grouped(found, costs)]) < len(found):
                rewrites[equation.outvars[0]] = groups
    if not rewrites:
        return program
    written = Equations(inlines=False)
    for equation in program.equations:
        if own := rewrites.get(equation.outvars[0]) if equation.outvars else None:
            terms = [_joined(written, each) if isinstance(each, list) else each for each in own]
            written.replace(equation.outvars, inlined(written, equation, _sum, (), written.read(terms)))
        else:
            written.add(equation)
    return written.program(program.results)


def _term(equation: JaxprEqn, makers: dict[Any, JaxprEqn]) -> _Term | None:
    cut = equation.primitive in KINDS and takes_epilogue(equation) and makers.get(equation.invars[1])
    if not cut or name_of(cut) != "slice" or equation.params["convolution"].groups > 1:
        return None
    (w,), axis, own = cut.invars, _summed_axis(KINDS[equation.primitive]), [*shape_of(cut.outvars[0])]
    start, end, whole = cut.params["start_indices"][axis], cut.params["limit_indices"][axis], [*shape_of(w)]
    whole[axis] = end - start
    return _Term(equation, w, int(start), int(end)) if own == whole else None


def _summed_axis(kind: Pass) -> int:
    return -2 if kind is Pass.FORWARD else -1


def _grouped(found: Sequence[Any], costs: Costs) -> Iterator[Any]:
    """Each run of neighbours that gains from being joined, and the values of all other terms."""
    is_next = (isinstance(a, _Term) and isinstance(b, _Term) and a.is_followed_by(b) for a, b in pairwise(found))
    for start, end in pairwise([0, *(index for index, each in enumerate(is_next, 1) if not each), len(found)]):
        if len(run := found[start:end]) > 1 and _pays(run, costs):
            yield run
        else:
            yield from (each.equation.outvars[0] if isinstance(each, _Term) else each for each in run)


def _pays(run: Sequence[_Term], costs: Costs) -> bool:
    equation, widths = run[0].equation, tuple(each.end - each.start for each in run)
    kind, convolution = KINDS[equation.primitive], equation.params["convolution"]
    first = convolution.problem(kind, [*map(type_of, equation.invars)], equation.params["out_dtype"])
    first = replace(first, out_dtype=first.dtype if first.rounded_later else first.out_dtype, rounded_later=False)
    with suppress(UnservedError):
        ours_us = joined_us(first, convolution, widths, costs)
        costs.check_pays(Decision.ACCUMULATOR, ours_us, added_up_us(first, widths, costs))
        return True
    return False


def _joined(written: Equations, run: Sequence[_Term]) -> Any:
    equation, given = run[0].equation, run[0].equation.params
    convolution: Convolution = replace(given["convolution"], pieces=tuple(each.end - each.start for each in run))
    settings = Fusion(KINDS[equation.primitive], convolution, given["out_dtype"]), run[0].start, run[-1].end
    atoms = written.read([run[0].w, *(each.equation.invars[0] for each in run)])
    return inlined(written, equation, _in_turn, settings, atoms)[0]


def _in_turn(settings: tuple[Fusion, int, int], w: jax.Array, *pieces: jax.Array) -> list[jax.Array]:
    fusion, start, end = settings
    if end - start < w.shape[axis := _summed_axis(fusion.kind)]:
        w = lax.slice_in_dim(w, start, end, axis=w.ndim + axis)
    return fusion.bind(pieces[0], w, *pieces[1:])


def _sum(_: Any, *terms: jax.Array) -> list[jax.Array]:
    return [sum(terms[1:], terms[0])]
