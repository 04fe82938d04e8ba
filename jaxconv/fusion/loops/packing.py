"""Gives small values of one type a single stack. XLA would launch a kernel for each in every iteration."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jaxconv.fusion.jaxprs.atoms import bytes_of, dtype_name, is_viewable
from jaxconv.fusion.jaxprs.equations import Equations, Program
from jaxconv.fusion.jaxprs.splicing import inlined, typed_like
from jaxconv.ops.fused import kind_of
from jaxconv.ops.group import GROUP
from jaxconv.problem import ITEMSIZE

_SMALL_BYTES = 2**20  # To move so many takes a fraction of a launch's time.


def packed(
    values: Sequence[Var], early: Sequence[JaxprEqn], late: Program, place: JaxprEqn
) -> tuple[list[Var], list[JaxprEqn], Program]:
    """What to stack in the place of the `values`, with the two bodies for that. Our calls keep stacks of their own."""
    calls = (each for each in (*early, *late.equations) if each.primitive is GROUP or kind_of(each))
    ours = {value for each in calls for value in (*each.invars, *each.outvars) if isinstance(value, Var)}
    alike = defaultdict[Any, list[Var]](list)
    for value in values:
        is_small = is_viewable(value) and dtype_name(value) in ITEMSIZE and bytes_of(value) < _SMALL_BYTES
        alike[value.aval if is_small and value not in ours else value].append(value)
    first, second = (Equations(inlines=False, merges=False) for _ in range(2))
    stacked: list[Var] = []
    for members in alike.values():
        stacked += members if len(members) == 1 else inlined(first, place, _together, (), members)
        if len(members) > 1:
            second.replace(members, inlined(second, place, _apart, members[0].aval, stacked[-1:]))
    for equation in late.equations:
        second.add(equation)
    return stacked, [*early, *first.list], Program(second.list, second.read(late.results))


def _together(_: Any, *arrays: jax.Array) -> jax.Array:
    return jnp.stack(arrays)


def _apart(aval: Any, array: jax.Array) -> list[jax.Array]:
    return [typed_like(lax.index_in_dim(array, index, keepdims=False), aval) for index in range(len(array))]
