"""Lets a pass read its x as it was before the program copied it, and give the gradient of that."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from jax import lax
from jax.extend.core import JaxprEqn, Var

from jaxconv.costs import Costs
from jaxconv.fusion.assign.graph import is_regular_pass
from jaxconv.fusion.indexing.copies import Copy
from jaxconv.fusion.indexing.maps import Link, Map, Maps
from jaxconv.fusion.indexing.views import IrregularError
from jaxconv.fusion.jaxprs.atoms import is_viewable, shape_of, type_of, variables
from jaxconv.fusion.jaxprs.equations import Equations, Program, readers_of, retyped
from jaxconv.fusion.jaxprs.notes import noted
from jaxconv.fusion.jaxprs.primitives import Kind, Trait, name_of, row_of
from jaxconv.fusion.jaxprs.splicing import inlined
from jaxconv.fusion.simplify.accumulation import with_one_accumulator
from jaxconv.fusion.simplify.pieces import in_pieces
from jaxconv.fusion.simplify.upsampling import Upsampled
from jaxconv.internals import placement
from jaxconv.ops.fills import Fill
from jaxconv.ops.primitives import KINDS
from jaxconv.ops.widths import wide
from jaxconv.plan import UnservedError
from jaxconv.problem import Pass

_ROUNDED = "adding taps after upsampling needs a filter in float32, or one that is cast from it to bfloat16"
_IRREGULAR = "with the pass's own padding, this copy is more than repeats, a crop and padding"
_ROUNDS = 5  # Enough for padding, pieces of both of a pass's images, and the upsampling of a piece.


class _Rewrite(NamedTuple):
    """`layer.run` gives the `result` from the `operands`, and the equations of the `skipped` values go.

    The equations `ahead` give an operand that the program lacks.
    """

    layer: Upsampled
    operands: Sequence[Any]
    result: Var
    skipped: Sequence[Var]
    ahead: Sequence[JaxprEqn] = ()


def with_inputs(program: Program, costs: Costs) -> Program:
    """The copies that stay have a note."""
    refusals: dict[Var, str] = {}
    for _ in range(_ROUNDS):
        if not (found := _without_copies(program, costs, refusals) or in_pieces(program, costs, refusals)):
            break
        program = found
    equations, results = with_one_accumulator(program, costs)
    notes = (refusals.get(each.outvars[0], "") if each.outvars else "" for each in equations)
    return Program([*map(noted, equations, notes)], results)


def _without_copies(program: Program, costs: Costs, refusals: dict[Var, str]) -> Program | None:
    equations, results = program
    finder = _Finder(equations, results, costs, refusals)
    rewrites, skipped, gone = dict[Var, _Rewrite](), set[Var](), set[Var]()
    for equation in equations:
        # A copy that changes nothing is its own transpose, so the passes on both sides claim it. The first gets it.
        if (found := finder.rewrite(equation)) and gone.isdisjoint(variables(found.operands)):
            rewrites[equation.outvars[0]] = found
            skipped.update(found.skipped)
            gone.update(each for each in found.skipped if each is not found.result)
    if not rewrites:
        return None
    written = Equations(inlines=True)
    for equation in equations:
        if found := rewrites.get(equation.outvars[0]) if equation.outvars else None:
            for each in found.ahead:
                written.add(each)
            new = inlined(written, equation, Upsampled.run, found.layer, written.read(found.operands))
            written.replace([found.result], new)
        elif skipped.isdisjoint(equation.outvars):
            written.add(equation)
    return written.program(results)


class _Finder:
    def __init__(
        self, equations: Sequence[JaxprEqn], results: Sequence[Any], costs: Costs, refusals: dict[Var, str]
    ) -> None:
        self.makers = {variable: equation for equation in equations for variable in equation.outvars}
        self.readers, self.costs, self.refusals = readers_of(equations, results), costs, refusals
        self.maps = Maps(equations, self.makers, self.readers)

    def rewrite(self, equation: JaxprEqn) -> _Rewrite | None:
        if equation.primitive not in KINDS or not is_regular_pass(equation):
            return None
        is_result = KINDS[equation.primitive] is Pass.BACKWARD_DATA
        x = (equation.outvars if is_result else equation.invars)[0]
        chain = [
            *self._chain(Link(x, Map.of(shape_of(x), len(equation.params["convolution"].axes))), is_result=is_result)
        ]
        for found in self._upsampled(equation, chain):
            try:
                found.layer.check_pays(equation, self.costs)
            except UnservedError as reason:
                self._refuse(chain, str(reason), is_result=is_result)
            else:
                return found
        return None

    def _refuse(self, chain: Sequence[Link], reason: str, *, is_result: bool) -> None:
        """Notes the reason on the equations that make the copies, or that sum their gradient."""
        values = _values(chain[1:] if is_result else chain[:-1])
        self.refusals |= {each: self.refusals.get(each, reason) for each in values}

    def _chain(self, link: Link, *, is_result: bool) -> Iterator[Link]:
        """The values that the pass's x is a copy of, or the sums of it that nothing else reads.

        Those of a wider type may be on the way, as where a program upsamples in float32.
        """
        dtype = type_of(link.value).dtype
        with suppress(IrregularError):
            while is_viewable(link.value) and type_of(link.value).dtype in (dtype, wide(dtype)):
                yield link
                if not (equation := self._next(link.value, is_result=is_result)):
                    return
                known = link.map
                link = self.maps.after(known, equation, link.value) if is_result else self.maps.before(known, equation)

    def _next(self, value: Var, *, is_result: bool) -> JaxprEqn | None:
        equation, *others = (self.readers[value] or [None]) if is_result else [self.makers.get(value)]
        if others or not equation or any(placement(equation)):
            return None
        smaller = equation.outvars if is_result else equation.invars
        is_joint = equation.primitive in (lax.split_p, lax.concatenate_p)  # Of which a piece may be empty.
        return equation if smaller and (is_joint or is_viewable(smaller[0])) else None

    def _upsampled(self, equation: JaxprEqn, chain: Sequence[Link]) -> Iterator[_Rewrite]:
        """The smallest x first. Filled padding is taken whole or not at all, as any part of it costs XLA a copy."""
        kind, convolution = KINDS[equation.primitive], equation.params["convolution"]
        copies, own_fills = dict[int, Copy](), convolution.fills or (Fill(),) * len(convolution.axes)
        for index, link in reversed([*enumerate(chain)][1:]):
            try:
                copies |= {index: Copy.of(link.map, convolution)} if _ends_copy(chain[: index + 1]) else {}
            except IrregularError:
                self._refuse(chain[index - 1 : index + 1], _IRREGULAR, is_result=kind is Pass.BACKWARD_DATA)
        for index, copy in copies.items():
            furthest, value = next(each for each in copies.values() if each.factors == copy.factors), chain[index].value
            if own_fills != copy.fills != furthest.fills:
                continue
            first, result, skipped = value, equation.outvars[0], []
            if kind is Pass.BACKWARD_DATA:
                first, result, skipped = equation.invars[0], value, _values(chain[: index + 1])
            layer, second = Upsampled(kind, convolution, copy, type_of(result)), equation.invars[1]
            if kind is Pass.BACKWARD_WEIGHT or layer.terms == 1:
                yield _Rewrite(layer, [first, second], result, skipped)
            elif type_of(first).dtype == type_of(second).dtype != "float16" and (found := self._unrounded(second)):
                yield _Rewrite(layer, [first, found[0]], result, skipped, found[1])
            else:
                self._refuse(chain, _ROUNDED, is_result=kind is Pass.BACKWARD_DATA)

    def _unrounded(self, w: Any) -> tuple[Any, list[JaxprEqn]] | None:
        """The filter in 32 bits or more, if the program has it so, and the new equations that lead to it."""
        moves = []
        while type_of(w).dtype.itemsize < 4:
            maker = self.makers.get(w) if isinstance(w, Var) else None
            if not maker or len(maker.invars) != 1 or len(maker.outvars) != 1 or any(placement(maker)):
                return None
            (w,) = maker.invars
            is_copy = (Trait.SILENT | Trait.EXACT) in (row := row_of(maker)).traits
            if row.kind is Kind.MOVE or (is_copy and name_of(maker) != "reduce_precision"):  # In 32 bits that rounds.
                moves.append(maker)
            elif name_of(maker) != "convert_element_type" or type_of(w).dtype != "float32":
                return None
        ahead = retyped(reversed(moves), [w], type_of(w).dtype)
        return ahead[-1].outvars[0] if ahead else w, ahead


def _ends_copy(chain: Sequence[Link]) -> bool:
    """Whether its last value has the type of its first, and is no mere renaming of an earlier one that has."""
    dtype = type_of(chain[0].value).dtype
    start = max(index for index, each in enumerate(chain[:-1]) if type_of(each.value).dtype == dtype)
    return type_of(chain[-1].value).dtype == dtype and not all(each.is_renaming for each in chain[start + 1 :])


def _values(chain: Sequence[Link]) -> list[Var]:
    return [each for link in chain for each in (*link.between, link.value)]
