"""Goes through a flat list of equations, and puts our passes in the place of lax's convolutions."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from jax import lax
from jax.extend.core import JaxprEqn, Var

from jaxconv.fusion.indexing.views import IrregularError, View, Views, step_of
from jaxconv.fusion.jaxprs.atoms import is_viewable, shape_of, variables
from jaxconv.fusion.jaxprs.equations import Equations, Program, Readers, leading_to, readers_of
from jaxconv.fusion.jaxprs.primitives import Kind, name_of, row_of
from jaxconv.fusion.jaxprs.scopes import options_at
from jaxconv.fusion.read.readings import Seen
from jaxconv.fusion.read.replacement import Replacement
from jaxconv.internals import is_transposed
from jaxconv.ops.call import Call
from jaxconv.ops.convolution import Options
from jaxconv.ops.limits import TooLargeError
from jaxconv.ops.primitives import PRIMITIVES


def with_passes(program: Program, options: Options, is_gradient: bool) -> Program:
    """With `is_gradient`, differentiation wrote all of the program."""
    equations, results = _with_views_before_sums(*program), program.results
    readers = readers_of(equations, results)
    written, views, absorbed = Equations(inlines=False), Views(), set[Var]()

    def replace(equation: JaxprEqn, options: Options) -> None:
        operands, (result,) = written.read(equation.invars), equation.outvars
        call, source = Call.of(equation.params, [each.aval for each in operands], result.aval), equation.source_info
        if all(map(is_viewable, (*operands, result))):
            operands, seen = zip(*map(views.of, operands), strict=True)  # type: ignore[assignment]
            tensors = [Seen(view, partial(views.is_copy, base)) for base, view in zip(operands, seen, strict=True)]
            chain, view = _views_after(result, readers)
            result = chain[-1]
            tensors.append(Seen(view, partial(_is_copied_out, None in readers[result])))
            is_backward = is_gradient or is_transposed(source.name_stack)
            replacement = Replacement.of(call, tensors, operands[0].aval.dtype, result.aval, options, is_backward)
            absorbed.update(chain)
        else:
            replacement = Replacement.as_written(call, operands[0].aval, operands[1].aval, options)
        with equation.ctx.manager:
            jaxpr = replacement.jaxpr(*(each.aval for each in operands))
        written.replace([result], written.inline(jaxpr, operands, source))

    for equation in equations:
        count = len(written.list)
        if name_of(equation) == lax.conv_general_dilated_p.name:
            own = options_at(equation, options)
            try:
                replace(equation, own)
            except TooLargeError:
                if own.strict:
                    raise
                written.add(equation)
        elif absorbed.isdisjoint(equation.outvars):
            written.add(equation)
        for added in written.list[count:]:
            views.follow(added, is_pointwise=_keeps_layout(added))
            if added.primitive in PRIMITIVES.values():
                views.note_made(filter(is_viewable, added.invars))
    return written.program(results)


def _keeps_layout(equation: JaxprEqn) -> bool:
    """XLA lays out the result of such an equation like its operands. Activations such as ReLU are calls."""
    kind = row_of(equation).kind
    return kind in (Kind.POINTWISE, Kind.CALL) or name_of(equation) in ("custom_vjp_call", "broadcast_in_dim")


def _with_views_before_sums(equations: Sequence[JaxprEqn], results: Sequence[Any]) -> list[JaxprEqn]:
    """Differentiation adds the gradients of a filter that is used twice, and only then undoes its reversal.

    Here each such convolution gets the views for itself, so that its reading can take them in.
    """
    readers, makers, sums = readers_of(equations, results), dict[Var, Any](), set[Var]()
    written: list[JaxprEqn] = []

    def viewed(step: JaxprEqn, term: Var, result: Var) -> None:
        """A sum can be as deep as a loop is long, so this does not recurse."""
        todo, backwards = [(term, result)], []
        while todo:
            old, new = todo.pop()
            if (maker := makers[old]).primitive.name == "add_any":
                terms = [Var(new.aval) for _ in maker.invars]
                todo += zip(maker.invars, terms, strict=True)
                makers[new] = maker.replace(invars=terms, outvars=[new])
            else:
                makers[new] = step.replace(invars=[old], outvars=[new])
            backwards.append(makers[new])
        written.extend(reversed(backwards))

    for equation in equations:
        name, inputs = equation.primitive.name, variables(equation.invars)
        is_own = 0 < len(inputs) == len(equation.invars) and all(
            each in sums and len(readers[each]) == 1 for each in inputs
        )
        if is_own and step_of(equation):
            viewed(equation, inputs[0], equation.outvars[0])
        else:
            written.append(equation)
            makers.update(dict.fromkeys(equation.outvars, equation))
        if name == lax.conv_general_dilated_p.name or (is_own and (name == "add_any" or step_of(equation))):
            sums.update(equation.outvars)
    return leading_to(written, results)


def _views_after(result: Var, readers: Readers) -> tuple[list[Var], View]:
    """The result and the views through which alone it is read. Then the result as a view of the last of them."""
    chain, steps = [result], []
    while len(own := readers[chain[-1]]) == 1 and own[0] and (step := step_of(own[0])):
        chain.append(own[0].outvars[0])
        steps.append(step)
    while True:
        view = View.of(shape_of(chain[-1]))
        try:
            for step in reversed(steps[: len(chain) - 1]):
                view = step.back(view)
        except IrregularError:
            chain.pop()
        else:
            return chain, view


def _is_copied_out(is_returned: bool, view: View) -> bool:
    """Within a program XLA lays a value out as the pass leaves it, but the caller gets it in the usual order."""
    return view.is_copy(range(len(view.base_shape))) if is_returned else any(each.is_flipped for each in view.factors)
