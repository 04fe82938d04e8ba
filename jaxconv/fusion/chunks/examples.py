"""Finds the part of a program that treats each example of a symbolic batch by itself, and gives it a fixed batch.

In that part a value has one symbolic size at most, a multiple of the batch. Each example has a block of that axis.
"""

from collections.abc import Iterable, Iterator
from math import prod
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.export import is_symbolic_dim
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jaxconv.fusion.jaxprs.atoms import shape_of, type_of, variables
from jaxconv.fusion.jaxprs.bodies import bodies
from jaxconv.fusion.jaxprs.equations import Equations, Program, between, closed, leading_to
from jaxconv.fusion.jaxprs.primitives import Kind, name_of, row_of
from jaxconv.fusion.layers.primitive import LAYER
from jaxconv.internals import is_unspecified, placement
from jaxconv.ops.primitives import KINDS
from jaxconv.plan import UnservedError, require
from jaxconv.problem import Pass

_CALLS = frozenset(("jit", "custom_jvp_call", "custom_vjp_call", "remat2", LAYER.name))
_WITH_BODY = _CALLS | {"scan"}
_CONVOLUTION = lax.conv_general_dilated_p.name
_SHAPES = frozenset(("shape", "new_sizes", "limit_indices", "slice_sizes"))  # The parameters that may hold the batch.
# These cannot mix examples, or move them, unless the batch's axis vanishes, doubles or changes its size.
_SHOWN_BY_SHAPES = frozenset(("broadcast_in_dim", "concatenate", "dot_general", "rem", "split", "squeeze", "transpose"))
_WITHOUT_ROWS = frozenset(("argmax", "argmin", "stack", "tile", "unstack"))  # So too these, which nothing else fuses.


class Parts(NamedTuple):
    """A program in three parts. The `middle` has all its convolutions, and goes from `operands` to `results`."""

    batch: Any
    before: list[JaxprEqn]
    middle: list[JaxprEqn]
    after: list[JaxprEqn]
    operands: list[Var]
    results: list[Var]

    def at(self, size: int) -> ClosedJaxpr:
        """The middle for so many examples. Its calls are opened, so it has lost their custom derivatives."""
        return _fixed(self.operands, Program(self.middle, self.results), self.batch, size)


def _fixed(operands: list[Var], program: Program, batch: Any, size: int) -> ClosedJaxpr:
    while any(each.primitive.name in _CALLS for each in program.equations):
        opened = Equations(inlines=False, merges=False)
        for each in program.equations:
            if each.primitive.name in _CALLS:
                opened.open(each, _body(each))
            else:
                opened.add(each)
        program = opened.program(program.results)
    names: dict[Any, Var] = {}

    def sized(sizes: Any) -> tuple[int, ...]:
        return tuple(size * (each // batch) if is_symbolic_dim(each) else each for each in sizes)

    def renamed(atoms: Any) -> list[Any]:
        for each in variables(atoms):
            names.setdefault(each, Var(type_of(each).update(shape=sized(type_of(each).shape))))
        return [names[each] if isinstance(each, Var) else each for each in atoms]

    def resized(equation: JaxprEqn) -> JaxprEqn:
        given = {key: sized(value) if key in _SHAPES else value for key, value in equation.params.items()}
        if equation.primitive is lax.scan_p:
            body = _body(equation)
            given["jaxpr"] = _fixed(body.invars, Program(body.eqns, body.outvars), batch, size)
        return equation.replace(invars=renamed(equation.invars), outvars=renamed(equation.outvars), params=given)

    return closed(renamed(operands), Program([*map(resized, program.equations)], renamed(program.results)))


def batch_axis(atom: Any) -> int | None:
    """The first of a symbolic size."""
    sizes = getattr(atom.aval, "shape", ())
    return next((axis for axis, size in enumerate(sizes) if is_symbolic_dim(size)), None)


def symbolic_convolutions(equations: list[JaxprEqn]) -> Iterator[JaxprEqn]:
    """Those in calls and scans too."""
    for each in equations:
        if each.primitive in KINDS or each.primitive.name == _CONVOLUTION:
            yield from [each] * any(batch_axis(atom) is not None for atom in each.invars)
        elif each.primitive.name in _WITH_BODY and any(batch_axis(atom) is not None for atom in each.invars):
            yield from symbolic_convolutions(_body(each).eqns)


def parts_of(program: Program) -> Parts:
    """For a program that has a symbolic convolution. Raises UnservedError if it has no such parts."""
    require(not any(each.effects for each in program.equations), "the parts would reorder the program's effects")
    equations = leading_to([*map(_without_empty_pieces, program.equations)], program.results)
    batch = _batch_of(equations)
    before, after, separable = list[JaxprEqn](), list[JaxprEqn](), list[JaxprEqn]()
    made, late = set[Var](), set[Var]()  # By the middle from a convolution, and by what comes after it.
    for each in equations:
        inputs, convolves = variables(each.invars), any(symbolic_convolutions([each]))
        if is_separable := late.isdisjoint(inputs) and _is_separable(each, batch):
            separable.append(each)
        require(is_separable or not convolves, "a convolution depends on more than one example")
        if not convolves and made.isdisjoint(inputs) and late.isdisjoint(inputs):
            before.append(each)  # What only the middle needs is then dead here.
        elif is_separable:
            made.update(each.outvars)
        else:
            after.append(each)
            late.update(each.outvars)
    read = variables([*(atom for each in after for atom in each.invars), *program.results])
    results = [*dict.fromkeys(each for each in read if each in made)]
    # What is computed outside anyway is not computed again, as an epilogue would give it other last bits.
    others = (atom for each in {*equations} - {*separable} for atom in each.invars)
    outside = between((), before, [*read, *others])
    known = (atom for each in outside if name_of(each) != "broadcast_in_dim" for atom in each.outvars)
    middle = between(known, separable, results)
    inner = {variable for each in middle for variable in each.outvars}
    operands = [*dict.fromkeys(atom for each in middle for atom in variables(each.invars) if atom not in inner)]
    return Parts(batch, before, middle, after, operands, results)


def _without_empty_pieces(equation: JaxprEqn) -> JaxprEqn:
    """`jnp.pad` puts empty copies of the first and the last example around the batch."""
    pieces = [each for each in equation.invars if name_of(equation) == "concatenate" and 0 not in shape_of(each)]
    return equation.replace(invars=pieces) if pieces else equation


def _batch_of(equations: list[JaxprEqn]) -> Any:
    """The least of the program's sizes of which the first convolution's batch is a multiple."""
    first = next(symbolic_convolutions(equations), None)
    require(first, "no symbolic convolution is needed")
    assert first
    own = _symbolic_sizes(first.invars)[0]
    sizes = {*_symbolic_sizes(atom for each in equations for atom in each.invars), own}
    batch = max(sizes, key=lambda each: _times(each, own))
    try:
        require(batch >= 1, "the batch is empty")
    except jax.errors.InconclusiveDimensionOperation:
        raise UnservedError("the batch may be empty") from None
    return batch


def _symbolic_sizes(atoms: Iterable[Any]) -> list[Any]:
    return [size for each in atoms for size in getattr(each.aval, "shape", ()) if is_symbolic_dim(size)]


def _times(batch: Any, size: Any) -> int:
    """How many batches make this size, or else 0."""
    count = size // batch
    return 0 if is_symbolic_dim(count) or count * batch != size else max(0, count)


def _body(call: JaxprEqn) -> Any:
    return next(bodies(call.params.get("call_jaxpr") or call.params["jaxpr"]))


def _is_separable(equation: JaxprEqn, batch: Any) -> bool:
    """Whether each example of its results follows from that example of its operands, whatever the batch's size."""
    atoms, given = (*equation.invars, *equation.outvars), equation.params
    if any(placement(equation)) or not all(_has_one_batch_at_most(each, batch) for each in atoms):
        return False
    if equation.primitive.name in _WITH_BODY:
        shardings, body = (*given.get("in_shardings", ()), *given.get("out_shardings", ())), _body(equation)
        is_plain = all(map(is_unspecified, shardings)) and not (body.constvars or body.is_high)
        is_plain &= isinstance(given.get("length", 0), int)
        return is_plain and all(_is_separable(each, batch) for each in body.eqns)
    name, kind = name_of(equation), row_of(equation).kind
    is_shown = name in _SHOWN_BY_SHAPES or equation.primitive.name in _WITHOUT_ROWS
    others = jax.tree.leaves([value for key, value in given.items() if key not in _SHAPES])
    sizes = [size for key in _SHAPES.intersection(given) for size in given[key] if is_symbolic_dim(size)]
    if (kind is Kind.UNKNOWN and not is_shown) or any(map(is_symbolic_dim, others)):
        return False
    if name != "reshape" and len({*sizes, *_symbolic_sizes(atoms)}) > 1:
        return False
    axes, ends = [*map(batch_axis, equation.invars)], [*map(batch_axis, equation.outvars)]
    if {*axes, *ends} <= {None}:  # Each chunk repeats this work, so it must be cheap.
        return not sizes and name not in ("dot_general", _CONVOLUTION) and equation.primitive not in KINDS
    if None in ends or ({*axes} <= {None} and name != "broadcast_in_dim"):
        return False
    return kind in (Kind.POINTWISE, Kind.REDUCTION) or is_shown or _spares(equation, axes, ends[0])


def _has_one_batch_at_most(atom: Any, batch: Any) -> bool:
    aval = type_of(atom)
    if not hasattr(aval, "sharding") or not aval.sharding.mesh.empty:
        return False
    sizes = _symbolic_sizes([atom])
    return len(sizes) <= 1 and all(_times(batch, each) for each in sizes)


def _spares(equation: JaxprEqn, axes: list[int | None], end: int | None) -> bool:
    """Whether its parameters leave the batch alone, which is that of its operands' `axes` and its result's `end`."""
    name, given, axis, shape = name_of(equation), equation.params, axes[0], type_of(equation.invars[0]).shape
    if axis is None:
        return name == "gather"  # Each example looks up its own indices.
    if name == "reshape":
        return given["dimensions"] is None and prod(shape[:axis]) == prod(given["new_sizes"][:end])
    if name == "slice":
        return axis == end
    if name == "rev":
        return axis not in given["dimensions"]
    if name == "pad":
        return not any(given["padding_config"][axis])
    if name == "gather":
        numbers = given["dimension_numbers"]
        is_whole = given["slice_sizes"][axis] == shape[axis] and axis not in numbers.start_index_map
        return is_whole or axis in numbers.operand_batching_dims
    if row_of(equation).kind is Kind.WINDOW:
        is_one = given["window_dimensions"][axis] == given["window_strides"][axis] == 1
        return is_one and not any(given["padding"][axis])
    if name == _CONVOLUTION:
        return axes == [given["dimension_numbers"].lhs_spec[0], None] and given["batch_group_count"] == 1
    if KINDS.get(equation.primitive) in (Pass.FORWARD, Pass.BACKWARD_DATA):
        return axes[1] is None and axis < len(shape) - 1 - len(given["convolution"].axes)
    return False
