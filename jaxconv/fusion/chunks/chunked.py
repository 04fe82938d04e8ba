"""Chooses the sizes of the chunks, and writes the loop over them.

XLA learns the batch before it compiles an export, so it keeps only the sizes that this batch needs.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import ceil, log2
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, Primitive, Var
from jax.interpreters import mlir

from jaxconv.costs import Costs, Decision
from jaxconv.fusion.chunks.examples import Parts, batch_axis, parts_of, symbolic_convolutions
from jaxconv.fusion.jaxprs.atoms import bytes_of, dtype_name, is_viewable, type_of
from jaxconv.fusion.jaxprs.equations import Equations, Program, closed
from jaxconv.fusion.jaxprs.splicing import for_checkify, spliced_jaxpr, typed_like
from jaxconv.fusion.read.convolutions import with_passes
from jaxconv.gpu import floor_us
from jaxconv.ops import group
from jaxconv.ops.convolution import Options
from jaxconv.ops.primitives import KINDS
from jaxconv.ops.widths import evaluated, keeping
from jaxconv.plan import UnservedError, require
from jaxconv.problem import FLOATS, Problem

_PASS_US = 6  # What a pass and the work around it take on a tiny batch.
_MANY = 256  # A batch in which a filter's bytes hardly count.
_WORK = 8  # The largest chunk's work, in times of an empty run.
_LARGEST = 4096
_SIXTEENTHS = (1, 2, 4, 6, 8, 12, 16)  # Of the largest size. Each takes up to 1.5 times as long as the one before.
_GAIN = 0.2  # The share of the passes' floor that fusing is taken to save at least.

# A symbolic size as an int32. JAX's own primitive takes its type from the x64 flag, which may change after tracing.
_SIZE = Primitive("jaxconv_size")
_SIZE.def_abstract_eval(lambda size: jax.core.ShapedArray((), jnp.int32))
mlir.register_lowering(_SIZE, mlir.lower_fun(lambda size: jnp.asarray(size).astype(jnp.int32), multiple_results=False))

# From a closed jaxpr, the places of its operands that are constant, and whether to fuse it.
Rewrite = Callable[[ClosedJaxpr, Sequence[int], bool], ClosedJaxpr]


def with_chunks(program: Program, options: Options, constants: frozenset[Var], rewrite: Rewrite) -> Program:
    """A program stays as it is if it has no symbolic convolution, mixes its examples, or would not gain."""
    if not (options.gpu and any(symbolic_convolutions(program.equations))):
        return program
    try:
        parts = parts_of(program)
        sizes = _sizes(parts, options, options.costs(options.gpu))
    except UnservedError:
        return program
    known = [index for index, each in enumerate(parts.operands) if each in constants]
    chunks = {size: jax.jit(partial(evaluated, rewrite(parts.at(size), known, True))) for size in sizes}
    whole = partial(evaluated, rewrite(closed(parts.operands, Program(parts.middle, parts.results)), known, False))
    place, written = parts.middle[-1], Equations(inlines=False, merges=False)
    place = place.replace(source_info=place.source_info.replace(name_stack=type(place.source_info.name_stack)()))
    with keeping(map(type_of, (*parts.operands, *parts.results))):
        fused = spliced_jaxpr(place, partial(_in_chunks, parts, chunks), parts.operands)
    equation = group.equation(place, fused, whole, parts.operands, on_one_device=True)
    written.replace(parts.results, equation.outvars)
    floats = [each for each in equation.outvars if dtype_name(each) in FLOATS]
    checked = for_checkify(place, lambda *arrays: [each + each for each in arrays], floats)
    for each in (*parts.before, equation, checked, *parts.after):
        written.add(each)
    return written.program(program.results)


def _sizes(parts: Parts, options: Options, costs: Costs) -> list[int]:
    """A run takes a fixed time, and a time for each example. The largest chunk makes the first a small part."""
    one, gpu = parts.at(1).jaxpr, costs.gpu
    problems = _problems(one, options)
    require(problems, "no convolution has any work")
    example_us = sum(n * floor_us(replace(each, batch=_MANY * each.batch), gpu) for each, n in problems.items()) / _MANY
    fixed_us = sum(n * (_PASS_US + floor_us(each, gpu)) for each, n in problems.items()) - example_us
    # An operand's chunk is a copy. A result is filled with zeros, and then gets a copy of each chunk.
    read = (own for own, each in zip(one.invars, parts.operands, strict=True) if batch_axis(each) is not None)
    moved_bytes = 2 * sum(map(bytes_of, read)) + 3 * sum(map(bytes_of, one.outvars))
    costs.check_pays(Decision.CHUNKS, moved_bytes / gpu.rates.bytes_per_us, _GAIN * example_us)
    largest = min(_LARGEST, 2 ** max(0, round(log2(_WORK * fixed_us / example_us))))
    return sorted({1, *(ceil(largest * each / 16) for each in _SIXTEENTHS)})


def _problems(jaxpr: Any, options: Options) -> Counter[Problem]:
    """Those that have any work, with how often each runs."""
    found = Counter[Problem]()
    for each in with_passes(Program(jaxpr.eqns, jaxpr.outvars), options, False).equations:
        given = each.params
        if each.primitive is lax.scan_p:
            inner = _problems(given["jaxpr"].jaxpr, options)
            found.update({problem: times * given["length"] for problem, times in inner.items()})
        elif each.primitive in KINDS and is_viewable(each.outvars[0]):
            operands = [*map(type_of, each.invars)]
            problem = given["convolution"].problem(KINDS[each.primitive], operands, given["out_dtype"])
            found[problem] += problem.flops > 0
    return +found


def _in_chunks(parts: Parts, chunks: Mapping[int, Callable[..., Any]], *operands: jax.Array) -> list[jax.Array]:
    """The largest chunk runs again and again, and then the least that holds the rest.

    It is filled up with copies of the last row, whose results are dropped. Zeros could make NaN, which is slow.
    """
    *smaller, largest = chunks

    def run(size: int, start: jax.Array, results: list[jax.Array]) -> list[jax.Array]:
        def rows(length: Any) -> jax.Array:
            each = length // parts.batch
            return each * start + lax.iota(start.dtype, each * size)

        def taken(atom: Var, whole: jax.Array) -> jax.Array:
            axis = batch_axis(atom)
            return whole if axis is None else jnp.take(whole, rows(whole.shape[axis]), axis, mode="clip")

        def placed(atom: Var, whole: jax.Array, own: jax.Array) -> jax.Array:
            if (axis := batch_axis(atom)) is None:
                return typed_like(own, type_of(atom))
            place = (*[slice(None)] * axis, rows(whole.shape[axis]))
            return whole.at[place].set(
                own, mode="drop", unique_indices=True, indices_are_sorted=True, wrap_negative_indices=False
            )

        return [*map(placed, parts.results, results, chunks[size](*map(taken, parts.operands, operands)))]

    batch = _SIZE.bind(size=parts.batch)
    end = (batch + largest - 1 - max(smaller, default=0)) // largest * largest
    results = [typed_like(jnp.zeros(each.shape, each.dtype), each) for each in map(type_of, parts.results)]
    results = lax.fori_loop(jnp.int32(0), end // largest, lambda at, own: run(largest, at * largest, own), results)
    index = sum((batch - end > each).astype(jnp.int32) for each in (0, *smaller))
    results = lax.switch(index, [lambda _, own: own, *(partial(run, each) for each in smaller)], end, results)
    return [typed_like(each, type_of(atom)) for each, atom in zip(results, parts.results, strict=True)]
