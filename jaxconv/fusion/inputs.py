"""Lets a pass read its x as it was before the program copied it, and give the gradient of that."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from jax import lax
from jax.extend.core import JaxprEqn, Var

from jaxconv.fusion.calls import inlined
from jaxconv.fusion.copies import Copies, Copy, Link
from jaxconv.fusion.flatten import Equations, leading_to, placement, readers_of
from jaxconv.fusion.graph import is_regular_pass
from jaxconv.fusion.pieces import in_pieces, with_sums_in_pieces
from jaxconv.fusion.upsampling import Upsampled
from jaxconv.fusion.views import IrregularError, is_viewable, shape_of, type_of
from jaxconv.gpu import Gpu
from jaxconv.ops.primitives import KINDS
from jaxconv.problem import Pass

_ROUNDS = 5  # Enough for padding, pieces of both of a pass's images, and the upsampling of a piece.


class _Rewrite(NamedTuple):
    """`layer.run` gives the `result` from the `operands`, and the equations of the `skipped` values go."""

    layer: Upsampled
    operands: Sequence[Any]
    result: Var
    skipped: Sequence[Var]


def with_inputs(equations: list[JaxprEqn], results: list[Any], gpu: Gpu) -> tuple[list[JaxprEqn], list[Any]]:
    """Returns the new equations and results."""
    for _ in range(_ROUNDS):
        if not (found := _without_copies(equations, results, gpu) or in_pieces(equations, results, gpu)):
            break
        equations, results = found
    return with_sums_in_pieces(equations, results)


def _without_copies(equations: list[JaxprEqn], results: list[Any], gpu: Gpu) -> tuple[list[JaxprEqn], list[Any]] | None:
    finder = _Finder(equations, results, gpu)
    if not (rewrites := {each.outvars[0]: found for each in equations if (found := finder.rewrite(each))}):
        return None
    written, skipped = Equations(inlines=True), {each for found in rewrites.values() for each in found.skipped}
    for equation in equations:
        if found := rewrites.get(equation.outvars[0]) if equation.outvars else None:
            new = inlined(written, equation, Upsampled.run, found.layer, written.read(found.operands))
            written.replace([found.result], new)
        elif skipped.isdisjoint(equation.outvars):
            written.add(equation)
    results = written.read(results)
    return leading_to(written.list, results), results


class _Finder:
    def __init__(self, equations: Sequence[JaxprEqn], results: Sequence[Any], gpu: Gpu) -> None:
        self.makers = {variable: equation for equation in equations for variable in equation.outvars}
        self.readers, self.gpu = readers_of(equations, results), gpu
        self.copies = Copies(equations, self.makers, self.readers)

    def rewrite(self, equation: JaxprEqn) -> _Rewrite | None:
        if not is_regular_pass(equation):
            return None
        is_result = KINDS[equation.primitive] is Pass.BACKWARD_DATA
        x = (equation.outvars if is_result else equation.invars)[0]
        chain = [*self._chain(Link(x, Copy.of(shape_of(x), equation.params["convolution"])), is_result=is_result)]
        return next((each for each in self._upsampled(equation, chain) if each.layer.pays(equation, self.gpu)), None)

    def _chain(self, link: Link, *, is_result: bool) -> Iterator[Link]:
        """Ever smaller values for the pass's x, for as long as they are copies, or sums that nothing else reads."""
        with suppress(IrregularError):
            while is_viewable(link.value):
                yield link
                if not (equation := self._next(link.value, is_result=is_result)):
                    return
                copy = link.copy
                link = (
                    self.copies.after(copy, equation, link.value) if is_result else self.copies.before(copy, equation)
                )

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
        for index, (value, copy, is_renaming, _) in reversed([*enumerate(chain)][1:]):
            later = [each.copy for each in chain[index:] if each.copy.factors == copy.factors]
            if is_renaming or chain[0].copy.fills != copy.fills != later[-1].fills:
                continue
            if kind is Pass.BACKWARD_DATA:
                layer = Upsampled(kind, convolution, copy, type_of(value))
                yield _Rewrite(layer, equation.invars, value, _values(chain[: index + 1]))
            else:
                layer = Upsampled(kind, convolution, copy, type_of(equation.outvars[0]))
                yield _Rewrite(layer, [value, equation.invars[1]], equation.outvars[0], [])


def _values(chain: Sequence[Link]) -> list[Var]:
    return [each for link in chain for each in (*link.between, link.value)]
