"""Joins the casts of float32 parameters for our calls. Each would be a kernel that is slower to start than to run."""

from collections.abc import Container, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Var

from jaxconv.fusion.indexing.frames import renaming
from jaxconv.fusion.indexing.views import keeps_order
from jaxconv.fusion.jaxprs.atoms import bytes_of, is_viewable, type_of, variables
from jaxconv.fusion.jaxprs.equations import Program, Readers, readers_of
from jaxconv.fusion.jaxprs.primitives import name_of
from jaxconv.fusion.jaxprs.splicing import separately
from jaxconv.internals import placement
from jaxconv.kernels.casts.launch import MOST_CASTS
from jaxconv.ops import group
from jaxconv.ops.casts import CASTS, one_by_one
from jaxconv.ops.convolution import Options
from jaxconv.ops.fused import kind_of

_FEWEST = 4  # A call of ours costs the host as much as a few kernels of XLA's.


def with_casts_joined(program: Program, constants: Container[Var], options: Options) -> Program:
    """Each call stands where its first cast did, and must not raise the peak of memory. XLA casts the `constants`."""
    equations, results = program
    readers, made = readers_of(equations, results), {value for each in equations for value in each.outvars}
    batches: list[list[JaxprEqn]] = [[]]
    casts = ((at, e) for at, e in enumerate(equations) if _is_joinable(e, made) and e.invars[0] not in constants)
    start, room = 0, cache(partial(_room, equations))
    for index, cast in (each for each in casts if _only_ours_read(each[1].outvars[0], readers)):
        size = bytes_of(cast.outvars[0])
        if len(batches[-1]) in (0, MOST_CASTS) or room()[start:index].min() < size:
            start = index
            batches.append([])
        room()[start:index] -= size
        batches[-1].append(cast)
    replaced: dict[Var, list[JaxprEqn]] = {}
    for first, *others in (each for each in batches if len(each) >= _FEWEST):
        replaced |= {each.outvars[0]: [] for each in others} | {first.outvars[0]: [_joined([first, *others], options)]}
    written = (replaced.get(each.outvars[0], [each]) if each.outvars else [each] for each in equations)
    return Program([each for own in written for each in own], results)


def _room(equations: Sequence[JaxprEqn]) -> np.ndarray:
    """For each equation, by how many bytes the arrays that our calls read and write are then below their peak."""
    arrays, starts, ends, kept = dict[Var, Var](), dict[Var, int](), dict[Var, int](), set[Var]()
    for index, equation in enumerate(equations):
        read = [arrays[each] for each in variables(equation.invars) if each in arrays]
        if read and keeps_order(equation):
            arrays[equation.outvars[0]] = read[0]
        elif made := [*filter(is_viewable, equation.outvars)]:
            arrays.update(zip(made, made, strict=True))
            starts.update(dict.fromkeys(made, index))
            ends.update(dict.fromkeys((*read, *made), index))
            kept.update((*read, *made) if _is_ours(equation) else ())
    live = np.zeros(len(equations), int)
    for each in kept:
        live[starts[each] : ends[each] + 1] += bytes_of(each)
    return live.max() - live


def _is_ours(equation: JaxprEqn) -> bool:
    return equation.primitive is group.GROUP or bool(kind_of(equation))


def _is_joinable(equation: JaxprEqn, made: set[Var]) -> bool:
    """XLA takes the cast of a value that the program makes into the kernel that makes it."""
    if name_of(equation) != "convert_element_type" or not is_viewable(source := equation.invars[0]):
        return False
    old, new = type_of(source), type_of(equation.outvars[0])
    is_narrowing = old.dtype == "float32" and new.dtype.name in ("bfloat16", "float16") and not new.weak_type
    return is_narrowing and source not in made and not old.sharding.mesh.explicit_axes and not any(placement(equation))


def _only_ours_read(value: Var, readers: Readers) -> bool:
    """XLA also takes a cast into a transposition, or into any other work."""

    def is_ours(reader: JaxprEqn | None) -> bool:
        if not reader or not reader.outvars:  # One with no result is there only for checkify.
            return bool(reader)
        if reader.primitive.name != "transpose" and renaming(reader):
            return _only_ours_read(reader.outvars[0], readers)
        return _is_ours(reader)

    return all(map(is_ours, readers[value]))


def _joined(casts: Sequence[JaxprEqn], options: Options) -> JaxprEqn:
    sources, targets = [each.invars[0] for each in casts], [each.outvars[0] for each in casts]
    given: dict[str, Any] = {"dtypes": tuple(type_of(each).dtype for each in targets), "options": options}
    call = separately(casts[0], partial(CASTS.bind, **given), partial(one_by_one, **given), sources)
    return call.replace(outvars=targets)
